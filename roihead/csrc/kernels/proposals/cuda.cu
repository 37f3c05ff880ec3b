// The whole GPU first narrows each level to little more than its top anchors, with a histogram of the logits' leading
// bits. NMS then takes each level as a list, and the levels' survivors are merged.
#include "kernels/cuda/nms.cuh"
#include "kernels/proposals/proposals.h"

namespace roihead::cuda {
namespace {

constexpr int kScanThreads = 256;
constexpr int kAnchorsPerBlock = 4096;
constexpr int kBuckets = 4096;
constexpr int kBucketsPerThread = kBuckets / kScanThreads;

struct Scratch {
  Lists lists;      // one for each level of each image
  int* histograms;  // [lists, kBuckets]
  int scan_blocks;  // per image
};

template <class Params>
struct Rule {
  Params p;

  template <class... Parts>
  __device__ bool decode(int64_t list, Parts&... candidate) const {
    return p.decode(list / p.level_count, candidate...);
  }
  __device__ float threshold() const { return p.iou_threshold; }
};

__device__ int bucket(Key key) { return static_cast<int>(key >> 52); }

// The anchors that a block of a scan reads.
struct Slice {
  int64_t image;
  int level, first;

  __device__ Slice(const Proposals& p, const Scratch& scratch) : image(block_index() / scratch.scan_blocks), level(0) {
    int64_t block = block_index() % scratch.scan_blocks;
    while (block * kAnchorsPerBlock >= p.levels[level].anchors)
      block -= ceil_div(p.levels[level++].anchors, kAnchorsPerBlock);
    first = static_cast<int>(block * kAnchorsPerBlock);
  }

  __device__ int64_t list(const Proposals& p) const { return image * p.level_count + level; }

  template <class Body>
  __device__ void for_each_key(const Proposals& p, Body body) const {
    const Tensor& map = p.levels[level].objectness;
    const int per_cell = static_cast<int>(map.size[1]), width = static_cast<int>(map.size[3]);
    const int count = smaller(kAnchorsPerBlock, p.levels[level].anchors - first);
    for (int i = thread_index(); i < count; i += kScanThreads) {
      const int index = first + i, cell = index / per_cell;
      const float logit = map.real(image, index % per_cell, cell / width, cell % width);
      if (logit == logit) body(make_key(logit, p.levels[level].first_anchor + index));
    }
  }
};

struct HistogramShared {
  int counts[kBuckets];
};

__global__ void __launch_bounds__(kScanThreads)
    count_buckets(ROIHEAD_PARAMS Proposals p, ROIHEAD_PARAMS Scratch scratch) {
  HistogramShared& shared = shared_memory<HistogramShared>();
  const Slice slice(p, scratch);
  for (int i = thread_index(); i < kBuckets; i += kScanThreads) shared.counts[i] = 0;
  __syncthreads();
  slice.for_each_key(p, [&](Key key) { atomicAdd(&shared.counts[bucket(key)], 1); });
  __syncthreads();
  for (int i = thread_index(); i < kBuckets; i += kScanThreads) {
    if (shared.counts[i]) atomicAdd(&scratch.histograms[slice.list(p) * kBuckets + i], shared.counts[i]);
  }
}

struct CutShared {
  int sums[kScanThreads];
  int lowest_bucket;
};

// Lists the keys of the fewest top buckets that hold `top_per_level` of them.
__global__ void __launch_bounds__(kScanThreads)
    collect_keys(ROIHEAD_PARAMS Proposals p, ROIHEAD_PARAMS Scratch scratch) {
  CutShared& shared = shared_memory<CutShared>();
  const Slice slice(p, scratch);
  const int thread = thread_index();
  const int* own = scratch.histograms + slice.list(p) * kBuckets + thread * kBucketsPerThread;
  int sum = 0;
  for (int i = 0; i < kBucketsPerThread; ++i) sum += own[i];
  shared.sums[thread] = sum;
  if (thread == 0) shared.lowest_bucket = 0;
  __syncthreads();
  int greater = 0;
  for (int other = thread + 1; other < kScanThreads; ++other) greater += shared.sums[other];
  if (greater < p.top_per_level && greater + sum >= p.top_per_level) {
    int i = kBucketsPerThread;
    while (greater < p.top_per_level) greater += own[--i];
    shared.lowest_bucket = thread * kBucketsPerThread + i;
  }
  __syncthreads();
  slice.for_each_key(p, [&](Key key) {
    if (bucket(key) >= shared.lowest_bucket) scratch.lists.append(slice.list(p), key);
  });
}

// A survivor's rank is the number of greater ones on all levels. Thread i also pads row i if no survivor fills it.
template <class Params>
__global__ void __launch_bounds__(kScanThreads)
    merge_levels(ROIHEAD_PARAMS Params p, ROIHEAD_PARAMS Suppression s, int blocks_per_image) {
  const int64_t image = block_index() / blocks_per_image;
  const int i = static_cast<int>(block_index() % blocks_per_image) * kScanThreads + thread_index();
  const int* counts = s.kept_count + image * p.level_count;
  const Candidate* kept = s.kept + image * p.level_count * s.limit;
  int total = 0;
  for (int level = 0; level < p.level_count; ++level) total += counts[level];
  if (i == 0) *p.count.template at<int32_t>(image) = smaller(total, p.limit());
  if (i >= total && i < p.limit()) p.pad(image, i);

  if (i >= p.level_count * s.limit || i % s.limit >= counts[i / s.limit]) return;
  const Candidate mine = kept[i];
  int rank = 0;
  for (int level = 0; level < p.level_count; ++level) {
    rank += count_greater(counts[level], mine.key, [&](int j) { return kept[level * s.limit + j].key; });
  }
  if (rank < p.limit()) p.write(image, rank, mine);
}

// `Rotated` says whether NMS compares rotated boxes.
template <bool Rotated, class Params>
Status run(const Params& p, Launch& launch) {
  int rooms[kMaxLevels], scan_blocks = 0;
  for (int level = 0; level < p.level_count; ++level) {
    rooms[level] = p.levels[level].anchors;
    scan_blocks += static_cast<int>(ceil_div(rooms[level], kAnchorsPerBlock));
  }
  const Lists lists(launch.workspace, p.images(), rooms, p.level_count);
  const Suppression s(launch.workspace, lists, p.top_per_level, smaller(p.limit(), p.top_per_level), Rotated);
  const Scratch scratch{lists, launch.workspace.take<int>(lists.count * kBuckets), scan_blocks};
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(zero(launch, lists.sizes, lists.count));
  ROIHEAD_TRY(zero(launch, scratch.histograms, lists.count * kBuckets));
  ROIHEAD_TRY(
      launch_kernel<HistogramShared>(launch, p.images() * scan_blocks, kScanThreads, count_buckets, p, scratch));
  ROIHEAD_TRY(launch_kernel<CutShared>(launch, p.images() * scan_blocks, kScanThreads, collect_keys, p, scratch));
  ROIHEAD_TRY(suppress<Rotated>(launch, Rule<Params>{p}, s));
  const auto merge_blocks = static_cast<int>(ceil_div(larger(p.limit(), p.level_count * s.limit), kScanThreads));
  return launch_kernel(launch, p.images() * merge_blocks, kScanThreads, merge_levels<Params>, p, s, merge_blocks);
}

}  // namespace

Status proposals(const Proposals& p, Launch& launch) { return run<false>(p, launch); }

Status oriented_proposals(const OrientedProposals& p, Launch& launch) {
  return p.oriented.as_detectron2 ? run<true>(p, launch) : run<false>(p, launch);
}

}  // namespace roihead::cuda
