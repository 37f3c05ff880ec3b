// Matches each box of a batch to the object that it overlaps most, with no matrix of overlaps.
// Reference: roihead/reference/targets.py
#pragma once

#include "kernels/oriented.h"

namespace roihead {

struct MatchBoxes {
  static constexpr int kBackground = -1, kIgnored = -2;

  Tensor boxes;     // [B, N, 4], or [B, N, 5] if oriented
  Tensor gt_boxes;  // [B, G, the same]
  Tensor gt_count;  // [B]
  Tensor match;     // out [B, N]
  float foreground_iou, background_iou;
  bool keep_best;  // a box that ties an object's highest overlap is foreground, which takes a pass to find those first
  bool by_share;   // the overlap is the share of the box that the object covers, rather than their IoU

  template <class V>
  ROIHEAD_HD V iou(const Box& object, V x1, V y1, V x2, V y2) const {
    return by_share ? shared_area(object, x1, y1, x2, y2) / ((x2 - x1) * (y2 - y1)) : overlap(object, x1, y1, x2, y2);
  }

  ROIHEAD_HD int64_t images() const { return boxes.size[0]; }
  ROIHEAD_HD int64_t rows() const { return boxes.size[1]; }
  ROIHEAD_HD int64_t most_objects() const { return gt_boxes.size[1]; }
  ROIHEAD_HD int objects(int64_t image) const { return real_rows(gt_count, image, most_objects()); }

  // `iou` is -1 where there is no object.
  ROIHEAD_HD int verdict(bool finite, float iou, int object, bool is_best) const {
    if (!finite) return kIgnored;
    if (iou >= foreground_iou || is_best) return object;
    return iou < background_iou ? kBackground : kIgnored;
  }
};

ROIHEAD_DECLARE_KERNEL(match_boxes, MatchBoxes)
ROIHEAD_DECLARE_KERNEL(match_oriented, MatchBoxes)

}  // namespace roihead
