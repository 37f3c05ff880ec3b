// The op table, and the helpers that its rows are written with. Each row is in its op's folder, in op.cpp.
#pragma once

#include <array>
#include <cfloat>
#include <charconv>

#include "kernels/op.h"

namespace roihead {

// The domain in ONNX, and the namespace in torch and TensorRT.
constexpr const char* kDomain = "roihead";

const std::vector<Op>& op_table();

// The builds of a kernel, in the order of ROIHEAD_KERNELS.
enum class Target { kBaseline, kAvx2, kAvx512, kCuda };

// The best build that this CPU runs, or the one that the environment variable ROIHEAD_CPU_ISA names.
Status choose_target(Device device, Target& target);
const char* target_name(Target target);

#ifdef ROIHEAD_WITH_AVX
#define ROIHEAD_IF_AVX(kernel) kernel
#else
#define ROIHEAD_IF_AVX(kernel) nullptr
#endif

#ifdef ROIHEAD_WITH_CUDA
constexpr bool kWithCuda = true;
#define ROIHEAD_IF_CUDA(kernel) kernel
#else
constexpr bool kWithCuda = false;
#define ROIHEAD_IF_CUDA(kernel) nullptr
#endif

#define ROIHEAD_KERNELS(name)                                                                                         \
  (std::array<decltype(&baseline::name), 4>{baseline::name, ROIHEAD_IF_AVX(avx2::name), ROIHEAD_IF_AVX(avx512::name), \
                                            ROIHEAD_IF_CUDA(cuda::name)})

// Joins a kernel to the function that fills its parameters from a call and checks what shapes cannot say.
template <class Params, class Parse>
auto launcher(Parse parse, std::array<Status (*)(const Params&, Launch&), 4> kernels) {
  return [=](const Call& call, Launch& launch) -> Status {
    Params params{};
    Target target;
    ROIHEAD_TRY(parse(call, params));
    ROIHEAD_TRY(choose_target(launch.device, target));
    return kernels[static_cast<int>(target)](params, launch);
  };
}

// The row of an op that makes a training step's targets.
inline Op for_targets(Op op) {
  op.deployable = false;
  op.constant_outputs = true;
  return op;
}

// A number as JSON and torch's schemas read it.
inline std::string number_text(double value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

// The most rows that an attribute may ask of an output, per image.
constexpr double kMaxKept = 1 << 20;

}  // namespace roihead
