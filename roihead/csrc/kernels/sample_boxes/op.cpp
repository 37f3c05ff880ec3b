#include <climits>

#include "kernels/sample_boxes/sample_boxes.h"
#include "kernels/table.h"

namespace roihead {
namespace {

Status parse(const Call& call, SampleBoxes& p) {
  p = {call.inputs[0], call.inputs[1], call.outputs[0], call.outputs[1], call.get<int>("most_foreground")};
  ROIHEAD_REQUIRE(p.boxes() <= INT_MAX / 2, "got %d boxes for an image, and the limit is %d", p.boxes(), INT_MAX / 2);
  return {};
}

}  // namespace

Op sample_boxes_op() {
  return for_targets(
      {"sample_boxes",
       {{"match", Role::kIndex, "B N"}, {"priority", Role::kReal, "B N"}},
       {{"rows", Role::kIndex, "B min(samples,N)"}, {"matched", Role::kIndex, "B min(samples,N)"}},
       {{"samples", Attribute::kInt, 1, INT_MAX, 512}, {"most_foreground", Attribute::kInt, 0, INT_MAX, 128}},
       launcher(parse, ROIHEAD_KERNELS(sample_boxes))});
}

}  // namespace roihead
