// Where each op's samples lie. A grid is made for one usable region, and has:
//   kBilinear                          false if each sample is simply the pixel (y.low, x.low)
//   for_each(bin_y, bin_x, visit)      calls visit(y, x) with the Sample of each axis, and returns a mean's divisor
// A sample with either `low` at -1 is off the map, and its value is zero. A bin with no samples is zero too.
#pragma once

#include "kernels/roi_align/roi_align.h"
#include "kernels/sampling/sampling.h"

namespace roihead {

template <class Real>
ROIHEAD_HD Sample<Real> off_map() {
  return {-1, -1, 0, 0};
}

// Visits the samples of one bin of two axes, through place(index_y, index_x). Those that the runs leave out are off the
// map, and one zero stands for them all.
template <class Real, class Place, class Visit>
ROIHEAD_HD Real visit_runs(const Axis<Real>& ys, const Axis<Real>& xs, int bin_y, int bin_x, Place place, Visit visit) {
  if (ys.last < ys.first || xs.last < xs.first) return 1;
  const SampleRun<Real> y = ys.run(bin_y, ys.first, ys.last), x = xs.run(bin_x, xs.first, xs.last);
  for (int i = 0; i < y.count; ++i) {
    for (int j = 0; j < x.count; ++j) place(y.first + static_cast<Real>(i), x.first + static_cast<Real>(j));
  }
  if (static_cast<Real>(y.count) < ys.samples_per_bin || static_cast<Real>(x.count) < xs.samples_per_bin) {
    visit(off_map<Real>(), off_map<Real>());
  }
  return ys.samples_per_bin * xs.samples_per_bin;
}

// RoIAlign's.
template <class Real>
struct AlignedGrid {
  static constexpr bool kBilinear = true;
  Axis<Real> ys, xs;

  ROIHEAD_HD AlignedGrid(const Sampling& p, int64_t box)
      : ys(make_axis(p, p.regions.real<Real>(box, 1), p.regions.real<Real>(box, 3), Real(p.scale), p.bins_y(),
                     p.height())),
        xs(make_axis(p, p.regions.real<Real>(box, 0), p.regions.real<Real>(box, 2), Real(p.scale), p.bins_x(),
                     p.width())) {}

  template <class Visit>
  ROIHEAD_HD Real for_each(int bin_y, int bin_x, Visit visit) const {
    auto place = [&](Real i, Real j) {
      visit(clamped_sample(ys.position(bin_y, i), ys.size), clamped_sample(xs.position(bin_x, j), xs.size));
    };
    return visit_runs(ys, xs, bin_y, bin_x, place, visit);
  }
};

// RoIPool's: every pixel of a bin, with the corners rounded. The position-sensitive op's boxes are a pixel smaller,
// and it never reads the last row or column. Both as in torchvision.
template <class Real>
struct PixelGrid {
  static constexpr bool kBilinear = false;

  struct Side {
    Real start, bin_size, end;

    ROIHEAD_HD Side(const Sampling& p, Real from, Real to, int bins, int size)
        : start(std::round(from * Real(p.scale))) {
      const Real extra = p.position_sensitive ? 0 : 1;
      bin_size = larger<Real>(std::round(to * Real(p.scale)) - start + extra, 1) / static_cast<Real>(bins);
      end = is_finite(bin_size) && is_finite(start) ? static_cast<Real>(size - 1) + extra : 0;
    }
    ROIHEAD_HD int clipped(Real offset) const {
      return static_cast<int>(smaller(end, larger<Real>(0, offset + start)));
    }
    ROIHEAD_HD int first(int bin) const { return clipped(std::floor(static_cast<Real>(bin) * bin_size)); }
    ROIHEAD_HD int past(int bin) const { return clipped(std::ceil(static_cast<Real>(bin + 1) * bin_size)); }
  } ys, xs;

  ROIHEAD_HD PixelGrid(const Sampling& p, int64_t box)
      : ys(p, p.regions.real<Real>(box, 1), p.regions.real<Real>(box, 3), p.bins_y(), p.height()),
        xs(p, p.regions.real<Real>(box, 0), p.regions.real<Real>(box, 2), p.bins_x(), p.width()) {}

  template <class Visit>
  ROIHEAD_HD Real for_each(int bin_y, int bin_x, Visit visit) const {
    const int top = ys.first(bin_y), bottom = ys.past(bin_y), left = xs.first(bin_x), right = xs.past(bin_x);
    for (int y = top; y < bottom; ++y) {
      for (int x = left; x < right; ++x) visit(Sample<Real>{y, y, 1, 0}, Sample<Real>{x, x, 1, 0});
    }
    return larger<Real>(static_cast<Real>(bottom - top) * static_cast<Real>(right - left), 1);
  }
};

// That of the early PyTorch ports of Faster R-CNN: a bin's four corners, on a box that runs one pixel past its second
// corner. A point beyond [0, size) is zero, and one past the last pixel's centre is extrapolated.
template <class Real>
struct LegacyGrid {
  static constexpr bool kBilinear = true;

  struct Side {
    Real start, step;
    int size;

    ROIHEAD_HD Side(Real from, Real to, Real scale, int bins, int size)
        : start(from * scale), step(larger<Real>(to * scale - start + 1, 0) / static_cast<Real>(bins)), size(size) {}

    ROIHEAD_HD Sample<Real> sample(int point) const {
      const Real at = static_cast<Real>(point) * step + start;
      if (!(at >= 0 && at < static_cast<Real>(size))) return off_map<Real>();
      const int low = smaller(static_cast<int>(at), larger(size - 2, 0));
      const Real fraction = at - static_cast<Real>(low);
      return {low, smaller(low + 1, size - 1), 1 - fraction, fraction};
    }
  } ys, xs;

  ROIHEAD_HD LegacyGrid(const Sampling& p, int64_t box)
      : ys(p.regions.real<Real>(box, 1), p.regions.real<Real>(box, 3), Real(p.scale), p.bins_y(), p.height()),
        xs(p.regions.real<Real>(box, 0), p.regions.real<Real>(box, 2), Real(p.scale), p.bins_x(), p.width()) {}

  template <class Visit>
  ROIHEAD_HD Real for_each(int bin_y, int bin_x, Visit visit) const {
    for (int corner = 0; corner < 4; ++corner) visit(ys.sample(bin_y + corner / 2), xs.sample(bin_x + corner % 2));
    return 4;
  }
};

// RoIAlign's, in the frame of a box (centre x, centre y, width, height, angle).
template <class Real>
struct RotatedGrid {
  static constexpr bool kBilinear = true;
  Real centre_x, centre_y, cos, sin;
  int height, width;
  // An axis's "pixels" are the stretch of the box's own axis that the map projects onto, so that the runs of a huge box
  // stay short. `origin` is where that stretch starts.
  Axis<Real> ys, xs;
  Real origin_y, origin_x;

  ROIHEAD_HD RotatedGrid(const Sampling& p, int64_t box) : height(p.height()), width(p.width()) {
    const Real scale = Real(p.scale), offset = p.aligned ? Real(0.5) : 0;
    const Real angle = p.regions.real<Real>(box, 4) * Real(p.radians_per_unit);
    centre_x = p.regions.real<Real>(box, 0) * scale - offset;
    centre_y = p.regions.real<Real>(box, 1) * scale - offset;
    cos = std::cos(angle), sin = std::sin(angle);
    xs = make_side(p, p.regions.real<Real>(box, 2) * scale, p.bins_x(), cos, sin, origin_x);
    ys = make_side(p, p.regions.real<Real>(box, 3) * scale, p.bins_y(), -sin, cos, origin_y);
  }

  ROIHEAD_HD Axis<Real> make_side(const Sampling& p, Real extent, int bins, Real dx, Real dy, Real& origin) const {
    const auto w = static_cast<Real>(width), h = static_cast<Real>(height);
    const Real reach = (std::fabs(dx) * (w + 3) + std::fabs(dy) * (h + 3)) / 2;
    origin = (w / 2 - centre_x) * dx + (h / 2 - centre_y) * dy - reach;
    extent = p.aligned ? extent : larger<Real>(extent, 1);
    Axis<Real> axis{
        -extent / 2,          extent / static_cast<Real>(bins), static_cast<Real>(p.sampling_ratio), 0, 0, -1,
        p.sampling_ratio == 0};
    if (axis.adaptive) axis.samples_per_bin = std::ceil(axis.bin_size);
    if (is_finite(extent) && is_finite(origin) && axis.samples_per_bin >= 1) {
      axis.last = static_cast<int>(smaller<Real>(2 * reach + 1, Real(1 << 30)));
    }
    return axis;
  }

  template <class Visit>
  ROIHEAD_HD Real for_each(int bin_y, int bin_x, Visit visit) const {
    auto place = [&](Real i, Real j) {
      const Real down = ys.position(bin_y, i), across = xs.position(bin_x, j);
      visit(clamped_sample(across * sin + down * cos + centre_y, height),
            clamped_sample(across * cos - down * sin + centre_x, width));
    };
    Axis<Real> from_origin_y = ys, from_origin_x = xs;
    from_origin_y.start -= origin_y;
    from_origin_x.start -= origin_x;
    return visit_runs(from_origin_y, from_origin_x, bin_y, bin_x, place, visit);
  }
};

// That of affine_grid and grid_sample: one sample, with zeros all around the map.
template <class Real>
struct AffineGrid {
  static constexpr bool kBilinear = true;

  // From a bin to -1..1, and from there to the map's pixels.
  struct Side {
    Real step, first, half_span, middle;
    int size;

    ROIHEAD_HD Side(int bins, int size, bool corners)
        : step(corners && bins == 1 ? 0 : 2 / static_cast<Real>(bins - corners)),
          first(-step * static_cast<Real>(bins - 1) / 2),
          half_span(static_cast<Real>(size - corners) / 2),
          middle(static_cast<Real>(size - 1) / 2),
          size(size) {}

    ROIHEAD_HD Real normalised(int bin) const { return first + step * static_cast<Real>(bin); }

    // With `slope`, the weights are those of the derivative with respect to `where`.
    ROIHEAD_HD Sample<Real> sample(Real where, bool slope = false) const {
      const Real at = where * half_span + middle;
      if (!(at >= -1 && at < static_cast<Real>(size))) return off_map<Real>();
      const Real below = std::floor(at);
      const int low = static_cast<int>(below);
      const Real low_weight = slope ? -half_span : 1 - (at - below), high_weight = slope ? half_span : at - below;
      return {clamp(low, 0, size - 1), smaller(low + 1, size - 1), low >= 0 ? low_weight : 0,
              low + 1 < size ? high_weight : 0};
    }
  } ys, xs;
  Real theta[2][3];

  ROIHEAD_HD AffineGrid(const Sampling& p, int64_t box)
      : ys(p.bins_y(), p.height(), p.aligned), xs(p.bins_x(), p.width(), p.aligned) {
    ROIHEAD_UNROLL
    for (int i = 0; i < 6; ++i) theta[i / 3][i % 3] = p.regions.real<Real>(box, i / 3, i % 3);
  }

  // Row 0 gives x, and row 1 y.
  ROIHEAD_HD Real apply(int row, int bin_y, int bin_x) const {
    return theta[row][0] * xs.normalised(bin_x) + theta[row][1] * ys.normalised(bin_y) + theta[row][2];
  }

  template <class Visit>
  ROIHEAD_HD Real for_each(int bin_y, int bin_x, Visit visit) const {
    visit(ys.sample(apply(1, bin_y, bin_x)), xs.sample(apply(0, bin_y, bin_x)));
    return 1;
  }

  // Adds one bin's share of the gradient of theta, over the channels `first`, `first + step`, ...
  ROIHEAD_HD void add_gradient(const Sampling& p, int64_t box, int bin, int first, int step, Real (&sums)[6]) const {
    const int bin_y = bin / p.bins_x(), bin_x = bin % p.bins_x();
    const Real where_y = apply(1, bin_y, bin_x), where_x = apply(0, bin_y, bin_x);
    const Sample<Real> y = ys.sample(where_y), x = xs.sample(where_x), dy = ys.sample(where_y, true),
                       dx = xs.sample(where_x, true);
    if (y.low < 0 || x.low < 0) return;
    const int64_t image = p.image_index.integer(box);
    Real corners[4] = {};
    for (int64_t c = first; c < p.channels(); c += step) {
      const Real grad = p.pooled.real<Real>(box, c, bin_y, bin_x);
      ROIHEAD_UNROLL
      for (int i = 0; i < 4; ++i)
        corners[i] += grad * p.features.real<Real>(image, c, i / 2 ? y.high : y.low, i % 2 ? x.high : x.low);
    }
    ROIHEAD_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Sample<Real> down = row ? dy : y, across = row ? x : dx;
      const Real slope = down.low_weight * (across.low_weight * corners[0] + across.high_weight * corners[1]) +
                         down.high_weight * (across.low_weight * corners[2] + across.high_weight * corners[3]);
      sums[3 * row] += slope * xs.normalised(bin_x);
      sums[3 * row + 1] += slope * ys.normalised(bin_y);
      sums[3 * row + 2] += slope;
    }
  }
};

// Calls tap(y, x, weight) for each pixel of a sample.
template <class Grid, class Real, class Tap>
ROIHEAD_HD void for_each_tap(const Sample<Real>& y, const Sample<Real>& x, Tap tap) {
  if (y.low < 0 || x.low < 0) return;
  tap(y.low, x.low, y.low_weight * x.low_weight);
  if constexpr (Grid::kBilinear) {
    tap(y.low, x.high, y.low_weight * x.high_weight);
    tap(y.high, x.low, y.high_weight * x.low_weight);
    tap(y.high, x.high, y.high_weight * x.high_weight);
  }
}

template <class Grid, class RealType>
struct GridKind {
  using type = Grid;
  using Real = RealType;
};

// Calls body(GridKind) for a call's grid and precision.
template <class Body>
Status with_grid(const Sampling& p, Body body) {
  auto in = [&](auto real) {
    using Real = decltype(real);
    if (p.grid == Sampling::kAligned) return body(GridKind<AlignedGrid<Real>, Real>());
    if (p.grid == Sampling::kPixels) return body(GridKind<PixelGrid<Real>, Real>());
    if (p.grid == Sampling::kLegacy) return body(GridKind<LegacyGrid<Real>, Real>());
    if (p.grid == Sampling::kRotated) return body(GridKind<RotatedGrid<Real>, Real>());
    return body(GridKind<AffineGrid<Real>, Real>());
  };
  return p.features.dtype == DType::kFloat64 ? in(double{}) : in(float{});
}

}  // namespace roihead
