// One launch plans the taps of both axes. In the other, a thread makes one pixel of up to four channels.
#include "kernels/cuda/launch.cuh"
#include "kernels/resize_frames/resize_frames.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kGroup = 4;

__global__ void __launch_bounds__(kThreads) plan_axes(ROIHEAD_PARAMS ResizeFrames p) {
  const int64_t i = grid_thread_index();
  if (i < p.ys.size) p.ys.plan(p.filter, static_cast<int>(i), false);
  if (i < p.xs.size) p.xs.plan(p.filter, static_cast<int>(i), true);
  if (i < p.frames.size[0]) p.write_size(i);
}

template <class Value, bool HasBytes>
__device__ Value read(const ResizeFrames& p, int64_t image, int y, int x, int channel) {
  if constexpr (HasBytes) {
    return *p.frames.at<uint8_t>(image, y, x, channel);
  } else {
    const float value = p.frames.dtype == DType::kUInt8    ? *p.frames.at<uint8_t>(image, y, x, channel)
                        : p.frames.dtype == DType::kUInt16 ? *p.frames.at<uint16_t>(image, y, x, channel)
                                                           : p.frames.real(image, y, x, channel);
    return std::is_same_v<Value, float> ? value : p.to_byte(value);
  }
}

// The grid is by image, group of channels, row and stretch of a row.
template <Filter F, bool HasBytes>
__global__ void __launch_bounds__(kThreads)
    resize_pixels(ROIHEAD_PARAMS ResizeFrames p, unsigned stretches, unsigned groups) {
  using Math = Arithmetic<F>;
  using Value = typename Math::Value;
  const auto height = static_cast<unsigned>(p.images.size[2]);
  const unsigned row = blockIdx.x / stretches, image = row / height / groups;
  const int x = static_cast<int>(blockIdx.x % stretches * kThreads + threadIdx.x), y = static_cast<int>(row % height);
  const int first = static_cast<int>(row / height % groups * kGroup), count = smaller(kGroup, p.channels() - first);
  if (x >= p.images.size[3]) return;
  Value down[kGroup] = {};
  for (int i = 0; y < p.ys.size && x < p.xs.size && i < p.ys.taps; ++i) {
    Value across[kGroup] = {};
    for (int j = 0; j < p.xs.taps; ++j) {
      ROIHEAD_UNROLL
      for (int c = 0; c < kGroup; ++c) {
        if (c < count)
          across[c] += read<Value, HasBytes>(p, image, p.ys.index(y, i), p.xs.index(x, j), first + c) *
                       *p.xs.weight<Value>(j, x);
      }
    }
    ROIHEAD_UNROLL
    for (int c = 0; c < kGroup; ++c)
      down[c] += Math::term_down(Math::finish_across(across[c]), *p.ys.weight<Value>(i, y));
  }
  ROIHEAD_UNROLL
  for (int c = 0; c < kGroup; ++c) {
    if (c < count)
      *p.images.at<float>(image, p.plane_of(first + c), y, x) =
          static_cast<float>(Math::finish_down(down[c])) / p.divisor();
  }
}

}  // namespace

Status resize_frames(const ResizeFrames& given, Launch& launch) {
  ResizeFrames p = given;
  p.ys.take(launch.workspace, p.longest);
  p.xs.take(launch.workspace, p.longest);
  if (launch.workspace.sizing()) return {};
  const int64_t planners = larger<int64_t>(larger(p.ys.size, p.xs.size), p.frames.size[0]);
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(planners, kThreads), kThreads, plan_axes, p));
  const int64_t stretches = ceil_div(p.images.size[3], kThreads), groups = ceil_div(p.channels(), kGroup);
  const auto kernel = with_filter(p.filter, [&](auto filter) {
    return p.has_bytes() ? resize_pixels<decltype(filter)::value, true> : resize_pixels<decltype(filter)::value, false>;
  });
  return launch_kernel(launch, p.frames.size[0] * groups * p.images.size[2] * stretches, kThreads, kernel, p,
                       static_cast<unsigned>(stretches), static_cast<unsigned>(groups));
}

}  // namespace roihead::cuda
