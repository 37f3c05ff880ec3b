#include "kernels/cpu/copy.h"
#include "kernels/cpu/nms.h"
#include "kernels/detections/detections.h"

namespace roihead::ROIHEAD_ISA {
namespace {

constexpr int kWidth = kLanes<float>;
constexpr int kRowsPerTask = 128;

void load_logits(const Detections& p, int64_t image, int row, float* values) {
  store(values + round_up(p.classes(), kWidth) - kWidth, splat(-INFINITY));
  if (p.logits.dtype == DType::kFloat32) {
    copy_matrix(Matrix<float>{p.logits.at<float>(image, row), 0, p.logits.stride[2]}, Matrix<float>{values, 0, 1}, 1,
                p.classes());
  } else {
    for (int label = 0; label < p.classes(); ++label) values[label] = p.logits.real(image, row, label);
  }
}

// Leaves the softmax's numerators in `values`, and returns their sum.
float exponentiate(float* values, int classes) {
  Floats peaks = load(values);
  for (int64_t i = kWidth; i < classes; i += kWidth) peaks = larger(peaks, load(values + i));
  const float peak = greatest_lane(peaks);

  Floats sums{};
  for (int64_t i = 0; i < classes; i += kWidth) {
    const Floats power = exp_of_negative(load(values + i) - peak);
    store(values + i, power);
    sums += power;
  }
  float sum = 0;
  for (int lane = 0; lane < kWidth; ++lane) sum += sums[lane];
  return sum;
}

// Appends a key for each class of one row that scores above the threshold.
template <class Params>
Key* score_row(const Params& p, int row, float threshold, float* values, Key* keys) {
  const int classes = p.classes();
  const float sum = Params::kOriented ? 1 : exponentiate(values, classes);
  for (int64_t i = 0; i < classes; i += kWidth) {
    const Floats scores = load(values + i) / sum;
    if (!any(scores > threshold)) continue;
    for (int lane = 0; lane < kWidth && i + lane < classes; ++lane) {
      const int label = static_cast<int>(i) + lane;
      if (scores[lane] > threshold && label != p.background) *keys++ = make_key(scores[lane], row * classes + label);
    }
  }
  return keys;
}

template <class Params>
Status run(const Params& p, Launch& launch) {
  const int64_t tasks_per_image = ceil_div(p.rows(), kRowsPerTask);
  const int64_t keys_per_image = int64_t{p.rows()} * p.classes(), row_floats = round_up(p.classes(), 16);
  Key* all_keys = launch.workspace.take<Key>(p.images() * keys_per_image);
  int64_t* found = launch.workspace.take<int64_t>(p.images() * tasks_per_image);
  float* rows = launch.workspace.take<float>(launch.threads.count * row_floats);
  const int64_t most = std::min<int64_t>(p.out.limit(), keys_per_image);
  const auto kept = kept_pool<std::conditional_t<Params::kOriented, RotatedShape, UprightShape>>(launch, most);
  if (launch.workspace.sizing()) return {};

  // Each task has room for all of its rows' candidates, at the start of which it packs those that it finds.
  auto task_keys = [&](int64_t image, int64_t part) {
    return all_keys + image * keys_per_image + part * kRowsPerTask * p.classes();
  };
  const float score_threshold = p.score_threshold.real(), iou_threshold = p.iou_threshold.real();
  launch.threads.for_each(p.images() * tasks_per_image, [&](int64_t task, int worker) {
    const int64_t image = task / tasks_per_image, part = task % tasks_per_image;
    const int64_t end = std::min<int64_t>((part + 1) * kRowsPerTask, real_rows(p.proposal_count, image, p.rows()));
    float* values = rows + worker * row_floats;
    Key* keys = task_keys(image, part);
    for (int row = static_cast<int>(part * kRowsPerTask); row < end; ++row) {
      load_logits(p, image, row, values);
      keys = score_row(p, row, score_threshold, values, keys);
    }
    found[task] = keys - task_keys(image, part);
  });

  launch.threads.for_each(p.images(), kept.workers(), [&](int64_t image, int worker) {
    Key* keys = task_keys(image, 0);
    int64_t total = 0;
    for (int64_t part = 0; part < tasks_per_image; ++part) {
      const int64_t count = found[image * tasks_per_image + part];
      memmove(keys + total, task_keys(image, part), count * sizeof(Key));
      total += count;
    }
    auto decode = [&](auto&... candidate) { return p.decode(image, candidate...); };
    auto keep = [&](int rank, const Candidate& candidate) { p.write(image, rank, candidate); };
    p.out.finish(image, suppress(keys, total, iou_threshold, p.out.limit(), kept[worker], decode, keep));
  });
  return {};
}

}  // namespace

Status detections(const Detections& p, Launch& launch) { return run(p, launch); }
Status oriented_detections(const OrientedDetections& p, Launch& launch) { return run(p, launch); }

}  // namespace roihead::ROIHEAD_ISA
