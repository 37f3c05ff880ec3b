#include "kernels/match_boxes/match_boxes.h"
#include "kernels/table.h"

namespace roihead {
namespace {

Status parse(const Call& call, MatchBoxes& p) {
  p = {call.inputs[0],
       call.inputs[1],
       call.inputs[2],
       call.outputs[0],
       call.get<float>("foreground_iou"),
       call.get<float>("background_iou"),
       call.get<bool>("keep_best"),
       false};
  return {};
}

Status parse_regions(const Call& call, MatchBoxes& p) {
  const float least = std::nextafter(call.get<float>("share"), 2.f);
  p = {call.inputs[0], call.inputs[1], call.inputs[2], call.outputs[0], least, least, false, true};
  return {};
}

}  // namespace

Op match_boxes_op() {
  return for_targets(
      {"match_boxes",
       {{"boxes", Role::kReal, "B N 4"}, {"gt_boxes", Role::kReal, "B _ 4"}, {"gt_count", Role::kIndex, "B"}},
       {{"match", Role::kIndex, "B N"}},
       {{"foreground_iou", Attribute::kFloat}, {"background_iou", Attribute::kFloat}, {"keep_best", Attribute::kBool}},
       launcher(parse, ROIHEAD_KERNELS(match_boxes))});
}

Op match_oriented_op() {
  Op op = match_boxes_op();
  op.name = "match_oriented";
  op.inputs[0].shape = "B N 5", op.inputs[1].shape = "B _ 5";
  op.launcher = launcher(parse, ROIHEAD_KERNELS(match_oriented));
  return op;
}

Op match_regions_op() {
  return for_targets(
      {"match_regions",
       {{"boxes", Role::kReal, "B N 4"}, {"regions", Role::kReal, "B _ 4"}, {"region_count", Role::kIndex, "B"}},
       {{"match", Role::kIndex, "B N"}},
       {{"share", Attribute::kFloat, 0, 1, 0.5}},
       launcher(parse_regions, ROIHEAD_KERNELS(match_boxes))});
}

}  // namespace roihead
