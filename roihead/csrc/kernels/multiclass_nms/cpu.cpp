// Soft NMS keeps each group's candidates side by side. One pass over the group of the box just kept decays their scores
// and finds the next best, and a heap holds each group's best.
#include "kernels/cpu/nms.h"
#include "kernels/multiclass_nms/multiclass_nms.h"

namespace roihead::ROIHEAD_ISA {
namespace {

constexpr int kWidth = kLanes<float>;
constexpr float kGone = -INFINITY;

// A candidate in each lane, by rising index.
struct Lanes {
  Floats x1, y1, x2, y2, score, floor;
  Ints index;
};

struct Group {
  Lanes* lanes;
  int64_t count;
  int64_t best;  // its place
  Key key;       // of the best, or 0 once all are gone

  bool operator<(const Group& other) const { return key < other.key; }

  // Gives each vector the scores that update(lanes) returns, and finds the best.
  template <class Update>
  void pass(Update update) {
    Floats highest = splat(kGone);
    Ints vector{};
    for (int i = 0; i < ceil_div(count, kWidth); ++i) {
      const Floats score = lanes[i].score = update(lanes[i]);
      vector = score > highest ? splat(i) : vector;
      highest = larger(highest, score);
    }
    key = 0;
    const float most = greatest_lane(highest);
    for (int lane = 0; lane < kWidth && most > kGone; ++lane) {
      if (highest[lane] < most) continue;
      const Key own = make_key(most, lanes[vector[lane]].index[lane]);
      if (own > key) key = own, best = int64_t{vector[lane]} * kWidth + lane;
    }
  }
};

class SoftNms {
 public:
  SoftNms(Workspace& workspace, const MulticlassNms& p) : p_(p), group_count_(p.across_classes ? 1 : p.classes()) {
    groups_ = workspace.take<Group>(group_count_);
    lanes_ = workspace.take<Lanes>(group_count_ + int64_t{p.rows()} * p.classes() / kWidth);
  }

  int run(int64_t image, const Key* keys, int64_t count) {
    lay_out(image, keys, count);
    Group* end = groups_ + group_count_;
    std::make_heap(groups_, end);
    const float threshold = p_.iou_threshold.real();
    int rank = 0;
    for (; rank < p_.out.limit() && groups_->key; ++rank) {
      std::pop_heap(groups_, end);
      Group& group = end[-1];
      Lanes& own = group.lanes[group.best / kWidth];
      const int64_t lane = group.best % kWidth;
      const Box box{own.x1[lane], own.y1[lane], own.x2[lane], own.y2[lane]};
      p_.out.write(image, rank, box, group.key);
      own.score[lane] = kGone;
      group.pass([&](const Lanes& rest) {
        if (!any((rest.x1 < box.x2) & (rest.x2 > box.x1) & (rest.y1 < box.y2) & (rest.y2 > box.y1))) return rest.score;
        const Floats iou = overlap(box, rest.x1, rest.y1, rest.x2, rest.y2);
        const Floats score = rest.score * p_.decay(iou, threshold, [](Floats x) { return exp_of_negative(x); });
        return score > rest.floor ? score : splat(kGone);
      });
      std::push_heap(groups_, end);
    }
    return rank;
  }

 private:
  void lay_out(int64_t image, const Key* keys, int64_t count) {
    std::fill_n(groups_, group_count_, Group{});
    for (int64_t i = 0; i < count; ++i) ++groups_[p_.group_of(keys[i])].count;
    Lanes* next = lanes_;
    for (Group* group = groups_; group < groups_ + group_count_; ++group) {
      group->lanes = next;
      next += ceil_div(std::exchange(group->count, 0), kWidth);
    }
    std::fill(lanes_, next, Lanes{{}, {}, {}, {}, splat(kGone), {}, {}});
    for (int64_t i = 0; i < count; ++i) {
      Candidate candidate{{}, keys[i], 0};
      if (!p_.decode(image, candidate)) continue;
      Group& group = groups_[candidate.group];
      Lanes& own = group.lanes[group.count / kWidth];
      const int64_t lane = group.count++ % kWidth;
      const Box& box = candidate.box;
      own.x1[lane] = box.x1, own.y1[lane] = box.y1, own.x2[lane] = box.x2, own.y2[lane] = box.y2;
      own.score[lane] = key_score(keys[i]), own.floor[lane] = p_.floor(keys[i]), own.index[lane] = key_index(keys[i]);
    }
    for (int i = 0; i < group_count_; ++i) groups_[i].pass([](const Lanes& lanes) { return lanes.score; });
  }

  const MulticlassNms& p_;
  int group_count_;
  Group* groups_;
  Lanes* lanes_;
};

// The keys of an image's finite scores that pass their thresholds, by rising index. Returns their count.
int64_t collect(const MulticlassNms& p, int64_t image, const float* thresholds, Key* keys) {
  const bool is_dense = p.scores.dtype == DType::kFloat32 && p.scores.stride[2] == 1;
  const int classes = p.classes();
  int64_t count = 0;
  for (int row = 0, rows = real_rows(p.row_count, image, p.rows()); row < rows; ++row) {
    for (int64_t first = 0; first < classes; first += kWidth) {
      const auto end = static_cast<int>(smaller<int64_t>(first + kWidth, classes));
      const int from = end - kWidth;  // the last vector reaches back
      if (is_dense && from >= 0 && !any(load(p.scores.at<float>(image, row, from)) > load(thresholds + from))) continue;
      for (auto label = static_cast<int>(first); label < end; ++label) {
        const float score = p.scores.real(image, row, label);
        if (score > thresholds[label] && score < INFINITY) keys[count++] = make_key(score, row * classes + label);
      }
    }
  }
  return count;
}

}  // namespace

Status multiclass_nms(const MulticlassNms& p, Launch& launch) {
  const int64_t room = int64_t{p.rows()} * p.classes();
  float* thresholds = launch.workspace.take<float>(p.classes());
  Key* all_keys = launch.workspace.take<Key>(p.images() * room);
  const auto for_each_image = [&](const auto& pool, auto select) {
    if (launch.workspace.sizing()) return;
    for (int label = 0; label < p.classes(); ++label) thresholds[label] = p.threshold(label);
    launch.threads.for_each(p.images(), pool.workers(), [&](int64_t image, int worker) {
      Key* keys = all_keys + image * room;
      p.out.finish(image, select(pool[worker], image, keys, collect(p, image, thresholds, keys)));
    });
  };

  if (p.method == MulticlassNms::kHard) {
    for_each_image(kept_pool<UprightShape>(launch, std::min<int64_t>(p.out.limit(), room)),
                   [&](KeptBoxes<UprightShape> kept, int64_t image, Key* keys, int64_t count) {
                     return suppress(
                         keys, count, p.iou_threshold.real(), p.out.limit(), kept,
                         [&](Candidate& candidate) { return p.decode(image, candidate); },
                         [&](int rank, const Candidate& candidate) { p.write(image, rank, candidate); });
                   });
  } else {
    for_each_image(PerWorker(launch, [&](Workspace& workspace) { return SoftNms(workspace, p); }),
                   [](SoftNms soft, int64_t image, Key* keys, int64_t count) { return soft.run(image, keys, count); });
  }
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
