// From boxes and each class's scores to padded detections, by hard or soft NMS.
// Reference: roihead/reference/multiclass_nms.py
#pragma once

#include "kernels/detections/detections.h"

namespace roihead {

// A candidate is a row and a class. Its key's index is row * classes + class.
struct MulticlassNms {
  enum Method { kHard, kLinear, kGaussian };

  Tensor boxes;             // [B, R, classes or 1, 4]
  Tensor scores;            // [B, R, classes]
  Tensor row_count;         // [B]
  Tensor image_sizes;       // [B, 2]
  Tensor score_thresholds;  // [classes or 1]
  Tensor iou_threshold;     // [1]
  DetectionSlots out;
  int background;  // a column that takes no part, or -1
  bool across_classes;
  Method method;
  float sigma, min_score, min_size;

  ROIHEAD_HD int64_t images() const { return scores.size[0]; }
  ROIHEAD_HD int rows() const { return static_cast<int>(scores.size[1]); }
  ROIHEAD_HD int classes() const { return out.classes; }
  ROIHEAD_HD int group_of(Key key) const { return across_classes ? 0 : key_index(key) % classes(); }

  // What a candidate's score must pass to take part.
  ROIHEAD_HD float threshold(int label) const {
    return label == background ? INFINITY : score_thresholds.real(score_thresholds.size[0] == 1 ? 0 : label);
  }

  // What it must still pass once it has decayed.
  ROIHEAD_HD float floor(Key key) const { return smaller(threshold(key_index(key) % classes()), min_score); }

  ROIHEAD_HD bool decode(int64_t image, Candidate& candidate) const {
    const int row = key_index(candidate.key) / classes();
    const int column = boxes.size[2] == 1 ? 0 : key_index(candidate.key) % classes();
    candidate.box = {boxes.real(image, row, column, 0), boxes.real(image, row, column, 1),
                     boxes.real(image, row, column, 2), boxes.real(image, row, column, 3)};
    candidate.group = group_of(candidate.key);
    return clip(candidate.box, image_sizes, image, min_size);
  }

  ROIHEAD_HD void write(int64_t image, int rank, const Candidate& kept) const {
    out.write(image, rank, kept.box, kept.key);
  }

  // What a soft method multiplies a score by. `V` is float or a vector of floats, and `iou` may be NaN.
  template <class V, class Exp>
  ROIHEAD_HD V decay(V iou, float threshold, Exp exp) const {
    const V one = 1.f - V{};
    if (method == kLinear) return iou > threshold ? one - iou : one;
    return iou > 0.f ? exp(-(iou * iou) / sigma) : one;
  }
};

ROIHEAD_DECLARE_KERNEL(multiclass_nms, MulticlassNms)

}  // namespace roihead
