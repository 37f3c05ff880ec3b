// A thread takes one box through all its image's objects.
#include "kernels/cuda/launch.cuh"
#include "kernels/match_boxes/match_boxes.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

struct Upright {
  Box box;

  __device__ Upright(const Tensor& boxes, int64_t image, int64_t row) : box(load_box(boxes, image, row)) {}
  __device__ bool finite() const { return box.finite(); }
  __device__ float iou(const MatchBoxes& p, const Upright& object) const {
    return p.iou(object.box, box.x1, box.y1, box.x2, box.y2);
  }
};

struct Rotated {
  RotatedBox box;

  __device__ Rotated(const Tensor& boxes, int64_t image, int64_t row)
      : box(Oriented::load(boxes, image, row).exact()) {}
  __device__ bool finite() const { return box.hull().finite(); }
  __device__ float iou(const MatchBoxes&, const Rotated& object) const {
    return object.finite() ? object.box.iou(box) : 0;
  }
};

template <class Shape>
struct OwnBox {
  int64_t image, row;
  Shape shape;
  bool usable;

  __device__ OwnBox(const MatchBoxes& p, int blocks_per_image)
      : image(block_index() / blocks_per_image),
        row(block_index() % blocks_per_image * kThreads + thread_index()),
        shape(p.boxes, image, smaller(row, p.rows() - 1)),
        usable(row < p.rows() && shape.finite()) {}

  __device__ float iou(const MatchBoxes& p, const Shape* objects, int object) const {
    return shape.iou(p, objects[image * p.most_objects() + object]);
  }
};

// So that each object's sine and cosine are taken once.
template <class Shape>
__global__ void __launch_bounds__(kThreads) load_objects(ROIHEAD_PARAMS MatchBoxes p, Shape* objects) {
  const int64_t i = grid_thread_index();
  if (i < p.images() * p.most_objects()) objects[i] = Shape(p.gt_boxes, i / p.most_objects(), i % p.most_objects());
}

// `highest` is [B, G]. Floats that are not negative order as their bits do, so an integer atomic serves.
template <class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    find_highest(ROIHEAD_PARAMS MatchBoxes p, int blocks_per_image, const Shape* objects, int* highest) {
  const OwnBox<Shape> own(p, blocks_per_image);
  for (int g = 0, count = p.objects(own.image); g < count; ++g) {
    const float iou = own.usable ? larger(0.f, own.iou(p, objects, g)) : 0;
    if (!__ballot_sync(kAllLanes, iou > 0)) continue;
    const float most = warp_reduce(iou, [](float a, float b) { return larger(a, b); });
    if (thread_index() % kWarp == 0) atomicMax(&highest[own.image * p.most_objects() + g], bit_cast<int>(most));
  }
}

template <class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    match_rows(ROIHEAD_PARAMS MatchBoxes p, int blocks_per_image, const Shape* objects, int* highest) {
  const OwnBox<Shape> own(p, blocks_per_image);
  if (own.row >= p.rows()) return;
  float best = -1;
  int object = 0;
  bool is_best = false;
  for (int g = 0, count = p.objects(own.image); g < count; ++g) {
    const float iou = own.iou(p, objects, g);
    if (iou > best) best = iou, object = g;
    is_best |= p.keep_best && iou == bit_cast<float>(highest[own.image * p.most_objects() + g]);
  }
  *p.match.at<int32_t>(own.image, own.row) = p.verdict(own.usable, best, object, is_best);
}

template <class Shape>
Status run(const MatchBoxes& p, Launch& launch) {
  Shape* objects = launch.workspace.take<Shape>(p.images() * p.most_objects());
  int* highest = launch.workspace.take<int>(p.images() * p.most_objects());
  if (launch.workspace.sizing()) return {};
  const auto blocks_per_image = static_cast<int>(ceil_div(p.rows(), kThreads));
  const int64_t blocks = p.images() * blocks_per_image;
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(p.images() * p.most_objects(), kThreads), kThreads, load_objects<Shape>, p,
                            objects));
  if (p.keep_best) {
    ROIHEAD_TRY(zero(launch, highest, p.images() * p.most_objects()));
    ROIHEAD_TRY(launch_kernel(launch, blocks, kThreads, find_highest<Shape>, p, blocks_per_image, objects, highest));
  }
  return launch_kernel(launch, blocks, kThreads, match_rows<Shape>, p, blocks_per_image, objects, highest);
}

}  // namespace

Status match_boxes(const MatchBoxes& p, Launch& launch) { return run<Upright>(p, launch); }
Status match_oriented(const MatchBoxes& p, Launch& launch) { return run<Rotated>(p, launch); }

}  // namespace roihead::cuda
