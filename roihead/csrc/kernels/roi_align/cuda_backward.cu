// A block owns a tile of one map's gradient, and a thread holds one channel of it in registers. The block adds the
// boxes that reach the tile in the order of their index, so the sums need no atomics and repeat bit for bit.
#include "kernels/cuda/launch.cuh"
#include "kernels/roi_align/roi_align.h"

namespace roihead::cuda {
namespace {

constexpr int kTile = 8;                     // pixels per side, and also the bins per side that are weighed at once
constexpr int kThreads = 2 * kTile * kTile;  // one for each weight of both axes

// The tiles that a box reaches. Tile rows are numbered through all levels of all images.
struct alignas(16) Reach {
  int top, bottom, left, right;
};

// An image's boxes lie in [K - from_end, end). Both are found as maxima, so that zeros mean no boxes.
struct BoxRange {
  int from_end, end;
};

template <class Real>
struct Plan {
  Roi<Real>* rois;                                                     // [K]
  Reach* reaches;                                                      // [K]
  BoxRange* ranges;                                                    // [B]
  int64_t first_tile[kMaxLevels + 1], first_tile_row[kMaxLevels + 1];  // of each level, within an image
};

template <class Real>
__global__ void __launch_bounds__(kThreads) locate_boxes(ROIHEAD_PARAMS RoiAlign p, ROIHEAD_PARAMS Plan<Real> plan) {
  const int64_t box = grid_thread_index();
  if (box >= p.box_count()) return;
  const Roi<Real> roi = plan.rois[box] = locate<Real>(p, box);
  if (roi.empty) {
    plan.reaches[box] = {0, -1, 0, -1};
    return;
  }
  const auto row = static_cast<int>(roi.image * plan.first_tile_row[p.levels] + plan.first_tile_row[roi.level]);
  plan.reaches[box] = {row + roi.y.first / kTile, row + roi.y.last / kTile, roi.x.first / kTile, roi.x.last / kTile};
  atomicMax(&plan.ranges[roi.image].from_end, static_cast<int>(p.box_count() - box));
  atomicMax(&plan.ranges[roi.image].end, static_cast<int>(box + 1));
}

template <class Real>
struct TileShared {
  alignas(16) Real weights[2][kTile][kTile];  // [axis][bin][pixel]
  unsigned nonzero[kThreads / kWarp];         // a bit for each weight
  unsigned hits[kThreads / kWarp];            // a bit for each box of a batch
  Real stage[kThreads][kTile + 1];

  __device__ bool touches(int axis, int bin) const { return nonzero[2 * axis + bin / 4] >> (bin % 4 * kTile) & 255; }
};

struct BinRange {
  int begin, end;
};

// The bins that may touch the tile which starts at `pixel`.
template <class Real>
__device__ BinRange bins_near(const Axis<Real>& axis, int bins, int pixel) {
  const Real a = (static_cast<Real>(pixel) - Real(1.5) - axis.start) / axis.bin_size;
  const Real b = (static_cast<Real>(pixel) + (kTile + Real(0.5)) - axis.start) / axis.bin_size;
  if (!is_finite(a) || !is_finite(b)) return {0, bins};
  const auto all = static_cast<Real>(bins);
  return {static_cast<int>(clamp<Real>(smaller(a, b), 0, all)),
          static_cast<int>(clamp<Real>(larger(a, b) + 1, 0, all))};
}

template <class Real>
__device__ Real weight_of(const Axis<Real>& axis, int bin, int pixel) {
  const SampleRun<Real> run = axis.run(bin, pixel, pixel);
  Real weight = 0;
  for (int i = 0; i < run.count; ++i) {
    const Sample<Real> sample = axis.sample(bin, run.first + static_cast<Real>(i));
    weight += (sample.low == pixel ? sample.low_weight : 0) + (sample.high == pixel ? sample.high_weight : 0);
  }
  return weight;
}

// Adds the weighed bins, whose gradients start at `grads`: first along a row of bins, then down the tile.
template <class T, class Real>
__device__ __forceinline__ void add_bins(const TileShared<Real>& shared, const T* grads, const Tensor& pooled,
                                         Real (&sums)[kTile][kTile]) {
  for (int bin_y = 0; bin_y < kTile; ++bin_y) {
    if (!shared.touches(0, bin_y)) continue;
    Real row[kTile] = {};
    ROIHEAD_UNROLL
    for (int bin_x = 0; bin_x < kTile; ++bin_x) {
      if (!shared.touches(1, bin_x)) continue;
      const auto grad = static_cast<Real>(grads[bin_y * pooled.stride[2] + bin_x * pooled.stride[3]]);
      ROIHEAD_UNROLL
      for (int x = 0; x < kTile; ++x) row[x] = std::fma(shared.weights[1][bin_x][x], grad, row[x]);
    }
    ROIHEAD_UNROLL
    for (int y = 0; y < kTile; ++y) {
      ROIHEAD_UNROLL
      for (int x = 0; x < kTile; ++x) sums[y][x] = std::fma(shared.weights[0][bin_y][y], row[x], sums[y][x]);
    }
  }
}

template <class T, class Real>
__device__ __forceinline__ void add_box(const RoiAlign& p, const Roi<Real>& roi, int64_t box, int64_t channel, int top,
                                        int left, Real (&sums)[kTile][kTile]) {
  TileShared<Real>& shared = shared_memory<TileShared<Real>>();
  const int thread = thread_index();
  const int axis = thread / (kTile * kTile), own_bin = thread / kTile % kTile, own_pixel = thread % kTile;
  const BinRange ys = bins_near(roi.y, p.bins_y(), top), xs = bins_near(roi.x, p.bins_x(), left);
  for (int bin_y = ys.begin; bin_y < ys.end; bin_y += kTile) {
    for (int bin_x = xs.begin; bin_x < xs.end; bin_x += kTile) {
      const int bin = (axis ? bin_x : bin_y) + own_bin;
      const Real weight =
          bin < (axis ? xs.end : ys.end) ? weight_of(axis ? roi.x : roi.y, bin, (axis ? left : top) + own_pixel) : 0;
      const unsigned nonzero = __ballot_sync(kAllLanes, weight != 0);
      __syncthreads();  // the last weights have been used
      shared.weights[axis][own_bin][own_pixel] = weight;
      if (thread % kWarp == 0) shared.nonzero[thread / kWarp] = nonzero;
      __syncthreads();
      if (channel < p.channels()) add_bins(shared, p.pooled.at<T>(box, channel, bin_y, bin_x), p.pooled, sums);
    }
  }
}

// Writes the tile a row at a time, through the stage, so that neighbouring threads write neighbouring elements.
template <class T, class Real>
__device__ __forceinline__ void write_tile(const Tensor& map, int64_t image, int64_t first_channel, int top, int left,
                                           const Real (&sums)[kTile][kTile]) {
  TileShared<Real>& shared = shared_memory<TileShared<Real>>();
  const int thread = thread_index();
  const bool channels_last = map.stride[1] == 1;
  ROIHEAD_UNROLL
  for (int y = 0; y < kTile; ++y) {
    if (top + y >= map.size[2]) return;
    __syncthreads();
    ROIHEAD_UNROLL
    for (int x = 0; x < kTile; ++x) shared.stage[thread][x] = sums[y][x];
    __syncthreads();
    for (int i = 0; i < kTile; ++i) {
      const int channel = channels_last ? thread : (i * kThreads + thread) / kTile,
                x = channels_last ? i : thread % kTile;
      if (first_channel + channel < map.size[1] && left + x < map.size[3]) {
        *map.at<T>(image, first_channel + channel, top + y, left + x) = static_cast<T>(shared.stage[channel][x]);
      }
    }
  }
}

template <class T, class Real = RealFor<T>>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    sum_tiles(ROIHEAD_PARAMS RoiAlign p, ROIHEAD_PARAMS Plan<Real> plan) {
  TileShared<Real>& shared = shared_memory<TileShared<Real>>();
  const int thread = thread_index();
  // The grid's size fits an int, and so do all its factors.
  const int block = static_cast<int>(block_index()),
            channel_blocks = static_cast<int>(ceil_div(p.channels(), kThreads));
  const int tiles = static_cast<int>(plan.first_tile[p.levels]);
  const int first_channel = block % channel_blocks * kThreads, image = block / channel_blocks / tiles;
  int tile = block / channel_blocks % tiles, level = 0;
  while (tile >= plan.first_tile[level + 1]) ++level;
  tile -= static_cast<int>(plan.first_tile[level]);
  const int across = static_cast<int>(ceil_div(p.maps[level].size[3], kTile));
  const int tile_y = tile / across, tile_x = tile % across;
  const auto row = static_cast<int>(image * plan.first_tile_row[p.levels] + plan.first_tile_row[level] + tile_y);

  Real sums[kTile][kTile] = {};
  const BoxRange range = plan.ranges[image];
  for (int64_t batch = p.box_count() - range.from_end; batch < range.end; batch += kThreads) {
    const Reach reach = batch + thread < range.end ? plan.reaches[batch + thread] : Reach{0, -1, 0, -1};
    const unsigned hits = __ballot_sync(
        kAllLanes, row >= reach.top && row <= reach.bottom && tile_x >= reach.left && tile_x <= reach.right);
    __syncthreads();  // the last batch's hits have been read
    if (thread % kWarp == 0) shared.hits[thread / kWarp] = hits;
    __syncthreads();
    for (int warp = 0; warp < kThreads / kWarp; ++warp) {
      for (unsigned left = shared.hits[warp]; left; left &= left - 1) {
        const int64_t box = batch + warp * kWarp + __ffs(left) - 1;
        add_box<T>(p, plan.rois[box], box, int64_t{first_channel} + thread, tile_y * kTile, tile_x * kTile, sums);
      }
    }
  }
  write_tile<T>(p.maps[level], image, first_channel, tile_y * kTile, tile_x * kTile, sums);
}

template <class T, class Real = RealFor<T>>
Status spread(const RoiAlign& p, Launch& launch) {
  Plan<Real> plan{launch.workspace.take<Roi<Real>>(p.box_count()),
                  launch.workspace.take<Reach>(p.box_count()),
                  launch.workspace.take<BoxRange>(p.images()),
                  {},
                  {}};
  if (launch.workspace.sizing()) return {};
  for (int level = 0; level < p.levels; ++level) {
    const int64_t across = ceil_div(p.maps[level].size[3], kTile),
                  down = across ? ceil_div(p.maps[level].size[2], kTile) : 0;
    plan.first_tile[level + 1] = plan.first_tile[level] + down * across;
    plan.first_tile_row[level + 1] = plan.first_tile_row[level] + down;
  }
  const int64_t blocks = p.images() * plan.first_tile[p.levels] * ceil_div(p.channels(), kThreads);
  ROIHEAD_TRY(zero(launch, plan.ranges, p.images()));
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(p.box_count(), kThreads), kThreads, locate_boxes<Real>, p, plan));
  return launch_kernel<TileShared<Real>>(launch, blocks, kThreads, sum_tiles<T>, p, plan);
}

}  // namespace

Status roi_align_backward(const RoiAlign& p, Launch& launch) {
  return with_float_type(p.pooled.dtype, [&](auto element) { return spread<decltype(element)>(p, launch); });
}

}  // namespace roihead::cuda
