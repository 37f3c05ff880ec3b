// A block pools one box, from whichever level it belongs to. It tabulates the box's samples once, and then works
// through pieces of up to kChannels by kBins.
#include "kernels/cuda/launch.cuh"
#include "kernels/roi_align/roi_align.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChannels = 64;
constexpr int kBins = 64;
constexpr int kTableSize = kThreads / 2;
constexpr int64_t kBlocksToFillGpu = 2048;

// Adjacent channels that one instruction loads or stores.
template <class T, int Width>
struct alignas(sizeof(T) * Width) Pack {
  T values[Width];
};

template <class Real>
struct PoolShared {
  Sample<Real> tables[2][kTableSize];
  Roi<Real> roi;
  Real stage[kChannels][kBins + 1];  // turns the order of reading into that of writing. The odd pitch spreads the banks
};

// An axis's samples, from the table unless a large adaptive box has more than it holds.
template <class Real>
struct Sampler {
  const Axis<Real>& axis;
  Sample<Real>* table;
  int per_bin;  // 0 if not tabulated

  __device__ Sampler(const Axis<Real>& axis, Sample<Real>* table, int bins)
      : axis(axis),
        table(table),
        per_bin(axis.samples_per_bin * static_cast<Real>(bins) <= kTableSize ? static_cast<int>(axis.samples_per_bin)
                                                                             : 0) {}

  __device__ void tabulate(int entry, int bins) const {
    if (entry < bins * per_bin) table[entry] = axis.sample(entry / per_bin, static_cast<Real>(entry % per_bin));
  }

  __device__ SampleRun<Real> run(int bin) const {
    return per_bin ? SampleRun<Real>{0, per_bin} : axis.run(bin, axis.first, axis.last);
  }

  __device__ Sample<Real> sample(int bin, const SampleRun<Real>& run, int i) const {
    return per_bin ? table[bin * per_bin + i] : axis.sample(bin, run.first + static_cast<Real>(i));
  }
};

template <class T, int Width, class Real>
__device__ __forceinline__ void add_pixel(const T* pixel, Real weight, Real (&sums)[Width]) {
  const auto pack = *reinterpret_cast<const Pack<T, Width>*>(pixel);
  ROIHEAD_UNROLL
  for (int i = 0; i < Width; ++i) sums[i] = std::fma(weight, static_cast<Real>(pack.values[i]), sums[i]);
}

template <class T, int Width, class Real>
__device__ __forceinline__ void pool_bin(const T* plane, int64_t row_stride, int64_t pixel_stride,
                                         const Sampler<Real>& ys, const Sampler<Real>& xs, int bin_y, int bin_x,
                                         Real (&sums)[Width]) {
  const SampleRun<Real> y_run = ys.run(bin_y), x_run = xs.run(bin_x);
  for (int i = 0; i < y_run.count; ++i) {
    const Sample<Real> y = ys.sample(bin_y, y_run, i);
    if (y.low < 0) continue;
    const T *above = plane + y.low * row_stride, *below = plane + y.high * row_stride;
    for (int j = 0; j < x_run.count; ++j) {
      const Sample<Real> x = xs.sample(bin_x, x_run, j);
      if (x.low < 0) continue;
      const int64_t left = x.low * pixel_stride, right = x.high * pixel_stride;
      add_pixel(above + left, y.low_weight * x.low_weight, sums);
      add_pixel(above + right, y.low_weight * x.high_weight, sums);
      add_pixel(below + left, y.high_weight * x.low_weight, sums);
      add_pixel(below + right, y.high_weight * x.high_weight, sums);
    }
  }
}

// With Width > 1 neighbouring threads read neighbouring packs of channels, and otherwise neighbouring bins.
template <class T, int Width>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    pool_boxes(ROIHEAD_PARAMS RoiAlign p, int blocks_per_box) {
  using Real = RealFor<T>;
  PoolShared<Real>& shared = shared_memory<PoolShared<Real>>();
  const int thread = thread_index();
  const int64_t box = block_index() / blocks_per_box;
  if (thread == 0) shared.roi = locate<Real>(p, box);
  __syncthreads();
  const Roi<Real>& roi = shared.roi;
  const Sampler<Real> ys(roi.y, shared.tables[0], p.bins_y());
  const Sampler<Real> xs(roi.x, shared.tables[1], p.bins_x());
  if (thread < kTableSize) {
    ys.tabulate(thread, p.bins_y());
  } else {
    xs.tabulate(thread - kTableSize, p.bins_x());
  }

  const Tensor& map = p.maps[roi.level];
  const int all_bins = p.bins_y() * p.bins_x();
  const int64_t bin_pieces = ceil_div(all_bins, kBins), pieces = bin_pieces * ceil_div(p.channels(), kChannels);
  for (int64_t piece = block_index() % blocks_per_box; piece < pieces; piece += blocks_per_box) {
    const int64_t first_channel = piece / bin_pieces * kChannels;
    const int first_bin = static_cast<int>(piece % bin_pieces) * kBins;
    const int channels = static_cast<int>(smaller<int64_t>(kChannels, p.channels() - first_channel));
    const int bins = smaller(kBins, all_bins - first_bin), packs = channels / Width;
    __syncthreads();  // the tables are ready, and the stage is free
    for (int item = thread; item < bins * packs; item += kThreads) {
      const int bin = Width > 1 ? item / packs : item % bins,
                channel = Width * (Width > 1 ? item % packs : item / bins);
      Real sums[Width] = {};
      pool_bin(map.at<T>(roi.image, first_channel + channel), map.stride[2], map.stride[3], ys, xs,
               (first_bin + bin) / p.bins_x(), (first_bin + bin) % p.bins_x(), sums);
      ROIHEAD_UNROLL
      for (int i = 0; i < Width; ++i) shared.stage[channel + i][bin] = sums[i];
    }
    __syncthreads();
    // Outputs are dense, so bins are evenly spaced. A warp writes along whichever axis is adjacent in memory.
    T* out = p.pooled.at<T>(box, first_channel) + first_bin * p.pooled.stride[3];
    const bool channels_last = p.pooled.stride[1] == 1;
    for (int outer = thread / kWarp; outer < (channels_last ? bins : channels); outer += kThreads / kWarp) {
      for (int inner = thread % kWarp; inner < (channels_last ? channels : bins); inner += kWarp) {
        const int channel = channels_last ? inner : outer, bin = channels_last ? outer : inner;
        out[channel * p.pooled.stride[1] + bin * p.pooled.stride[3]] = static_cast<T>(shared.stage[channel][bin]);
      }
    }
  }
}

bool loads_packs(const RoiAlign& p, int width) {
  bool fits = p.channels() % width == 0;
  for (const Tensor* map = p.maps; map < p.maps + p.levels; ++map) {
    fits &= map->stride[1] == 1 && reinterpret_cast<uintptr_t>(map->data) % 16 == 0;
    for (const int axis : {0, 2, 3}) fits &= map->stride[axis] % width == 0;
  }
  return fits;
}

template <class T>
Status run(const RoiAlign& p, Launch& launch) {
  if (launch.workspace.sizing() || p.pooled.elements() == 0) return {};
  const int64_t pieces = ceil_div(p.bins_y() * p.bins_x(), kBins) * ceil_div(p.channels(), kChannels);
  int blocks_per_box = 1;
  while (2 * blocks_per_box <= pieces && blocks_per_box * p.box_count() < kBlocksToFillGpu) blocks_per_box *= 2;
  constexpr int kWidth = sizeof(T) == 1 ? 8 : 16 / sizeof(T);  // more sums would not fit in the registers
  return launch_kernel<PoolShared<RealFor<T>>>(launch, p.box_count() * blocks_per_box, kThreads,
                                               loads_packs(p, kWidth) ? pool_boxes<T, kWidth> : pool_boxes<T, 1>, p,
                                               blocks_per_box);
}

}  // namespace

Status roi_align(const RoiAlign& p, Launch& launch) {
  return with_float_type(p.pooled.dtype, [&](auto element) { return run<decltype(element)>(p, launch); });
}

Status quantised_align(const RoiAlign& p, Launch& launch) {
  return with_quantised_type(p.pooled.dtype, [&](auto element) { return run<decltype(element)>(p, launch); });
}

}  // namespace roihead::cuda
