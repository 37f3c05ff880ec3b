// From a box branch's logits and deltas to padded detections. Twin: roihead/reference/detections.py
#pragma once

#include "kernels/boxes.h"
#include "kernels/launch.h"

namespace roihead {

// The padded outputs. A key's index is row * classes + class.
struct DetectionSlots {
  Tensor boxes;   // [B, D, 4]
  Tensor scores;  // [B, D]
  Tensor labels;  // [B, D]
  Tensor source;  // [B, D]
  Tensor count;   // [B]
  int classes;

  ROIHEAD_HD int limit() const { return static_cast<int>(boxes.size[1]); }

  ROIHEAD_HD void write(int64_t image, int rank, const Box& box, Key key) const {
    store_box(boxes.at<float>(image, rank), box);
    *scores.at<float>(image, rank) = key_score(key);
    *labels.at<int32_t>(image, rank) = key_index(key) % classes;
    *source.at<int32_t>(image, rank) = key_index(key) / classes;
  }

  // Writes the count, and zeroes every `step`th of the slots past it, from the one at `offset` on.
  ROIHEAD_HD void finish(int64_t image, int found, int offset = 0, int step = 1) const {
    if (offset == 0) *count.at<int32_t>(image) = found;
    for (int rank = found + offset; rank < limit(); rank += step) write(image, rank, {}, make_key(0, 0));
  }
};

// A candidate is a proposal and a class.
struct Detections {
  Tensor proposals;        // [B, R, 4]
  Tensor proposal_count;   // [B]
  Tensor image_sizes;      // [B, 2]
  Tensor logits;           // [B, R, classes]
  Tensor deltas;           // [B, R, 4 per class], or [B, R, 4] for all classes
  Tensor score_threshold;  // [1]
  Tensor iou_threshold;    // [1]
  DetectionSlots out;
  BoxDecoder decoder;
  int background;
  bool across_classes;

  ROIHEAD_HD int64_t images() const { return logits.size[0]; }
  ROIHEAD_HD int rows() const { return static_cast<int>(logits.size[1]); }
  ROIHEAD_HD int classes() const { return static_cast<int>(logits.size[2]); }

  ROIHEAD_HD bool decode(int64_t image, Candidate& candidate) const {
    const int row = key_index(candidate.key) / classes(), label = key_index(candidate.key) % classes();
    const int64_t column = deltas.size[2] == 4 ? 0 : int64_t{4} * label;
    float delta[4];
    ROIHEAD_UNROLL
    for (int i = 0; i < 4; ++i) delta[i] = deltas.real(image, row, column + i);
    candidate.group = across_classes ? 0 : label;
    return decoder.decode(load_box(proposals, image, row), delta, image_sizes, image, candidate.box);
  }
};

ROIHEAD_DECLARE_KERNEL(detections, Detections)

}  // namespace roihead
