// Greedy NMS of lists of keys up to a limit, spread over the whole GPU with no sync. The sorted boxes go a chunk at a
// time: a warp for each box finds its overlaps, and then a block for each list settles the chunk, which takes only
// operations on bits. So the matrix of overlaps has a fixed size.
//
// An op gives a rule with two methods:
//   bool decode(list, candidate)     fills in the box and the group from the key, or returns false to drop it.
//                                    For rotated boxes it has a third argument, and fills that in place of the box
//   float threshold()                on the IoU
#pragma once

#include "kernels/cuda/sort.cuh"
#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead::cuda {

constexpr int kNmsThreads = 256;
constexpr int kNmsWarps = kNmsThreads / kWarp;
constexpr int kChunk = 4096;  // at most 32 boxes for each thread, which holds one word of a row in `settle`

struct Suppression {
  Lists lists;        // to be filled
  int top, limit;     // for each list: how many of its greatest keys take part, and how many may survive
  Candidate* sorted;  // [lists, top]. One that `decode` dropped has a key of 0
  Candidate* kept;    // [lists, limit]: the result, in order
  int* kept_count;    // [lists]
  int matrix_words;
  // For each list, a row of bits for each box of the chunk. Its own says that no earlier chunk suppresses it, and the
  // later ones are those that it would suppress. Without its own bit, the row's later words are never written or read.
  unsigned* overlaps;
  RotatedBox* rotated;  // [lists, top], if the boxes are

  Suppression(Workspace& workspace, const Lists& lists, int top_keys, int limit, bool is_rotated = false)
      : lists(lists),
        top(smaller(top_keys, lists.longest)),
        limit(limit),
        sorted(workspace.take<Candidate>(lists.count * top)),
        kept(workspace.take<Candidate>(lists.count * limit)),
        kept_count(workspace.take<int>(lists.count)),
        matrix_words(smaller(top, kChunk) * static_cast<int>(ceil_div(smaller(top, kChunk), kWarp))),
        overlaps(workspace.take<unsigned>(lists.count * matrix_words)),
        rotated(workspace.take<RotatedBox>(is_rotated ? lists.count * top : 0)) {}
};

struct Chunk {
  const Candidate* boxes;
  Candidate* kept;
  unsigned* overlaps;
  int64_t first_place;
  int size, words;

  __device__ Chunk(const Suppression& s, int64_t list, int64_t first)
      : boxes(s.sorted + list * s.top + smaller<int64_t>(first, s.top)),
        kept(s.kept + list * s.limit),
        overlaps(s.overlaps + list * s.matrix_words),
        first_place(list * s.top),
        size(static_cast<int>(clamp<int64_t>(smaller(s.lists.sizes[list], s.top) - first, 0, kChunk))),
        words((size + kWarp - 1) / kWarp) {}

  // One warp fills one row, given the `rank` survivors of earlier chunks.
  // Rotated boxes go through as the upright ones around them, and where those touch at all, their own overlap decides.
  template <bool Rotated>
  __device__ void find_overlaps(float threshold, const RotatedBox* rotated, int row, int rank) const {
    const int lane = thread_index() % kWarp;
    const float least = Rotated ? smaller(threshold, 0.f) : threshold;
    const auto suppresses = [&](const Candidate& better, const Candidate& worse) {
      return worse.key && better.group == worse.group && overlap(better.box, worse.box) > least &&
             (!Rotated || rotated[first_place + better.place].exceeds(rotated[first_place + worse.place], threshold));
    };
    const Candidate mine = boxes[row];
    bool lost = !mine.key;
    for (int64_t i = lane; i < rank && !lost; i += kWarp) lost = suppresses(kept[i], mine);
    const bool alive = !__ballot_sync(kAllLanes, lost);
    for (int word = row / kWarp; word < (alive ? words : row / kWarp + 1); ++word) {
      const int other = word * kWarp + lane;
      const bool is_victim = alive && other > row && other < size && suppresses(mine, boxes[other]);
      const unsigned bits = __ballot_sync(kAllLanes, is_victim || (alive && other == row));
      if (lane == 0) overlaps[row * words + word] = bits;
    }
  }

  // A block takes 32 boxes a step. Every warp works out their survivors, and each thread adds those rows to its own
  // word. Returns the new rank.
  __device__ int settle(unsigned* shared, int rank, int limit) const {
    const int thread = thread_index(), lane = thread % kWarp;
    unsigned suppressed = 0;
    for (int word = 0; word < words && rank < limit; ++word) {
      const unsigned* rows = overlaps + word * kWarp * words;
      const unsigned own_row = word * kWarp + lane < size ? rows[lane * words + word] : 0;
      if (thread == word) shared[word] = suppressed;
      __syncthreads();
      unsigned live = __ballot_sync(kAllLanes, own_row >> lane & 1) & ~shared[word];
      for (int other = 0; other < kWarp; ++other) {
        const unsigned victims = __shfl_sync(kAllLanes, own_row, other) & ~(1u << other);
        if (live >> other & 1) live &= ~victims;
      }
      const int place = rank + __popc(live & ((1u << lane) - 1));
      if (thread < kWarp && live >> lane & 1 && place < limit) kept[place] = boxes[word * kWarp + lane];
      rank += __popc(live);
      const unsigned wanted = thread > word && thread < words ? live : 0;
      ROIHEAD_UNROLL
      for (int other = 0; other < kWarp; ++other) suppressed |= wanted >> other & 1 ? rows[other * words + thread] : 0;
    }
    return smaller(rank, limit);
  }
};

template <bool Rotated, class Rule>
__global__ void __launch_bounds__(kNmsThreads, 1)
    decode_keys(ROIHEAD_PARAMS Rule rule, ROIHEAD_PARAMS Suppression s, int blocks) {
  const int64_t list = block_index() / blocks, first = block_index() % blocks * kNmsThreads + thread_index();
  if (first == 0) s.kept_count[list] = 0;
  for (int64_t i = first; i < smaller(s.lists.sizes[list], s.top); i += blocks * kNmsThreads) {
    Candidate mine{{}, s.lists.keys[s.lists.offset(list) + i], 0, static_cast<int>(i)};
    if constexpr (Rotated) {
      RotatedBox own{};
      if (!rule.decode(list, mine, own) || !(mine.box = own.hull()).finite()) mine.key = 0;
      s.rotated[list * s.top + i] = own;
    } else if (!rule.decode(list, mine)) {
      mine.key = 0;
    }
    s.sorted[list * s.top + i] = mine;
  }
}

template <bool Rotated, class Rule>
__global__ void __launch_bounds__(kNmsThreads, 1)
    find_overlaps(ROIHEAD_PARAMS Rule rule, ROIHEAD_PARAMS Suppression s, int64_t first, int blocks) {
  const int64_t list = block_index() / blocks;
  const int row = static_cast<int>(block_index() % blocks) * kNmsWarps + thread_index() / kWarp;
  const Chunk chunk(s, list, first);
  if (row < chunk.size && s.kept_count[list] < s.limit)
    chunk.find_overlaps<Rotated>(rule.threshold(), s.rotated, row, s.kept_count[list]);
}

struct SettleShared {
  unsigned suppressed[kChunk / kWarp];
};

// In the last round, a block goes on alone through any chunks that its list still needs.
template <bool Rotated, class Rule>
__global__ void __launch_bounds__(kNmsThreads, 1)
    settle(ROIHEAD_PARAMS Rule rule, ROIHEAD_PARAMS Suppression s, int64_t first, bool is_last) {
  const int64_t list = block_index();
  int rank = s.kept_count[list];
  for (Chunk chunk(s, list, first);;) {
    rank = chunk.settle(shared_memory<SettleShared>().suppressed, rank, s.limit);
    __syncthreads();
    chunk = Chunk(s, list, first += kChunk);
    if (!is_last || chunk.size == 0 || rank == s.limit) break;
    for (int row = thread_index() / kWarp; row < chunk.size; row += kNmsWarps)
      chunk.find_overlaps<Rotated>(rule.threshold(), s.rotated, row, rank);
    __syncthreads();
  }
  if (thread_index() == 0) s.kept_count[list] = rank;
}

template <bool Rotated = false, class Rule>
Status suppress(const Launch& launch, const Rule& rule, Suppression s) {
  ROIHEAD_TRY(sort(launch, s.lists));
  const int decoders = blocks_for(s.top, kNmsThreads);
  ROIHEAD_TRY(
      launch_kernel(launch, s.lists.count * decoders, kNmsThreads, decode_keys<Rotated, Rule>, rule, s, decoders));
  // A round for each chunk of room would be dozens of idle launches. These reach the limit unless fewer than one box in
  // 32 survives.
  const int64_t reach = smaller<int64_t>(s.top, larger<int64_t>(2 * kChunk, int64_t{32} * s.limit));
  for (int64_t first = 0; first < reach; first += kChunk) {
    const auto finders = static_cast<int>(ceil_div(smaller<int64_t>(s.top - first, kChunk), kNmsWarps));
    ROIHEAD_TRY(launch_kernel(launch, s.lists.count * finders, kNmsThreads, find_overlaps<Rotated, Rule>, rule, s,
                              first, finders));
    ROIHEAD_TRY(launch_kernel<SettleShared>(launch, s.lists.count, kNmsThreads, settle<Rotated, Rule>, rule, s, first,
                                            first + kChunk >= reach));
  }
  return {};
}

}  // namespace roihead::cuda
