// Picks each image's foreground and background boxes of the highest priority, into a fixed number of slots.
// Reference: roihead/reference/targets.py
#pragma once

#include "kernels/match_boxes/match_boxes.h"

namespace roihead {

struct SampleBoxes {
  enum Kind { kForeground, kBackground, kNeither };

  Tensor match;     // [B, N]
  Tensor priority;  // [B, N]
  Tensor rows;      // out [B, S]
  Tensor matched;   // out [B, S]
  int most_foreground;

  ROIHEAD_HD int64_t images() const { return match.size[0]; }
  ROIHEAD_HD int boxes() const { return static_cast<int>(match.size[1]); }
  ROIHEAD_HD int slots() const { return static_cast<int>(rows.size[1]); }

  ROIHEAD_HD Kind kind(int64_t image, int row) const {
    const int64_t object = match.integer(image, row);
    return object >= 0 ? kForeground : object == MatchBoxes::kBackground ? kBackground : kNeither;
  }

  ROIHEAD_HD Key key(int64_t image, int row) const {
    return make_key(larger(-INFINITY, priority.real(image, row)), row);  // NaN comes last
  }

  // Fills a slot, given the image's sorted keys of each kind.
  ROIHEAD_HD void write(int64_t image, int slot, const Key* foreground, int64_t foreground_count, const Key* background,
                        int64_t background_count) const {
    const int64_t rank = slot - smaller<int64_t>(foreground_count, most_foreground);
    const bool is_real = rank < background_count;
    const int row = is_real ? key_index(rank < 0 ? foreground[slot] : background[rank]) : 0;
    *rows.at<int32_t>(image, slot) = row;
    *matched.at<int32_t>(image, slot) =
        is_real ? static_cast<int32_t>(match.integer(image, row)) : MatchBoxes::kIgnored;
  }
};

ROIHEAD_DECLARE_KERNEL(sample_boxes, SampleBoxes)

}  // namespace roihead
