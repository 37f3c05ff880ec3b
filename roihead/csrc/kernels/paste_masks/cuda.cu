// Most of the output is zeros, which one memset writes at the memory's full speed. The kernel then visits only the
// boxes.
#include "kernels/cuda/launch.cuh"
#include "kernels/paste_masks/paste_masks.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMask = 16;

// The warps of a mask's blocks take its box's rows in turn, and a warp's lanes go along a row.
template <class T>
__global__ void __launch_bounds__(kThreads) paste_boxes(ROIHEAD_PARAMS PasteMasks p) {
  constexpr int kWarps = kBlocksPerMask * kThreads / kWarp;
  const int64_t box = block_index() / kBlocksPerMask;
  const PasteAxis ys = p.axis(box, 1), xs = p.axis(box, 2);
  for (int64_t y = ys.first + grid_thread_index() / kWarp % kWarps; y <= ys.last; y += kWarps) {
    int top, left;
    float down, across;
    ys.locate(static_cast<int>(y), top, down);
    for (int64_t x = int64_t{xs.first} + thread_index() % kWarp; x <= xs.last; x += kWarp) {
      xs.locate(static_cast<int>(x), left, across);
      *p.pasted.at<T>(box, y, x) =
          p.result<T>(p.blend(p.along_row(box, top, left, across), p.along_row(box, top + 1, left, across), down));
    }
  }
}

template <class T>
Status paste(const PasteMasks& p, const Launch& launch) {
  ROIHEAD_TRY(zero(launch, p.pasted.at<T>(), p.pasted.elements()));
  return launch_kernel(launch, p.pasted.size[0] * kBlocksPerMask, kThreads, paste_boxes<T>, p);
}

}  // namespace

Status paste_masks(const PasteMasks& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return p.pasted.dtype == DType::kBool ? paste<uint8_t>(p, launch) : paste<float>(p, launch);
}

}  // namespace roihead::cuda
