#include "kernels/mask_targets/mask_targets.h"
#include "kernels/table.h"

namespace roihead {
namespace {

Tensor with_one_channel(const Tensor& t) {
  return {t.data, t.dtype, 4, {t.size[0], 1, t.size[1], t.size[2]}, {t.stride[0], 0, t.stride[1], t.stride[2]}};
}

Status parse(const Call& call, RoiAlign& p) {
  p.boxes = call.inputs[0];
  p.image_index = call.inputs[1];
  p.maps[0] = with_one_channel(call.inputs[2]);
  p.pooled = with_one_channel(call.outputs[0]);
  p.scales[0] = p.levels = 1;
  p.aligned = call.get<bool>("aligned");
  return {};
}

}  // namespace

Op mask_targets_op() {
  return for_targets(
      {"mask_targets",
       {{"boxes", Role::kReal, "K 4"}, {"mask_index", Role::kIndex, "K"}, {"masks", Role::kMask, "_ _ _"}},
       {{"targets", Role::kReal, "K output_height output_width"}},
       {{"output_height", Attribute::kInt, 1, kMaxBins},
        {"output_width", Attribute::kInt, 1, kMaxBins},
        {"aligned", Attribute::kBool}},
       launcher(parse, ROIHEAD_KERNELS(mask_targets))});
}

}  // namespace roihead
