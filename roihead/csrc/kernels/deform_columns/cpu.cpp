// The maps are first copied into slices: blocks of channels, channels-last. The columns are then made a run of output
// pixels at a time, whose geometry serves all the slices of an offset group. The features' gradient is summed into
// slices, each by one task and in one order, so it needs no atomics.
#include "kernels/cpu/window.h"
#include "kernels/deform_columns/deform_columns.h"

namespace roihead::ROIHEAD_ISA {
namespace {

enum class Pass { kColumns, kFeatures, kOffsets };

template <class Real, int N>
class Columns {
 public:
  explicit Columns(const DeformColumns& p)
      : p_(p),
        blocks_(ceil_div(p.group_channels(), kBlock)),
        slices_(p.images() * p.groups * blocks_),
        map_pixels_(int64_t{p.height()} * p.width()),
        taps_adjoin_(p.columns.stride[1] == 1),
        run_length_(std::max((taps_adjoin_ ? kShortRun : kLongRun) / p.taps(), 1)),
        even_(p.columns.stride[2] == p.columns.size[3] * p.columns.stride[3] ? p.pixels() : p.columns.size[3]),
        runs_(even_ ? p.pixels() / even_ * ceil_div(even_, run_length_) : 0) {}

  Status run(Launch& launch, Pass pass) {
    memory_ = launch.workspace.take<Real>(slices_ * (map_pixels_ + 1) * kBlock);
    const PerWorker pool(launch, [room = std::max(kLongRun, p_.taps())](Workspace& workspace) {
      return Scratch{workspace.take<Corners>(room), workspace.take<Real>((room + kWidth) * kBlock),
                     workspace.take<Real>(kWidth * kBlock), workspace.take<Real>(room * 4)};
    });
    if (launch.workspace.sizing() || p_.grad.elements() == 0) return {};
    if (pass == Pass::kFeatures) {
      launch.threads.for_each(slices_, pool.workers(), [&](int64_t slice, int worker) { spread(slice, pool[worker]); });
      return {};
    }
    launch.threads.for_each(slices_, [&](int64_t slice, int) { read_slice(slice); });
    launch.threads.for_each(p_.images() * p_.groups * runs_, pool.workers(), [&](int64_t task, int worker) {
      const Run run = run_of(task / runs_, task % runs_);
      pass == Pass::kColumns ? gather(run, pool[worker]) : differentiate(run, pool[worker]);
    });
    return {};
  }

 private:
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>, kBlock = N * kWidth;
  // The samples in a run. Each plane of the columns wants a long stretch, and channels-last they have one anyway.
  static constexpr int kLongRun = 2304, kShortRun = 576;

  // Where a sample's corners are in a slice. One that is off the map has a spare pixel of zeros, after the last.
  struct Corners {
    int64_t at[4];
    Real weight[4];
  };

  // A run's samples go by pixel, and then by tap.
  struct Scratch {
    Corners* corners;
    Real* stage;     // a block of channels for each sample
    Real* packed;    // one pixel's columns
    Real* products;  // of each sample's corners
  };

  // Output pixels that are evenly spaced in the columns. `part` counts the offset groups of all images.
  struct Run {
    int64_t part, first;
    int pixels, samples;
  };

  Run run_of(int64_t part, int64_t index) const {
    const int64_t per_stretch = ceil_div(even_, run_length_), start = index % per_stretch * run_length_;
    const auto pixels = static_cast<int>(std::min<int64_t>(run_length_, even_ - start));
    return {part, index / per_stretch * even_ + start, pixels, pixels * p_.taps()};
  }

  Site first_site(const Run& run) const {
    const int64_t width = p_.columns.size[3];
    return {run.part / p_.groups, static_cast<int>(run.part % p_.groups), 0, static_cast<int>(run.first / width),
            static_cast<int>(run.first % width)};
  }

  template <class Body>
  void for_each_site(const Run& run, Body body) const {
    Site site = first_site(run);
    for (int sample = 0; sample < run.samples;) {
      for (site.tap = 0; site.tap < p_.taps(); ++site.tap) body(sample++, site, Deformed<Real>(p_, site));
      if (++site.x == p_.columns.size[3]) site.x = 0, ++site.y;
    }
  }

  __attribute__((flatten)) void locate(const Run& run, Corners* corners) const {
    for_each_site(run, [&](int index, const Site&, const Deformed<Real>& sample) {
      ROIHEAD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t pixel = int64_t{sample.row(i)} * p_.width() + sample.column(i);
        corners[index].at[i] = (sample.on_map() ? pixel : map_pixels_) * kBlock;
        corners[index].weight[i] = sample.on_map() ? sample.weight(i) : 0;
      }
    });
  }

  Real* pixels_of(int64_t slice) const { return memory_ + slice * (map_pixels_ + 1) * kBlock; }
  int64_t channels_of(int64_t slice) const {
    return std::min<int64_t>(kBlock, p_.group_channels() - slice % blocks_ * kBlock);
  }
  int64_t first_channel(int64_t slice) const {
    return slice / blocks_ % p_.groups * p_.group_channels() + slice % blocks_ * kBlock;
  }

  template <class T>
  static void copy(bool reads, Matrix<T> stored, Matrix<Real> own, int64_t rows, int64_t channels) {
    reads ? copy_matrix(stored, own, rows, channels) : copy_matrix(own, stored, rows, channels);
  }

  void copy_slice(bool reads, const Tensor& map, int64_t slice) const {
    with_stored_type<Real>(map, [&](auto element) {
      using T = decltype(element);
      for (int y = 0; y < p_.height() && p_.width() > 0; ++y) {
        T* row = map.at<T>(slice / blocks_ / p_.groups, first_channel(slice), y);
        copy<T>(reads, {row, map.stride[3], map.stride[1]},
                {pixels_of(slice) + int64_t{y} * p_.width() * kBlock, kBlock, 1}, p_.width(), channels_of(slice));
      }
    });
  }

  void read_slice(int64_t slice) const {
    const int64_t first_zero = channels_of(slice) < kBlock ? 0 : map_pixels_;
    std::fill(pixels_of(slice) + first_zero * kBlock, pixels_of(slice + 1), Real{});
    copy_slice(true, p_.features, slice);
  }

  // Between the stage and the columns.
  void copy_run(bool reads, const Run& run, int64_t slice, const Scratch& scratch) const {
    const int taps = p_.taps();
    const int64_t channels = channels_of(slice), *stride = p_.columns.stride;
    const Site site = first_site(run);
    if (reads && channels < kBlock) std::fill_n(scratch.stage, run.samples * kBlock, Real{});
    with_stored_type<Real>(p_.columns, [&](auto element) {
      using T = decltype(element);
      T* const origin = p_.columns.at<T>(site.image, first_channel(slice) * taps, site.y, site.x);
      for (int tap = 0; tap < taps && !taps_adjoin_; ++tap) {
        copy<T>(reads, {origin + tap * stride[1], stride[3], taps * stride[1]},
                {scratch.stage + tap * kBlock, taps * kBlock, 1}, run.pixels, channels);
      }
      for (int pixel = 0; pixel < run.pixels && taps_adjoin_; ++pixel) {
        T* const stored = origin + pixel * stride[3];
        const Matrix<Real> staged{scratch.stage + pixel * taps * kBlock, kBlock, 1};
        if (taps >= kWidth || taps == 1 || channels < kBlock) {
          copy<T>(reads, {stored, 1, taps}, staged, taps, channels);
          continue;
        }
        // Too few taps to transpose as vectors. So it takes a vector's worth, and what comes next overwrites the
        // excess.
        if (reads) copy<T>(true, {stored, 0, 1}, {scratch.packed, 0, 1}, 1, taps * kBlock);
        copy<Real>(reads, {scratch.packed, 1, taps}, staged, kWidth, kBlock);
        if (!reads) copy<T>(false, {stored, 0, 1}, {scratch.packed, 0, 1}, 1, taps * kBlock);
      }
    });
  }

  void gather(const Run& run, const Scratch scratch) const {
    locate(run, scratch.corners);
    for (int64_t slice = run.part * blocks_; slice < (run.part + 1) * blocks_; ++slice) {
      const Real* pixels = pixels_of(slice);
      for (int sample = 0, samples = run.samples; sample < samples; ++sample) {
        const Corners& corners = scratch.corners[sample];
        V sums[N] = {};
        ROIHEAD_UNROLL
        for (int i = 0; i < 4; ++i) {
          ROIHEAD_UNROLL
          for (int n = 0; n < N; ++n)
            sums[n] = multiply_add(splat(corners.weight[i]), load(pixels + corners.at[i] + n * kWidth), sums[n]);
        }
        ROIHEAD_UNROLL
        for (int n = 0; n < N; ++n) store(scratch.stage + sample * kBlock + n * kWidth, sums[n]);
      }
      copy_run(false, run, slice, scratch);
    }
  }

  void spread(int64_t slice, const Scratch scratch) const {
    Real* const pixels = pixels_of(slice);
    std::fill(pixels, pixels_of(slice + 1), Real{});
    for (int64_t index = 0; index < runs_; ++index) {
      const Run run = run_of(slice / blocks_, index);
      locate(run, scratch.corners);
      copy_run(true, run, slice, scratch);
      for (int sample = 0; sample < run.samples; ++sample) {
        const Corners corners = scratch.corners[sample];
        ROIHEAD_UNROLL
        for (int n = 0; n < N; ++n) {
          const V grad = load(scratch.stage + sample * kBlock + n * kWidth);
          ROIHEAD_UNROLL
          for (int i = 0; i < 4; ++i) {
            Real* sum = pixels + corners.at[i] + n * kWidth;
            store(sum, multiply_add(splat(corners.weight[i]), grad, load(sum)));
          }
        }
      }
    }
    copy_slice(false, p_.grad, slice);
  }

  void differentiate(const Run& run, const Scratch scratch) const {
    locate(run, scratch.corners);
    std::fill_n(scratch.products, run.samples * 4, Real{});
    for (int64_t slice = run.part * blocks_; slice < (run.part + 1) * blocks_; ++slice) {
      const Real* pixels = pixels_of(slice);
      copy_run(true, run, slice, scratch);
      for (int sample = 0; sample < run.samples; ++sample) {
        const Real* grads = scratch.stage + sample * kBlock;
        ROIHEAD_UNROLL
        for (int i = 0; i < 4; ++i)
          scratch.products[sample * 4 + i] += sum_of_lanes(products<N>(grads, pixels + scratch.corners[sample].at[i]));
      }
    }
    for_each_site(run, [&](int index, const Site& site, const Deformed<Real>& sample) {
      sample.write_gradients(p_, site, scratch.products + index * 4);
    });
  }

  const DeformColumns& p_;
  const int64_t blocks_, slices_, map_pixels_;  // `blocks_` is of one offset group
  const bool taps_adjoin_;
  const int run_length_;
  const int64_t even_, runs_;  // how many pixels on end are evenly spaced, and the runs of one part
  Real* memory_ = nullptr;
};

Status run(const DeformColumns& p, Launch& launch, Pass pass) {
  auto in = [&](auto real) {
    using Real = decltype(real);
    return with_window_width<Real>(
        p.group_channels(), [&](auto vectors) { return Columns<Real, decltype(vectors)::value>(p).run(launch, pass); });
  };
  return p.features.dtype == DType::kFloat64 ? in(double{}) : in(float{});
}

}  // namespace

Status deform_columns(const DeformColumns& p, Launch& launch) { return run(p, launch, Pass::kColumns); }
Status deform_columns_backward(const DeformColumns& p, Launch& launch) { return run(p, launch, Pass::kFeatures); }
Status deform_offsets_backward(const DeformColumns& p, Launch& launch) { return run(p, launch, Pass::kOffsets); }

}  // namespace roihead::ROIHEAD_ISA
