// The ops that pool from one map, by taking samples for each bin and keeping their mean or their maximum.
// They share their kernels, and differ in the grids of grids.h. Reference: roihead/reference/sampling.py
#pragma once

#include "kernels/roi_align/roi_align.h"
#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead {

struct Sampling {
  enum Grid { kAligned, kPixels, kLegacy, kRotated, kAffine, kDeformed, kPrecise };

  Tensor regions;      // [K, 4] boxes, [K, 5] rotated ones, or [K, 2, 3] affine matrices
  Tensor image_index;  // [K]
  Tensor offsets;      // [K, 2, bins_y, bins_x], for the deformed grid alone
  Tensor features;     // [B, C, H, W]. The backward pass of a mean uses only its shape
  Tensor pooled;       // [K, channels, bins_y, bins_x]: the output, or in the backward passes its gradient
  Tensor grad;         // out, in the backward passes: the gradient of the features, or of what moves the grid
  Grid grid;
  double scale;
  double gamma;             // an offset of 1 moves a bin by this share of its box
  double radians_per_unit;  // of a rotated box's angle, clockwise on the image
  int sampling_ratio;
  bool aligned;  // for an affine grid, whether -1 and 1 are the centres of the corner pixels
  bool takes_max;
  bool pooled_is_zero;      // already, so that a region that is not usable needs no work
  bool position_sensitive;  // channel c of bin b comes from channel c * bins + b
  const int* levels;        // on a CPU and for a pyramid, each region's. Then only those of `level` take part
  int level;

  ROIHEAD_HD int64_t box_count() const { return regions.size[0]; }
  ROIHEAD_HD int64_t images() const { return features.size[0]; }
  ROIHEAD_HD int64_t channels() const { return pooled.size[1]; }
  ROIHEAD_HD int height() const { return static_cast<int>(features.size[2]); }
  ROIHEAD_HD int width() const { return static_cast<int>(features.size[3]); }
  ROIHEAD_HD int bins_y() const { return static_cast<int>(pooled.size[2]); }
  ROIHEAD_HD int bins_x() const { return static_cast<int>(pooled.size[3]); }
  ROIHEAD_HD int bins() const { return bins_y() * bins_x(); }

  // Whether a region is finite, and has an image with pixels. Any other pools to zeros.
  template <class Real>
  ROIHEAD_HD bool usable(int64_t box) const {
    bool finite = true;
    const int columns = regions.rank == 3 ? 3 : 1;
    for (int i = 0; i < regions.size[1] * columns; ++i)
      finite &= is_finite(regions.real<Real>(box, i / columns, i % columns));
    const int64_t image = image_index.integer(box);
    return finite && image >= 0 && image < images() && height() > 0 && width() > 0;
  }
};

// A pyramid of oriented boxes is the rotated grid on each box's level.
ROIHEAD_HD int level_of(const RoiAlign& p, int64_t box) {
  return smaller(p.level_of(p.boxes.real(box, 2) * p.boxes.real(box, 3)), p.levels - 1);
}

ROIHEAD_HD Sampling on_level(const RoiAlign& p, int level) {
  Sampling own{};
  own.regions = p.boxes, own.image_index = p.image_index, own.pooled = p.pooled;
  own.features = p.maps[level], own.grad = p.maps[level], own.scale = p.scales[level], own.level = level;
  own.grid = Sampling::kRotated, own.radians_per_unit = kOrientedUnit;
  own.sampling_ratio = p.sampling_ratio, own.aligned = p.aligned;
  return own;
}

ROIHEAD_DECLARE_KERNEL(sample, Sampling)
ROIHEAD_DECLARE_KERNEL(sample_backward, Sampling)
ROIHEAD_DECLARE_KERNEL(grid_backward, Sampling)

}  // namespace roihead
