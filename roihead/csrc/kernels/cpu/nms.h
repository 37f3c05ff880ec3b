// Greedy NMS on one thread. A candidate is decoded when its turn comes, and tested against the kept boxes nearby.
#pragma once

#include <algorithm>

#include "kernels/cpu/nms_shapes.h"
#include "kernels/cpu/per_worker.h"

namespace roihead::ROIHEAD_ISA {

// Note: finding the kept boxes nearby
// Two boxes with an IoU over t have similar sizes, as each shape explains. Their centres are close too, at any angles.
// Let the second's be r half sides from the first's, along an axis of the first. The second is convex and symmetric
// about its centre, so it mirrors what they share to beyond the first's side, which leaves an IoU of at most
// 1 / (1 + r). So the centres differ by less than (1 - t) / 2t of either's side, or of its enclosing box's.
//
// Kept boxes are hashed by their group, the octave of their size, and their centre's cell in a grid of that octave. A
// candidate then looks into a few cells, and the time is about linear in the count. A low threshold bounds nothing, so
// there a candidate looks wherever a box of any octave could touch it. With few boxes, it looks at all of them.
template <class Shape>
class KeptBoxes {
 public:
  KeptBoxes(Workspace& workspace, int64_t most) {
    while (most > kFewBoxes && buckets_ * kWidth < most) buckets_ *= 2;
    newest_ = workspace.take<int>(buckets_);
    vectors_ = workspace.take<KeptVector>(buckets_ + most / kWidth);
  }

  void reset(float threshold) {
    threshold_ = smaller(1.f, threshold);                   // no IoU is over 1, as none is over NaN
    least_ratio_ = threshold_ - 0.001;                      // with a margin for the IoU's rounding
    halvings_ = threshold_ > 0.6f ? 1 : is_low() ? -1 : 0;  // a short reach is worth smaller cells
    lowest_ = 2047, highest_ = 0;
    mask_ = threshold_ >= 0 ? buckets_ - 1 : 0;
    std::fill_n(newest_, mask_ + 1, -1);
    used_ = 0;
  }

  void add(const Shape& shape, int group) {
    const Box& box = shape.box;
    int64_t bucket = 0;
    if (mask_ && is_ordinary(box)) {
      const int octave = octave_of(shape.size());
      lowest_ = smaller(lowest_, octave), highest_ = larger(highest_, octave);
      bucket = hash(group, octave, cell(shape.x(), octave), cell(shape.y(), octave));
    } else if (mask_ && box.x2 > box.x1 && box.y2 > box.y1) {
      mask_ = 0;  // from here on nothing is skipped
    }
    int& newest = newest_[bucket];
    if (newest < 0 || vectors_[newest].count == kWidth) {
      vectors_[used_] = KeptVector();
      vectors_[used_].older = newest;
      newest = used_++;
    }
    KeptVector& kept = vectors_[newest];
    shape.store(kept.lanes, kept.count);
    kept.group[kept.count] = group;
    kept.is_used[kept.count++] = -1;
  }

  bool suppress(const Shape& shape, int group) const {
    auto clashes = [&](const KeptVector& kept) {
      const Ints rivals = (kept.group == group) & kept.is_used;
      return any(rivals) && shape.exceeds(kept.lanes, rivals, threshold_);
    };
    const Box& box = shape.box;
    if (mask_ && !(box.x2 > box.x1 && box.y2 > box.y1)) return false;
    if (!mask_ || !is_ordinary(box)) return std::any_of(vectors_, vectors_ + used_, clashes);

    const double x = shape.x(), width = box.x2 - box.x1;
    const double y = shape.y(), height = box.y2 - box.y1;
    int top = highest_, bottom = lowest_;
    double reach = 0.501;  // of the sum of both boxes' sides, with a margin for rounding
    if (!is_low()) {
      const double size_ratio = Shape::kSizeRatioPerIou * least_ratio_;
      top = smaller(top, octave_of(shape.size() / size_ratio));
      bottom = larger(bottom, octave_of(shape.size() * size_ratio));
      reach = (1 - least_ratio_) / (2 * least_ratio_);
    }
    for (int octave = top; octave >= bottom; --octave) {
      const double other = is_low() ? bit_cast<double>(static_cast<uint64_t>(octave + 1) << 52) : 0;  // its most
      const double dx = reach * (width + other), dy = reach * (height + other);
      // Past that many cells, looking at every box is quicker.
      if (is_low() && 8 * dx * dy > used_ * other * other) return std::any_of(vectors_, vectors_ + used_, clashes);
      for (int64_t row = cell(y - dy, octave); row <= cell(y + dy, octave); ++row) {
        for (int64_t column = cell(x - dx, octave); column <= cell(x + dx, octave); ++column) {
          for (int i = newest_[hash(group, octave, column, row)]; i >= 0; i = vectors_[i].older) {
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
  struct KeptVector {
    int count, older;
    Ints group, is_used;
    typename Shape::Lanes lanes;
  };

  bool is_low() const { return threshold_ < 0.25f; }

  // Whether its IoUs are true to a float's precision, with no overflow or underflow.
  static bool is_ordinary(const Box& box) { return box.x2 > box.x1 && box.area() > 1e-30f && box.area() < 1e30f; }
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
  KeptVector* vectors_;
  int used_ = 0, halvings_ = 0;
  int lowest_ = 0, highest_ = 0;  // octaves of the kept boxes
  float threshold_ = 0;
  double least_ratio_ = 0;
};

template <class Shape>
auto kept_pool(Launch& launch, int64_t most) {
  return PerWorker(launch, [most](Workspace& workspace) { return KeptBoxes<Shape>(workspace, most); });
}

// Visits `keys` from the greatest down, reordering them, until `limit` are kept. Returns how many were.
// decode(candidate) fills in the box and group from the key, or returns false to drop it. For rotated boxes it is
// decode(candidate, rotated box). keep(rank, candidate) receives the survivors. `kept` must have room for them.
template <class Shape, class Decode, class Keep>
int suppress(Key* keys, int64_t count, float threshold, int limit, KeptBoxes<Shape> kept, Decode decode, Keep keep) {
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
    Shape shape{};
    if (!shape.decode(decode, candidate) || kept.suppress(shape, candidate.group)) continue;
    kept.add(shape, candidate.group);
    keep(rank++, candidate);
  }
  return rank;
}

}  // namespace roihead::ROIHEAD_ISA
