// Turns a fuzzer's bytes into values that are mostly valid, so that calls get past the checks, and sometimes anything.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <climits>
#include <iterator>

#include "kernels/table.h"

namespace roihead {

class Choices : public FuzzedDataProvider {
 public:
  using FuzzedDataProvider::FuzzedDataProvider;

  int64_t up_to(int64_t most) { return ConsumeIntegralInRange<int64_t>(0, most); }
  bool rarely() { return up_to(255) == 255; }
  bool sometimes() { return up_to(15) == 15; }

  template <class Items>
  auto one_of(const Items& items) {
    return *(std::begin(items) + up_to(std::size(items) - 1));
  }

  double any_number() {
    constexpr double kEdges[] = {0,   -0.0,  -1,   0.5,  1e-45,   FLT_MIN,  1e-20,    65504,     0x1p24,
                                 3e9, 1e-38, 1e19, 1e30, FLT_MAX, -FLT_MAX, INFINITY, -INFINITY, NAN};
    const int64_t kind = up_to(3);
    if (kind == 3) return bit_cast<double>(ConsumeIntegral<uint64_t>());
    return kind == 2 ? bit_cast<float>(ConsumeIntegral<uint32_t>()) : one_of(kEdges);
  }

  int64_t size() {
    constexpr int64_t kEdges[] = {-1, 4096, 46341, 1 << 20, INT_MAX - 1, INT_MAX, int64_t{INT_MAX} + 1, INT64_MAX};
    if (rarely()) return one_of(kEdges);
    return sometimes() ? up_to(700) : (up_to(19) + 1) % 20;
  }

  double value_of(const Attribute& attribute) {
    if (rarely()) return any_number();
    if (sometimes()) return attribute.is_float() ? any_number() : attribute.max;
    return clamp(attribute.is_float() ? up_to(255) / 128.0 : up_to(9), attribute.min, attribute.max);
  }
};

}  // namespace roihead
