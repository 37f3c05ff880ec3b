#include "kernels/detections/hard_nms.cuh"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

// A warp takes one proposal, and appends a key for each class that scores above the threshold.
template <bool Softmax>
__global__ void __launch_bounds__(kThreads) score_rows(ROIHEAD_PARAMS Detections p, ROIHEAD_PARAMS Lists lists) {
  const int64_t slot = grid_thread_index() / kWarp, image = slot / p.rows();
  const int row = static_cast<int>(slot % p.rows()), lane = thread_index() % kWarp;
  if (image >= p.images() || row >= real_rows(p.proposal_count, image, p.rows())) return;

  float peak = -INFINITY, sum = 0;
  if constexpr (Softmax) {
    for (int64_t label = lane; label < p.classes(); label += kWarp)
      peak = larger(peak, p.logits.real(image, row, label));
    peak = warp_reduce(peak, [](float a, float b) { return larger(a, b); });
    for (int64_t label = lane; label < p.classes(); label += kWarp)
      sum += expf(p.logits.real(image, row, label) - peak);
    sum = warp_reduce(sum, [](float a, float b) { return a + b; });
  }

  const float threshold = p.score_threshold.real();
  for (int64_t label = lane; label < p.classes(); label += kWarp) {
    const float given = p.logits.real(image, row, label), score = Softmax ? expf(given - peak) / sum : given;
    if (score > threshold && label != p.background) {
      lists.append(image, make_key(score, row * p.classes() + static_cast<int>(label)));
    }
  }
}

template <class Params>
Status run(const Params& p, Launch& launch) {
  const int room = p.rows() * p.classes();
  const Suppression s(launch.workspace, Lists(launch.workspace, p.images(), &room, 1), room, p.out.limit(),
                      Params::kOriented);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(zero(launch, s.lists.sizes, p.images()));
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(p.images() * p.rows(), kThreads / kWarp), kThreads,
                            score_rows<!Params::kOriented>, p, s.lists));
  return suppress_and_write<Params::kOriented>(launch, p, s);
}

}  // namespace

Status detections(const Detections& p, Launch& launch) { return run(p, launch); }
Status oriented_detections(const OrientedDetections& p, Launch& launch) { return run(p, launch); }

}  // namespace roihead::cuda
