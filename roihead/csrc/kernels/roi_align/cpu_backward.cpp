// One task owns a block of channels of one map's gradient and adds its boxes in a fixed order, so it needs no atomics.
#include "kernels/roi_align/cpu_plan.h"

namespace roihead::ROIHEAD_ISA {
namespace {

// Adds `channels` channels of one box's gradient to the window.
template <class T, int N, class Real = RealFor<T>>
void spread_block(const RoiAlign& p, int box, int64_t channel, int64_t channels, const Scratch<Real>& scratch) {
  constexpr int kWidth = kLanes<Real>;
  alignas(64) Real stage[kStagedBins][N * kWidth];
  Real* const window = scratch.window.pixels();
  for_each_bin_run(p.pooled, [&](int first_bin, int count) {
    if (channels < N * kWidth) memset(stage, 0, count * sizeof stage[0]);
    copy_matrix(pooled_bins<T>(p.pooled, box, channel, first_bin), Matrix<Real>{stage[0], N * kWidth, 1}, count,
                channels);
    int bin_y = first_bin / p.bins_x(), bin_x = first_bin % p.bins_x();
    for (int i = 0; i < count; ++i) {
      Vector<Real> grads[N];
      ROIHEAD_UNROLL
      for (int n = 0; n < N; ++n) grads[n] = load(stage[i] + n * kWidth);
      const Tap<Real>*x_begin = scratch.xs.begin(bin_x), *x_end = scratch.xs.end(bin_x);
      for (const Tap<Real>*y = scratch.ys.begin(bin_y), *y_end = scratch.ys.end(bin_y); y < y_end; ++y) {
        Real* const row = window + y->offset;
        const Vector<Real> row_weight = splat(y->weight);
        for (const Tap<Real>* x = x_begin; x < x_end; ++x) {
          Real* const pixel = row + x->offset;
          const Vector<Real> weight = row_weight * splat(x->weight);
          ROIHEAD_UNROLL
          for (int n = 0; n < N; ++n)
            store(pixel + n * kWidth, multiply_add(weight, grads[n], load(pixel + n * kWidth)));
        }
      }
      if (++bin_x == p.bins_x()) bin_x = 0, ++bin_y;
    }
  });
}

template <class T, int N, class Real = RealFor<T>>
Status spread(const RoiAlign& p, Launch& launch) {
  constexpr int kBlock = N * kLanes<Real>;
  Visit* visits = launch.workspace.take<Visit>(p.box_count());
  const auto pool = scratch_pool<Real>(launch, p, kBlock);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(plan_visits<Real>(p, visits));

  const int64_t blocks = ceil_div(p.channels(), kBlock);
  launch.threads.for_each(p.images() * p.levels * blocks, pool.workers(), [&](int64_t task, int worker) {
    const auto [begin, end] = std::equal_range(visits, visits + p.box_count(), Visit{task / blocks, 0, 0, 0, 0},
                                               [](const Visit& a, const Visit& b) { return a.map < b.map; });
    const int64_t image = task / blocks / p.levels, channel = task % blocks * kBlock;
    const int64_t channels = std::min<int64_t>(kBlock, p.channels() - channel);
    const Tensor& map = p.maps[task / blocks % p.levels];
    if (map.elements() == 0) return;
    Scratch<Real> scratch = pool[worker];
    scratch.start(map, begin, end);

    int written = 0;
    auto write_rows_above = [&](int64_t y) {
      for (; written < y; ++written) {
        const Matrix<T> row{map.at<T>(image, channel, written), map.stride[3], map.stride[1]};
        scratch.window.write_row(written, row, channels);
      }
    };
    for (const Visit* visit = begin; visit < end; ++visit) {
      if (visit->rows == 0) continue;
      write_rows_above(visit->top);
      scratch.cover(locate<Real>(p, visit->box), scratch.window.zeroer());
      spread_block<T, N>(p, visit->box, channel, channels, scratch);
    }
    write_rows_above(map.size[2]);
  });
  return {};
}

}  // namespace

Status roi_align_backward(const RoiAlign& p, Launch& launch) {
  return with_float_type(p.pooled.dtype, [&](auto element) {
    using T = decltype(element);
    return with_window_width<RealFor<T>>(p.channels(), [&](auto vectors) { return spread<T, vectors()>(p, launch); });
  });
}

}  // namespace roihead::ROIHEAD_ISA
