#include "kernels/cuda/nms.cuh"
#include "kernels/detections/detections.h"

namespace roihead::cuda {
namespace {

constexpr int kScoreThreads = 256;

struct Scratch {
  Key* keys;        // [B, R * classes]
  int* found;       // [B]
  Candidate* kept;  // [B, D]
};

// A warp takes one proposal's softmax, and appends a key for each class above the threshold.
__global__ void __launch_bounds__(kScoreThreads) score_rows(ROIHEAD_PARAMS Detections p, Scratch scratch) {
  const int64_t slot = grid_thread_index() / kWarp, image = slot / p.rows();
  const int row = static_cast<int>(slot % p.rows()), lane = thread_index() % kWarp;
  if (image >= p.images() || row >= real_rows(p.proposal_count, image, p.rows())) return;

  float peak = -INFINITY, sum = 0;
  for (int64_t label = lane; label < p.classes(); label += kWarp) peak = larger(peak, p.logits.real(image, row, label));
  peak = warp_reduce(peak, [](float a, float b) { return larger(a, b); });
  for (int64_t label = lane; label < p.classes(); label += kWarp) sum += expf(p.logits.real(image, row, label) - peak);
  sum = warp_reduce(sum, [](float a, float b) { return a + b; });

  const float threshold = p.score_threshold.real();
  Key* keys = scratch.keys + image * p.rows() * p.classes();
  for (int64_t label = lane; label < p.classes(); label += kWarp) {
    const float score = expf(p.logits.real(image, row, label) - peak) / sum;
    if (score > threshold && label != p.background) {
      keys[atomicAdd(&scratch.found[image], 1)] = make_key(score, row * p.classes() + static_cast<int>(label));
    }
  }
}

__global__ void __launch_bounds__(kChunk) select_detections(ROIHEAD_PARAMS Detections p, Scratch scratch) {
  const int64_t image = block_index();
  Candidate* kept = scratch.kept + image * p.limit();
  const int count =
      suppress(scratch.keys + image * p.rows() * p.classes(), scratch.found[image], INT_MAX, p.iou_threshold.real(),
               p.limit(), kept, [&](Candidate& candidate) { return p.decode(image, candidate); });
  for (int rank = thread_index(); rank < p.limit(); rank += kChunk) {
    if (rank < count) {
      p.write(image, rank, kept[rank].box, kept[rank].key);
    } else {
      p.write_padding(image, rank);
    }
  }
  if (thread_index() == 0) *p.count.at<int32_t>(image) = count;
}

}  // namespace

Status detections(const Detections& p, Launch& launch) {
  const Scratch scratch{launch.workspace.take<Key>(p.images() * p.rows() * p.classes()),
                        launch.workspace.take<int>(p.images()),
                        launch.workspace.take<Candidate>(p.images() * p.limit())};
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(zero(launch, scratch.found, p.images()));
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(p.images() * p.rows(), kScoreThreads / kWarp), kScoreThreads, score_rows,
                            p, scratch));
  return launch_kernel<NmsShared>(launch, p.images(), kChunk, select_detections, p, scratch);
}

}  // namespace roihead::cuda
