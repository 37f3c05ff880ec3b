#include "kernels/rotated_iou/rotated_iou.h"
#include "kernels/table.h"

namespace roihead {
namespace {

Status parse(const Call& call, RotatedIou& p) {
  p = {call.inputs[0], call.inputs[1], call.outputs[0],
       radians_per_unit(call.get<bool>("degrees"), call.get<bool>("clockwise"))};
  return {};
}

}  // namespace

Op box_iou_rotated_op() {
  return {"box_iou_rotated",
          {{"boxes1", Role::kReal, "N 5"}, {"boxes2", Role::kReal, "M 5"}},
          {{"iou", Role::kReal, "N M"}},
          {{"degrees", Attribute::kBool}, {"clockwise", Attribute::kBool}},
          launcher(parse, ROIHEAD_KERNELS(rotated_iou))};
}

}  // namespace roihead
