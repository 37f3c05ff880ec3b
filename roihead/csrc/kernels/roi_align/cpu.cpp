#include "kernels/roi_align/cpu_plan.h"

namespace roihead::ROIHEAD_ISA {
namespace {

// Pools `channels` channels of one box, holding N vectors of sums in registers. The taps are offsets from `source`.
template <class T, int N, class Source, class Real = RealFor<T>>
void pool_block(const RoiAlign& p, int box, int64_t channel, int64_t channels, const Source* source,
                const Scratch<Real>& scratch) {
  constexpr int kWidth = kLanes<Real>;
  alignas(64) Real stage[kStagedBins][N * kWidth];
  for_each_bin_run(p.pooled, [&](int first_bin, int count) {
    int bin_y = first_bin / p.bins_x(), bin_x = first_bin % p.bins_x();
    for (int i = 0; i < count; ++i) {
      Vector<Real> sums[N] = {};
      const Tap<Real>*x_begin = scratch.xs.begin(bin_x), *x_end = scratch.xs.end(bin_x);
      for (const Tap<Real>*y = scratch.ys.begin(bin_y), *y_end = scratch.ys.end(bin_y); y < y_end; ++y) {
        for (const Tap<Real>* x = x_begin; x < x_end; ++x) {
          const Source* pixel = source + y->offset + x->offset;
          const Vector<Real> weight = splat(y->weight) * splat(x->weight);
          ROIHEAD_UNROLL
          for (int n = 0; n < N; ++n) sums[n] = multiply_add(weight, load(pixel + n * kWidth), sums[n]);
        }
      }
      ROIHEAD_UNROLL
      for (int n = 0; n < N; ++n) store(stage[i] + n * kWidth, sums[n]);
      if (++bin_x == p.bins_x()) bin_x = 0, ++bin_y;
    }
    copy_matrix(Matrix<Real>{stage[0], N * kWidth, 1}, pooled_bins<T>(p.pooled, box, channel, first_bin), count,
                channels);
  });
}

// Channels-last maps are read where they are.
template <class T, class Real = RealFor<T>>
Status pool_in_place(const RoiAlign& p, Launch& launch) {
  constexpr int kWidth = kLanes<Real>;
  constexpr int64_t kBoxesPerTask = 8;
  Visit* visits = launch.workspace.take<Visit>(p.box_count());
  const auto pool = scratch_pool<Real>(launch, p, 0);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(plan_visits<Real>(p, visits));

  launch.threads.for_each(ceil_div(p.box_count(), kBoxesPerTask), pool.workers(), [&](int64_t task, int worker) {
    Scratch<Real> scratch = pool[worker];
    for (int64_t i = task * kBoxesPerTask; i < std::min((task + 1) * kBoxesPerTask, p.box_count()); ++i) {
      const int box = visits[i].box;
      const Roi<Real> roi = locate<Real>(p, box);
      const Tensor& map = p.maps[roi.level];
      scratch.ys.build(roi.y, map.stride[2]);
      scratch.xs.build(roi.x, map.stride[3]);
      int64_t c = 0;
      for (; c + 8 * kWidth <= p.channels(); c += 8 * kWidth) {
        pool_block<T, 8>(p, box, c, 8 * kWidth, map.at<T>(roi.image, c), scratch);
      }
      for (; c + 4 * kWidth <= p.channels(); c += 4 * kWidth) {
        pool_block<T, 4>(p, box, c, 4 * kWidth, map.at<T>(roi.image, c), scratch);
      }
      for (; c < p.channels(); c += kWidth) {
        const int64_t from = std::min(c, p.channels() - kWidth);  // the last vector may overlap the one before
        pool_block<T, 1>(p, box, from, kWidth, map.at<T>(roi.image, from), scratch);
      }
    }
  });
  return {};
}

// Any other layout goes through the window, a block of channels at a time.
template <class T, int N, class Real = RealFor<T>>
Status pool_through_window(const RoiAlign& p, Launch& launch) {
  constexpr int kBlock = N * kLanes<Real>;
  Visit* visits = launch.workspace.take<Visit>(p.box_count());
  int64_t* group_starts = launch.workspace.take<int64_t>(p.box_count() + 1);
  const auto pool = scratch_pool<Real>(launch, p, kBlock);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(plan_visits<Real>(p, visits));

  // A group is the boxes of one map. Its parts each fill their own window, so it is only split to occupy the workers.
  const int64_t blocks = ceil_div(p.channels(), kBlock);
  const int64_t longest = std::max<int64_t>(16, ceil_div(p.box_count() * blocks, 4 * pool.workers()));
  int64_t groups = 0;
  for (int64_t i = 0; i < p.box_count(); ++i) {
    if (i == 0 || visits[i].map != visits[i - 1].map || i - group_starts[groups - 1] == longest)
      group_starts[groups++] = i;
  }
  group_starts[groups] = p.box_count();

  launch.threads.for_each(groups * blocks, pool.workers(), [&](int64_t task, int worker) {
    const Visit *begin = visits + group_starts[task / blocks], *end = visits + group_starts[task / blocks + 1];
    const int64_t image = begin->map / p.levels, channel = task % blocks * kBlock;
    const int64_t channels = std::min<int64_t>(kBlock, p.channels() - channel);
    const Tensor& map = p.maps[begin->map % p.levels];
    Scratch<Real> scratch = pool[worker];
    scratch.start(map, begin, end);
    for (const Visit* visit = begin; visit < end; ++visit) {
      scratch.cover(locate<Real>(p, visit->box), scratch.window.reader(map, map.at<T>(image, channel), channels));
      pool_block<T, N>(p, visit->box, channel, channels, scratch.window.pixels(), scratch);
    }
  });
  return {};
}

}  // namespace

Status roi_align(const RoiAlign& p, Launch& launch) {
  return with_float_type(p.pooled.dtype, [&](auto element) {
    using T = decltype(element);
    const bool channels_last =
        std::all_of(p.maps, p.maps + p.levels, [](const Tensor& map) { return map.stride[1] == 1; });
    if (channels_last && p.channels() >= kLanes<RealFor<T>>) return pool_in_place<T>(p, launch);
    return with_window_width<RealFor<T>>(p.channels(),
                                         [&](auto vectors) { return pool_through_window<T, vectors()>(p, launch); });
  });
}

}  // namespace roihead::ROIHEAD_ISA
