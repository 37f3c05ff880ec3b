// The overlap of rotated boxes. Reference: roihead/reference/rotated.py
//
// Note: overlap without clipping polygons
// In one box's own frame, that box is |x| <= w, |y| <= h. The area that a polygon shares with it is the integral of
// clamp(y) d clamp(x) around the polygon. That is a sum over four edges, continuous in every input, so touching edges,
// identical boxes and slivers need no special case. It runs in double, which a sliver's corners need.
#pragma once

#include "kernels/boxes.h"
#include "kernels/launch.h"

namespace roihead {

// Clockwise on the image, whose y axis points down.
inline double radians_per_unit(bool degrees, bool clockwise) {
  return (degrees ? M_PI / 180 : 1) * (clockwise ? 1 : -1);
}

// Degrees lose their whole turns first, which is exact, so that an angle of any magnitude keeps its meaning.
template <class Real>
ROIHEAD_HD Real in_radians(Real angle, double radians_per_unit) {
  return (std::fabs(radians_per_unit) < 1 ? std::fmod(angle, Real(360)) : angle) * static_cast<Real>(radians_per_unit);
}

// That of the boxes that the oriented ops take and give: degrees, counter-clockwise.
constexpr double kOrientedUnit = -M_PI / 180;

struct RotatedBox {
  double x, y, half_width, half_height, cos, sin;

  ROIHEAD_HD static RotatedBox of(double x, double y, double width, double height, double angle, double unit) {
    const double radians = in_radians(angle, unit);
    return {x, y, width / 2, height / 2, std::cos(radians), std::sin(radians)};
  }

  // From a row of [N, 5]: centre, width, height and angle.
  ROIHEAD_HD static RotatedBox load(const Tensor& boxes, int64_t row, double radians_per_unit) {
    const auto at = [&](int column) { return boxes.real<double>(row, column); };
    return of(at(0), at(1), at(2), at(3), at(4), radians_per_unit);
  }

  ROIHEAD_HD bool finite() const { return is_finite(x + y + half_width + half_height + cos); }
  ROIHEAD_HD double reach_x() const { return std::fabs(half_width * cos) + std::fabs(half_height * sin); }
  ROIHEAD_HD double reach_y() const { return std::fabs(half_width * sin) + std::fabs(half_height * cos); }

  // The upright box around it, with a margin for rounding.
  ROIHEAD_HD Box hull() const {
    const double margin = 1e-6 * (std::fabs(x) + std::fabs(y) + reach_x() + reach_y());
    const double dx = reach_x() + margin, dy = reach_y() + margin;
    return {float(x - dx), float(y - dy), float(x + dx), float(y + dy)};
  }

  // Whether the IoU is greater. Most pairs are settled by the most that they could share.
  ROIHEAD_HD bool exceeds(const RotatedBox& other, float threshold) const {
    const double area = 4 * half_width * half_height, other_area = 4 * other.half_width * other.half_height;
    const double across = reach_x() + other.reach_x() - std::fabs(other.x - x);
    const double down = reach_y() + other.reach_y() - std::fabs(other.y - y);
    const double most = 1.001 * smaller(across * down, smaller(area, other_area));
    return !(threshold > 0 && most < threshold * (area + other_area - most)) && iou(other) > threshold;
  }

  // The integral along one edge, in this box's frame.
  ROIHEAD_HD double integrate(double x0, double y0, double x1, double y1) const {
    const double from = clamp(x0, -half_width, half_width), to = clamp(x1, -half_width, half_width), h = half_height;
    if (from == to) return 0;
    const double slope = (y1 - y0) / (x1 - x0), a = y0 + slope * (from - x0), b = y1 + slope * (to - x1);
    const double low = smaller(a, b), high = larger(a, b), bottom = clamp(low, -h, h), top = clamp(high, -h, h);
    if (bottom == top) return (to - from) * top;
    const double outside = larger(high - h, 0.0) - larger(-h - low, 0.0);
    return (to - from) * ((top - bottom) * (top + bottom) / 2 + h * outside) / (high - low);
  }

  // Within 0..1, and 0 for a box that has no area or is not finite.
  ROIHEAD_HD float iou(const RotatedBox& other) const {
    const double dx = other.x - x, dy = other.y - y;
    if (!(std::fabs(dx) < reach_x() + other.reach_x() && std::fabs(dy) < reach_y() + other.reach_y())) return 0;
    if (!(smaller(half_width, half_height) > 0 && smaller(other.half_width, other.half_height) > 0)) return 0;
    const double turn_cos = other.cos * cos + other.sin * sin, turn_sin = other.sin * cos - other.cos * sin;
    const double centre_x = dx * cos + dy * sin, centre_y = dy * cos - dx * sin;
    // The corners are the centre plus (ax, ay), (bx, by) and their negatives, in that order.
    double ax = other.half_width * turn_cos - other.half_height * turn_sin,
           ay = other.half_width * turn_sin + other.half_height * turn_cos;
    double bx = other.half_width * turn_cos + other.half_height * turn_sin,
           by = other.half_width * turn_sin - other.half_height * turn_cos;
    const double area = 4 * half_width * half_height, other_area = 4 * other.half_width * other.half_height;
    double shared = 0, rounding = 0;
    for (int edge = 0; edge < 4; ++edge) {
      const double part = integrate(centre_x + ax, centre_y + ay, centre_x + bx, centre_y + by);
      shared += part, rounding += 1e-15 * std::fabs(part);
      const double next_x = -ax, next_y = -ay;
      ax = bx, ay = by, bx = next_x, by = next_y;
    }
    if (std::fabs(shared) <= rounding) return 0;  // the parts cancel for boxes that are apart
    shared = smaller(std::fabs(shared), smaller(area, other_area));
    return larger(0.f, static_cast<float>(shared / (area + other_area - shared)));
  }
};

struct RotatedIou {
  Tensor first, second;  // [N, 5] and [M, 5]
  Tensor iou;            // out [N, M]
  double radians_per_unit;
};

ROIHEAD_DECLARE_KERNEL(rotated_iou, RotatedIou)

}  // namespace roihead
