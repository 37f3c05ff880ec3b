// Greedy NMS up to a limit by one block, with no sync and no matrix of overlaps. The block takes the best remaining
// keys a chunk at a time, one to a thread, sorts them, and settles them a warp at a time until it reaches the limit.
#pragma once

#include "kernels/boxes.h"
#include "kernels/cuda/launch.cuh"

namespace roihead::cuda {

constexpr int kChunk = 1024;  // and the block's size
constexpr int kDigits = 256;

struct NmsShared {
  Box boxes[kChunk];
  Key keys[kChunk];
  int groups[kChunk];
  unsigned survivors[kChunk / kWarp];
  int histogram[kDigits];
  int cut_digit, cut_count, filled;
};

// Returns a floor such that the keys in [floor, ceiling) fit in a chunk, and fill at least half of it. More than a
// chunk of keys must lie below the ceiling. It is a radix select that stops as soon as the count is good enough.
__device__ inline Key find_floor(NmsShared& shared, const Key* keys, int count, Key ceiling) {
  const int thread = thread_index();
  Key prefix = 0;
  int above = 0;  // keys under the ceiling that are greater than any with this prefix
  for (int shift = 56;; shift -= 8) {
    if (thread < kDigits) shared.histogram[thread] = 0;
    __syncthreads();
    for (int64_t i = thread; i < count; i += kChunk) {
      const Key key = keys[i];
      if (key < ceiling && ((key ^ prefix) >> shift) < kDigits) atomicAdd(&shared.histogram[key >> shift & 255], 1);
    }
    __syncthreads();
    if (thread < kDigits) {  // exactly one digit overflows the chunk
      int greater = above;
      for (int digit = thread + 1; digit < kDigits; ++digit) greater += shared.histogram[digit];
      if (greater <= kChunk && greater + shared.histogram[thread] > kChunk) {
        shared.cut_digit = thread;
        shared.cut_count = greater;
      }
    }
    __syncthreads();
    prefix |= static_cast<Key>(shared.cut_digit) << shift;
    above = shared.cut_count;
    if (above >= kChunk / 2) return prefix + (Key{1} << shift);  // keys are unique, so the last digit gets here
  }
}

// Puts the keys in [floor, ceiling) into shared.keys, greatest first. Returns their count.
__device__ inline int gather_sorted(NmsShared& shared, const Key* keys, int count, Key floor, Key ceiling) {
  const int thread = thread_index();
  shared.keys[thread] = 0;
  if (thread == 0) shared.filled = 0;
  __syncthreads();
  for (int64_t i = thread; i < count; i += kChunk) {
    const Key key = keys[i];
    if (key >= floor && key < ceiling) shared.keys[atomicAdd(&shared.filled, 1)] = key;
  }
  __syncthreads();
  const int filled = shared.filled;
  for (int run = 2; run < 2 * filled; run *= 2) {  // bitonic sort
    for (int step = run / 2; step > 0; step /= 2) {
      if (!(thread & step)) {
        const Key a = shared.keys[thread], b = shared.keys[thread + step];
        if ((a < b) == !(thread & run)) {
          shared.keys[thread] = b;
          shared.keys[thread + step] = a;
        }
      }
      __syncthreads();
    }
  }
  return filled;
}

// Runs NMS over a sorted chunk whose boxes are in shared memory, adding to the `rank` candidates in `kept`.
__device__ inline int settle_chunk(NmsShared& shared, int size, const Candidate& mine, bool alive, float threshold,
                                   int limit, Candidate* kept, int rank) {
  const int warp = thread_index() / kWarp, lane = thread_index() % kWarp;
  auto clashes = [&](int other) {
    return shared.groups[other] == mine.group && overlap(shared.boxes[other], mine.box) > threshold;
  };
  unsigned victims = 0;  // the later lanes of this warp that this candidate suppresses, should it survive
  for (int other = lane + 1; alive && other < kWarp && warp * kWarp + other < size; ++other) {
    victims |= static_cast<unsigned>(clashes(warp * kWarp + other)) << other;
  }
  for (int turn = 0; turn * kWarp < size && rank < limit; ++turn) {
    if (warp == turn) {
      unsigned live = __ballot_sync(kAllLanes, alive);
      for (int other = 0; other < kWarp; ++other) {
        const unsigned theirs = __shfl_sync(kAllLanes, victims, other);
        if (live >> other & 1) live &= ~theirs;
      }
      const int place = rank + __popc(live & ((1u << lane) - 1));
      if (live >> lane & 1 && place < limit) kept[place] = mine;
      if (lane == 0) shared.survivors[turn] = live;
    }
    __syncthreads();
    unsigned live = shared.survivors[turn];
    rank += __popc(live);
    for (; warp > turn && alive && live; live &= live - 1) alive = !clashes(turn * kWarp + __ffs(live) - 1);
  }
  return smaller(rank, limit);
}

// Considers the `top` greatest of `count` keys, and writes up to `limit` survivors to `kept`, in order. Returns how
// many. decode(candidate) fills in the box and group from the key, or returns false to drop it.
// Every thread of a block of kChunk must call it, and may read `kept` afterwards.
template <class Decode>
__device__ int suppress(const Key* keys, int count, int top, float threshold, int limit, Candidate* kept,
                        Decode decode) {
  NmsShared& shared = shared_memory<NmsShared>();
  const int thread = thread_index();
  Key ceiling = ~Key{0};
  int rank = 0;
  for (int seen = 0; seen < smaller(count, top) && rank < limit;) {
    const Key floor = count - seen > kChunk ? find_floor(shared, keys, count, ceiling) : 0;
    const int size = smaller(gather_sorted(shared, keys, count, floor, ceiling), top - seen);
    Candidate mine{{}, shared.keys[thread], 0};
    bool alive = thread < size && decode(mine);
    for (int i = 0; alive && i < rank; ++i) {
      alive = !(kept[i].group == mine.group && overlap(kept[i].box, mine.box) > threshold);
    }
    shared.boxes[thread] = mine.box;
    shared.groups[thread] = mine.group;
    __syncthreads();
    rank = settle_chunk(shared, size, mine, alive, threshold, limit, kept, rank);
    __syncthreads();  // every warp is done with the keys
    ceiling = floor;
    seen += size;
  }
  return rank;
}

}  // namespace roihead::cuda
