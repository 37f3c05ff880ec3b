// The last steps of the ops that give detections: hard NMS of each image's list, and writing the survivors.
#pragma once

#include "kernels/cuda/nms.cuh"
#include "kernels/detections/detections.h"

namespace roihead::cuda {

template <class Params>
struct DetectionRule {
  Params p;

  template <class... Parts>
  __device__ bool decode(int64_t image, Parts&... candidate) const {
    return p.decode(image, candidate...);
  }
  __device__ float threshold() const { return p.iou_threshold.real(); }
};

// A block writes an image's slots.
template <class Params>
__global__ void __launch_bounds__(kNmsThreads)
    write_kept(ROIHEAD_PARAMS Params p, const Candidate* all_kept, const int* counts) {
  const int64_t image = block_index();
  const Candidate* kept = all_kept + image * p.out.limit();
  for (int rank = thread_index(); rank < counts[image]; rank += kNmsThreads) {
    p.write(image, rank, kept[rank]);
  }
  p.out.finish(image, counts[image], thread_index(), kNmsThreads);
}

template <bool Rotated = false, class Params>
Status suppress_and_write(const Launch& launch, const Params& p, const Suppression& s) {
  ROIHEAD_TRY(suppress<Rotated>(launch, DetectionRule<Params>{p}, s));
  return launch_kernel(launch, p.images(), kNmsThreads, write_kept<Params>, p, s.kept, s.kept_count);
}

}  // namespace roihead::cuda
