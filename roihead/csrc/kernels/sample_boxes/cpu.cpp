// One pass keeps a short list of each kind. Its bar soon rises so high that whole vectors of boxes fall below it.
#include <algorithm>

#include "kernels/cpu/simd.h"
#include "kernels/sample_boxes/sample_boxes.h"

namespace roihead::ROIHEAD_ISA {
namespace {

constexpr int kWidth = kLanes<float>;

// The `wanted` greatest keys that it was offered. It needs room for twice as many, and one.
struct ShortList {
  Key* keys;
  int64_t wanted, count = 0;
  Key bar = 0;

  void offer(Key key) {
    if (key < bar) return;
    keys[count++] = key;
    if (count <= 2 * wanted) return;
    std::nth_element(keys, keys + wanted, keys + count, std::greater<>());
    bar = keys[count = wanted];
  }

  float least_priority() const { return key_score(bar); }  // NaN until there is a bar, and nothing is below that
};

}  // namespace

Status sample_boxes(const SampleBoxes& p, Launch& launch) {
  const int64_t room = 2 * int64_t{p.slots()} + 1;
  Key* all_keys = launch.workspace.take<Key>(p.images() * 2 * room);
  if (launch.workspace.sizing()) return {};
  const bool is_dense = p.match.dtype == DType::kInt32 && p.priority.dtype == DType::kFloat32 &&
                        p.match.stride[1] == 1 && p.priority.stride[1] == 1;

  launch.threads.for_each(p.images(), [&](int64_t image, int) {
    ShortList lists[] = {{all_keys + 2 * image * room, smaller(p.most_foreground, p.slots())},
                         {all_keys + (2 * image + 1) * room, p.slots()}};
    auto& [foreground, background] = lists;
    for (int64_t first = 0; first < p.boxes(); first += kWidth) {
      const auto end = static_cast<int>(smaller<int64_t>(first + kWidth, p.boxes()));
      if (is_dense && end == first + kWidth) {
        const Ints match = load(p.match.at<int32_t>(image, first));
        const Floats bar = match >= 0 ? splat(foreground.least_priority()) : splat(background.least_priority());
        if (!any((match >= MatchBoxes::kBackground) & ~(load(p.priority.at<float>(image, first)) < bar))) continue;
      }
      for (auto row = static_cast<int>(first); row < end; ++row) {
        if (const auto kind = p.kind(image, row); kind != SampleBoxes::kNeither) lists[kind].offer(p.key(image, row));
      }
    }
    for (ShortList& list : lists) std::sort(list.keys, list.keys + list.count, std::greater<>());
    for (int slot = 0; slot < p.slots(); ++slot) {
      p.write(image, slot, foreground.keys, foreground.count, background.keys, background.count);
    }
  });
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
