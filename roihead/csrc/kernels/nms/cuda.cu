#include "kernels/cuda/nms.cuh"
#include "kernels/nms/nms.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

template <bool Rotated>
struct Rule {
  Nms p;
  RotatedBox* turned;

  __device__ bool decode(int64_t, Candidate& candidate) const { return p.decode(turned, candidate); }
  __device__ float threshold() const { return p.upright_threshold(); }
  __device__ bool confirm(const Candidate& better, const Candidate& worse) const {
    return !Rotated || p.confirm(turned, key_index(better.key), key_index(worse.key));
  }
};

__global__ void __launch_bounds__(kThreads)
    list_keys(ROIHEAD_PARAMS Nms p, ROIHEAD_PARAMS Lists lists, RotatedBox* turned) {
  const int64_t i = grid_thread_index();
  if (i == 0) *lists.sizes = p.size();
  if (i >= p.size()) return;
  lists.keys[i] = p.key(static_cast<int>(i));
  if (p.rotated()) turned[i] = RotatedBox::load(p.boxes, i, p.radians_per_unit);
}

__global__ void __launch_bounds__(kThreads) write_kept(ROIHEAD_PARAMS Nms p, const Candidate* kept, const int* count) {
  const int64_t i = grid_thread_index();
  if (i == 0) *p.count.at<int32_t>() = *count;
  if (i < p.size()) *p.keep.at<int32_t>(i) = i < *count ? key_index(kept[i].key) : 0;
}

}  // namespace

Status nms(const Nms& p, Launch& launch) {
  const int size = p.size(), blocks = size / kThreads + 1;
  const Suppression s(launch.workspace, Lists(launch.workspace, 1, &size, 1), size, size);
  RotatedBox* turned = launch.workspace.take<RotatedBox>(p.rotated() ? size : 0);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(launch_kernel(launch, blocks, kThreads, list_keys, p, s.lists, turned));
  ROIHEAD_TRY(p.rotated() ? suppress(launch, Rule<true>{p, turned}, s) : suppress(launch, Rule<false>{p, turned}, s));
  return launch_kernel(launch, blocks, kThreads, write_kept, p, s.kept, s.kept_count);
}

}  // namespace roihead::cuda
