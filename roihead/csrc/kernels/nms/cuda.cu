#include "kernels/cuda/nms.cuh"
#include "kernels/nms/nms.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

struct Rule {
  Nms p;

  template <class... Parts>
  __device__ bool decode(int64_t, Parts&... candidate) const {
    return p.decode(candidate...);
  }
  __device__ float threshold() const { return p.threshold; }
};

__global__ void __launch_bounds__(kThreads) list_keys(ROIHEAD_PARAMS Nms p, ROIHEAD_PARAMS Lists lists) {
  const int64_t i = grid_thread_index();
  if (i == 0) *lists.sizes = p.size();
  if (i < p.size()) lists.keys[i] = p.key(static_cast<int>(i));
}

__global__ void __launch_bounds__(kThreads) write_kept(ROIHEAD_PARAMS Nms p, const Candidate* kept, const int* count) {
  const int64_t i = grid_thread_index();
  if (i == 0) *p.count.at<int32_t>() = *count;
  if (i < p.size()) *p.keep.at<int32_t>(i) = i < *count ? key_index(kept[i].key) : 0;
}

}  // namespace

Status nms(const Nms& p, Launch& launch) {
  const int size = p.size(), blocks = size / kThreads + 1;
  const Suppression s(launch.workspace, Lists(launch.workspace, 1, &size, 1), size, size, p.rotated());
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(launch_kernel(launch, blocks, kThreads, list_keys, p, s.lists));
  ROIHEAD_TRY(p.rotated() ? suppress<true>(launch, Rule{p}, s) : suppress(launch, Rule{p}, s));
  return launch_kernel(launch, blocks, kThreads, write_kept, p, s.kept, s.kept_count);
}

}  // namespace roihead::cuda
