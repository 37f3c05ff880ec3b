#include "kernels/cuda/nms.cuh"
#include "kernels/nms/nms.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRotatedChunk = 256;  // a smaller block leaves each thread the registers for an overlap in double

struct Scratch {
  Key* keys;
  Candidate* kept;
  RotatedBox* turned;
};

__global__ void __launch_bounds__(kThreads) prepare(ROIHEAD_PARAMS Nms p, Scratch scratch) {
  const int64_t i = grid_thread_index();
  if (i >= p.size()) return;
  scratch.keys[i] = p.key(static_cast<int>(i));
  if (p.rotated()) scratch.turned[i] = RotatedBox::load(p.boxes, i, p.radians_per_unit);
}

template <int Chunk, bool Rotated>
__global__ void __launch_bounds__(Chunk, 1) keep_best(ROIHEAD_PARAMS Nms p, Scratch scratch) {
  const int count = suppress<Chunk>(
      scratch.keys, p.size(), INT_MAX, p.upright_threshold(), p.size(), scratch.kept,
      [&](Candidate& candidate) { return p.decode(scratch.turned, candidate); },
      [&](int a, int b) { return !Rotated || p.confirm(scratch.turned, a, b); });
  for (int64_t rank = thread_index(); rank < p.size(); rank += Chunk) {
    *p.keep.at<int32_t>(rank) = rank < count ? key_index(scratch.kept[rank].key) : 0;
  }
  if (thread_index() == 0) *p.count.at<int32_t>() = count;
}

}  // namespace

Status nms(const Nms& p, Launch& launch) {
  const Scratch scratch{launch.workspace.take<Key>(p.size()), launch.workspace.take<Candidate>(p.size()),
                        launch.workspace.take<RotatedBox>(p.rotated() ? p.size() : 0)};
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(p.size(), kThreads), kThreads, prepare, p, scratch));
  if (p.rotated())
    return launch_kernel<NmsShared>(launch, 1, kRotatedChunk, keep_best<kRotatedChunk, true>, p, scratch);
  return launch_kernel<NmsShared>(launch, 1, kChunk, keep_best<kChunk, false>, p, scratch);
}

}  // namespace roihead::cuda
