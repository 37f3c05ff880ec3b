// Lists at least the real rows of padded boxes: on a CPU just those, and on a GPU all rows, since their number would
// cost a sync. Reference: roihead/reference/valid_rows.py
#pragma once

#include "kernels/boxes.h"
#include "kernels/launch.h"

namespace roihead {

struct ValidRows {
  Tensor padded;       // [B, R, 4]
  Tensor count;        // [B]
  Tensor boxes;        // out [N, 4]
  Tensor image_index;  // out [N]
  Tensor slot;         // out [N]: where each row came from, as image * R + row
  Tensor position;     // out [B, R]: where each slot went, or 0 if nowhere

  ROIHEAD_HD int64_t images() const { return padded.size[0]; }
  ROIHEAD_HD int64_t rows() const { return padded.size[1]; }

  ROIHEAD_HD void write(int64_t n, int64_t image, int64_t row, const Box& box) const {
    store_box(boxes.at<float>(n), box);
    *image_index.at<int32_t>(n) = static_cast<int32_t>(image);
    *slot.at<int32_t>(n) = static_cast<int32_t>(image * rows() + row);
  }
};

ROIHEAD_DECLARE_KERNEL(valid_rows, ValidRows)

}  // namespace roihead
