// The whole GPU first narrows each level to little more than its top anchors, with a histogram of the logits' leading
// bits. One block per level then runs NMS, and one per image merges the levels.
#include "kernels/cuda/nms.cuh"
#include "kernels/proposals/proposals.h"

namespace roihead::cuda {
namespace {

constexpr int kScanThreads = 256;
constexpr int kAnchorsPerBlock = 4096;
constexpr int kBuckets = 4096;
constexpr int kBucketsPerThread = kBuckets / kScanThreads;

// One for each level of each image.
struct Tally {
  int histogram[kBuckets];
  int found, kept;
};

struct Scratch {
  Key* keys;        // [B, anchors]
  Tally* tallies;   // [B, levels]
  Candidate* kept;  // [B, levels, kept_per_level]
  int kept_per_level;
  int scan_blocks;  // per image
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

  __device__ Tally& tally(const Proposals& p, const Scratch& scratch) const {
    return scratch.tallies[image * p.level_count + level];
  }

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

__global__ void __launch_bounds__(kScanThreads) count_buckets(ROIHEAD_PARAMS Proposals p, Scratch scratch) {
  HistogramShared& shared = shared_memory<HistogramShared>();
  const Slice slice(p, scratch);
  for (int i = thread_index(); i < kBuckets; i += kScanThreads) shared.counts[i] = 0;
  __syncthreads();
  slice.for_each_key(p, [&](Key key) { atomicAdd(&shared.counts[bucket(key)], 1); });
  __syncthreads();
  for (int i = thread_index(); i < kBuckets; i += kScanThreads) {
    if (shared.counts[i]) atomicAdd(&slice.tally(p, scratch).histogram[i], shared.counts[i]);
  }
}

struct CutShared {
  int sums[kScanThreads];
  int lowest_bucket;
};

// Lists the keys of the fewest top buckets that hold `top_per_level` of them.
__global__ void __launch_bounds__(kScanThreads) collect_keys(ROIHEAD_PARAMS Proposals p, Scratch scratch) {
  CutShared& shared = shared_memory<CutShared>();
  const Slice slice(p, scratch);
  Tally& tally = slice.tally(p, scratch);
  const int thread = thread_index();
  const int* own = tally.histogram + thread * kBucketsPerThread;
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
  Key* keys = scratch.keys + slice.image * p.anchors + p.levels[slice.level].first_anchor;
  slice.for_each_key(p, [&](Key key) {
    if (bucket(key) >= shared.lowest_bucket) keys[atomicAdd(&tally.found, 1)] = key;
  });
}

__global__ void __launch_bounds__(kChunk) suppress_level(ROIHEAD_PARAMS Proposals p, Scratch scratch) {
  const int64_t image = block_index() / p.level_count;
  Tally& tally = scratch.tallies[block_index()];
  const Key* keys = scratch.keys + image * p.anchors + p.levels[block_index() % p.level_count].first_anchor;
  const int kept = suppress(keys, tally.found, p.top_per_level, p.iou_threshold, scratch.kept_per_level,
                            scratch.kept + block_index() * scratch.kept_per_level,
                            [&](Candidate& candidate) { return p.decode(image, candidate); });
  if (thread_index() == 0) tally.kept = kept;
}

__device__ int count_greater(const Candidate* sorted, int count, Key key) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (sorted[middle].key > key) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// A survivor's rank is the number of greater ones on all levels. Thread i also pads row i if no survivor fills it.
__global__ void __launch_bounds__(kScanThreads)
    merge_levels(ROIHEAD_PARAMS Proposals p, Scratch scratch, int blocks_per_image) {
  const int64_t image = block_index() / blocks_per_image;
  const int i = static_cast<int>(block_index() % blocks_per_image) * kScanThreads + thread_index();
  const Tally* tallies = scratch.tallies + image * p.level_count;
  const Candidate* kept = scratch.kept + image * p.level_count * scratch.kept_per_level;
  int total = 0;
  for (int level = 0; level < p.level_count; ++level) total += tallies[level].kept;
  if (i == 0) *p.count.at<int32_t>(image) = smaller(total, p.limit());
  if (i >= total && i < p.limit()) p.write(image, i, {}, 0);

  if (i >= p.level_count * scratch.kept_per_level) return;
  if (i % scratch.kept_per_level >= tallies[i / scratch.kept_per_level].kept) return;
  const Candidate mine = kept[i];
  int rank = 0;
  for (int level = 0; level < p.level_count; ++level) {
    rank += count_greater(kept + level * scratch.kept_per_level, tallies[level].kept, mine.key);
  }
  if (rank < p.limit()) p.write(image, rank, mine.box, p.probability(mine.key));
}

}  // namespace

Status proposals(const Proposals& p, Launch& launch) {
  const int64_t lists = p.images() * p.level_count;
  const int kept_per_level = smaller(p.limit(), p.top_per_level);
  Scratch scratch{launch.workspace.take<Key>(p.images() * p.anchors), launch.workspace.take<Tally>(lists),
                  launch.workspace.take<Candidate>(lists * kept_per_level), kept_per_level, 0};
  if (launch.workspace.sizing()) return {};
  for (int level = 0; level < p.level_count; ++level) {
    scratch.scan_blocks += static_cast<int>(ceil_div(p.levels[level].anchors, kAnchorsPerBlock));
  }
  const int64_t scan_blocks = p.images() * scratch.scan_blocks;
  const auto merge_blocks = static_cast<int>(ceil_div(larger(p.limit(), p.level_count * kept_per_level), kScanThreads));
  ROIHEAD_TRY(zero(launch, scratch.tallies, lists));
  ROIHEAD_TRY(launch_kernel<HistogramShared>(launch, scan_blocks, kScanThreads, count_buckets, p, scratch));
  ROIHEAD_TRY(launch_kernel<CutShared>(launch, scan_blocks, kScanThreads, collect_keys, p, scratch));
  ROIHEAD_TRY(launch_kernel<NmsShared>(launch, lists, kChunk, suppress_level, p, scratch));
  return launch_kernel(launch, p.images() * merge_blocks, kScanThreads, merge_levels, p, scratch, merge_blocks);
}

}  // namespace roihead::cuda
