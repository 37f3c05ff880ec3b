// Greedy NMS on one thread. A candidate is decoded when its turn comes, and tested against the kept boxes only.
#pragma once

#include <algorithm>

#include "kernels/boxes.h"
#include "kernels/cpu/simd.h"
#include "kernels/launch.h"

namespace roihead::ROIHEAD_ISA {

// One kept box in each lane.
struct KeptLanes {
  Floats x1, y1, x2, y2;
  Ints group, index;
};

inline int64_t kept_lanes_for(int64_t limit) { return ceil_div(limit, kLanes<float>); }

template <class Confirm>
bool is_suppressed(const Candidate& candidate, const KeptLanes* kept, int64_t vectors, float threshold,
                   Confirm confirm) {
  for (const KeptLanes* k = kept; k < kept + vectors; ++k) {
    const Ints rivals = k->group == candidate.group;
    if (!any(rivals)) continue;
    const Ints clashes = rivals & (overlap(candidate.box, k->x1, k->y1, k->x2, k->y2) > threshold);
    if (!any(clashes)) continue;
    for (int lane = 0; lane < kLanes<float>; ++lane) {
      if (clashes[lane] && confirm(k->index[lane], key_index(candidate.key))) return true;
    }
  }
  return false;
}

// Visits `keys` from the greatest down, reordering them, until `limit` are kept. Returns how many were.
// decode(candidate) fills in the box and group from the key, or returns false to drop it. keep(rank, candidate)
// receives the survivors. `kept` is scratch memory of kept_lanes_for(limit).
template <class Decode, class Keep, class Confirm = Confirmed>
int suppress(Key* keys, int64_t count, float threshold, int limit, KeptLanes* kept, Decode decode, Keep keep,
             Confirm confirm = {}) {
  constexpr int kWidth = kLanes<float>;
  int rank = 0;
  int64_t sorted = 0;
  for (int64_t i = 0; i < count && rank < limit; ++i) {
    if (i == sorted) {  // the limit is usually reached early, so sort a growing share at a time
      sorted = std::min(count, 2 * (sorted + limit));
      std::nth_element(keys + i, keys + sorted, keys + count, std::greater<>());
      std::sort(keys + i, keys + sorted, std::greater<>());
    }
    Candidate candidate{{}, keys[i], 0};
    if (!decode(candidate) || is_suppressed(candidate, kept, kept_lanes_for(rank), threshold, confirm)) continue;
    KeptLanes& lanes = kept[rank / kWidth];
    const int lane = rank % kWidth;
    if (lane == 0) lanes = {splat(NAN), Floats{}, Floats{}, Floats{}, Ints{}, Ints{}};  // unused lanes overlap nothing
    lanes.x1[lane] = candidate.box.x1;
    lanes.y1[lane] = candidate.box.y1;
    lanes.x2[lane] = candidate.box.x2;
    lanes.y2[lane] = candidate.box.y2;
    lanes.group[lane] = candidate.group;
    lanes.index[lane] = key_index(candidate.key);
    keep(rank++, candidate);
  }
  return rank;
}

}  // namespace roihead::ROIHEAD_ISA
