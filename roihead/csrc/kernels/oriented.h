// Decodes the boxes of an oriented detector, for the host and the device. Reference: roihead/reference/oriented.py
#pragma once

#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead {

// A box as users see it, with its angle in degrees, counter-clockwise.
struct Oriented {
  float x, y, width, height, angle;

  ROIHEAD_HD static Oriented load(const Tensor& boxes, int64_t image, int64_t row) {
    const auto at = [&](int column) { return boxes.real(image, row, column); };
    return {at(0), at(1), at(2), at(3), at(4)};
  }

  ROIHEAD_HD void store(float* numbers) const {
    numbers[0] = x, numbers[1] = y, numbers[2] = width, numbers[3] = height, numbers[4] = angle;
  }

  ROIHEAD_HD bool finite() const { return Box{x, y, width, height}.finite() && is_finite(angle); }
  ROIHEAD_HD RotatedBox exact() const { return RotatedBox::of(x, y, width, height, angle, kOrientedUnit); }

  // The same box with its longer side as the width, and its angle in (-90, 90].
  ROIHEAD_HD Oriented by_long_side() const {
    const float own = width > height ? angle : angle - 90;
    return {x, y, larger(width, height), smaller(width, height), own + 180 * floorf((90 - own) / 180)};
  }
};

// Each `decode` is false for a box that is not finite or is too small.
struct OrientedDecoder {
  static constexpr float kDegrees = static_cast<float>(180 / M_PI);

  float weights[6];
  float max_log_scale, min_size;
  // Oriented R-CNN shifts a box along its own sides, turns it clockwise, and keeps its centre in the image. detectron2
  // shifts it along the image's sides, turns it counter-clockwise, and clips it if it is within a degree of upright.
  bool as_detectron2;

  ROIHEAD_HD float scale(float log_scale) const {
    return expf(clamp(log_scale, as_detectron2 ? -INFINITY : -max_log_scale, max_log_scale));
  }

  ROIHEAD_HD bool fits(const Oriented& box) const { return box.width >= min_size && box.height >= min_size; }

  // From dx, dy, dw, dh and the turn in radians.
  ROIHEAD_HD bool decode(const Oriented& from, const float* deltas, const Tensor& image_sizes, int64_t image,
                         Oriented& box) const {
    const float across = deltas[0] / weights[0] * from.width, down = deltas[1] / weights[1] * from.height;
    const float start = fmodf(from.angle, 360), turn = deltas[4] / weights[4] * kDegrees;
    const float cos = as_detectron2 ? 1 : cosf(start / kDegrees), sin = as_detectron2 ? 0 : sinf(start / kDegrees);
    box = {from.x + (across * cos + down * sin), from.y + (down * cos - across * sin),
           from.width * scale(deltas[2] / weights[2]), from.height * scale(deltas[3] / weights[3]),
           fmodf(as_detectron2 ? start + turn : start - turn, 360)};
    if (!box.finite()) return false;
    const auto height = static_cast<float>(image_sizes.integer(image, 0));
    const auto width = static_cast<float>(image_sizes.integer(image, 1));
    if (as_detectron2) {
      box.angle -= 360 * floorf((box.angle + 180) / 360);
      if (fabsf(box.angle) <= 1) clip_axis(box.x, box.width, width), clip_axis(box.y, box.height, height);
    } else {
      box = box.by_long_side();
      box.x = clamp(box.x, 0.f, width - 1), box.y = clamp(box.y, 0.f, height - 1);
    }
    return fits(box);
  }

  // From an upright anchor by midpoint offsets (Xie et al., 2021). The first four deltas give an upright box, and the
  // last two slide a corner along its top and along its right side. The shorter diagonal is then stretched to the
  // other.
  ROIHEAD_HD bool decode_midpoints(const Oriented& anchor, const float* deltas, Oriented& box) const {
    const float width = anchor.width * scale(deltas[2] / weights[2]);
    const float height = anchor.height * scale(deltas[3] / weights[3]);
    float top_x = clamp(deltas[4] / weights[4], -0.5f, 0.5f) * width, top_y = -0.5f * height;
    float right_x = 0.5f * width, right_y = clamp(deltas[5] / weights[5], -0.5f, 0.5f) * height;
    const float to_top = length(top_x, top_y), to_right = length(right_x, right_y), radius = larger(to_top, to_right);
    top_x *= radius / to_top, top_y *= radius / to_top, right_x *= radius / to_right, right_y *= radius / to_right;
    const float first = length(right_x - top_x, right_y - top_y), second = length(right_x + top_x, right_y + top_y);
    const float sign = first > second ? -1 : 1;  // the longer side gives the angle, since the other may have no length
    box = {anchor.x + deltas[0] / weights[0] * anchor.width, anchor.y + deltas[1] / weights[1] * anchor.height,
           larger(first, second), smaller(first, second),
           -kDegrees * atan2f(right_y + sign * top_y, right_x + sign * top_x)};
    box.angle += 180 * floorf((90 - box.angle) / 180);
    return box.finite() && fits(box);
  }

  ROIHEAD_HD static float length(float x, float y) { return sqrtf(x * x + y * y); }

  ROIHEAD_HD static void clip_axis(float& centre, float& side, float end) {
    const float low = clamp(centre - 0.5f * side, 0.f, end), high = clamp(centre + 0.5f * side, 0.f, end);
    centre = 0.5f * (low + high), side = smaller(side, high - low);
  }
};

}  // namespace roihead
