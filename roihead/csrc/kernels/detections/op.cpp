#include "kernels/decoder_attributes.h"
#include "kernels/detections/slot_ports.h"

namespace roihead {
namespace {

Status parse(const Call& call, Detections& p) {
  const std::vector<Tensor>& in = call.inputs;
  p = {in[0], in[1], in[2], in[3], in[4], in[5], in[6], {}, {}, 0, false};
  ROIHEAD_TRY(parse_slots(call, p.logits, p.out));
  const bool background_last = call.get<bool>("background_last");
  p.background = background_last ? p.classes() - 1 : 0;
  p.across_classes = call.get<bool>("across_classes");

  const int64_t classes = p.classes(), columns = p.deltas.size[2];
  ROIHEAD_REQUIRE(columns == 4 || columns == 4 * classes || (background_last && columns == 4 * (classes - 1)),
                  "deltas must have 4 columns, or 4 for each of the %ld classes in logits, but have %ld", classes,
                  columns);
  return parse_decoder(call, p.decoder);
}

}  // namespace

Op detections_op() {
  Op op{"detections",
        {{"proposals", Role::kReal, "B R 4"},
         {"proposal_count", Role::kIndex, "B"},
         {"image_sizes", Role::kIndex, "B 2"},
         {"logits", Role::kReal, "B R _"},
         {"deltas", Role::kReal, "B R _"},
         {"score_threshold", Role::kReal, "1"},
         {"iou_threshold", Role::kReal, "1"}},
        slot_ports(),
        with_decoder_attributes({{"max_detections", Attribute::kInt, 1, kMaxKept},
                                 {"background_last", Attribute::kBool},
                                 {"across_classes", Attribute::kBool}}),
        launcher(parse, ROIHEAD_KERNELS(detections))};
  op.constant_outputs = true;
  return op;
}

}  // namespace roihead
