// A thread takes one element of the pooled tensor.
//
// Note: sums that repeat
// These grids do not separate into rows and columns, so the backward pass scatters. Float atomics would make its sums
// depend on the order of arrival. It adds 64-bit integers instead, for which order does not matter. Each plane of the
// gradient has its own unit, a power of two, from its largest incoming value and the number of them, so that no sum can
// overflow. With a million of them the unit is 2^-38 of the largest.
#include "kernels/cuda/launch.cuh"
#include "kernels/sampling/grids.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;
using Fixed = unsigned long long;  // in two's complement, since CUDA's atomicAdd is unsigned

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

template <class Real>
struct Reduced {
  Real value;
  Sample<Real> y, x;  // of the first sample with the maximum
};

template <class Real, class Grid>
__device__ __forceinline__ Reduced<Real> reduce(const Sampling& p, const Grid& grid, const Element& e) {
  Reduced<Real> result{0, off_map<Real>(), off_map<Real>()};
  Real best = -INFINITY;
  const Real divisor = grid.for_each(e.bin_y, e.bin_x, [&](const Sample<Real>& y, const Sample<Real>& x) {
    Real value = p.takes_max ? 0 : result.value;
    for_each_tap<Grid>(y, x, [&](int row, int column, Real weight) {
      value = std::fma(weight, p.features.real<Real>(e.image, e.source_channel, row, column), value);
    });
    if (value > best) best = value, result.y = y, result.x = x;
    result.value = p.takes_max ? best : value;
  });
  if (!p.takes_max) result.value *= 1 / divisor;
  return result;
}

template <class Grid, class Real>
__global__ void __launch_bounds__(kThreads, 2) sample_elements(ROIHEAD_PARAMS Sampling p) {
  const Element e(p);
  if (!e.exists) return;
  p.pooled.set_real(p.usable<Real>(e.box) ? reduce<Real>(p, Grid(p, e.box), e).value : 0, e.box, e.channel, e.bin_y,
                    e.bin_x);
}

// What a plane of the gradient receives. Zeros mean nothing.
struct Incoming {
  Fixed largest;  // the bits of a double that is not negative, which order as it does. NaN comes last
  Fixed count;

  // A value times 2^exponent() is in the plane's unit. A sample's weights sum to at most 9, where it extrapolates.
  __device__ int exponent() const {
    return 58 - (static_cast<int>(largest >> 52) - 1022) -
           (static_cast<int>(bit_cast<Fixed>(static_cast<double>(count)) >> 52) - 1022);
  }
  __device__ bool finite() const { return is_finite(bit_cast<double>(largest)); }
};

template <class Real>
__global__ void __launch_bounds__(kThreads) survey(ROIHEAD_PARAMS Sampling p, Incoming* planes) {
  const int64_t per_box = p.features.size[1], box = grid_thread_index() / per_box,
                source = grid_thread_index() % per_box;
  if (box >= p.box_count() || !p.usable<Real>(box)) return;
  const int count = p.position_sensitive ? 1 : p.bins(),
            first = p.position_sensitive ? static_cast<int>(source % p.bins()) : 0;
  const int64_t channel = p.position_sensitive ? source / p.bins() : source;
  Fixed largest = 0;
  for (int bin = first; bin < first + count; ++bin) {
    const double grad = p.pooled.real<Real>(box, channel, bin / p.bins_x(), bin % p.bins_x());
    largest = larger(largest, bit_cast<Fixed>(grad) << 1 >> 1);
  }
  Incoming& plane = planes[p.image_index.integer(box) * per_box + source];
  atomicMax(&plane.largest, largest);
  atomicAdd(&plane.count, static_cast<Fixed>(count));
}

template <class Grid, class Real>
__global__ void __launch_bounds__(kThreads, 2) scatter(ROIHEAD_PARAMS Sampling p, Incoming* planes, Fixed* sums) {
  const Element e(p);
  if (!e.exists || !p.usable<Real>(e.box) || !planes[e.plane(p)].finite()) return;
  const Grid grid(p, e.box);
  Real grad = std::ldexp(p.pooled.real<Real>(e.box, e.channel, e.bin_y, e.bin_x), planes[e.plane(p)].exponent());
  auto add = [&](const Sample<Real>& y, const Sample<Real>& x) {
    for_each_tap<Grid>(y, x, [&](int row, int column, Real weight) {
      atomicAdd(&sums[(e.plane(p) * p.height() + row) * p.width() + column],
                static_cast<Fixed>(std::llrint(grad * weight)));
    });
  };
  if (p.takes_max) {
    const Reduced<Real> winner = reduce<Real>(p, grid, e);
    add(winner.y, winner.x);
  } else {
    grad /= grid.for_each(e.bin_y, e.bin_x, [](const Sample<Real>&, const Sample<Real>&) {});
    grid.for_each(e.bin_y, e.bin_x, add);
  }
}

// A plane that received anything but finite values is all NaN, which is what a loss scaler looks for.
template <class Real>
__global__ void __launch_bounds__(kThreads) write_gradient(ROIHEAD_PARAMS Sampling p, Incoming* planes, Fixed* sums) {
  const int64_t index = grid_thread_index(), row = index / p.width(), plane = row / p.height(),
                channels = p.features.size[1];
  if (plane >= p.images() * channels) return;
  const Real sum = std::ldexp(static_cast<Real>(static_cast<long long>(sums[index])), -planes[plane].exponent());
  p.grad.set_real(planes[plane].finite() ? sum : Real(NAN), plane / channels, plane % channels, row % p.height(),
                  index % p.width());
}

template <class Real>
struct ThetaShared {
  Real partial[kThreads / kWarp];
};

// A block takes one matrix. Its warps share out the channels, and a warp's lanes the bins.
template <class Real>
__global__ void __launch_bounds__(kThreads, 2) sum_theta(ROIHEAD_PARAMS Sampling p) {
  const int64_t box = block_index();
  const AffineGrid<Real> grid(p, box);
  Real sums[6] = {};
  for (int bin = thread_index() % kWarp, bins = p.usable<Real>(box) ? p.bins() : 0; bin < bins; bin += kWarp) {
    grid.add_gradient(p, box, bin, thread_index() / kWarp, kThreads / kWarp, sums);
  }
  ROIHEAD_UNROLL
  for (int i = 0; i < 6; ++i) {
    const Real sum =
        block_reduce(sums[i], shared_memory<ThetaShared<Real>>().partial, [](Real a, Real b) { return a + b; });
    if (thread_index() == 0) p.grad.at<Real>(box)[i] = sum;
  }
}

int64_t blocks_for(int64_t threads) { return ceil_div(threads, kThreads); }

}  // namespace

Status sample(const Sampling& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return with_grid(p, [&](auto kind) {
    using Kind = decltype(kind);
    return launch_kernel(launch, blocks_for(p.pooled.elements()), kThreads,
                         sample_elements<typename Kind::type, typename Kind::Real>, p);
  });
}

Status sample_backward(const Sampling& p, Launch& launch) {
  const int64_t plane_count = p.images() * p.features.size[1];
  Incoming* planes = launch.workspace.take<Incoming>(plane_count);
  Fixed* sums = launch.workspace.take<Fixed>(p.features.elements());
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(zero(launch, planes, plane_count));
  ROIHEAD_TRY(zero(launch, sums, p.features.elements()));
  return with_grid(p, [&](auto kind) -> Status {
    using Real = typename decltype(kind)::Real;
    ROIHEAD_TRY(
        launch_kernel(launch, blocks_for(p.box_count() * p.features.size[1]), kThreads, survey<Real>, p, planes));
    ROIHEAD_TRY(launch_kernel(launch, blocks_for(p.pooled.elements()), kThreads,
                              scatter<typename decltype(kind)::type, Real>, p, planes, sums));
    return launch_kernel(launch, blocks_for(p.features.elements()), kThreads, write_gradient<Real>, p, planes, sums);
  });
}

Status theta_backward(const Sampling& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  if (p.grad.dtype == DType::kFloat64)
    return launch_kernel<ThetaShared<double>>(launch, p.box_count(), kThreads, sum_theta<double>, p);
  return launch_kernel<ThetaShared<float>>(launch, p.box_count(), kThreads, sum_theta<float>, p);
}

}  // namespace roihead::cuda
