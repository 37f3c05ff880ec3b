// RoIAlign over a feature pyramid: its parameters, and the geometry that all its kernels share.
// Reference: roihead/reference/roi_align.py
#pragma once

#include "kernels/launch.h"
#include "kernels/tensor.h"

namespace roihead {

constexpr double kMaxBins = 4096;  // per side
constexpr double kMaxSamplingRatio = 256;

struct RoiAlign {
  Tensor boxes;             // [K, 4], or [K, 5] if oriented
  Tensor image_index;       // [K]
  Tensor maps[kMaxLevels];  // [B, C, H, W] each: the features, or in the backward pass their gradients
  Tensor pooled;            // [K, C, bins_y, bins_x]: the output, or in the backward pass its gradient
  double scales[kMaxLevels];
  float level_areas[kMaxLevels];  // a box goes up one level for each of these that its area reaches
  int levels, level_steps;
  int sampling_ratio;  // samples per bin and axis; 0 takes about one per pixel
  bool aligned;

  ROIHEAD_HD int64_t box_count() const { return boxes.size[0]; }
  ROIHEAD_HD int64_t images() const { return maps[0].size[0]; }
  ROIHEAD_HD int64_t channels() const { return maps[0].size[1]; }
  ROIHEAD_HD int bins_y() const { return static_cast<int>(pooled.size[2]); }
  ROIHEAD_HD int bins_x() const { return static_cast<int>(pooled.size[3]); }

  template <class Real>
  ROIHEAD_HD int level_of(Real area) const {
    int level = 0;
    for (int step = 0; step < level_steps; ++step) level += area >= level_areas[step];
    return level;
  }
};

ROIHEAD_DECLARE_KERNEL(roi_align, RoiAlign)
ROIHEAD_DECLARE_KERNEL(roi_align_backward, RoiAlign)
ROIHEAD_DECLARE_KERNEL(quantised_align, RoiAlign)
// These two are in sampling/, since a rotated grid does not separate into rows and columns.
ROIHEAD_DECLARE_KERNEL(oriented_align, RoiAlign)
ROIHEAD_DECLARE_KERNEL(oriented_align_backward, RoiAlign)

// Linear interpolation between two pixels along one axis.
template <class Real>
struct alignas(16) Sample {
  int low, high;  // low is -1 for a sample off the map, which counts as zero
  Real low_weight, high_weight;
};

template <class Real>
ROIHEAD_HD int pixel_below(Real at, int size) {
  return at >= static_cast<Real>(size - 1) ? size - 1 : static_cast<int>(larger<Real>(at, 0));
}

// Samples beyond [-1, size] count as zero, and the rest are clamped to the edge.
template <class Real>
ROIHEAD_HD Sample<Real> clamped_sample(Real at, int size) {
  if (!(at >= -1 && at <= static_cast<Real>(size))) return {-1, -1, 0, 0};
  const int low = pixel_below(at, size);
  const int high = smaller(low + 1, size - 1);
  const Real fraction = high == low ? 0 : larger<Real>(at, 0) - static_cast<Real>(low);
  return {low, high, 1 - fraction, fraction};
}

// The samples `first`, `first + 1`, ... of a bin. The index is a Real, since a huge box has more than an int holds.
template <class Real>
struct SampleRun {
  Real first;
  int count;
};

// Note: separable sampling
// A bin averages a grid of bilinear samples, so a pixel's weight is the product of one weight per axis. The kernels
// work out each axis once per box, and never form the grid.
template <class Real>
struct Axis {
  // Up to this many adaptive samples per bin are simply all visited.
  static constexpr int kShortRun = 16;

  Real start, bin_size;
  Real samples_per_bin;
  int size;         // of the map
  int first, last;  // the pixels that the samples can touch; none if last < first
  bool adaptive;

  ROIHEAD_HD Real position(int bin, Real index) const {
    return start + static_cast<Real>(bin) * bin_size + (index + Real(0.5)) * bin_size / samples_per_bin;
  }

  // A run that includes every sample of `bin` which touches the pixels from..to. However large the box, its length is
  // about the number of those pixels.
  ROIHEAD_HD SampleRun<Real> run(int bin, int from, int to) const {
    if (!adaptive || samples_per_bin <= kShortRun) return {0, static_cast<int>(samples_per_bin)};
    const Real origin = start + static_cast<Real>(bin) * bin_size;
    const Real step = bin_size / samples_per_bin;  // between 16/17 and 1
    const Real begin = larger<Real>(std::floor((static_cast<Real>(from) - origin) / step) - 3, 0);
    const Real end = smaller<Real>(std::ceil((static_cast<Real>(to) - origin) / step) + 3, samples_per_bin);
    const Real longest = smaller<Real>(Real(1.07) * static_cast<Real>(to - from) + 9, Real(1 << 30));
    return {begin, end > begin ? static_cast<int>(smaller(end - begin, longest)) : 0};
  }

  // The weights include the bin's average.
  ROIHEAD_HD Sample<Real> sample(int bin, Real index) const {
    const Sample<Real> whole = clamped_sample(position(bin, index), size);
    const Real share = 1 / samples_per_bin;
    return {whole.low, whole.high, whole.low_weight * share, whole.high_weight * share};
  }
};

// `p` gives `aligned` and `sampling_ratio`.
template <class Real, class Params>
ROIHEAD_HD Axis<Real> make_axis(const Params& p, Real from, Real to, Real scale, int bins, int64_t size) {
  // Pixel i covers [i, i + 1) and its value sits at i + 0.5. Aligned sampling corrects for that half pixel; the older
  // unaligned kind does not, and makes every box at least one pixel wide.
  const Real offset = p.aligned ? Real(0.5) : 0;
  Axis<Real> axis{};
  axis.start = from * scale - offset;
  const Real extent = to * scale - offset - axis.start;
  axis.bin_size = (p.aligned ? extent : larger<Real>(extent, 1)) / static_cast<Real>(bins);
  axis.adaptive = p.sampling_ratio == 0;
  axis.samples_per_bin = axis.adaptive ? std::ceil(axis.bin_size) : static_cast<Real>(p.sampling_ratio);
  axis.size = static_cast<int>(size);
  axis.last = -1;
  if (!is_finite(extent) || axis.samples_per_bin < 1 || size == 0) return axis;
  const Real a = axis.position(0, 0), b = axis.position(bins - 1, axis.samples_per_bin - 1);
  if (larger(a, b) >= -1 && smaller(a, b) <= static_cast<Real>(size)) {
    axis.first = pixel_below(smaller(a, b), axis.size);
    axis.last = smaller(pixel_below(larger(a, b), axis.size) + 1, axis.size - 1);
  }
  return axis;
}

// Where a box lies in the pyramid.
template <class Real>
struct Roi {
  Axis<Real> y, x;
  int image, level;
  bool
      empty;  // it pools to zeros: it is not finite, misses the map, or has no image or level. Its axes have no samples
};

template <class Real>
ROIHEAD_HD Roi<Real> locate(const RoiAlign& p, int64_t box) {
  const Real x1 = p.boxes.real<Real>(box, 0), y1 = p.boxes.real<Real>(box, 1);
  const Real x2 = p.boxes.real<Real>(box, 2), y2 = p.boxes.real<Real>(box, 3);
  const int64_t image = p.image_index.integer(box);
  const int level = p.level_of((x2 - x1) * (y2 - y1));

  const Roi<Real> nowhere{{}, {}, 0, 0, true};
  if (image < 0 || image >= p.images() || level >= p.levels) return nowhere;
  const auto scale = static_cast<Real>(p.scales[level]);
  const Axis<Real> y = make_axis(p, y1, y2, scale, p.bins_y(), p.maps[level].size[2]);
  const Axis<Real> x = make_axis(p, x1, x2, scale, p.bins_x(), p.maps[level].size[3]);
  if (y.last < y.first || x.last < x.first) return nowhere;
  return {y, x, static_cast<int>(image), level, false};
}

}  // namespace roihead
