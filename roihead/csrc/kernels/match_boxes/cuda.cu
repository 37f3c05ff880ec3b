// A thread takes one box through all its image's objects.
#include "kernels/cuda/launch.cuh"
#include "kernels/match_boxes/match_boxes.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

struct OwnBox {
  int64_t image, row;
  Box box;
  bool usable;

  __device__ OwnBox(const MatchBoxes& p, int blocks_per_image)
      : image(block_index() / blocks_per_image),
        row(block_index() % blocks_per_image * kThreads + thread_index()),
        box(load_box(p.boxes, image, smaller(row, p.rows() - 1))),
        usable(row < p.rows() && box.finite()) {}

  __device__ float iou(const MatchBoxes& p, int object) const {
    return p.iou(load_box(p.gt_boxes, image, object), box.x1, box.y1, box.x2, box.y2);
  }
};

// `highest` is [B, G]. Floats that are not negative order as their bits do, so an integer atomic serves.
__global__ void __launch_bounds__(kThreads)
    find_highest(ROIHEAD_PARAMS MatchBoxes p, int blocks_per_image, int* highest) {
  const OwnBox own(p, blocks_per_image);
  for (int g = 0, count = p.objects(own.image); g < count; ++g) {
    const float iou = own.usable ? larger(0.f, own.iou(p, g)) : 0;
    if (!__ballot_sync(kAllLanes, iou > 0)) continue;
    const float most = warp_reduce(iou, [](float a, float b) { return larger(a, b); });
    if (thread_index() % kWarp == 0) atomicMax(&highest[own.image * p.most_objects() + g], bit_cast<int>(most));
  }
}

__global__ void __launch_bounds__(kThreads)
    match_rows(ROIHEAD_PARAMS MatchBoxes p, int blocks_per_image, int* highest) {
  const OwnBox own(p, blocks_per_image);
  if (own.row >= p.rows()) return;
  float best = -1;
  int object = 0;
  bool is_best = false;
  for (int g = 0, count = p.objects(own.image); g < count; ++g) {
    const float iou = own.iou(p, g);
    if (iou > best) best = iou, object = g;
    is_best |= p.keep_best && iou == bit_cast<float>(highest[own.image * p.most_objects() + g]);
  }
  *p.match.at<int32_t>(own.image, own.row) = p.verdict(own.usable, best, object, is_best);
}

}  // namespace

Status match_boxes(const MatchBoxes& p, Launch& launch) {
  int* highest = launch.workspace.take<int>(p.images() * p.most_objects());
  if (launch.workspace.sizing()) return {};
  const auto blocks_per_image = static_cast<int>(ceil_div(p.rows(), kThreads));
  const int64_t blocks = p.images() * blocks_per_image;
  if (p.keep_best) {
    ROIHEAD_TRY(zero(launch, highest, p.images() * p.most_objects()));
    ROIHEAD_TRY(launch_kernel(launch, blocks, kThreads, find_highest, p, blocks_per_image, highest));
  }
  return launch_kernel(launch, blocks, kThreads, match_rows, p, blocks_per_image, highest);
}

}  // namespace roihead::cuda
