// A mask branch's targets: adaptive RoIAlign straight from masks of bytes, in which any value but 0 counts as 1.
// Reference: roihead/reference/masks.py
#pragma once

#include "kernels/roi_align/roi_align.h"

namespace roihead {

// The masks are the images of one level of one channel: maps[0] is [G, 1, H, W], and pooled is float32 [K, 1, M, M].
ROIHEAD_DECLARE_KERNEL(mask_targets, RoiAlign)

}  // namespace roihead
