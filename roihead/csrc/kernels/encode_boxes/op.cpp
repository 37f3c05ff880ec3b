#include "kernels/decoder_attributes.h"
#include "kernels/encode_boxes/encode_boxes.h"

namespace roihead {
namespace {

Status parse(const Call& call, EncodeBoxes& p) {
  p = {call.inputs[0], call.inputs[1], call.outputs[0], {}, {}};
  return parse_coder(call, p.weights, p.means);
}

}  // namespace

Op encode_boxes_op() {
  Op op{"encode_boxes",
        {{"references", Role::kReal, "K 4"}, {"boxes", Role::kReal, "K 4"}},
        {{"deltas", Role::kReal, "K 4"}},
        {kCoderWeights, kCoderMeans},
        launcher(parse, ROIHEAD_KERNELS(encode_boxes))};
  op.deployable = false;
  return op;
}

}  // namespace roihead
