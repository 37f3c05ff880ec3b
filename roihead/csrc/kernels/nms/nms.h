// NMS of one list of boxes, upright or rotated, into a padded list with a count. Twin: roihead/reference/nms.py
#pragma once

#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead {

struct Nms {
  Tensor boxes;   // [N, 4], or [N, 5] if rotated
  Tensor scores;  // [N]
  Tensor groups;  // [N], or of rank 0 for one group
  Tensor keep;    // out [N]
  Tensor count;   // out [1]
  float threshold;
  double radians_per_unit;

  ROIHEAD_HD int size() const { return static_cast<int>(boxes.size[0]); }
  ROIHEAD_HD bool rotated() const { return boxes.size[1] == 5; }

  // A score that is NaN ranks last, and `decode` drops it.
  ROIHEAD_HD Key key(int index) const { return make_key(larger(-INFINITY, scores.real(index)), index); }

  // Rotated boxes go through NMS as upright ones around them. Where those touch at all, `confirm` decides.
  ROIHEAD_HD float upright_threshold() const { return rotated() ? smaller(threshold, 0.f) : threshold; }

  ROIHEAD_HD bool decode(const RotatedBox* turned, Candidate& candidate) const {
    const int i = key_index(candidate.key);
    candidate.group = groups.rank ? static_cast<int>(groups.integer(i)) : 0;
    if (rotated()) {
      const RotatedBox& box = turned[i];
      const double margin =
          1e-6 * (std::fabs(box.x) + std::fabs(box.y) + box.reach_x() + box.reach_y());  // for rounding
      const double dx = box.reach_x() + margin, dy = box.reach_y() + margin;
      candidate.box = {float(box.x - dx), float(box.y - dy), float(box.x + dx), float(box.y + dy)};
    } else {
      candidate.box = {boxes.real(i, 0), boxes.real(i, 1), boxes.real(i, 2), boxes.real(i, 3)};
    }
    return candidate.box.finite() && scores.real(i) == scores.real(i);
  }

  ROIHEAD_HD bool confirm(const RotatedBox* turned, int a, int b) const { return turned[a].iou(turned[b]) > threshold; }
};

ROIHEAD_DECLARE_KERNEL(nms, Nms)

}  // namespace roihead
