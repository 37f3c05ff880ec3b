// NMS of one long list, spread over the whole GPU with no sync. The sorted boxes go a chunk at a time: a warp for each
// box finds its overlaps, and then one block settles the chunk. So the matrix of overlaps has a fixed size.
#include "kernels/cuda/launch.cuh"
#include "kernels/nms/nms.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kChunk = kThreads * kWarp;  // in `settle`, a thread for each word of a row

struct Scratch {
  Key* keys;
  Candidate *sorted, *kept;  // one that `decode` dropped has a key of 0
  RotatedBox* turned;
  // A row of bits for each box of the chunk. Its own says that no earlier chunk suppresses it, and the later ones are
  // those that it would suppress. Without its own bit, the row's later words are never written or read.
  unsigned* overlaps;
};

struct Chunk {
  int first, size;

  __device__ int words() const { return (size + kWarp - 1) / kWarp; }
};

__global__ void __launch_bounds__(kThreads) prepare(ROIHEAD_PARAMS Nms p, Scratch scratch) {
  const int64_t i = grid_thread_index();
  if (i == 0) *p.count.at<int32_t>() = 0;
  if (i >= p.size()) return;
  *p.keep.at<int32_t>(i) = 0;
  scratch.keys[i] = p.key(static_cast<int>(i));
  if (p.rotated()) scratch.turned[i] = RotatedBox::load(p.boxes, i, p.radians_per_unit);
}

// A box's place is the count of greater keys. That takes quadratic time, but one launch and no memory.
__global__ void __launch_bounds__(kThreads) sort_boxes(ROIHEAD_PARAMS Nms p, Scratch scratch) {
  const int64_t box = grid_thread_index() / kWarp;
  if (box >= p.size()) return;
  Candidate mine{{}, scratch.keys[box], 0};
  int greater = 0;
  for (int64_t other = thread_index() % kWarp; other < p.size(); other += kWarp)
    greater += scratch.keys[other] > mine.key;
  greater = warp_reduce(greater, [](int a, int b) { return a + b; });
  if (thread_index() % kWarp > 0) return;
  if (!p.decode(scratch.turned, mine)) mine.key = 0;
  scratch.sorted[greater] = mine;
}

template <bool Rotated>
__global__ void __launch_bounds__(kThreads, 1) find_overlaps(ROIHEAD_PARAMS Nms p, Scratch scratch, Chunk chunk) {
  const int row = static_cast<int>(grid_thread_index() / kWarp), lane = thread_index() % kWarp;
  if (row >= chunk.size) return;
  auto suppresses = [&](const Candidate& better, const Candidate& worse) {
    return worse.key && better.group == worse.group && overlap(better.box, worse.box) > p.upright_threshold() &&
           (!Rotated || p.confirm(scratch.turned, key_index(better.key), key_index(worse.key)));
  };
  const Candidate* candidates = scratch.sorted + chunk.first;
  const Candidate mine = candidates[row];
  bool lost = !mine.key;
  for (int64_t i = lane, kept = *p.count.at<int32_t>(); i < kept && !lost; i += kWarp)
    lost = suppresses(scratch.kept[i], mine);
  const bool alive = !__ballot_sync(kAllLanes, lost);
  for (int word = row / kWarp; word < (alive ? chunk.words() : row / kWarp + 1); ++word) {
    const int other = word * kWarp + lane;
    const bool is_victim = alive && other > row && other < chunk.size && suppresses(mine, candidates[other]);
    const unsigned bits = __ballot_sync(kAllLanes, is_victim || (alive && other == row));
    if (lane == 0) scratch.overlaps[row * chunk.words() + word] = bits;
  }
}

struct SettleShared {
  unsigned suppressed[kThreads];
};

// Takes 32 boxes a step. Every warp works out their survivors, and each thread adds those rows to its own word.
__global__ void __launch_bounds__(kThreads) settle(ROIHEAD_PARAMS Nms p, Scratch scratch, Chunk chunk) {
  SettleShared& shared = shared_memory<SettleShared>();
  const int thread = thread_index(), lane = thread % kWarp, words = chunk.words();
  int rank = *p.count.at<int32_t>();
  unsigned suppressed = 0;
  for (int word = 0; word < words; ++word) {
    const unsigned* rows = scratch.overlaps + word * kWarp * words;
    const unsigned own_row = word * kWarp + lane < chunk.size ? rows[lane * words + word] : 0;
    if (thread == word) shared.suppressed[word] = suppressed;
    __syncthreads();
    unsigned live = __ballot_sync(kAllLanes, own_row >> lane & 1) & ~shared.suppressed[word];
    for (int other = 0; other < kWarp; ++other) {
      const unsigned victims = __shfl_sync(kAllLanes, own_row, other) & ~(1u << other);
      if (live >> other & 1) live &= ~victims;
    }
    if (thread < kWarp && live >> lane & 1) {
      const int place = rank + __popc(live & ((1u << lane) - 1));
      const Candidate survivor = scratch.kept[place] = scratch.sorted[chunk.first + word * kWarp + lane];
      *p.keep.at<int32_t>(place) = key_index(survivor.key);
    }
    rank += __popc(live);
    const unsigned wanted = thread > word && thread < words ? live : 0;
    ROIHEAD_UNROLL
    for (int other = 0; other < kWarp; ++other) suppressed |= wanted >> other & 1 ? rows[other * words + thread] : 0;
  }
  if (thread == 0) *p.count.at<int32_t>() = rank;
}

}  // namespace

Status nms(const Nms& p, Launch& launch) {
  Workspace& workspace = launch.workspace;
  const int64_t longest = smaller(p.size(), kChunk);
  const Scratch scratch{workspace.take<Key>(p.size()), workspace.take<Candidate>(p.size()),
                        workspace.take<Candidate>(p.size()), workspace.take<RotatedBox>(p.rotated() ? p.size() : 0),
                        workspace.take<unsigned>(longest * ceil_div(longest, kWarp))};
  if (workspace.sizing()) return {};
  constexpr int kWarps = kThreads / kWarp;
  ROIHEAD_TRY(launch_kernel(launch, p.size() / kThreads + 1, kThreads, prepare, p, scratch));
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(p.size(), kWarps), kThreads, sort_boxes, p, scratch));
  for (int64_t first = 0; first < p.size(); first += kChunk) {
    const Chunk chunk{static_cast<int>(first), static_cast<int>(smaller<int64_t>(p.size() - first, kChunk))};
    ROIHEAD_TRY(launch_kernel(launch, ceil_div(chunk.size, kWarps), kThreads,
                              p.rotated() ? find_overlaps<true> : find_overlaps<false>, p, scratch, chunk));
    ROIHEAD_TRY(launch_kernel<SettleShared>(launch, 1, kThreads, settle, p, scratch, chunk));
  }
  return {};
}

}  // namespace roihead::cuda
