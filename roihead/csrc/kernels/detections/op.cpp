#include "kernels/decoder_attributes.h"
#include "kernels/detections/slot_ports.h"

namespace roihead {
namespace {

// `width` is how many numbers a box has.
Status parse_common(const Call& call, int width, Detections& p) {
  const std::vector<Tensor>& in = call.inputs;
  p = {in[0], in[1], in[2], in[3], in[4], in[5], in[6], {}, {}, 0, false};
  ROIHEAD_TRY(parse_slots(call, p.logits, p.out));
  const bool background_last = call.get<bool>("background_last");
  p.background = background_last ? p.classes() - 1 : 0;
  p.across_classes = call.get<bool>("across_classes");

  const int64_t classes = p.classes(), columns = p.deltas.size[2];
  ROIHEAD_REQUIRE(
      columns == width || columns == width * classes || (background_last && columns == width * (classes - 1)),
      "deltas must have %d columns, or %d for each of the %ld classes in %s, but have %ld", width, width, classes,
      call.op.inputs[3].name, columns);
  return {};
}

Status parse(const Call& call, Detections& p) {
  ROIHEAD_TRY(parse_common(call, 4, p));
  return parse_decoder(call, p.decoder);
}

Status parse_oriented(const Call& call, OrientedDetections& p) {
  ROIHEAD_TRY(parse_common(call, 5, p));
  return parse_decoder(call, 5, p.oriented);
}

}  // namespace

std::vector<Op> detections_ops() {
  const std::vector<Attribute> limits = {{"max_detections", Attribute::kInt, 1, kMaxKept},
                                         {"background_last", Attribute::kBool},
                                         {"across_classes", Attribute::kBool}};
  Op op{"detections",
        {{"proposals", Role::kReal, "B R 4"},
         {"proposal_count", Role::kIndex, "B"},
         {"image_sizes", Role::kIndex, "B 2"},
         {"logits", Role::kReal, "B R _"},
         {"deltas", Role::kReal, "B R _"},
         {"score_threshold", Role::kReal, "1"},
         {"iou_threshold", Role::kReal, "1"}},
        slot_ports(),
        with_decoder_attributes(limits),
        launcher(parse, ROIHEAD_KERNELS(detections))};
  Op oriented{"oriented_detections", op.inputs, slot_ports(true), with_oriented_attributes(limits),
              launcher(parse_oriented, ROIHEAD_KERNELS(oriented_detections))};
  oriented.inputs[0].shape = "B R 5";
  oriented.inputs[3].name = "class_scores";
  op.constant_outputs = oriented.constant_outputs = true;
  return {op, oriented};
}

}  // namespace roihead
