// From a box branch's logits and deltas to padded detections. Reference: roihead/reference/detections.py
#pragma once

#include "kernels/oriented.h"

namespace roihead {

// The padded outputs. A key's index is row * classes + class.
struct DetectionSlots {
  Tensor boxes;   // [B, D, 4], or [B, D, 5] if oriented
  Tensor scores;  // [B, D]
  Tensor labels;  // [B, D]
  Tensor source;  // [B, D]
  Tensor count;   // [B]
  int classes;

  ROIHEAD_HD int limit() const { return static_cast<int>(boxes.size[1]); }

  ROIHEAD_HD void write(int64_t image, int rank, const Box& box, Key key) const {
    store_box(boxes.at<float>(image, rank), box);
    write_key(image, rank, key);
  }

  ROIHEAD_HD void write_key(int64_t image, int rank, Key key) const {
    *scores.at<float>(image, rank) = key_score(key);
    *labels.at<int32_t>(image, rank) = key_index(key) % classes;
    *source.at<int32_t>(image, rank) = key_index(key) / classes;
  }

  // Writes the count, and zeroes every `step`th of the slots past it, from the one at `offset` on.
  ROIHEAD_HD void finish(int64_t image, int found, int offset = 0, int step = 1) const {
    if (offset == 0) *count.at<int32_t>(image) = found;
    for (int rank = found + offset; rank < limit(); rank += step) {
      for (int i = 0; i < boxes.size[2]; ++i) boxes.at<float>(image, rank)[i] = 0;
      write_key(image, rank, make_key(0, 0));
    }
  }
};

// A candidate is a proposal and a class.
struct Detections {
  static constexpr bool kOriented = false;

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

  ROIHEAD_HD void write(int64_t image, int rank, const Candidate& kept) const {
    out.write(image, rank, kept.box, kept.key);
  }
};

// Its boxes and deltas have 5 numbers, and in place of logits it has the scores themselves.
struct OrientedDetections : Detections {
  static constexpr bool kOriented = true;

  OrientedDecoder oriented;

  ROIHEAD_HD bool box_of(int64_t image, Key key, Oriented& box) const {
    const int row = key_index(key) / classes();
    const int64_t column = deltas.size[2] == 5 ? 0 : int64_t{5} * (key_index(key) % classes());
    float delta[5];
    ROIHEAD_UNROLL
    for (int i = 0; i < 5; ++i) delta[i] = deltas.real(image, row, column + i);
    return oriented.decode(Oriented::load(proposals, image, row), delta, image_sizes, image, box);
  }

  ROIHEAD_HD bool decode(int64_t image, Candidate& candidate, RotatedBox& exact) const {
    Oriented box;
    if (!box_of(image, candidate.key, box)) return false;
    candidate.group = across_classes ? 0 : key_index(candidate.key) % classes();
    exact = box.exact();
    return true;
  }

  ROIHEAD_HD void write(int64_t image, int rank, const Candidate& kept) const {
    Oriented box;
    box_of(image, kept.key, box);
    box.store(out.boxes.at<float>(image, rank));
    out.write_key(image, rank, kept.key);
  }
};

ROIHEAD_DECLARE_KERNEL(detections, Detections)
ROIHEAD_DECLARE_KERNEL(oriented_detections, OrientedDetections)

}  // namespace roihead
