#include "kernels/cpu/nms.h"
#include "kernels/proposals/proposals.h"

namespace roihead::ROIHEAD_ISA {
namespace {

// Keeps the greatest `top` of the keys it is offered, in a buffer of twice that.
class TopKeys {
 public:
  TopKeys(Key* keys, int64_t top) : keys_(keys), top_(top) {}

  // No lower logit can still get in, so most anchors are passed over a vector at a time.
  float floor() const { return floor_; }

  void offer(float logit, int64_t index) {
    if (!(logit >= floor_)) return;
    keys_[count_++] = make_key(logit, static_cast<int>(index));
    if (count_ == 2 * top_) trim();
  }

  int64_t trim() {
    if (count_ > top_) {
      std::nth_element(keys_, keys_ + top_ - 1, keys_ + count_, std::greater<>());
      floor_ = key_score(keys_[top_ - 1]);
      count_ = top_;
    }
    return count_;
  }

 private:
  Key* keys_;
  int64_t top_, count_ = 0;
  float floor_ = -INFINITY;
};

// Offers `count` logits that lie `stride` apart, whose anchors are `index`, `index + step`, ...
template <class T>
void offer_run(TopKeys& best, const T* logits, int64_t stride, int64_t count, int64_t index, int64_t step) {
  constexpr int kWidth = kLanes<float>;
  int64_t i = 0;
  if constexpr (!std::is_same_v<T, double>) {
    for (; stride == 1 && i + kWidth <= count; i += kWidth) {
      const Floats values = load(logits + i);
      if (!any(values >= best.floor())) continue;
      for (int lane = 0; lane < kWidth; ++lane) best.offer(values[lane], index + (i + lane) * step);
    }
  }
  for (; i < count; ++i) best.offer(static_cast<float>(logits[i * stride]), index + i * step);
}

template <class T>
void offer_level(TopKeys& best, const Proposals::Level& level, int64_t image) {
  const Tensor& map = level.objectness;
  const int64_t per_cell = map.size[1], width = map.size[3];
  for (int64_t y = 0; y < map.size[2]; ++y) {
    const int64_t first = level.first_anchor + y * width * per_cell;
    if (map.stride[1] == 1 && map.stride[3] == per_cell) {
      offer_run(best, map.at<T>(image, 0, y), 1, width * per_cell, first, 1);
    } else {
      for (int a = 0; a < per_cell; ++a)
        offer_run(best, map.at<T>(image, a, y), map.stride[3], width, first + a, per_cell);
    }
  }
}

// `Shape` is what NMS compares.
template <class Shape, class Params>
Status run(const Params& p, Launch& launch) {
  int64_t starts[kMaxLevels + 1] = {};
  for (int l = 0; l < p.level_count; ++l)
    starts[l + 1] = starts[l] + 2 * int64_t{std::min(p.top_per_level, p.levels[l].anchors)};
  const int64_t keys_per_image = starts[p.level_count];
  Key* all_keys = launch.workspace.take<Key>(p.images() * keys_per_image);
  int64_t* found = launch.workspace.take<int64_t>(p.images() * p.level_count);
  const int64_t most = std::min<int64_t>(p.limit(), keys_per_image);
  const auto kept = kept_pool<Shape>(launch, most);
  if (launch.workspace.sizing()) return {};

  launch.threads.for_each(p.images() * p.level_count, [&](int64_t task, int) {
    const int64_t image = task / p.level_count, l = task % p.level_count;
    TopKeys best(all_keys + image * keys_per_image + starts[l], (starts[l + 1] - starts[l]) / 2);
    with_float_type(p.levels[l].objectness.dtype,
                    [&](auto element) { offer_level<decltype(element)>(best, p.levels[l], image); });
    found[task] = best.trim();
  });

  // The levels go through NMS together, each as its own group, so that it can stop at the limit.
  launch.threads.for_each(p.images(), kept.workers(), [&](int64_t image, int worker) {
    Key* keys = all_keys + image * keys_per_image;
    int64_t total = 0;
    for (int l = 0; l < p.level_count; ++l) {
      const int64_t count = found[image * p.level_count + l];
      if (count > 0) memmove(keys + total, keys + starts[l], count * sizeof(Key));
      total += count;
    }
    auto decode = [&](auto&... candidate) { return p.decode(image, candidate...); };
    auto keep = [&](int rank, const Candidate& candidate) { p.write(image, rank, candidate); };
    const int count = suppress(keys, total, p.iou_threshold, p.limit(), kept[worker], decode, keep);
    for (int rank = count; rank < p.limit(); ++rank) p.pad(image, rank);
    *p.count.template at<int32_t>(image) = count;
  });
  return {};
}

}  // namespace

Status proposals(const Proposals& p, Launch& launch) { return run<UprightShape>(p, launch); }

Status oriented_proposals(const OrientedProposals& p, Launch& launch) {
  return p.oriented.as_detectron2 ? run<RotatedShape>(p, launch) : run<UprightShape>(p, launch);
}

}  // namespace roihead::ROIHEAD_ISA
