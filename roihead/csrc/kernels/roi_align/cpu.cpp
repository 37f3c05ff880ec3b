#include "kernels/roi_align/cpu_plan.h"

namespace roihead::ROIHEAD_ISA {
namespace {

// Adds `Rows` rows of a bin's taps to its sums. Each pixel is read from end to end, and then its neighbour, so the rows
// are a few plain streams that the processor prefetches. Keeping some channels' sums in registers would break those up.
template <int Rows, class Source, class Real>
ROIHEAD_INLINE void add_rows(const Source* source, const Tap<Real>* ys, const Tap<Real>* x, const Tap<Real>* x_end,
                             int64_t channels, Real* __restrict sums) {
  const Source* rows[Rows];
  Vector<Real> row_weights[Rows];
  for (int i = 0; i < Rows; ++i) rows[i] = source + ys[i].offset, row_weights[i] = splat(ys[i].weight);
  for (; x < x_end; ++x) {
    const Vector<Real> weight = splat(x->weight);
    const int64_t offset = x->offset;
#pragma GCC unroll 4
    for (int64_t c = 0; c < channels; c += kLanes<Real>) {
      Vector<Real> column = row_weights[0] * load(rows[0] + offset + c);
      ROIHEAD_UNROLL
      for (int i = 1; i < Rows; ++i) column = multiply_add(row_weights[i], load(rows[i] + offset + c), column);
      store(sums + c, multiply_add(weight, column, load(sums + c)));
    }
  }
}

// `channels` is a whole number of vectors. The taps are offsets from `source`.
template <class Source, class Real>
ROIHEAD_INLINE void pool_bin(const Source* source, const Scratch<Real>& scratch, int bin_y, int bin_x, int64_t channels,
                             Real* __restrict sums) {
  for (int64_t c = 0; c < channels; c += kLanes<Real>) store(sums + c, Vector<Real>{});
  const Tap<Real>*x = scratch.xs.begin(bin_x), *x_end = scratch.xs.end(bin_x);
  const Tap<Real>*y = scratch.ys.begin(bin_y), *y_end = scratch.ys.end(bin_y);
  for (; y_end - y >= 4; y += 4) add_rows<4>(source, y, x, x_end, channels, sums);
  if (y_end - y == 3) add_rows<3>(source, y, x, x_end, channels, sums);
  if (y_end - y == 2) add_rows<2>(source, y, x, x_end, channels, sums);
  if (y_end - y == 1) add_rows<1>(source, y, x, x_end, channels, sums);
}

// Holds a box's sums as bins by channels, on their way to the output's own layout.
template <class T, class Real = RealFor<T>>
class Stage {
 public:
  static constexpr int kChannels = 256, kBins = 256;

  Stage(Workspace& workspace, const RoiAlign& p, int64_t channels)
      : pooled_(p.pooled),
        pitch_(round_up(channels, 16) | 16),  // an odd count of cache lines, so that a column spreads over the sets
        sums_(workspace.take<Real>(std::min(p.bins_y() * p.bins_x(), kBins) * pitch_)),
        planes_(workspace.take<T>(kBins * kLanes<Real>)) {}

  // Calls pool(bin_y, bin_x, sums) for each bin of a box, and writes `channels` of those sums from `channel` on.
  template <class Pool>
  ROIHEAD_INLINE void fill(int box, int64_t channel, int64_t channels, Pool pool) const {
    const int across = static_cast<int>(pooled_.size[3]);
    for_each_bin_run<kBins>(pooled_, [&](int first_bin, int count) {
      int bin_y = first_bin / across, bin_x = first_bin % across;
      for (int i = 0; i < count; ++i) {
        pool(bin_y, bin_x, sums_ + i * pitch_);
        if (++bin_x == across) bin_x = 0, ++bin_y;
      }
      write(pooled_bins<T>(pooled_, box, channel, first_bin), count, channels);
    });
  }

 private:
  // An output that no cache could hold goes straight to memory. That spares reading it first, and keeps the maps
  // cached.
  void write(Matrix<T> out, int bins, int64_t channels) const {
    constexpr int kWidth = kLanes<Real>;
    int64_t c = 0;
    if (pooled_.elements() * sizeof(T) > kLargestCached && out.row_stride == 1 && out.column_stride == bins) {
      for (; c + kWidth <= channels; c += kWidth) {
        copy_matrix(Matrix<Real>{sums_ + c, pitch_, 1}, Matrix<T>{planes_, 1, bins}, bins, kWidth);
        copy_past_cache(planes_, out.at(0, c), bins * kWidth * sizeof(T));
      }
    }
    copy_matrix(Matrix<Real>{sums_ + c, pitch_, 1}, Matrix<T>{out.at(0, c), out.row_stride, out.column_stride}, bins,
                channels - c);
  }

  const Tensor& pooled_;
  int64_t pitch_;
  Real* sums_;
  T* planes_;
};

template <class T>
auto stage_pool(Launch& launch, const RoiAlign& p, int64_t channels) {
  return PerWorker(launch, [&p, channels](Workspace& workspace) { return Stage<T>(workspace, p, channels); });
}

// Channels-last maps are read where they are, a whole pixel at a time.
template <class T, class Real = RealFor<T>>
Status pool_in_place(const RoiAlign& p, Launch& launch) {
  constexpr int kWidth = kLanes<Real>, kBlock = Stage<T>::kChannels;
  constexpr int64_t kBoxesPerTask = 8;
  Visit* visits = launch.workspace.take<Visit>(p.box_count());
  const auto pool = scratch_pool<Real>(launch, p, 0);
  const auto stages = stage_pool<T>(launch, p, std::min<int64_t>(p.channels(), kBlock));
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(plan_visits<Real>(p, visits));

  const int workers = std::min(pool.workers(), stages.workers());
  launch.threads.for_each(ceil_div(p.box_count(), kBoxesPerTask), workers, [&](int64_t task, int worker) {
    Scratch<Real> scratch = pool[worker];
    const Stage<T> stage = stages[worker];
    for (int64_t i = task * kBoxesPerTask; i < std::min((task + 1) * kBoxesPerTask, p.box_count()); ++i) {
      const Roi<Real> roi = locate<Real>(p, visits[i].box);
      const Tensor& map = p.maps[roi.level];
      scratch.ys.build(roi.y, map.stride[2]);
      scratch.xs.build(roi.x, map.stride[3]);
      for (int64_t done = 0; done < p.channels();) {
        const int64_t from = std::min(done, p.channels() - kWidth);  // a last vector may overlap the one before
        const int64_t channels = std::min<int64_t>(kBlock, (p.channels() - from) / kWidth * kWidth);
        const T* source = map.at<T>(roi.image, from);
        stage.fill(visits[i].box, from, channels,
                   [&](int bin_y, int bin_x, Real* sums) { pool_bin(source, scratch, bin_y, bin_x, channels, sums); });
        done = from + channels;
      }
    }
    finish_copies_past_cache();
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
  const auto stages = stage_pool<T>(launch, p, kBlock);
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

  launch.threads.for_each(groups * blocks, std::min(pool.workers(), stages.workers()), [&](int64_t task, int worker) {
    const Visit *begin = visits + group_starts[task / blocks], *end = visits + group_starts[task / blocks + 1];
    const int64_t image = begin->map / p.levels, channel = task % blocks * kBlock;
    const int64_t channels = std::min<int64_t>(kBlock, p.channels() - channel);
    const Tensor& map = p.maps[begin->map % p.levels];
    Scratch<Real> scratch = pool[worker];
    const Stage<T> stage = stages[worker];
    scratch.start(map, begin, end, true);
    for (const Visit* visit = begin; visit < end; ++visit) {
      scratch.cover(locate<Real>(p, visit->box), scratch.window.reader(map, map.at<T>(image, channel), channels));
      stage.fill(visit->box, channel, channels, [&](int bin_y, int bin_x, Real* sums) {
        pool_bin(scratch.window.pixels(), scratch, bin_y, bin_x, kBlock, sums);
      });
    }
    finish_copies_past_cache();
  });
  return {};
}

template <class T>
bool is_readable_in_place(const RoiAlign& p) {
  return p.channels() >= kLanes<RealFor<T>> &&
         std::all_of(p.maps, p.maps + p.levels, [](const Tensor& map) { return map.stride[1] == 1; });
}

}  // namespace

Status roi_align(const RoiAlign& p, Launch& launch) {
  return with_float_type(p.pooled.dtype, [&](auto element) {
    using T = decltype(element);
    if (is_readable_in_place<T>(p)) return pool_in_place<T>(p, launch);
    return with_window_width<RealFor<T>>(p.channels(),
                                         [&](auto vectors) { return pool_through_window<T, vectors()>(p, launch); });
  });
}

Status quantised_align(const RoiAlign& p, Launch& launch) {
  return with_quantised_type(p.pooled.dtype, [&](auto element) {
    using T = decltype(element);
    return is_readable_in_place<T>(p) ? pool_in_place<T>(p, launch) : pool_through_window<T, 1>(p, launch);
  });
}

}  // namespace roihead::ROIHEAD_ISA
