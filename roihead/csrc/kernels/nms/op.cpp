#include "kernels/nms/nms.h"
#include "kernels/table.h"

namespace roihead {
namespace {

Status parse(const Call& call, Nms& p) {
  p = {call.inputs[0],
       call.inputs[1],
       call.inputs.size() > 2 ? call.inputs[2] : Tensor{},
       call.outputs[0],
       call.outputs[1],
       call.get<float>("iou_threshold"),
       0};
  if (p.rotated()) p.radians_per_unit = radians_per_unit(call.get<bool>("degrees"), call.get<bool>("clockwise"));
  return {};
}

Op row(const char* name, std::vector<Port> inputs, std::vector<Attribute> attributes) {
  Op op{name,
        std::move(inputs),
        {{"keep", Role::kIndex, "N"}, {"count", Role::kIndex, "1"}},
        std::move(attributes),
        launcher(parse, ROIHEAD_KERNELS(nms))};
  op.constant_outputs = true;
  return op;
}

}  // namespace

std::vector<Op> nms_ops() {
  const Port boxes{"boxes", Role::kReal, "N 4"}, scores{"scores", Role::kReal, "N"},
      groups{"groups", Role::kIndex, "N"};
  const Attribute threshold{"iou_threshold", Attribute::kFloat, -FLT_MAX, FLT_MAX};
  return {row("nms", {boxes, scores}, {threshold}), row("batched_nms", {boxes, scores, groups}, {threshold}),
          row("nms_rotated", {{"boxes", Role::kReal, "N 5"}, scores, groups},
              {threshold, {"degrees", Attribute::kBool}, {"clockwise", Attribute::kBool}})};
}

}  // namespace roihead
