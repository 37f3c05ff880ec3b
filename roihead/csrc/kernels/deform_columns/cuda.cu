// A thread takes one site and a few of its group's channels, which share its geometry. For the offsets' gradient it
// takes them all. Neighbouring threads take neighbouring elements of the columns, in either layout.
#include "kernels/cuda/fixed_sums.cuh"
#include "kernels/deform_columns/deform_columns.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 8;

int64_t blocks_for(const DeformColumns& p, int64_t per_thread) {
  return ceil_div(
      p.images() * p.groups * p.taps() * p.pixels() * ceil_div(larger<int64_t>(p.group_channels(), 1), per_thread),
      kThreads);
}

// The thread's site, and its channels from `first` up to `past`.
struct Share {
  Site site;
  int64_t first, past;

  __device__ Share(const DeformColumns& p, int64_t per_thread) {
    int64_t rest = grid_thread_index();
    auto take = [&](int64_t count) {
      const auto digit = static_cast<int>(rest % count);
      rest /= count;
      return digit;
    };
    const bool channels_last = p.columns.stride[1] == 1;
    if (!channels_last) site.x = take(p.columns.size[3]), site.y = take(p.columns.size[2]);
    site.tap = take(p.taps());
    const int64_t within = take(ceil_div(larger<int64_t>(p.group_channels(), 1), per_thread)) * per_thread;
    site.group = take(p.groups);
    if (channels_last) site.x = take(p.columns.size[3]), site.y = take(p.columns.size[2]);
    site.image = rest;
    first = site.group * p.group_channels() + within;
    past = first + smaller(per_thread, p.group_channels() - within);
  }
};

template <class Real>
__device__ Real column_grad(const DeformColumns& p, const Site& site, int64_t channel) {
  return p.columns.real<Real>(site.image, channel * p.taps() + site.tap, site.y, site.x);
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather(ROIHEAD_PARAMS DeformColumns p) {
  using Real = RealFor<T>;
  const auto [site, first, past] = Share(p, kChannels);
  if (site.image >= p.images()) return;
  const Deformed<Real> sample(p, site);
  for (int64_t c = first; c < past; ++c) {
    Real sum = 0;
    if (sample.on_map()) {
      ROIHEAD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto value = static_cast<Real>(*p.features.at<T>(site.image, c, sample.row(i), sample.column(i)));
        sum = std::fma(sample.weight(i), value, sum);
      }
    }
    *p.columns.at<T>(site.image, c * p.taps() + site.tap, site.y, site.x) = static_cast<T>(sum);
  }
}

// A block takes one plane of the columns.
template <class Real>
__global__ void __launch_bounds__(kThreads) survey(ROIHEAD_PARAMS DeformColumns p, FixedSums sums) {
  const int64_t plane = block_index() / p.taps(), channel = plane % p.features.size[1], width = p.columns.size[3];
  Site site{plane / p.features.size[1], static_cast<int>(channel / p.group_channels()),
            static_cast<int>(block_index() % p.taps()), 0, 0};
  FixedSums::Incoming incoming{};
  for (int64_t pixel = thread_index(); pixel < p.pixels(); pixel += kThreads) {
    site.y = static_cast<int>(pixel / width), site.x = static_cast<int>(pixel % width);
    const Deformed<Real> sample(p, site);
    if (sample.on_map()) incoming.include(column_grad<Real>(p, site, channel) * sample.mask);
  }
  sums.expect(plane, incoming);
}

template <class Real>
__global__ void __launch_bounds__(kThreads) scatter(ROIHEAD_PARAMS DeformColumns p, FixedSums sums) {
  const auto [site, first, past] = Share(p, kChannels);
  if (site.image >= p.images()) return;
  const Deformed<Real> sample(p, site);
  for (int64_t c = first; c < past && sample.on_map(); ++c) {
    const int64_t plane = site.image * p.features.size[1] + c;
    const Real grad = sums.in_units(plane, column_grad<Real>(p, site, c) * sample.mask);
    ROIHEAD_UNROLL
    for (int i = 0; i < 4; ++i)
      sums.add(plane, sample.row(i), sample.column(i), grad * corner_weight(sample.y, sample.x, i));
  }
}

template <class Real>
__global__ void __launch_bounds__(kThreads) differentiate(ROIHEAD_PARAMS DeformColumns p) {
  const auto [site, first, past] = Share(p, INT_MAX);
  if (site.image >= p.images()) return;
  const Deformed<Real> sample(p, site);
  Real products[4] = {};
  for (int64_t c = first; c < past && sample.on_map(); ++c) {
    const Real grad = column_grad<Real>(p, site, c);
    ROIHEAD_UNROLL
    for (int i = 0; i < 4; ++i)
      products[i] = std::fma(grad, p.features.real<Real>(site.image, c, sample.row(i), sample.column(i)), products[i]);
  }
  sample.write_gradients(p, site, products);
}

}  // namespace

Status deform_columns(const DeformColumns& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return with_float_type(p.features.dtype, [&](auto element) {
    return launch_kernel(launch, blocks_for(p, kChannels), kThreads, gather<decltype(element)>, p);
  });
}

Status deform_columns_backward(const DeformColumns& p, Launch& launch) {
  const FixedSums sums(launch.workspace, p.grad);
  if (launch.workspace.sizing()) return {};
  const bool wide = p.features.dtype == DType::kFloat64;
  ROIHEAD_TRY(sums.clear(launch));
  ROIHEAD_TRY(
      launch_kernel(launch, p.images() * p.columns.size[1], kThreads, wide ? survey<double> : survey<float>, p, sums));
  ROIHEAD_TRY(
      launch_kernel(launch, blocks_for(p, kChannels), kThreads, wide ? scatter<double> : scatter<float>, p, sums));
  return sums.write(launch);
}

Status deform_offsets_backward(const DeformColumns& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  const auto kernel = p.features.dtype == DType::kFloat64 ? differentiate<double> : differentiate<float>;
  return launch_kernel(launch, blocks_for(p, INT_MAX), kThreads, kernel, p);
}

}  // namespace roihead::cuda
