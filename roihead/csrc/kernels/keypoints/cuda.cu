// A block searches one heatmap, and its threads share out the cells.
#include "kernels/cuda/launch.cuh"
#include "kernels/keypoints/keypoints.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;

struct ReduceShared {
  Key partial[kThreads / kWarp];
  float sums[kThreads / kWarp];
};

__global__ void __launch_bounds__(kThreads, 4) find_peaks(ROIHEAD_PARAMS Keypoints p) {
  ReduceShared& shared = shared_memory<ReduceShared>();
  const Heatmap map(p, block_index());
  const int thread = thread_index(), width = map.xs.size;
  auto greatest = [&](Key key) { return block_reduce(key, shared.partial, [](Key a, Key b) { return larger(a, b); }); };
  Key peak = 0;
  float total = 0;
  if (map.has_box()) {
    Key maximum = 0;
    for (int i = thread; i < map.values(); i += kThreads)
      maximum = larger(maximum, map.key_of(map.value(i / width, i % width), i));
    peak = map.first_guess(greatest(maximum));
    for (int i = thread; i < map.cells(); i += kThreads)
      peak = map.search(i / (width + 1) - 1, i % (width + 1) - 1, peak);
    peak = greatest(peak);
  }
  if (p.softmax_score) {
    for (int i = thread; i < map.values(); i += kThreads)
      total += expf(map.value(i / width, i % width) - key_score(peak));
    total = block_reduce(total, shared.sums, [](float a, float b) { return a + b; });
  }
  if (thread == 0) map.write(peak, total);
}

}  // namespace

Status keypoints(const Keypoints& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return launch_kernel<ReduceShared>(launch, p.count(), kThreads, find_peaks, p);
}

}  // namespace roihead::cuda
