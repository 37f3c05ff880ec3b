// Scratch memory for CPU kernels that work on vectors of channels.
#pragma once

#include <algorithm>

#include "kernels/cpu/copy.h"
#include "kernels/cpu/per_worker.h"
#include "kernels/tensor.h"

namespace roihead::ROIHEAD_ISA {

// Note: the window
// The kernels work on vectors of channels, which a map in NCHW does not offer, and transposing a whole pyramid takes
// longer than pooling from it. So a worker keeps a block of channels of the rows around its current box, channels-last,
// in a ring. The ring is filled a segment of a row at a time, only where a box reaches, and stays in cache as the boxes
// move down the map. The backward pass sums into the same ring, and writes rows out once the boxes have passed them.
template <class Real>
class Window {
 public:
  static constexpr int kSegment = 16;  // pixels: a cache line of each float32 plane

  Window(Workspace& workspace, int64_t height, int64_t width, int block) : block_(block) {
    pixels_ = workspace.take<Real>(height * round_up(width, kSegment) * block);
    held_rows_ = workspace.take<int>(height * ceil_div(width, kSegment));
  }

  // Empties the window, and makes it hold at least `rows` consecutive rows of this map at once.
  void reset(const Tensor& map, int64_t rows) {
    int64_t ring = 1;
    while (ring < rows) ring *= 2;
    wrap_ = ring < map.size[2] ? static_cast<int>(ring - 1) : -1;
    width_ = map.size[3];
    segments_ = ceil_div(width_, kSegment);
    std::fill_n(held_rows_, std::min(ring, map.size[2]) * segments_, -1);
  }

  // A pixel's channels are at pixels() + (y & wrap()) * row_stride() + x * block().
  Real* pixels(int y = 0, int64_t segment = 0) const { return pixels_ + slot(y, segment) * kSegment * block_; }
  int wrap() const { return wrap_; }
  int block() const { return block_; }
  int64_t row_stride() const { return segments_ * kSegment * block_; }

  // Calls fill(y, x, count, pixels) for the segment, unless the window holds it already.
  template <class Fill>
  ROIHEAD_INLINE void need(int y, int64_t segment, const Fill& fill) {
    if (holds(y, segment)) return;
    held_rows_[slot(y, segment)] = y;
    fill(y, segment * kSegment, length(segment), pixels(y, segment));
  }

  // The same for a whole row, which is quicker where most of it is needed. A window takes rows or segments, not both.
  template <class Fill>
  void need_row(int y, const Fill& fill) {
    if (holds(y, 0)) return;
    held_rows_[slot(y, 0)] = y;
    fill(y, 0, width_, pixels(y));
  }

  // Fills for `need`: with `channels` channels of a map from `origin` on, and with zeros.
  template <class T>
  auto reader(const Tensor& map, const T* origin, int64_t channels) const {
    return [=, &map, block = block_](int y, int64_t x, int64_t count, Real* pixels) {
      if (channels < block) std::fill_n(pixels, count * block, Real{});
      const T* first = origin + y * map.stride[2] + x * map.stride[3];
      // Each plane is a stream, and the processor follows only some at once. So a row goes a vector of planes at a
      // time, and a lone segment fetches the one below it.
      const bool are_planes = map.stride[3] == 1;
      if (are_planes && count <= kSegment && y + 1 < map.size[2]) {
        for (int64_t c = 0; c < channels; ++c) __builtin_prefetch(first + map.stride[2] + c * map.stride[1], 0, 2);
      }
      const int64_t step = are_planes ? 16 : channels;
      for (int64_t c = 0; c < channels; c += step) {
        copy_matrix(Matrix<const T>{first + c * map.stride[1], map.stride[3], map.stride[1]},
                    Matrix<Real>{pixels + c, block, 1}, count, std::min(step, channels - c));
      }
    };
  }
  auto zeroer() const {
    return [block = block_](int, int64_t, int64_t count, Real* pixels) { std::fill_n(pixels, count * block, Real{}); };
  }

  // Writes a finished row of a gradient, as pixels by channels: the sums where there are any, and zeros elsewhere.
  template <class T>
  void write_row(int y, Matrix<T> row, int64_t channels) const {
    static constexpr Real kZeros[kSegment + 4 * kLanes<Real>] = {};
    for (int64_t segment = 0; segment < segments_; ++segment) {
      const auto from =
          holds(y, segment) ? Matrix<const Real>{pixels(y, segment), block_, 1} : Matrix<const Real>{kZeros, 1, 1};
      copy_matrix(from, Matrix<T>{row.at(segment * kSegment, 0), row.row_stride, row.column_stride}, length(segment),
                  channels);
    }
  }

 private:
  int64_t slot(int y, int64_t segment) const { return (y & wrap_) * segments_ + segment; }
  bool holds(int y, int64_t segment) const { return held_rows_[slot(y, segment)] == y; }
  int64_t length(int64_t segment) const { return std::min<int64_t>(kSegment, width_ - segment * kSegment); }

  Real* pixels_;
  int* held_rows_;
  int block_, wrap_ = -1;
  int64_t width_ = 0, segments_ = 0;
};

// Calls body(vectors) with a window's width in vectors, as a constant.
template <class Real, class Body>
Status with_window_width(int64_t channels, Body body) {
  if (channels <= kLanes<Real>) return body(std::integral_constant<int, 1>());
  return body(std::integral_constant<int, 4>());
}

// Calls body(element) with the type that a tensor of this precision stores.
template <class Real, class Body>
void with_stored_type(const Tensor& tensor, Body body) {
  with_float_type(tensor.dtype, [&](auto element) {
    if constexpr (std::is_same_v<RealFor<decltype(element)>, Real>) body(element);
  });
}

// Bins pass between vectors of channels and the pooled tensor's own layout through a stage of this many.
constexpr int kStagedBins = 64;

// Calls body(first_bin, count) for runs of up to `Most` bins that are evenly spaced in `pooled`.
template <int Most = kStagedBins, class Body>
ROIHEAD_INLINE void for_each_bin_run(const Tensor& pooled, Body body) {
  const int across = static_cast<int>(pooled.size[3]), bins = static_cast<int>(pooled.size[2]) * across;
  const int even = pooled.stride[2] == across * pooled.stride[3] ? bins : across;
  for (int bin = 0, count; bin < bins; bin += count) {
    count = std::min(Most, even - bin % even);
    body(bin, count);
  }
}

// `pooled` as a matrix of bins by channels, from the start of such a run.
template <class T>
Matrix<T> pooled_bins(const Tensor& pooled, int box, int64_t channel, int bin) {
  const auto across = static_cast<int>(pooled.size[3]);
  return {pooled.at<T>(box, channel, bin / across, bin % across), pooled.stride[3], pooled.stride[1]};
}

inline Status check_image_indices(const Tensor& image_index, int64_t images) {
  for (int64_t box = 0; box < image_index.size[0]; ++box) {
    const int64_t image = image_index.integer(box);
    ROIHEAD_REQUIRE(image >= 0 && image < images, "box %ld has image index %ld, but the batch size is %ld", box, image,
                    images);
  }
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
