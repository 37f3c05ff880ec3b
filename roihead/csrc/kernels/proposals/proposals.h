// From an RPN's objectness and delta maps to padded proposals. Reference: roihead/reference/proposals.py
#pragma once

#include "kernels/oriented.h"

namespace roihead {

// Over all levels. The anchors travel with a CUDA kernel's arguments, which must fit in 4 KB.
constexpr int kMaxCellAnchors = 120, kMaxAngles = 12;

// A candidate is an anchor. Its key holds its logit, and its index: by level, then row, column and cell anchor.
struct Proposals {
  struct Level {
    Tensor objectness;  // [B, A, H, W]
    Tensor deltas;      // [B, 4 * A, H, W]
    int stride_y, stride_x;
    int first_anchor, anchors;
    int first_cell_anchor;
  };

  Tensor image_sizes;  // [B, 2]
  Tensor boxes;        // out [B, R, 4]
  Tensor scores;       // out [B, R]
  Tensor count;        // out [B]
  Level levels[kMaxLevels];
  float cell_anchors[kMaxCellAnchors][4];
  BoxDecoder decoder;
  int level_count, anchors;
  int top_per_level;
  float score_threshold, iou_threshold;

  ROIHEAD_HD int64_t images() const { return boxes.size[0]; }
  ROIHEAD_HD int limit() const { return static_cast<int>(boxes.size[1]); }

  ROIHEAD_HD static float probability(Key key) { return 1 / (1 + expf(-key_score(key))); }

  // Gives its anchor and its deltas, and sets its group. Returns its place among its cell's anchors.
  template <int Width>
  ROIHEAD_HD int locate(int64_t image, Candidate& candidate, Box& anchor, float (&deltas)[Width],
                        int count = Width) const {
    int index = key_index(candidate.key);
    candidate.group = 0;
    while (index >= levels[candidate.group].anchors) index -= levels[candidate.group++].anchors;
    const Level& level = levels[candidate.group];
    const int per_cell = static_cast<int>(level.objectness.size[1]), width = static_cast<int>(level.objectness.size[3]);
    const int a = index % per_cell, x = index / per_cell % width, y = index / per_cell / width;

    const float* cell = cell_anchors[level.first_cell_anchor + a];
    const auto left = static_cast<float>(int64_t{x} * level.stride_x),
               top = static_cast<float>(int64_t{y} * level.stride_y);
    anchor = {left + cell[0], top + cell[1], left + cell[2], top + cell[3]};
    ROIHEAD_UNROLL
    for (int i = 0; i < Width; ++i) deltas[i] = i < count ? level.deltas.real(image, count * a + i, y, x) : 0;
    return a;
  }

  ROIHEAD_HD bool decode(int64_t image, Candidate& candidate) const {
    if (!(probability(candidate.key) >= score_threshold)) return false;
    Box anchor;
    float deltas[4];
    locate(image, candidate, anchor, deltas);
    return decoder.decode(anchor, deltas, image_sizes, image, candidate.box);
  }

  ROIHEAD_HD void write(int64_t image, int rank, const Candidate& kept) const {
    store_box(boxes.at<float>(image, rank), kept.box);
    *scores.at<float>(image, rank) = probability(kept.key);
  }

  ROIHEAD_HD void pad(int64_t image, int rank) const {
    for (int i = 0; i < boxes.size[2]; ++i) boxes.at<float>(image, rank)[i] = 0;
    *scores.at<float>(image, rank) = 0;
  }
};

// Oriented R-CNN's have 6 deltas, and go through NMS as the upright boxes around them. detectron2's have 5 and anchors
// that are turned, and go through it as they are.
struct OrientedProposals : Proposals {
  OrientedDecoder oriented;
  float angles[kMaxAngles];  // which a cell's anchors take in turn
  int angle_count;

  ROIHEAD_HD bool box_of(int64_t image, Candidate& candidate, Oriented& box) const {
    if (!(probability(candidate.key) >= score_threshold)) return false;
    Box cell;
    float deltas[6];
    const int a = locate(image, candidate, cell, deltas, oriented.as_detectron2 ? 5 : 6);
    const Oriented anchor{0.5f * (cell.x1 + cell.x2), 0.5f * (cell.y1 + cell.y2), cell.x2 - cell.x1, cell.y2 - cell.y1,
                          angle_count ? angles[a % angle_count] : 0};
    return oriented.as_detectron2 ? oriented.decode(anchor, deltas, image_sizes, image, box)
                                  : oriented.decode_midpoints(anchor, deltas, box);
  }

  ROIHEAD_HD bool decode(int64_t image, Candidate& candidate) const {
    Oriented box;
    if (!box_of(image, candidate, box)) return false;
    const float radians = box.angle / oriented.kDegrees, cos = fabsf(cosf(radians)), sin = fabsf(sinf(radians));
    const float dx = 0.5f * (box.width * cos + box.height * sin), dy = 0.5f * (box.width * sin + box.height * cos);
    candidate.box = {box.x - dx, box.y - dy, box.x + dx, box.y + dy};
    return candidate.box.finite();
  }

  ROIHEAD_HD bool decode(int64_t image, Candidate& candidate, RotatedBox& exact) const {
    Oriented box;
    if (!box_of(image, candidate, box)) return false;
    exact = box.exact();
    return true;
  }

  ROIHEAD_HD void write(int64_t image, int rank, Candidate kept) const {
    Oriented box{};
    box_of(image, kept, box);
    box.store(boxes.at<float>(image, rank));
    *scores.at<float>(image, rank) = probability(kept.key);
  }
};

ROIHEAD_DECLARE_KERNEL(proposals, Proposals)
ROIHEAD_DECLARE_KERNEL(oriented_proposals, OrientedProposals)

}  // namespace roihead
