// The last steps of the ops that give detections: hard NMS of each image's list, and writing the survivors.
#pragma once

#include "kernels/cuda/nms.cuh"
#include "kernels/detections/detections.h"

namespace roihead::cuda {

template <class Params>
struct DetectionRule {
  Params p;

  __device__ bool decode(int64_t image, Candidate& candidate) const { return p.decode(image, candidate); }
  __device__ float threshold() const { return p.iou_threshold.real(); }
  __device__ bool confirm(const Candidate&, const Candidate&) const { return true; }
};

// A block writes an image's slots.
template <class Params>
__global__ void __launch_bounds__(kNmsThreads)
    write_kept(ROIHEAD_PARAMS Params p, const Candidate* all_kept, const int* counts) {
  const int64_t image = block_index();
  const Candidate* kept = all_kept + image * p.out.limit();
  for (int rank = thread_index(); rank < counts[image]; rank += kNmsThreads) {
    p.out.write(image, rank, kept[rank].box, kept[rank].key);
  }
  p.out.finish(image, counts[image], thread_index(), kNmsThreads);
}

template <class Params>
Status suppress_and_write(const Launch& launch, const Params& p, const Suppression& s) {
  ROIHEAD_TRY(suppress(launch, DetectionRule<Params>{p}, s));
  return launch_kernel(launch, p.images(), kNmsThreads, write_kept<Params>, p, s.kept, s.kept_count);
}

}  // namespace roihead::cuda
