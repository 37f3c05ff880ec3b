// Greedy NMS on one thread. A candidate is decoded when its turn comes, and tested against the kept boxes nearby.
#pragma once

#include <algorithm>

#include "kernels/cpu/per_worker.h"
#include "kernels/cpu/simd.h"
#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead::ROIHEAD_ISA {

// Note: finding the kept boxes nearby
// Two boxes with an IoU over t also overlap by more than t along each axis. So their sizes differ by less than a factor
// of t, and their centres by less than (1 - t) / 2t of either's side. Kept boxes are hashed by their group, the octave
// of their size, and their centre's cell in a grid of that octave. A candidate then looks into a few cells, and the
// time is about linear in the count. A low threshold bounds nothing, so there a candidate looks wherever a box of any
// octave could touch it. With few boxes, it looks at all of them.
class KeptBoxes {
 public:
  KeptBoxes(Workspace& workspace, int64_t most) {
    while (most > kFewBoxes && buckets_ * kWidth < most) buckets_ *= 2;
    newest_ = workspace.take<int>(buckets_);
    vectors_ = workspace.take<Lanes>(buckets_ + most / kWidth);
  }

  void reset(float threshold) {
    threshold_ = threshold;
    least_ratio_ = threshold - 0.001;                      // with a margin for the IoU's rounding
    halvings_ = threshold > 0.6f ? 1 : is_low() ? -1 : 0;  // a short reach is worth smaller cells
    lowest_ = 2047, highest_ = 0;
    mask_ = threshold >= 0 && threshold <= 1 ? buckets_ - 1 : 0;
    std::fill_n(newest_, mask_ + 1, -1);
    used_ = 0;
  }

  void add(const Candidate& candidate, int rank) {
    const Box& box = candidate.box;
    int64_t bucket = 0;
    if (mask_ && is_ordinary(box)) {
      const int octave = octave_of(size_of(box));
      lowest_ = smaller(lowest_, octave), highest_ = larger(highest_, octave);
      bucket =
          hash(candidate.group, octave, cell(centre(box.x1, box.x2), octave), cell(centre(box.y1, box.y2), octave));
    } else if (mask_ && box.x2 > box.x1 && box.y2 > box.y1) {
      mask_ = 0;  // from here on nothing is skipped
    }
    int& newest = newest_[bucket];
    if (newest < 0 || vectors_[newest].count == kWidth) {
      vectors_[used_] = {splat(NAN), Floats{}, Floats{}, Floats{}, Ints{}, Ints{}, 0, newest};  // NaN overlaps nothing
      newest = used_++;
    }
    Lanes& lanes = vectors_[newest];
    const int lane = lanes.count++;
    lanes.x1[lane] = box.x1, lanes.y1[lane] = box.y1, lanes.x2[lane] = box.x2, lanes.y2[lane] = box.y2;
    lanes.group[lane] = candidate.group;
    lanes.rank[lane] = rank;
  }

  template <class Confirm>
  bool suppress(const Candidate& candidate, Confirm confirm) const {
    auto clashes = [&](const Lanes& kept) {
      const Ints rivals = kept.group == candidate.group;
      if (!any(rivals)) return false;
      const Ints over = rivals & (overlap(candidate.box, kept.x1, kept.y1, kept.x2, kept.y2) > threshold_);
      if (!any(over)) return false;
      for (int lane = 0; lane < kWidth; ++lane) {
        if (over[lane] && confirm(kept.rank[lane])) return true;
      }
      return false;
    };
    const Box& box = candidate.box;
    if (mask_ && !(box.x2 > box.x1 && box.y2 > box.y1)) return false;
    if (!mask_ || !is_ordinary(box)) return std::any_of(vectors_, vectors_ + used_, clashes);

    const double x = centre(box.x1, box.x2), width = box.x2 - box.x1;
    const double y = centre(box.y1, box.y2), height = box.y2 - box.y1;
    int top = highest_, bottom = lowest_;
    double reach = 0.501;  // of the sum of both boxes' sides, with a margin for rounding
    if (!is_low()) {
      top = smaller(top, octave_of(size_of(box) / least_ratio_));
      bottom = larger(bottom, octave_of(size_of(box) * least_ratio_));
      reach = (1 - least_ratio_) / (2 * least_ratio_);
    }
    for (int octave = top; octave >= bottom; --octave) {
      const double other = is_low() ? bit_cast<double>(static_cast<uint64_t>(octave + 1) << 52) : 0;  // its most
      const double dx = reach * (width + other), dy = reach * (height + other);
      // Past that many cells, looking at every box is quicker.
      if (is_low() && 8 * dx * dy > used_ * other * other) return std::any_of(vectors_, vectors_ + used_, clashes);
      for (int64_t row = cell(y - dy, octave); row <= cell(y + dy, octave); ++row) {
        for (int64_t column = cell(x - dx, octave); column <= cell(x + dx, octave); ++column) {
          for (int i = newest_[hash(candidate.group, octave, column, row)]; i >= 0; i = vectors_[i].older) {
            if (clashes(vectors_[i])) return true;
          }
        }
      }
    }
    return false;
  }

 private:
  static constexpr int kWidth = kLanes<float>;
  static constexpr int64_t kFewBoxes = 512;

  // One kept box in each lane, and the bucket's vector before this one.
  struct Lanes {
    Floats x1, y1, x2, y2;
    Ints group, rank;
    int count, older;
  };

  bool is_low() const { return threshold_ < 0.25f; }

  // Whether its IoUs are true to a float's precision, with no overflow or underflow.
  static bool is_ordinary(const Box& box) { return box.x2 > box.x1 && box.area() > 1e-30f && box.area() < 1e30f; }
  static double size_of(const Box& box) { return double{box.x2 - box.x1} + (box.y2 - box.y1); }
  static double centre(float from, float to) { return 0.5 * (double{from} + to); }
  static int octave_of(double size) { return static_cast<int>(bit_cast<uint64_t>(size) >> 52); }  // with the bias

  // A side is at least an ulp of its centre, so the result fits.
  int64_t cell(double at, int octave) const {
    return static_cast<int64_t>(at * bit_cast<double>(static_cast<uint64_t>(2046 - octave + halvings_) << 52) + 0x1p32);
  }

  int64_t hash(int group, int octave, int64_t column, int64_t row) const {
    uint64_t mixed = 0;
    for (const int64_t part : {int64_t{group} * 4096 + octave, row, column})
      mixed = (mixed + part) * 0x9e3779b97f4a7c15;
    return static_cast<int64_t>(mixed >> 32) & mask_;
  }

  int64_t buckets_ = 1, mask_ = 0;
  int* newest_;  // each bucket's vector that is being filled, or -1
  Lanes* vectors_;
  int used_ = 0, halvings_ = 0;
  int lowest_ = 0, highest_ = 0;  // octaves of the kept boxes
  float threshold_ = 0;
  double least_ratio_ = 0;
};

inline auto kept_pool(Launch& launch, int64_t most) {
  return PerWorker(launch, [most](Workspace& workspace) { return KeptBoxes(workspace, most); });
}

// The last word on whether a candidate clashes with the survivor of this rank, once their overlap has said so.
struct Confirmed {
  bool operator()(int) const { return true; }
};

// Visits `keys` from the greatest down, reordering them, until `limit` are kept. Returns how many were.
// decode(candidate) fills in the box and group from the key, or returns false to drop it. keep(rank, candidate)
// receives the survivors. `kept` must have room for them.
template <class Decode, class Keep, class Confirm = Confirmed>
int suppress(Key* keys, int64_t count, float threshold, int limit, KeptBoxes kept, Decode decode, Keep keep,
             Confirm confirm = {}) {
  kept.reset(threshold);
  int rank = 0;
  int64_t sorted = 0;
  for (int64_t i = 0; i < count && rank < limit; ++i) {
    if (i == sorted) {  // the limit is usually reached early, so sort a growing share at a time
      sorted = std::min(count, 2 * (sorted + limit));
      std::nth_element(keys + i, keys + sorted, keys + count, std::greater<>());
      std::sort(keys + i, keys + sorted, std::greater<>());
    }
    Candidate candidate{{}, keys[i], 0};
    if (!decode(candidate) || kept.suppress(candidate, confirm)) continue;
    kept.add(candidate, rank);
    keep(rank++, candidate);
  }
  return rank;
}

// The same with decode(candidate, rotated box). Such boxes go through NMS as the upright ones around them, and where
// those touch at all, their own overlap decides. `survivors` has as much room as `kept`.
template <class Decode, class Keep>
int suppress_rotated(Key* keys, int64_t count, float threshold, int limit, KeptBoxes kept, RotatedBox* survivors,
                     Decode decode, Keep keep) {
  RotatedBox own{};
  return suppress(
      keys, count, smaller(threshold, 0.f), limit, kept,
      [&](Candidate& candidate) { return decode(candidate, own) && (candidate.box = own.hull()).finite(); },
      [&](int rank, const Candidate& candidate) { survivors[rank] = own, keep(rank, candidate); },
      [&](int rank) { return survivors[rank].exceeds(own, threshold); });
}

}  // namespace roihead::ROIHEAD_ISA
