// A block sorts a tile in shared memory. Each later launch merges 16 runs into one: a key's place is the count of
// greater keys in them, by binary search. So three launches sort 262,144 keys.
#include <utility>

#include "kernels/cuda/sort.cuh"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 1024;
constexpr int kRuns = 16;

struct TileShared {
  Key keys[kTile];
};

__global__ void __launch_bounds__(kThreads) sort_tiles(ROIHEAD_PARAMS Lists lists, int blocks) {
  Key* tile = shared_memory<TileShared>().keys;
  const int64_t list = block_index() / blocks, size = lists.sizes[list];
  for (int64_t first = block_index() % blocks * kTile; first < size; first += int64_t{blocks} * kTile) {
    Key* keys = lists.keys + lists.offset(list) + first;
    const auto filled = static_cast<int>(smaller<int64_t>(size - first, kTile));
    for (int i = thread_index(); i < kTile; i += kThreads) tile[i] = i < filled ? keys[i] : 0;
    __syncthreads();
    for (int run = 2; run < 2 * filled; run *= 2) {  // bitonic sort
      for (int step = run / 2; step > 0; step /= 2) {
        for (int pair = thread_index(); pair < kTile / 2; pair += kThreads) {
          const int i = 2 * pair - (pair & (step - 1));
          const Key a = tile[i], b = tile[i + step];
          if ((a < b) == !(i & run)) {
            tile[i] = b;
            tile[i + step] = a;
          }
        }
        __syncthreads();
      }
    }
    // A thread reads the places that it fills next, so no barrier is needed.
    for (int i = thread_index(); i < filled; i += kThreads) keys[i] = tile[i];
  }
}

__global__ void __launch_bounds__(kThreads) merge_runs(ROIHEAD_PARAMS Lists lists, int blocks, int64_t run) {
  const int64_t list = block_index() / blocks, size = lists.sizes[list];
  const Key* keys = lists.keys + lists.offset(list);
  for (int64_t i = block_index() % blocks * kThreads + thread_index(); i < size; i += blocks * kThreads) {
    const Key key = keys[i];
    const int64_t first = i & ~(kRuns * run - 1);
    int64_t place = first;
    for (int64_t other = first; other < smaller(first + kRuns * run, size); other += run) {
      place += count_greater(static_cast<int>(smaller(run, size - other)), key, [&](int j) { return keys[other + j]; });
    }
    lists.spare[lists.offset(list) + place] = key;
  }
}

}  // namespace

Status sort(const Launch& launch, Lists& lists) {
  const int sorters = blocks_for(lists.longest, kTile), mergers = blocks_for(lists.longest, kThreads);
  ROIHEAD_TRY(launch_kernel<TileShared>(launch, lists.count * sorters, kThreads, sort_tiles, lists, sorters));
  for (int64_t run = kTile; run < lists.longest; run *= kRuns) {
    ROIHEAD_TRY(launch_kernel(launch, lists.count * mergers, kThreads, merge_runs, lists, mergers, run));
    std::swap(lists.keys, lists.spare);
  }
  return {};
}

}  // namespace roihead::cuda
