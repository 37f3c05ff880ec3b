// A task takes a block of one image's channels through that image's regions, by way of a window on the whole map.
// A position-sensitive op has a task for each bin too, since each bin has channels of its own. In the backward pass a
// task alone owns those channels of the gradient, so it needs no atomics. Each block of channels has its own copy of a
// grid's gradient, and those are added up in order.
#include <functional>
#include <numeric>

#include "kernels/cpu/window.h"
#include "kernels/sampling/grids.h"

namespace roihead::ROIHEAD_ISA {
namespace {

// The output, the features' gradient, or that of what moves the grid.
enum class Pass { kForward, kFeatures, kGrid };

bool reads_features(const Sampling& p, Pass pass) { return pass != Pass::kFeatures || p.takes_max; }

// One task's share of the tensors, with everything that depends on their dtype but not on the grid.
template <class Real>
struct Share {
  // How the features are read. Many samples reach most of the map, and a few that have channels to themselves would
  // waste most of a segment.
  enum Reading { kWhole, kBySegment, kByPixel };

  Tensor features, pooled, grad;  // views of its image, channels and bins
  int first_bin;
  Window<Real> values, sums;
  const Real* origin = nullptr;  // of the window of values, or of a map that needs none
  int64_t row_stride = 0, pixel_stride = 0;
  Reading reading = kBySegment;
  Real lone_pixel[4 * kLanes<Real>] = {};
  Real* grid_grad = nullptr;  // its block's

  static Tensor narrowed(Tensor tensor, int64_t offset, int64_t channels, int64_t channel_step) {
    if (tensor.elements() == 0) offset = 0;  // its data may be null
    with_stored_type<Real>(tensor, [&](auto element) { tensor.data = tensor.at<decltype(element)>() + offset; });
    tensor.size[1] = channels;
    tensor.stride[1] *= channel_step;
    return tensor;
  }

  void aim(const Sampling& p, Pass pass, int64_t image, int64_t channel, int bin) {
    const int64_t channels = std::min<int64_t>(values.block(), p.channels() - channel),
                  step = p.position_sensitive ? p.bins() : 1;
    auto of_map = [&](const Tensor& map) {
      return narrowed(map, image * map.stride[0] + (channel * step + bin) * map.stride[1], channels, step);
    };
    const int64_t* stride = p.pooled.stride;
    pooled = narrowed(p.pooled, channel * stride[1] + bin / p.bins_x() * stride[2] + bin % p.bins_x() * stride[3],
                      channels, 1);
    if (p.position_sensitive) pooled.size[2] = pooled.size[3] = 1;
    first_bin = bin;
    if (reads_features(p, pass)) values.reset(features = of_map(p.features), p.height());
    origin = values.pixels(), row_stride = values.row_stride(), pixel_stride = values.block();
    const bool is_wide = features.dtype == DType::kFloat32 || features.dtype == DType::kFloat64;
    if (reads_features(p, pass) && is_wide && features.stride[1] == 1 && channels == values.block()) {
      origin = features.at<Real>(), row_stride = features.stride[2], pixel_stride = features.stride[3];
      reading = kWhole;
    }
    if (pass == Pass::kFeatures) sums.reset(grad = of_map(p.grad), p.height());
  }

  __attribute__((noinline)) void read(int y, int64_t x, int64_t count, Real* pixels) const {
    with_stored_type<Real>(features, [&](auto element) {
      values.reader(features, features.at<decltype(element)>(), features.size[1])(y, x, count, pixels);
    });
  }

  // Makes sure that the window holds a sample's pixels.
  ROIHEAD_INLINE void need_values(const Sample<Real>& y, const Sample<Real>& x) {
    if (reading == kBySegment && y.low >= 0 && x.low >= 0) read_around(y, x);
  }

  __attribute__((noinline)) void read_around(Sample<Real> y, Sample<Real> x) {
    auto fill = [&](auto... segment) { read(segment...); };
    for (int row = y.low; row <= y.high; ++row) {
      for (int segment = x.low / Window<Real>::kSegment; segment <= x.high / Window<Real>::kSegment; ++segment)
        values.need(row, segment, fill);
    }
  }

  void read_everything() {
    for (int y = 0; y < features.size[2]; ++y) values.need_row(y, [&](auto... row) { read(row...); });
    reading = kWhole;
  }

  ROIHEAD_INLINE const Real* value(int y, int x) {
    return reading == kByPixel ? read_pixel(y, x) : origin + y * row_stride + x * pixel_stride;
  }

  __attribute__((noinline)) const Real* read_pixel(int y, int x) {
    for (int c = 0; c < features.size[1]; ++c) lone_pixel[c] = features.real<Real>(0, c, y, x);
    return lone_pixel;
  }

  __attribute__((noinline)) void clear(int y, int64_t x, int64_t count, Real* pixels) const {
    sums.zeroer()(y, x, count, pixels);
  }

  ROIHEAD_INLINE Real* sum(int y, int x) {
    sums.need(y, x / Window<Real>::kSegment, [&](auto... segment) { clear(segment...); });
    return sums.pixels() + y * sums.row_stride() + int64_t{x} * sums.block();
  }

  // Between `pooled` and a stage of bins by channels.
  __attribute__((noinline)) void copy_bins(bool to_stage, int box, int bin, int count, Real* stage) const {
    with_stored_type<Real>(pooled, [&](auto element) {
      const Matrix<Real> staged{stage, values.block(), 1};
      const auto stored = pooled_bins<decltype(element)>(pooled, box, 0, bin);
      to_stage ? copy_matrix(stored, staged, count, pooled.size[1])
               : copy_matrix(staged, stored, count, pooled.size[1]);
    });
  }

  __attribute__((noinline)) void write_gradient() const {
    if (grad.elements() == 0) return;
    with_stored_type<Real>(grad, [&](auto element) {
      using T = decltype(element);
      for (int y = 0; y < grad.size[2]; ++y)
        sums.write_row(y, Matrix<T>{grad.at<T>(0, 0, y), grad.stride[3], grad.stride[1]}, grad.size[1]);
    });
  }
};

// One bin of one region, for N vectors of channels.
template <class Grid, class Real, int N>
struct Bin {
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  const Grid& grid;
  int bin_y, bin_x;
  Share<Real>& share;

  ROIHEAD_INLINE void add_sample(const Sample<Real>& y, const Sample<Real>& x, V (&sums)[N]) const {
    share.need_values(y, x);
    for_each_tap<Grid>(y, x, [&](int row, int column, Real weight) __attribute__((always_inline)) {
      const Real* pixel = share.value(row, column);
      ROIHEAD_UNROLL
      for (int n = 0; n < N; ++n) sums[n] = multiply_add(splat(weight), load(pixel + n * kWidth), sums[n]);
    });
  }

  __attribute__((flatten)) void mean(Real* out) const {
    V sums[N] = {};
    const Real part = 1 / grid.for_each(bin_y, bin_x, [&](const auto& y, const auto& x) { add_sample(y, x, sums); });
    for (int n = 0; n < N; ++n) store(out + n * kWidth, sums[n] * part);
  }

  // Also gives the number of the first sample that has the maximum, or -1 for none.
  __attribute__((flatten)) void max(Real* out, decltype(V{} > V{}) (&winners)[N]) const {
    using Numbers = decltype(V{} > V{});
    V best[N];
    for (int n = 0; n < N; ++n) best[n] = splat<Real>(-INFINITY), winners[n] = Numbers{} - 1;
    Numbers number{};
    grid.for_each(bin_y, bin_x, [&](const auto& y, const auto& x) {
      V value[N] = {};
      add_sample(y, x, value);
      ROIHEAD_UNROLL
      for (int n = 0; n < N; ++n) {
        winners[n] = value[n] > best[n] ? number : winners[n];
        best[n] = larger(best[n], value[n]);
      }
      number += 1;
    });
    for (int n = 0; n < N; ++n) store(out + n * kWidth, number[0] ? best[n] : V{});
  }

  void pool(Real* out, [[maybe_unused]] bool takes_max) const {
    if constexpr (Grid::kHasMax) {
      decltype(V{} > V{}) winners[N];
      if (takes_max) return max(out, winners);
    }
    mean(out);
  }

  void spread(Real* grads, bool takes_max) const {
    decltype(V{} > V{}) winners[N] = {}, number{};
    if constexpr (Grid::kHasMax) {
      Real unused[N * kWidth];
      if (takes_max) max(unused, winners);
    }
    const Real part = takes_max ? 1 : 1 / grid.for_each(bin_y, bin_x, [](const auto&, const auto&) {});
    grid.for_each(bin_y, bin_x, [&](const auto& y, const auto& x) {
      for_each_tap<Grid>(y, x, [&](int row, int column, Real weight) {
        Real* pixel = share.sum(row, column);
        ROIHEAD_UNROLL
        for (int n = 0; n < N; ++n) {
          const V grad = !Grid::kHasMax || winners[n] == number ? load(grads + n * kWidth) : V{};
          store(pixel + n * kWidth, multiply_add(splat(weight * part), grad, load(pixel + n * kWidth)));
        }
      });
      number += takes_max;
    });
  }
};

template <class Grid, class Real, int N>
void process_region(const Sampling& p, Pass pass, int box, Share<Real>& share) {
  const bool backward = pass == Pass::kFeatures;
  alignas(64) Real stage[kStagedBins][N * kLanes<Real>];
  const bool usable = p.usable<Real>(box);
  if (!usable && (backward || p.pooled_is_zero)) return;
  const Grid grid(p, box);
  for_each_bin_run(share.pooled, [&](int first, int count) {
    if (!usable || (backward && share.pooled.size[1] < N * kLanes<Real>)) memset(stage, 0, count * sizeof stage[0]);
    if (backward) share.copy_bins(true, box, first, count, stage[0]);
    Bin<Grid, Real, N> bin{grid, (share.first_bin + first) / p.bins_x(), (share.first_bin + first) % p.bins_x(), share};
    for (int i = 0; i < count && usable; ++i) {
      backward ? bin.spread(stage[i], p.takes_max) : bin.pool(stage[i], p.takes_max);
      if (++bin.bin_x == p.bins_x()) bin.bin_x = 0, ++bin.bin_y;
    }
    if (!backward) share.copy_bins(false, box, first, count, stage[0]);
  });
}

template <class Grid, class Real, int N>
__attribute__((flatten)) void sum_slopes(const Sampling& p, Pass, int box, Share<Real>& share) {
  alignas(64) Real stage[kStagedBins][N * kLanes<Real>];
  if (!p.usable<Real>(box)) return;
  const Grid grid(p, box);
  const int units = Grid::kPerBin ? p.bins() : 1;
  Real* const grad = share.grid_grad + int64_t{box} * Grid::kParameters * units;
  for_each_bin_run(share.pooled, [&](int first, int count) {
    if (share.pooled.size[1] < N * kLanes<Real>) memset(stage, 0, count * sizeof stage[0]);
    share.copy_bins(true, box, first, count, stage[0]);
    for (int bin = first; bin < first + count; ++bin) {
      Vector<Real> sums[Grid::kParameters] = {};
      grid.for_each_slope(bin / p.bins_x(), bin % p.bins_x(), [&](int row, int column, const Real* slopes) {
        share.need_values({row, row, 1, 0}, {column, column, 1, 0});
        const Vector<Real> product = products<N>(stage[bin - first], share.value(row, column));
        ROIHEAD_UNROLL
        for (int k = 0; k < Grid::kParameters; ++k) sums[k] = multiply_add(splat(slopes[k]), product, sums[k]);
      });
      for (int k = 0; k < Grid::kParameters; ++k) grad[k * units + bin % units] += sum_of_lanes(sums[k]);
    }
  });
}

template <class Real>
Status run_tasks(const Sampling& p, Launch& launch, Pass pass, int block,
                 void (*process)(const Sampling&, Pass, int, Share<Real>&)) {
  const bool backward = pass == Pass::kFeatures;
  const int64_t blocks = ceil_div(p.channels(), block), slices = blocks * (p.position_sensitive ? p.bins() : 1);
  const int64_t parameters = pass == Pass::kGrid ? p.grad.elements() : 0;
  int* order = launch.workspace.take<int>(p.box_count());
  Real* grid_grads = launch.workspace.take<Real>(blocks * parameters);
  const PerWorker pool(launch, [&](Workspace& workspace) {
    return Share<Real>{{},
                       {},
                       {},
                       0,
                       {workspace, reads_features(p, pass) ? p.height() : 0, p.width(), block},
                       {workspace, backward ? p.height() : 0, p.width(), block}};
  });
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(check_image_indices(p.image_index, p.images()));
  auto image_of = [&](int box) { return p.levels && p.levels[box] != p.level ? -1 : p.image_index.integer(box); };
  // Going down the map keeps it in cache. A gradient's sums keep the regions' own order.
  auto place = [&](int box) { return ~make_key(backward ? 0 : p.regions.real(box, 1), box); };
  int* const order_end = order + p.box_count();
  std::iota(order, order_end, 0);
  std::sort(order, order_end,
            [&](int a, int b) { return std::pair(image_of(a), place(a)) < std::pair(image_of(b), place(b)); });
  std::fill_n(grid_grads, blocks * parameters, Real{});

  // With too few tasks for the workers, the passes that allow it also share out each image's regions.
  const int64_t parts = backward ? 1 : ceil_div(pool.workers(), std::max<int64_t>(p.images() * slices, 1));
  launch.threads.for_each(p.images() * slices * parts, pool.workers(), [&](int64_t task, int worker) {
    const int64_t image = task / parts / slices, slice = task / parts % slices, part = task % parts;
    const int* begin = std::partition_point(order, order_end, [&](int box) { return image_of(box) < image; });
    const int64_t count =
        std::partition_point(order, order_end, [&](int box) { return image_of(box) <= image; }) - begin;
    if (count == 0 && !backward) return;
    Share<Real> share = pool[worker];
    share.aim(p, pass, image, slice % blocks * block, static_cast<int>(slice / blocks));
    share.grid_grad = grid_grads + slice * parameters;
    const int *first = begin + count * part / parts, *past = begin + count * (part + 1) / parts;
    const int64_t pixels = int64_t{p.height()} * p.width(), bins = share.pooled.size[2] * share.pooled.size[3];
    int64_t samples = 0;  // counted only as far as it matters
    for (const int* box = first; box < past && samples <= pixels / 4; ++box) samples += p.usable<Real>(*box) * bins;
    if (reads_features(p, pass) && share.reading != Share<Real>::kWhole) {
      if (samples > pixels / 4) share.read_everything();
      if (p.position_sensitive && samples < pixels / 128) share.reading = Share<Real>::kByPixel;
    }
    for (const int* box = first; box < past; ++box) process(p, pass, *box, share);
    if (backward) share.write_gradient();
  });
  for (int64_t i = 0, per_box = parameters / std::max<int64_t>(p.box_count(), 1); i < parameters; ++i) {
    Real sum = 0;
    for (int64_t slice = 0; slice < blocks; ++slice) sum += grid_grads[slice * parameters + i];
    p.grad.at<Real>(i / per_box)[i % per_box] = sum;
  }
  return {};
}

Status run(const Sampling& p, Launch& launch, Pass pass) {
  return with_grid(p, [&](auto kind) {
    using Kind = decltype(kind);
    using Real = typename Kind::Real;
    return with_window_width<Real>(p.channels(), [&](auto vectors) {
      return run_tasks<Real>(p, launch, pass, vectors * kLanes<Real>,
                             process_region<typename Kind::type, Real, decltype(vectors)::value>);
    });
  });
}

Status run_levels(const RoiAlign& p, Launch& launch, Pass pass) {
  int* levels = launch.workspace.take<int>(p.box_count());
  for (int64_t box = 0; box < p.box_count() && !launch.workspace.sizing(); ++box) levels[box] = level_of(p, box);
  for (int level = 0; level < p.levels; ++level) {
    Sampling own = on_level(p, level);
    own.levels = levels;
    ROIHEAD_TRY(run(own, launch, pass));
  }
  return {};
}

}  // namespace

Status oriented_align(const RoiAlign& p, Launch& launch) { return run_levels(p, launch, Pass::kForward); }
Status oriented_align_backward(const RoiAlign& p, Launch& launch) { return run_levels(p, launch, Pass::kFeatures); }
Status sample(const Sampling& p, Launch& launch) { return run(p, launch, Pass::kForward); }
Status sample_backward(const Sampling& p, Launch& launch) { return run(p, launch, Pass::kFeatures); }

Status grid_backward(const Sampling& p, Launch& launch) {
  return with_moving_grid(p, [&](auto kind) {
    using Kind = decltype(kind);
    using Real = typename Kind::Real;
    return with_window_width<Real>(p.channels(), [&](auto vectors) {
      return run_tasks<Real>(p, launch, Pass::kGrid, vectors * kLanes<Real>,
                             sum_slopes<typename Kind::type, Real, decltype(vectors)::value>);
    });
  });
}

}  // namespace roihead::ROIHEAD_ISA
