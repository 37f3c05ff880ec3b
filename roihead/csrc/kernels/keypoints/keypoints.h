// Finds the peak of each heatmap as if it were resized bicubically to its box. Reference:
// roihead/reference/keypoints.py
//
// Note: searching without resizing
// The resized pixels that lie between four neighbouring values of the heatmap form a cell, and all come from the same
// 4 by 4 values. The range of those bounds the cell, so only the few cells that could beat the best pixel so far are
// evaluated. The search starts from the pixel nearest to the heatmap's own maximum. The result is exact.
#pragma once

#include "kernels/boxes.h"
#include "kernels/launch.h"

namespace roihead {

struct ResizedAxis {
  // A larger box is searched on a grid of this many pixels per cell, so that its time stays bounded.
  static constexpr int kMaxZoom = 32;

  int size, pixels;  // of the heatmap, and once resized
  float start, extent, scale;

  ROIHEAD_HD ResizedAxis(float from, float to, int64_t heatmap_size)
      : size(static_cast<int>(heatmap_size)), start(from), extent(larger(1.f, to - from)) {
    pixels = static_cast<int>(smaller(ceilf(extent), static_cast<float>(kMaxZoom * size)));
    scale = static_cast<float>(size) / static_cast<float>(pixels);
  }

  ROIHEAD_HD float source(int pixel) const { return scale * (static_cast<float>(pixel) + 0.5f) - 0.5f; }

  // Cells run from -1, before the first value, to size - 1.
  ROIHEAD_HD int cell(int pixel) const { return static_cast<int>(floorf(source(pixel))); }
  ROIHEAD_HD int nearest_pixel(int value) const {
    return smaller(static_cast<int>((static_cast<float>(value) + 0.5f) / scale), pixels - 1);
  }

  ROIHEAD_HD int first_pixel(int of_cell) const {
    int pixel = larger(nearest_pixel(of_cell) - 1, 0);
    while (pixel < pixels && cell(pixel) < of_cell) ++pixel;
    return pixel;
  }

  // The weights of the four values around a pixel: Keys' cubic with a = -0.75, as in torch.
  ROIHEAD_HD void weights(int pixel, float (&w)[4]) const {
    const float t = source(pixel) - floorf(source(pixel));
    w[0] = outer_weight(t + 1), w[1] = inner_weight(t), w[2] = inner_weight(1 - t), w[3] = outer_weight(2 - t);
  }
  ROIHEAD_HD static float inner_weight(float x) { return (1.25f * x - 2.25f) * x * x + 1; }
  ROIHEAD_HD static float outer_weight(float x) { return ((-0.75f * x + 3.75f) * x - 6) * x + 3; }

  ROIHEAD_HD float coordinate(int pixel) const {
    return (static_cast<float>(pixel) + 0.5f) * (extent / static_cast<float>(pixels)) + start;
  }
};

struct Keypoints {
  Tensor heatmaps;     // [N, K, H, W]
  Tensor boxes;        // [N, 4]
  Tensor keypoints;    // out [N, K, 3]
  bool softmax_score;  // the score is exp(peak) over the heatmap's sum of exp, rather than the peak itself

  ROIHEAD_HD int64_t count() const { return heatmaps.size[0] * heatmaps.size[1]; }
};

// One heatmap. The keys hold a value and its index in row-major order, and 0 stands for none.
struct Heatmap {
  const Keypoints& p;
  int64_t box, keypoint;
  ResizedAxis ys, xs;

  ROIHEAD_HD Heatmap(const Keypoints& p, int64_t index)
      : p(p),
        box(index / p.heatmaps.size[1]),
        keypoint(index % p.heatmaps.size[1]),
        ys(p.boxes.real(box, 1), p.boxes.real(box, 3), p.heatmaps.size[2]),
        xs(p.boxes.real(box, 0), p.boxes.real(box, 2), p.heatmaps.size[3]) {}

  ROIHEAD_HD bool has_box() const {
    return is_finite(p.boxes.real(box, 2) - xs.start) && is_finite(p.boxes.real(box, 3) - ys.start);
  }
  ROIHEAD_HD int values() const { return ys.size * xs.size; }
  ROIHEAD_HD int cells() const { return (ys.size + 1) * (xs.size + 1); }
  ROIHEAD_HD float value(int y, int x) const { return p.heatmaps.real(box, keypoint, y, x); }
  ROIHEAD_HD static Key key_of(float value, int index) { return value == value ? make_key(value, index) : 0; }

  // The greater of `best` and the best pixel of a cell.
  ROIHEAD_HD Key search(int cell_y, int cell_x, Key best) const {
    float patch[4][4], low = INFINITY, high = -INFINITY;
    ROIHEAD_UNROLL
    for (int i = 0; i < 16; ++i) {
      const float v = patch[i / 4][i % 4] =
          value(clamp(cell_y + i / 4 - 1, 0, ys.size - 1), clamp(cell_x + i % 4 - 1, 0, xs.size - 1));
      low = smaller(low, v), high = larger(high, v);
    }
    // The negative weights sum to at most 0.4454, and the last term covers rounding.
    if (best && high + 0.45f * (high - low) + 1e-5f * fabsf(high) < key_score(best)) return best;
    const int first_y = ys.first_pixel(cell_y);
    for (int x = xs.first_pixel(cell_x); x < xs.pixels && xs.cell(x) == cell_x; ++x) {
      float w[4], rows[4];
      xs.weights(x, w);
      ROIHEAD_UNROLL
      for (int i = 0; i < 4; ++i) rows[i] = dot(patch[i], w);
      for (int y = first_y; y < ys.pixels && ys.cell(y) == cell_y; ++y) {
        ys.weights(y, w);
        best = larger(best, key_of(dot(rows, w), y * xs.pixels + x));
      }
    }
    return best;
  }

  // Where the search starts, given the key of the heatmap's own maximum.
  ROIHEAD_HD Key first_guess(Key maximum) const {
    const int index = maximum ? key_index(maximum) : 0;
    return search(ys.cell(ys.nearest_pixel(index / xs.size)), xs.cell(xs.nearest_pixel(index % xs.size)), 0);
  }

  // `total` is the sum of exp(value - peak), if the score needs it. With no peak the keypoint is zeros.
  ROIHEAD_HD void write(Key peak, float total) const {
    float* out = p.keypoints.at<float>(box, keypoint);
    out[0] = peak ? xs.coordinate(key_index(peak) % xs.pixels) : 0;
    out[1] = peak ? ys.coordinate(key_index(peak) / xs.pixels) : 0;
    out[2] = !peak ? 0 : p.softmax_score ? 1 / total : key_score(peak);
  }

  ROIHEAD_HD static float dot(const float (&a)[4], const float (&b)[4]) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
  }
};

ROIHEAD_DECLARE_KERNEL(keypoints, Keypoints)

}  // namespace roihead
