// NMS of one list of boxes, upright or rotated, into a padded list with a count. Reference: roihead/reference/nms.py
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

  ROIHEAD_HD bool takes_part(Candidate& candidate) const {
    const int i = key_index(candidate.key);
    candidate.group = groups.rank ? static_cast<int>(groups.integer(i)) : 0;
    return scores.real(i) == scores.real(i);
  }

  ROIHEAD_HD bool decode(Candidate& candidate) const {
    const int i = key_index(candidate.key);
    candidate.box = {boxes.real(i, 0), boxes.real(i, 1), boxes.real(i, 2), boxes.real(i, 3)};
    return takes_part(candidate) && candidate.box.finite();
  }

  ROIHEAD_HD bool decode(Candidate& candidate, RotatedBox& box) const {
    box = RotatedBox::load(boxes, key_index(candidate.key), radians_per_unit);
    return takes_part(candidate);
  }
};

ROIHEAD_DECLARE_KERNEL(nms, Nms)

}  // namespace roihead
