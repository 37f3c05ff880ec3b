// What RoIAlign's two CPU passes share: the order of the boxes, a box's taps, and a channels-last window on a map.
#pragma once

#include <algorithm>
#include <tuple>

#include "kernels/cpu/copy.h"
#include "kernels/roi_align/roi_align.h"

namespace roihead::ROIHEAD_ISA {

// A box's place in the order of work: map by map, and down each map, so that neighbours find their pixels in cache.
struct Visit {
  int64_t map;  // image * levels + level
  int top, rows;
  int box;
};

template <class Real>
Status plan_visits(const RoiAlign& p, Visit* visits) {
  for (int box = 0; box < p.box_count(); ++box) {
    const int64_t image = p.image_index.integer(box);
    ROIHEAD_REQUIRE(image >= 0 && image < p.images(), "box %d has image index %ld, but the batch size is %ld", box,
                    image, p.images());
    const Roi<Real> roi = locate<Real>(p, box);
    visits[box] = {image * p.levels + roi.level, roi.y.first, roi.empty ? 0 : roi.y.last - roi.y.first + 1, box};
  }
  std::sort(visits, visits + p.box_count(), [](const Visit& a, const Visit& b) {
    return std::tie(a.map, a.top, a.box) < std::tie(b.map, b.top, b.box);
  });
  return {};
}

// One pixel's whole weight in one bin, along one axis.
template <class Real>
struct Tap {
  int64_t offset;
  int pixel;
  Real weight;
};

// An axis's taps, bin after bin. Samples that share a pixel are merged, which saves up to half the loads per axis.
template <class Real>
class AxisTaps {
 public:
  AxisTaps(Workspace& workspace, int bins, int64_t size, int sampling_ratio) : bins_(bins) {
    // Two taps for each sample of a short run. Long runs have one per pixel, and rounding lets three bins overlap.
    taps_ = workspace.take<Tap<Real>>(int64_t{2} * bins * std::max(sampling_ratio, Axis<Real>::kShortRun) + 3 * size);
    starts_ = workspace.take<Tap<Real>*>(bins + 1);
  }

  // A tap's offset is (pixel & wrap) * stride.
  void build(const Axis<Real>& axis, int64_t stride, int wrap = -1) {
    Tap<Real>* next = taps_;
    for (int bin = 0; bin < bins_; ++bin) {
      Tap<Real>* const start = starts_[bin] = next;
      auto add = [&](int pixel, Real weight) {
        if (next > start && next[-1].pixel == pixel) {
          next[-1].weight += weight;
        } else if (next > start + 1 && next[-2].pixel == pixel) {
          next[-2].weight += weight;
        } else {
          *next++ = {(pixel & wrap) * stride, pixel, weight};
        }
      };
      const SampleRun<Real> run = axis.run(bin, axis.first, axis.last);
      for (int i = 0; i < run.count; ++i) {
        const Sample<Real> sample = axis.sample(bin, run.first + static_cast<Real>(i));
        if (sample.low < 0) continue;
        add(sample.low, sample.low_weight);
        add(sample.high, sample.high_weight);
      }
    }
    starts_[bins_] = next;
  }

  const Tap<Real>* begin(int bin = 0) const { return starts_[bin]; }
  const Tap<Real>* end(int bin) const { return starts_[bin + 1]; }
  const Tap<Real>* end() const { return starts_[bins_]; }

 private:
  int bins_;
  Tap<Real>* taps_;
  Tap<Real>** starts_;
};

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

  // Empties the window, and shapes it for these boxes on this map.
  void reset(const Tensor& map, const Visit* begin, const Visit* end) {
    int64_t rows = 1;
    for (const Visit* visit = begin; visit < end; ++visit) {
      while (rows < visit->rows) rows *= 2;
    }
    wrap_ = rows < map.size[2] ? static_cast<int>(rows - 1) : -1;
    width_ = map.size[3];
    segments_ = ceil_div(width_, kSegment);
    std::fill_n(held_rows_, std::min(rows, map.size[2]) * segments_, -1);
  }

  // Points the taps into the window. Calls fill(y, x, count, pixels) for each segment that they need and it lacks.
  template <class Fill>
  void cover(const Roi<Real>& roi, AxisTaps<Real>& ys, AxisTaps<Real>& xs, Fill fill) {
    ys.build(roi.y, segments_ * kSegment * block_, wrap_);
    xs.build(roi.x, block_);
    for (const Tap<Real>& tap : ys) {
      for (int64_t segment = roi.x.first / kSegment; segment <= roi.x.last / kSegment; ++segment) {
        if (holds(tap.pixel, segment)) continue;
        held_rows_[slot(tap.pixel, segment)] = tap.pixel;
        fill(tap.pixel, segment * kSegment, length(segment), pixels(tap.pixel, segment));
      }
    }
  }

  bool holds(int y, int64_t segment) const { return held_rows_[slot(y, segment)] == y; }
  Real* pixels(int y = 0, int64_t segment = 0) const { return pixels_ + slot(y, segment) * kSegment * block_; }
  int64_t segments() const { return segments_; }
  int64_t length(int64_t segment) const { return std::min<int64_t>(kSegment, width_ - segment * kSegment); }

 private:
  int64_t slot(int y, int64_t segment) const { return (y & wrap_) * segments_ + segment; }

  Real* pixels_;
  int* held_rows_;
  int block_, wrap_ = -1;
  int64_t width_ = 0, segments_ = 0;
};

// One worker's scratch memory. `block` is the window's channel count, or 0 for no window.
template <class Real>
struct Scratch {
  AxisTaps<Real> ys, xs;
  Window<Real> window;

  Scratch(Workspace& workspace, const RoiAlign& p, int block)
      : ys(workspace, p.bins_y(), largest(p, 2), p.sampling_ratio),
        xs(workspace, p.bins_x(), largest(p, 3), p.sampling_ratio),
        window(workspace, block ? largest(p, 2) : 0, largest(p, 3), block) {}

  static int64_t largest(const RoiAlign& p, int axis) {
    int64_t size = 0;
    for (int level = 0; level < p.levels; ++level) size = std::max(size, p.maps[level].size[axis]);
    return size;
  }
};

// Scratch memory for each worker. On huge maps it allows fewer workers rather than ask for gigabytes.
template <class Real>
class ScratchPool {
 public:
  ScratchPool(Launch& launch, const RoiAlign& p, int block) : p_(p), block_(block) {
    constexpr int64_t kBudget = int64_t{1} << 30;
    Workspace sizer;
    Scratch<Real>(sizer, p, block);
    bytes_ = static_cast<int64_t>(sizer.bytes());
    workers_ = static_cast<int>(std::clamp<int64_t>(kBudget / bytes_, 1, launch.threads.count));
    memory_ = launch.workspace.take<char>(workers_ * bytes_);
  }

  int workers() const { return workers_; }

  Scratch<Real> operator[](int worker) const {
    Workspace own(memory_ + worker * bytes_);
    return {own, p_, block_};
  }

 private:
  const RoiAlign& p_;
  int block_, workers_;
  int64_t bytes_;
  char* memory_;
};

// Bins pass between vectors of channels and the pooled tensor's own layout through a stage of this many.
constexpr int kStagedBins = 64;

// Calls body(first_bin, count) for runs of up to kStagedBins bins that are evenly spaced in the pooled tensor.
template <class Body>
ROIHEAD_INLINE void for_each_bin_run(const RoiAlign& p, Body body) {
  const int bins = p.bins_y() * p.bins_x();
  const int even = p.pooled.stride[2] == p.bins_x() * p.pooled.stride[3] ? bins : p.bins_x();
  for (int bin = 0, count; bin < bins; bin += count) {
    count = std::min(kStagedBins, even - bin % even);
    body(bin, count);
  }
}

// The pooled tensor as a matrix of bins by channels, from the start of such a run.
template <class T>
Matrix<T> pooled_bins(const RoiAlign& p, int box, int64_t channel, int bin) {
  return {p.pooled.at<T>(box, channel, bin / p.bins_x(), bin % p.bins_x()), p.pooled.stride[3], p.pooled.stride[1]};
}

// Calls body(vectors) with the window's width in vectors, as a constant.
template <class Real, class Body>
Status with_window_width(const RoiAlign& p, Body body) {
  if (p.channels() <= 2 * kLanes<Real>) return body(std::integral_constant<int, 1>());
  return body(std::integral_constant<int, 4>());
}

}  // namespace roihead::ROIHEAD_ISA
