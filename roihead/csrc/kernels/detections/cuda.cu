#include "kernels/cuda/nms.cuh"
#include "kernels/detections/detections.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

struct Rule {
  Detections p;

  __device__ bool decode(int64_t image, Candidate& candidate) const { return p.decode(image, candidate); }
  __device__ float threshold() const { return p.iou_threshold.real(); }
  __device__ bool confirm(const Candidate&, const Candidate&) const { return true; }
};

// A warp takes one proposal's softmax, and appends a key for each class above the threshold.
__global__ void __launch_bounds__(kThreads) score_rows(ROIHEAD_PARAMS Detections p, ROIHEAD_PARAMS Lists lists) {
  const int64_t slot = grid_thread_index() / kWarp, image = slot / p.rows();
  const int row = static_cast<int>(slot % p.rows()), lane = thread_index() % kWarp;
  if (image >= p.images() || row >= real_rows(p.proposal_count, image, p.rows())) return;

  float peak = -INFINITY, sum = 0;
  for (int64_t label = lane; label < p.classes(); label += kWarp) peak = larger(peak, p.logits.real(image, row, label));
  peak = warp_reduce(peak, [](float a, float b) { return larger(a, b); });
  for (int64_t label = lane; label < p.classes(); label += kWarp) sum += expf(p.logits.real(image, row, label) - peak);
  sum = warp_reduce(sum, [](float a, float b) { return a + b; });

  const float threshold = p.score_threshold.real();
  for (int64_t label = lane; label < p.classes(); label += kWarp) {
    const float score = expf(p.logits.real(image, row, label) - peak) / sum;
    if (score > threshold && label != p.background) {
      lists.append(image, make_key(score, row * p.classes() + static_cast<int>(label)));
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    write_kept(ROIHEAD_PARAMS Detections p, const Candidate* kept, const int* counts) {
  const int64_t slot = grid_thread_index(), image = slot / p.limit();
  const int rank = static_cast<int>(slot % p.limit());
  if (image >= p.images()) return;
  if (rank == 0) *p.count.at<int32_t>(image) = counts[image];
  if (rank < counts[image]) {
    p.write(image, rank, kept[slot].box, kept[slot].key);
  } else {
    p.write_padding(image, rank);
  }
}

}  // namespace

Status detections(const Detections& p, Launch& launch) {
  const int room = p.rows() * p.classes();
  const Suppression s(launch.workspace, Lists(launch.workspace, p.images(), &room, 1), room, p.limit());
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(zero(launch, s.lists.sizes, p.images()));
  ROIHEAD_TRY(
      launch_kernel(launch, ceil_div(p.images() * p.rows(), kThreads / kWarp), kThreads, score_rows, p, s.lists));
  ROIHEAD_TRY(suppress(launch, Rule{p}, s));
  return launch_kernel(launch, ceil_div(p.images() * p.limit(), kThreads), kThreads, write_kept, p, s.kept,
                       s.kept_count);
}

}  // namespace roihead::cuda
