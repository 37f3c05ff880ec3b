// A thread takes one element of the pooled tensor. These grids do not separate into rows and columns, so the features'
// backward pass scatters.
#include "kernels/cuda/fixed_sums.cuh"
#include "kernels/sampling/grids.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;

// The thread's element, numbered in the order of the pooled tensor's memory.
struct Element {
  int64_t box, channel, image, source_channel;
  int bin_y, bin_x;
  bool exists;

  __device__ explicit Element(const Sampling& p) {
    const int64_t index = grid_thread_index(), per_box = p.channels() * p.bins(), rest = index % per_box;
    const bool channels_last = p.pooled.stride[1] == 1;
    const int bin = static_cast<int>(channels_last ? rest / p.channels() : rest % p.bins());
    box = index / per_box;
    exists = box < p.box_count();
    channel = channels_last ? rest % p.channels() : rest / p.bins();
    image = exists ? p.image_index.integer(box) : 0;
    source_channel = p.position_sensitive ? channel * p.bins() + bin : channel;
    bin_y = bin / p.bins_x(), bin_x = bin % p.bins_x();
  }

  __device__ int64_t plane(const Sampling& p) const { return image * p.features.size[1] + source_channel; }
};

// A kernel takes one map, or a whole pyramid. There a thread works on its box's level.
__device__ const Sampling& for_box(const Sampling& p, int64_t) { return p; }
__device__ Sampling for_box(const RoiAlign& p, int64_t box) {
  return on_level(p, box < p.box_count() ? level_of(p, box) : 0);
}

template <class Params>
__device__ int64_t box_of_element(const Params& p) {
  return grid_thread_index() / (p.pooled.size[1] * p.pooled.size[2] * p.pooled.size[3]);
}

struct LevelSums {
  FixedSums of[kMaxLevels];
};

template <class Real>
struct Reduced {
  Real value;
  Sample<Real> y, x;  // of the first sample with the maximum
};

template <class Real, class Grid>
__device__ __forceinline__ Reduced<Real> reduce(const Sampling& p, const Grid& grid, const Element& e) {
  Reduced<Real> result{0, off_map<Real>(), off_map<Real>()};
  Real best = -INFINITY;
  const bool takes_max = Grid::kHasMax && p.takes_max;
  const Real divisor = grid.for_each(e.bin_y, e.bin_x, [&](const Sample<Real>& y, const Sample<Real>& x) {
    Real value = takes_max ? 0 : result.value;
    for_each_tap<Grid>(y, x, [&](int row, int column, Real weight) {
      value = std::fma(weight, p.features.real<Real>(e.image, e.source_channel, row, column), value);
    });
    if (value > best) best = value, result.y = y, result.x = x;
    result.value = takes_max ? best : value;
  });
  if (!takes_max) result.value *= 1 / divisor;
  return result;
}

template <class Grid, class Real, class Params>
__global__ void __launch_bounds__(kThreads, 2) sample_elements(ROIHEAD_PARAMS Params whole) {
  const Sampling& p = for_box(whole, box_of_element(whole));
  const Element e(p);
  if (!e.exists) return;
  p.pooled.set_real(p.usable<Real>(e.box) ? reduce<Real>(p, Grid(p, e.box), e).value : 0, e.box, e.channel, e.bin_y,
                    e.bin_x);
}

template <class Real, class Params>
__global__ void __launch_bounds__(kThreads)
    survey(ROIHEAD_PARAMS Params whole, ROIHEAD_PARAMS LevelSums sums, int64_t per_box) {
  const int64_t box = grid_thread_index() / per_box, source = grid_thread_index() % per_box;
  const Sampling& p = for_box(whole, box);
  if (box >= p.box_count() || !p.usable<Real>(box)) return;
  const int count = p.position_sensitive ? 1 : p.bins(),
            first = p.position_sensitive ? static_cast<int>(source % p.bins()) : 0;
  const int64_t channel = p.position_sensitive ? source / p.bins() : source;
  FixedSums::Incoming incoming{};
  for (int bin = first; bin < first + count; ++bin)
    incoming.include(p.pooled.real<Real>(box, channel, bin / p.bins_x(), bin % p.bins_x()));
  sums.of[p.level].expect(p.image_index.integer(box) * per_box + source, incoming);
}

template <class Grid, class Real, class Params>
__global__ void __launch_bounds__(kThreads, 2) scatter(ROIHEAD_PARAMS Params whole, ROIHEAD_PARAMS LevelSums all) {
  const Sampling& p = for_box(whole, box_of_element(whole));
  const FixedSums& sums = all.of[p.level];
  const Element e(p);
  if (!e.exists || !p.usable<Real>(e.box)) return;
  const Grid grid(p, e.box);
  Real grad = sums.in_units(e.plane(p), p.pooled.real<Real>(e.box, e.channel, e.bin_y, e.bin_x));
  auto add = [&](const Sample<Real>& y, const Sample<Real>& x) {
    for_each_tap<Grid>(y, x,
                       [&](int row, int column, Real weight) { sums.add(e.plane(p), row, column, grad * weight); });
  };
  if (Grid::kHasMax && p.takes_max) {
    const Reduced<Real> winner = reduce<Real>(p, grid, e);
    add(winner.y, winner.x);
  } else {
    grad /= grid.for_each(e.bin_y, e.bin_x, [](const Sample<Real>&, const Sample<Real>&) {});
    grid.for_each(e.bin_y, e.bin_x, add);
  }
}

template <class Real>
struct Partials {
  Real of_warps[kThreads / kWarp];
};

// A block takes the parameters of one region, or of one bin. Its threads share out their elements of the pooled tensor.
template <class Grid, class Real>
__global__ void __launch_bounds__(kThreads, 2) sum_slopes(ROIHEAD_PARAMS Sampling p) {
  const int units = Grid::kPerBin ? p.bins() : 1, bins = p.bins() / units,
            unit = static_cast<int>(block_index() % units);
  const int64_t box = block_index() / units, image = p.image_index.integer(box);
  const Grid grid(p, box);
  Real sums[Grid::kParameters] = {};
  for (int64_t i = thread_index(), count = p.usable<Real>(box) ? p.channels() * bins : 0; i < count; i += kThreads) {
    const int64_t channel = i / bins;
    const int bin = unit + static_cast<int>(i % bins), bin_y = bin / p.bins_x(), bin_x = bin % p.bins_x();
    const Real grad = p.pooled.real<Real>(box, channel, bin_y, bin_x);
    grid.for_each_slope(bin_y, bin_x, [&](int row, int column, const Real* slopes) {
      const Real product = grad * p.features.real<Real>(image, channel, row, column);
      ROIHEAD_UNROLL
      for (int k = 0; k < Grid::kParameters; ++k) sums[k] = std::fma(slopes[k], product, sums[k]);
    });
  }
  ROIHEAD_UNROLL
  for (int k = 0; k < Grid::kParameters; ++k) {
    const Real sum =
        block_reduce(sums[k], shared_memory<Partials<Real>>().of_warps, [](Real a, Real b) { return a + b; });
    if (thread_index() == 0) p.grad.at<Real>(box)[k * units + unit] = sum;
  }
}

int64_t blocks_for(int64_t threads) { return ceil_div(threads, kThreads); }

template <class Kind, class Params>
Status forward(const Params& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return launch_kernel(launch, blocks_for(p.pooled.elements()), kThreads,
                       sample_elements<typename Kind::type, typename Kind::Real, Params>, p);
}

template <class Kind, class Params>
Status backward(const Params& p, const Tensor* grads, int levels, Launch& launch) {
  using Real = typename Kind::Real;
  LevelSums sums{};
  for (int level = 0; level < levels; ++level) sums.of[level] = FixedSums(launch.workspace, grads[level]);
  if (launch.workspace.sizing()) return {};
  for (int level = 0; level < levels; ++level) ROIHEAD_TRY(sums.of[level].clear(launch));
  const int64_t channels = grads->size[1];
  ROIHEAD_TRY(
      launch_kernel(launch, blocks_for(p.box_count() * channels), kThreads, survey<Real, Params>, p, sums, channels));
  ROIHEAD_TRY(launch_kernel(launch, blocks_for(p.pooled.elements()), kThreads,
                            scatter<typename Kind::type, Real, Params>, p, sums));
  for (int level = 0; level < levels; ++level) ROIHEAD_TRY(sums.of[level].write(launch));
  return {};
}

template <class Real>
using Rotated = GridKind<RotatedGrid<Real>, Real>;

}  // namespace

Status sample(const Sampling& p, Launch& launch) {
  return with_grid(p, [&](auto kind) { return forward<decltype(kind)>(p, launch); });
}

Status sample_backward(const Sampling& p, Launch& launch) {
  return with_grid(p, [&](auto kind) { return backward<decltype(kind)>(p, &p.grad, 1, launch); });
}

Status oriented_align(const RoiAlign& p, Launch& launch) {
  return p.pooled.dtype == DType::kFloat64 ? forward<Rotated<double>>(p, launch) : forward<Rotated<float>>(p, launch);
}

Status oriented_align_backward(const RoiAlign& p, Launch& launch) {
  return p.pooled.dtype == DType::kFloat64 ? backward<Rotated<double>>(p, p.maps, p.levels, launch)
                                           : backward<Rotated<float>>(p, p.maps, p.levels, launch);
}

Status grid_backward(const Sampling& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return with_moving_grid(p, [&](auto kind) {
    using Grid = typename decltype(kind)::type;
    using Real = typename decltype(kind)::Real;
    return launch_kernel<Partials<Real>>(launch, p.grad.elements() / Grid::kParameters, kThreads,
                                         sum_slopes<Grid, Real>, p);
  });
}

}  // namespace roihead::cuda
