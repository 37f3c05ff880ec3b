#include "kernels/detections/hard_nms.cuh"
#include "kernels/multiclass_nms/multiclass_nms.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSoftThreads = 512;

__global__ void __launch_bounds__(kThreads) collect(ROIHEAD_PARAMS MulticlassNms p, ROIHEAD_PARAMS Lists lists) {
  const int64_t image = grid_thread_index() / lists.longest;
  const int index = static_cast<int>(grid_thread_index() % lists.longest);
  const int row = index / p.classes(), label = index % p.classes();
  if (image >= p.images() || row >= real_rows(p.row_count, image, p.rows())) return;
  const float score = p.scores.real(image, row, label);
  if (score > p.threshold(label) && score < INFINITY) lists.append(image, make_key(score, index));
}

struct SoftShared {
  Key partial[kSoftThreads / kWarp];
};

// A block takes an image, and each thread owns some of its candidates. One that is gone has a key of 0.
__global__ void __launch_bounds__(kSoftThreads, 1)
    decay_scores(ROIHEAD_PARAMS MulticlassNms p, ROIHEAD_PARAMS Lists lists, Candidate* all_candidates) {
  const int64_t image = block_index(), count = lists.sizes[image];
  Candidate* candidates = all_candidates + lists.offset(image);
  Key best = 0;
  for (int64_t i = thread_index(); i < count; i += kSoftThreads) {
    Candidate mine{{}, lists.keys[lists.offset(image) + i], 0};
    if (!p.decode(image, mine)) mine.key = 0;
    candidates[i] = mine;
    best = larger(best, mine.key);
  }

  const float threshold = p.iou_threshold.real();
  int rank = 0;
  for (; rank < p.out.limit(); ++rank) {
    Candidate kept{
        {}, block_reduce(best, shared_memory<SoftShared>().partial, [](Key a, Key b) { return larger(a, b); }), 0};
    if (!kept.key) break;
    p.decode(image, kept);
    if (thread_index() == 0) p.write(image, rank, kept);
    best = 0;
    for (int64_t i = thread_index(); i < count; i += kSoftThreads) {
      Candidate mine = candidates[i];
      if (mine.key && mine.group == kept.group) {
        const float score =
            key_score(mine.key) * p.decay(overlap(kept.box, mine.box), threshold, [](float x) { return expf(x); });
        const bool stays = mine.key != kept.key && score > p.floor(mine.key);
        candidates[i].key = mine.key = stays ? make_key(score, key_index(mine.key)) : 0;
      }
      best = larger(best, mine.key);
    }
  }
  p.out.finish(image, rank, thread_index(), kSoftThreads);
}

Status collect_keys(const MulticlassNms& p, const Launch& launch, const Lists& lists) {
  ROIHEAD_TRY(zero(launch, lists.sizes, p.images()));
  return launch_kernel(launch, ceil_div(p.images() * lists.longest, kThreads), kThreads, collect, p, lists);
}

}  // namespace

Status multiclass_nms(const MulticlassNms& p, Launch& launch) {
  const int room = p.rows() * p.classes();
  const Lists lists(launch.workspace, p.images(), &room, 1);
  if (p.method == MulticlassNms::kHard) {
    const Suppression s(launch.workspace, lists, room, p.out.limit());
    if (launch.workspace.sizing()) return {};
    ROIHEAD_TRY(collect_keys(p, launch, lists));
    return suppress_and_write(launch, p, s);
  }
  Candidate* candidates = launch.workspace.take<Candidate>(p.images() * room);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(collect_keys(p, launch, lists));
  return launch_kernel<SoftShared>(launch, p.images(), kSoftThreads, decay_scores, p, lists, candidates);
}

}  // namespace roihead::cuda
