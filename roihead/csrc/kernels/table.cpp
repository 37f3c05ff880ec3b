#include "kernels/table.h"

#include <cstdlib>

namespace roihead {

Op valid_rows_op();
Op multiclass_nms_op();
Op match_boxes_op();
Op match_oriented_op();
Op match_regions_op();
Op sample_boxes_op();
Op encode_boxes_op();
Op mask_targets_op();
Op paste_masks_op();
Op paste_binary_masks_op();
Op paste_mask_windows_op();
Op resize_frames_op();
Op keypoints_op();
Op box_iou_rotated_op();
std::vector<Op> roi_align_ops();
std::vector<Op> detections_ops();
std::vector<Op> proposals_ops();
std::vector<Op> nms_ops();
std::vector<Op> sampling_ops();
std::vector<Op> deform_columns_ops();

const std::vector<Op>& op_table() {
  static const std::vector<Op> table = [] {
    std::vector<Op> rows;
    for (const std::vector<Op>& family :
         {roi_align_ops(), detections_ops(), proposals_ops(), nms_ops(), sampling_ops(), deform_columns_ops()})
      rows.insert(rows.end(), family.begin(), family.end());
    rows.insert(rows.end(), {valid_rows_op(), match_boxes_op(), match_oriented_op(), match_regions_op(),
                             mask_targets_op(), paste_masks_op(), paste_binary_masks_op(), keypoints_op(),
                             box_iou_rotated_op(), paste_mask_windows_op(), resize_frames_op(), multiclass_nms_op(),
                             sample_boxes_op(), encode_boxes_op()});
    for (Op& row : rows) row.parse_shapes();
    return rows;
  }();
  return table;
}

namespace {

Target best_cpu_target() {
#ifdef ROIHEAD_WITH_AVX
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C too
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? Target::kAvx512 : Target::kAvx2;
  }
#endif
  return Target::kBaseline;
}

}  // namespace

const char* target_name(Target target) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "cuda"};
  return kNames[static_cast<int>(target)];
}

Status choose_target(Device device, Target& target) {
  if (device == Device::kCuda) {
    ROIHEAD_REQUIRE(kWithCuda, "this build has no CUDA kernels. Put nvcc on the PATH and install roihead again");
    target = Target::kCuda;
    return {};
  }
  static const Target best = best_cpu_target();
  static const std::string wanted = [] {
    const char* name = std::getenv("ROIHEAD_CPU_ISA");
    return name && *name ? name : target_name(best);
  }();
  for (int candidate = 0; candidate <= static_cast<int>(best); ++candidate) {
    target = static_cast<Target>(candidate);
    if (wanted == target_name(target)) return {};
  }
  return failure("ROIHEAD_CPU_ISA is '%s'. The choices are baseline, avx2 and avx512, and this CPU goes up to %s",
                 wanted.c_str(), target_name(best));
}

}  // namespace roihead
