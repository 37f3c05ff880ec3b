// From an RPN's objectness and delta maps to padded proposals. Twin: roihead/reference/proposals.py
#pragma once

#include "kernels/boxes.h"
#include "kernels/launch.h"

namespace roihead {

// Over all levels. The anchors travel with a CUDA kernel's arguments, which must fit in 4 KB.
constexpr int kMaxCellAnchors = 120;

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

  ROIHEAD_HD bool decode(int64_t image, Candidate& candidate) const {
    if (!(probability(candidate.key) >= score_threshold)) return false;
    int index = key_index(candidate.key);
    candidate.group = 0;
    while (index >= levels[candidate.group].anchors) index -= levels[candidate.group++].anchors;
    const Level& level = levels[candidate.group];
    const int per_cell = static_cast<int>(level.objectness.size[1]), width = static_cast<int>(level.objectness.size[3]);
    const int a = index % per_cell, x = index / per_cell % width, y = index / per_cell / width;

    const float* cell = cell_anchors[level.first_cell_anchor + a];
    const auto left = static_cast<float>(int64_t{x} * level.stride_x),
               top = static_cast<float>(int64_t{y} * level.stride_y);
    float delta[4];
    ROIHEAD_UNROLL
    for (int i = 0; i < 4; ++i) delta[i] = level.deltas.real(image, 4 * a + i, y, x);
    return decoder.decode({left + cell[0], top + cell[1], left + cell[2], top + cell[3]}, delta, image_sizes, image,
                          candidate.box);
  }

  ROIHEAD_HD void write(int64_t image, int rank, const Box& box, float score) const {
    store_box(boxes.at<float>(image, rank), box);
    *scores.at<float>(image, rank) = score;
  }
};

ROIHEAD_DECLARE_KERNEL(proposals, Proposals)

}  // namespace roihead
