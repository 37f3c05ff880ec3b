// The two shapes of box in NMS. Each says where it lies and how large it is, and tests itself against kept boxes.
#pragma once

#include "kernels/cpu/rough_box.h"

namespace roihead::ROIHEAD_ISA {

struct UprightShape {
  // Two boxes with an IoU over t overlap by more than t along each axis. So one's size is over t times the other's.
  static constexpr double kSizeRatioPerIou = 1;

  // A kept box in each lane.
  struct Lanes {
    Floats x1, y1, x2, y2;
  };

  Box box;

  // False if the candidate takes no part.
  template <class Decode>
  bool decode(Decode& decode_box, Candidate& candidate) {
    if (!decode_box(candidate)) return false;
    box = candidate.box;
    return true;
  }

  double x() const { return 0.5 * (double{box.x1} + box.x2); }
  double y() const { return 0.5 * (double{box.y1} + box.y2); }
  double size() const { return double{box.x2 - box.x1} + (box.y2 - box.y1); }

  void store(Lanes& lanes, int lane) const {
    lanes.x1[lane] = box.x1, lanes.y1[lane] = box.y1, lanes.x2[lane] = box.x2, lanes.y2[lane] = box.y2;
  }

  // Whether its IoU with the box in any of the lanes `rivals` is over the threshold.
  bool exceeds(const Lanes& kept, Ints rivals, float threshold) const {
    return any(rivals & (overlap(box, kept.x1, kept.y1, kept.x2, kept.y2) > threshold));
  }
};

struct RotatedShape {
  // With an IoU over t, what two boxes share has over t of the first's area. No part of a rectangle has less perimeter
  // for its area than 0.943 of the whole's, which is the Cheeger constant of a square, the worst case. And the shared
  // part is convex, so its perimeter is at most the second's. So one's size is over 0.94 t times the other's.
  static constexpr double kSizeRatioPerIou = 0.94;

  struct Lanes {
    RoughBox<Floats> rough;
    RotatedBox exact[kLanes<float>];
  };

  Box box;  // the upright one that encloses it
  RotatedBox exact;
  RoughBox<float> rough;

  template <class Decode>
  bool decode(Decode& decode_box, Candidate& candidate) {
    if (!decode_box(candidate, exact)) return false;
    box = exact.hull();
    rough = rough_box(exact);
    return box.finite();
  }

  double x() const { return exact.x; }
  double y() const { return exact.y; }

  // Half of its perimeter, with the margin that `box` has, so that the grid's cells are never far smaller than `box`.
  double size() const {
    return 2 * (std::fabs(exact.half_width) + std::fabs(exact.half_height)) + 2e-6 * (std::fabs(x()) + std::fabs(y()));
  }

  void store(Lanes& lanes, int lane) const {
    lanes.rough.x[lane] = rough.x, lanes.rough.y[lane] = rough.y;
    lanes.rough.half_width[lane] = rough.half_width, lanes.rough.half_height[lane] = rough.half_height;
    lanes.rough.cos[lane] = rough.cos, lanes.rough.sin[lane] = rough.sin;
    lanes.rough.reach_x[lane] = rough.reach_x, lanes.rough.reach_y[lane] = rough.reach_y;
    lanes.rough.area[lane] = rough.area;
    lanes.exact[lane] = exact;
  }

  // The pairs that the bound leaves are decided as on a GPU: the enclosing boxes must overlap, and then the boxes.
  bool exceeds(const Lanes& kept, Ints rivals, float threshold) const {
    // Boxes that are apart exceed a negative threshold too.
    unsigned lanes = threshold < 0 ? lane_bits(rivals) : may_reach_iou(rough, kept.rough, rivals, splat(threshold));
    for (; lanes; lanes &= lanes - 1) {
      const RotatedBox& other = kept.exact[__builtin_ctz(lanes)];
      if (overlap(box, other.hull()) > smaller(threshold, 0.f) && other.exceeds(exact, threshold)) return true;
    }
    return false;
  }
};

}  // namespace roihead::ROIHEAD_ISA
