// A quick upper bound on the IoU of rotated boxes, for one box against a vector of them.
//
// Note: bounding a rotated IoU
// Two boxes share no more than the smaller one's area. And along any pair of axes, they share no more than the boxes
// that enclose them, whose overlap is a width times a height. The image's axes are the quickest, and come first. Each
// box's own axes give a tighter bound. It is exact for parallel boxes, and 0 for boxes that are apart, since a side of
// one of them then separates them.
//
// It is computed in floats, whose rounding moves a side by less than 1e-6 of the boxes' coordinates and sides. So each
// box is grown by several times that. The bound only ever skips pairs: `RotatedBox::iou` decides all the others.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead::ROIHEAD_ISA {

ROIHEAD_INLINE float magnitude(float value) { return std::fabs(value); }
ROIHEAD_INLINE Floats magnitude(Floats vector) { return Floats(Words(vector) & 0x7fffffffu); }

// A bit for each lane in which a comparison held.
ROIHEAD_INLINE unsigned lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

// A rotated box with a margin for rounding. `V` is float, or Floats for a box in each lane.
template <class V>
struct RoughBox {
  V x, y;
  V reach_x, reach_y;  // the half sides of the upright box that encloses it
  V area;              // without the margin. It is NaN where floats could overflow or underflow, which bounds nothing
  V half_width, half_height, cos, sin;

  static RoughBox of(V x, V y, V width, V height, V cos, V sin) {
    width = magnitude(width), height = magnitude(height);
    const V extent = magnitude(x) + magnitude(y) + width + height;
    const V margin = 4e-6f * extent + 1e-15f;
    const V area = (extent < 1e15f) & (width * height > 1e-20f) ? width * height : NAN - V{};
    const V half_width = 0.5f * width + margin, half_height = 0.5f * height + margin;
    const V reach_x = half_width * magnitude(cos) + half_height * magnitude(sin);
    const V reach_y = half_width * magnitude(sin) + half_height * magnitude(cos);
    return {x, y, reach_x, reach_y, area, half_width, half_height, cos, sin};
  }
};

inline RoughBox<float> rough_box(const RotatedBox& box) {
  return RoughBox<float>::of(float(box.x), float(box.y), float(2 * box.half_width), float(2 * box.half_height),
                             float(box.cos), float(box.sin));
}

// From the columns of oriented boxes, whose angles are within 360 degrees of 0. It calls no sine or cosine.
ROIHEAD_INLINE RoughBox<Floats> rough_boxes(Floats x, Floats y, Floats width, Floats height, Floats angle) {
  constexpr float kRounder = 0x1.8p23f;                                 // adding it rounds to an integer
  const Floats half_turns = angle * (1.f / 180) + kRounder - kRounder;  // which leave a box as it is
  const Floats radians = (angle - 180.f * half_turns) * static_cast<float>(kOrientedUnit);
  // Taylor's series, which this many terms bring within 3e-7 for up to 90 degrees.
  Floats cos = splat(1.f), sin = splat(1.f);
  ROIHEAD_UNROLL
  for (int power = 12; power > 0; power -= 2) {
    cos = 1.f - cos * (radians * radians * (1.f / (power * (power - 1))));
    sin = 1.f - sin * (radians * radians * (1.f / (power * (power + 1))));
  }
  return RoughBox<Floats>::of(x, y, width, height, cos, sin * radians);
}

// The length that two intervals share, from their half lengths and the offset between their centres.
ROIHEAD_INLINE Floats shared_length(Floats first, Floats second, Floats offset) {
  return larger(smaller(first + second - magnitude(offset), 2.f * smaller(first, second)), Floats{});
}

// Of the lanes `wanted`, those where the boxes may touch with an IoU of `min_iou` or more, as bits.
ROIHEAD_INLINE unsigned may_reach_iou(const RoughBox<float>& a, const RoughBox<Floats>& b, Ints wanted,
                                      Floats min_iou) {
  const Floats dx = b.x - a.x, dy = b.y - a.y;
  const auto may_reach = [&](Floats most_shared) {                                         // a NaN passes
    const Floats shared = 1.0001f * smaller(most_shared, smaller(splat(a.area), b.area));  // for the areas' rounding
    return (most_shared != 0.f) & ~(shared < min_iou * (a.area + b.area - shared));
  };
  wanted &= may_reach(shared_length(splat(a.reach_x), b.reach_x, dx) * shared_length(splat(a.reach_y), b.reach_y, dy));
  if (!any(wanted)) return 0;

  // The cosine and sine of the angle between the boxes.
  const Floats cos = magnitude(b.cos * a.cos + b.sin * a.sin), sin = magnitude(b.sin * a.cos - b.cos * a.sin);
  const auto shared_in_frame_of = [&](const auto& frame, const auto& other) {
    const Floats across = shared_length(frame.half_width - Floats{}, other.half_width * cos + other.half_height * sin,
                                        dx * frame.cos + dy * frame.sin);
    const Floats down = shared_length(frame.half_height - Floats{}, other.half_width * sin + other.half_height * cos,
                                      dy * frame.cos - dx * frame.sin);
    return across * down;
  };
  return lane_bits(wanted & may_reach(smaller(shared_in_frame_of(a, b), shared_in_frame_of(b, a))));
}

}  // namespace roihead::ROIHEAD_ISA
