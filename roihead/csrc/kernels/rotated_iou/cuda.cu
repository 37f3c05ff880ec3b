#include "kernels/cuda/launch.cuh"
#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;

// The first boxes and then the second, so that each box's sine and cosine are taken once.
__global__ void __launch_bounds__(kThreads) load_boxes(ROIHEAD_PARAMS RotatedIou p, RotatedBox* boxes) {
  const int64_t i = grid_thread_index(), rows = p.first.size[0];
  if (i < rows + p.second.size[0])
    boxes[i] = RotatedBox::load(i < rows ? p.first : p.second, i < rows ? i : i - rows, p.radians_per_unit);
}

__global__ void __launch_bounds__(kThreads, 2) compare_boxes(ROIHEAD_PARAMS RotatedIou p, RotatedBox* boxes) {
  const int64_t row = grid_thread_index() / p.second.size[0], column = grid_thread_index() % p.second.size[0];
  if (row < p.first.size[0]) *p.iou.at<float>(row, column) = boxes[row].iou(boxes[p.first.size[0] + column]);
}

}  // namespace

Status rotated_iou(const RotatedIou& p, Launch& launch) {
  const int64_t count = p.first.size[0] + p.second.size[0];
  RotatedBox* boxes = launch.workspace.take<RotatedBox>(count);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(count, kThreads), kThreads, load_boxes, p, boxes));
  return launch_kernel(launch, ceil_div(p.iou.elements(), kThreads), kThreads, compare_boxes, p, boxes);
}

}  // namespace roihead::cuda
