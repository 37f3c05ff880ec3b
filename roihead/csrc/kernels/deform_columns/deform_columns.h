// The columns of a deformable convolution: each channel's sample at each tap of the kernel, for each output pixel.
// The host multiplies them by the weights. Reference: roihead/reference/deform_columns.py
#pragma once

#include "kernels/sampling/grids.h"

namespace roihead {

constexpr double kMaxKernelSide = 256;
constexpr double kMaxConvolutionStep = 1 << 16;  // a stride, a padding or a dilation

// Which tap of the kernel, at which output pixel, for the channels of which offset group.
struct Site {
  int64_t image;
  int group, tap, y, x;
};

struct DeformColumns {
  struct Side {
    int kernel, stride, padding, dilation;

    ROIHEAD_HD int64_t undeformed(int64_t output, int64_t tap) const {
      return output * stride - padding + tap * dilation;
    }
  };

  // [B, groups * taps * 2, h, w]: a (y, x) pair for each group and tap. If `modulated`, a mask for each follows them.
  Tensor offsets;
  Tensor features;  // [B, C, H, W]. Their own backward pass uses only their shape
  Tensor columns;   // [B, C * taps, h, w]: the output, or in the backward passes its gradient
  Tensor grad;      // out, in the backward passes: the gradient of the features, or of `offsets`
  Side ys, xs;
  int groups;
  bool modulated;

  ROIHEAD_HD int64_t images() const { return features.size[0]; }
  ROIHEAD_HD int64_t group_channels() const { return features.size[1] / groups; }
  ROIHEAD_HD int height() const { return static_cast<int>(features.size[2]); }
  ROIHEAD_HD int width() const { return static_cast<int>(features.size[3]); }
  ROIHEAD_HD int taps() const { return ys.kernel * xs.kernel; }
  ROIHEAD_HD int64_t pixels() const { return columns.size[2] * columns.size[3]; }
  ROIHEAD_HD int offset_channel(const Site& site) const { return 2 * (site.group * taps() + site.tap); }
  ROIHEAD_HD int mask_channel(const Site& site) const { return (2 * groups + site.group) * taps() + site.tap; }
};

ROIHEAD_DECLARE_KERNEL(deform_columns, DeformColumns)
ROIHEAD_DECLARE_KERNEL(deform_columns_backward, DeformColumns)
ROIHEAD_DECLARE_KERNEL(deform_offsets_backward, DeformColumns)

// A site's sample, on a map with zeros all around it. Its corners are numbered row by row.
template <class Real>
struct Deformed {
  Real at_y, at_x, mask;
  Sample<Real> y, x;

  ROIHEAD_HD Deformed(const DeformColumns& p, const Site& site) {
    auto read = [&](int channel) { return p.offsets.real<Real>(site.image, channel, site.y, site.x); };
    at_y = static_cast<Real>(p.ys.undeformed(site.y, site.tap / p.xs.kernel)) + read(p.offset_channel(site));
    at_x = static_cast<Real>(p.xs.undeformed(site.x, site.tap % p.xs.kernel)) + read(p.offset_channel(site) + 1);
    mask = p.modulated ? read(p.mask_channel(site)) : 1;
    y = padded_sample(at_y, p.height());
    x = padded_sample(at_x, p.width());
  }

  // Any other sample is zero and has no gradient, whatever its mask.
  ROIHEAD_HD bool on_map() const { return y.low >= 0 && x.low >= 0; }
  ROIHEAD_HD int row(int corner) const { return corner / 2 ? y.high : y.low; }
  ROIHEAD_HD int column(int corner) const { return corner % 2 ? x.high : x.low; }
  ROIHEAD_HD Real weight(int corner) const { return corner_weight(y, x, corner) * mask; }

  // `products` has each corner's sum, over the group's channels, of its value times the column's gradient.
  ROIHEAD_HD void write_gradients(const DeformColumns& p, const Site& site, const Real* products) const {
    auto write = [&](int channel, const Sample<Real>& down, const Sample<Real>& across, Real factor) {
      Real sum = 0;
      ROIHEAD_UNROLL
      for (int corner = 0; corner < 4; ++corner) sum += corner_weight(down, across, corner) * products[corner];
      *p.grad.at<Real>(site.image, channel, site.y, site.x) = on_map() ? sum * factor : 0;
    };
    write(p.offset_channel(site), padded_slope(at_y, p.height()), x, mask);
    write(p.offset_channel(site) + 1, y, padded_slope(at_x, p.width()), mask);
    if (p.modulated) write(p.mask_channel(site), y, x, 1);
  }
};

}  // namespace roihead
