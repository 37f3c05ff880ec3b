// What RoIAlign's two CPU passes share: the order of the boxes, and a box's taps.
#pragma once

#include <algorithm>
#include <tuple>

#include "kernels/cpu/window.h"
#include "kernels/roi_align/roi_align.h"

namespace roihead::ROIHEAD_ISA {

// A box's place in the order of work: map by map, and down each map, so that neighbours find their pixels in cache.
struct Visit {
  int64_t map;  // image * levels + level
  int top, rows, columns;
  int box;
};

template <class Real>
Status plan_visits(const RoiAlign& p, Visit* visits) {
  ROIHEAD_TRY(check_image_indices(p.image_index, p.images()));
  for (int box = 0; box < p.box_count(); ++box) {
    const int64_t image = p.image_index.integer(box);
    const Roi<Real> roi = locate<Real>(p, box);
    visits[box] = {image * p.levels + roi.level, roi.y.first, roi.empty ? 0 : roi.y.last - roi.y.first + 1,
                   roi.x.last - roi.x.first + 1, box};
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

// One worker's scratch memory. `block` is the window's channel count, or 0 for no window.
template <class Real>
struct Scratch {
  AxisTaps<Real> ys, xs;
  Window<Real> window;
  bool takes_rows = false;  // since the boxes cover most of them

  Scratch(Workspace& workspace, const RoiAlign& p, int block)
      : ys(workspace, p.bins_y(), largest(p, 2), p.sampling_ratio),
        xs(workspace, p.bins_x(), largest(p, 3), p.sampling_ratio),
        window(workspace, block ? largest(p, 2) : 0, largest(p, 3), block) {}

  // Empties the window, and shapes it for these boxes on this map.
  void start(const Tensor& map, const Visit* begin, const Visit* end, bool is_reading = false) {
    int rows = 1;
    double area = 0;
    for (const Visit* visit = begin; visit < end; ++visit) {
      rows = std::max(rows, visit->rows);
      area += double{1} * visit->rows * (visit->columns + Window<Real>::kSegment);
    }
    window.reset(map, rows);
    takes_rows = is_reading && area > double{1} * map.size[3] * (end[-1].top - begin->top + rows);
  }

  // Points the taps into the window, and has `fill` supply the segments that they need and it lacks.
  template <class Fill>
  void cover(const Roi<Real>& roi, const Fill& fill) {
    constexpr int kSegment = Window<Real>::kSegment;
    ys.build(roi.y, window.row_stride(), window.wrap());
    xs.build(roi.x, window.block());
    for (const Tap<Real>& tap : ys) {
      if (takes_rows) window.need_row(tap.pixel, fill);
      for (int segment = roi.x.first / kSegment; !takes_rows && segment <= roi.x.last / kSegment; ++segment)
        window.need(tap.pixel, segment, fill);
    }
  }

  static int64_t largest(const RoiAlign& p, int axis) {
    int64_t size = 0;
    for (int level = 0; level < p.levels; ++level) size = std::max(size, p.maps[level].size[axis]);
    return size;
  }
};

template <class Real>
auto scratch_pool(Launch& launch, const RoiAlign& p, int block) {
  return PerWorker(launch, [&p, block](Workspace& workspace) { return Scratch<Real>(workspace, p, block); });
}

}  // namespace roihead::ROIHEAD_ISA
