// From frames to a network's input: resizes, scales to 0..1 and pads. Reference: roihead/reference/frames.py
// roihead/_filters.py explains the two filters that work in bytes.
#pragma once

#include "kernels/launch.h"
#include "kernels/tensor.h"

namespace roihead {

enum class Filter { kBilinear, kPillow, kOpenCV };  // the numbers are a stored format

// Every filter takes the width first, then the height. Along an axis, a new pixel is a weighted sum of `taps` pixels in
// a row, of which those past an edge repeat it. These functions take one value, or a vector of them.
template <Filter F>
struct Arithmetic {
  using Value = std::conditional_t<F == Filter::kBilinear, float, int32_t>;  // of weights, and of pixels on the way

  template <class V>
  ROIHEAD_HD static V finish_across(V sum) {
    if constexpr (F == Filter::kPillow)
      return smaller((sum + (1 << 21)) >> 22, 255 - V{});
    else if constexpr (F == Filter::kOpenCV)
      return sum >> 4;
    else
      return sum;
  }

  template <class V, class Weight>
  ROIHEAD_HD static V term_down(V value, Weight weight) {
    if constexpr (F == Filter::kOpenCV)
      return value * weight >> 16;
    else
      return value * weight;
  }

  template <class V>
  ROIHEAD_HD static V finish_down(V sum) {
    if constexpr (F == Filter::kOpenCV)
      return (sum + 2) >> 2;
    else
      return finish_across(sum);
  }
};

struct ResizeAxis {
  static constexpr int kSlack = 16;  // after each array, so that a vector may be read from its last element

  int source, size, taps;
  int32_t* first;  // [size]: each new pixel's first tap
  void* weights;   // [taps, size] of Arithmetic::Value

  // The room depends on no ratio, so that it only grows with `source` and with `longest`, a bound on `size`.
  void take(Workspace& workspace, int64_t longest) {
    first = workspace.take<int32_t>(longest + kSlack);
    weights = workspace.take<int32_t>(2 * int64_t{source} + 3 * longest + kSlack);
  }

  template <class Value>
  ROIHEAD_HD Value* weight(int tap, int pixel) const {
    return static_cast<Value*>(weights) + int64_t{tap} * size + pixel;
  }

  ROIHEAD_HD int index(int pixel, int tap) const {
    return static_cast<int>(clamp<int64_t>(int64_t{first[pixel]} + tap, 0, source - 1));
  }

  // Fills in one new pixel's taps, with each library's own sequence of roundings.
  ROIHEAD_HD void plan(Filter filter, int pixel, bool is_across) const {
    if (filter == Filter::kPillow) return plan_triangle(pixel);
    float at = static_cast<float>(source) / static_cast<float>(size) * (static_cast<float>(pixel) + 0.5f) - 0.5f;
    if (filter == Filter::kOpenCV)
      at = static_cast<float>((pixel + 0.5) * (1 / (static_cast<double>(size) / source)) - 0.5);
    if (filter == Filter::kBilinear || is_across) at = clamp(at, 0.f, static_cast<float>(source - 1));
    const float low = floorf(at);
    first[pixel] = static_cast<int>(smaller<double>(low, source - 1));
    for (int tap = 0; tap < 2; ++tap) {
      const float share = tap ? at - low : 1 - (at - low);
      if (filter == Filter::kBilinear) *weight<float>(tap, pixel) = share;
      if (filter == Filter::kOpenCV) *weight<int32_t>(tap, pixel) = static_cast<int32_t>(rintf(share * 2048));
    }
  }

  ROIHEAD_HD void plan_triangle(int pixel) const {
    const double step = static_cast<double>(source) / size, reach = larger(step, 1.0), centre = (pixel + 0.5) * step;
    const double start = larger(floor(centre - reach + 0.5), 0.0), slope = 1 / reach;
    const auto height = [&](int tap) {
      return start + tap < source ? larger(1 - fabs((start + tap - centre + 0.5) * slope), 0.0) : 0;
    };
    double total = 0;
    for (int tap = 0; tap < taps; ++tap) total += height(tap);
    for (int tap = 0; tap < taps; ++tap) {
      *weight<int32_t>(tap, pixel) = static_cast<int32_t>(height(tap) / total * (1 << 22) + 0.5);
    }
    first[pixel] = static_cast<int>(start);
  }
};

struct ResizeFrames {
  Tensor frames;       // [B, H, W, C]
  Tensor images;       // out [B, C, padded height, padded width]
  Tensor image_sizes;  // out [B, 2]
  Tensor ratios;       // out [B, 2]: the frame's height and width over the image's
  ResizeAxis ys, xs;   // without their arrays, which are a kernel's
  int64_t longest;     // a bound on both their sizes
  Filter filter;
  bool bgr;     // whether to reverse the channels
  float white;  // the pixel value that becomes 1

  ROIHEAD_HD int channels() const { return static_cast<int>(frames.size[3]); }
  ROIHEAD_HD int plane_of(int channel) const { return bgr ? channels() - 1 - channel : channel; }
  ROIHEAD_HD float divisor() const { return filter == Filter::kBilinear ? white : 255; }

  // Whether the pixels are the very bytes that a filter works on. Others go through `to_byte`, or are resized as
  // floats.
  ROIHEAD_HD bool has_bytes() const { return frames.dtype == DType::kUInt8 && divisor() == white; }

  // Rounds to even. NaN is black.
  ROIHEAD_HD uint8_t to_byte(float value) const {
    const float level = value / white * 255;
    return static_cast<uint8_t>(bit_cast<uint32_t>(smaller(larger(0.f, level), 255.f) + 0x1p23f));
  }

  ROIHEAD_HD void write_size(int64_t image) const {
    *image_sizes.at<int32_t>(image, 0) = ys.size;
    *image_sizes.at<int32_t>(image, 1) = xs.size;
    *ratios.at<float>(image, 0) = static_cast<float>(ys.source) / static_cast<float>(ys.size);
    *ratios.at<float>(image, 1) = static_cast<float>(xs.source) / static_cast<float>(xs.size);
  }
};

// Calls `body` with the filter as a constant.
template <class Body>
auto with_filter(Filter filter, Body body) {
  if (filter == Filter::kPillow) return body(std::integral_constant<Filter, Filter::kPillow>());
  if (filter == Filter::kOpenCV) return body(std::integral_constant<Filter, Filter::kOpenCV>());
  return body(std::integral_constant<Filter, Filter::kBilinear>());
}

ROIHEAD_DECLARE_KERNEL(resize_frames, ResizeFrames)

}  // namespace roihead
