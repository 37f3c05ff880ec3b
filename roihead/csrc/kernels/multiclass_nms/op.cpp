#include "kernels/detections/slot_ports.h"
#include "kernels/multiclass_nms/multiclass_nms.h"

namespace roihead {
namespace {

Status parse(const Call& call, MulticlassNms& p) {
  const std::vector<Tensor>& in = call.inputs;
  p = {in[0],
       in[1],
       in[2],
       in[3],
       in[4],
       in[5],
       {},
       call.get<int>("background"),
       call.get<bool>("across_classes"),
       static_cast<MulticlassNms::Method>(call.get<int>("method")),
       call.get<float>("sigma"),
       call.get<float>("min_score"),
       call.get<float>("min_size")};
  ROIHEAD_TRY(parse_slots(call, p.scores, p.out));
  const int classes = p.classes();
  const int64_t columns = p.boxes.size[2], thresholds = p.score_thresholds.size[0];
  ROIHEAD_REQUIRE(p.background < classes, "the background is column %d, but scores have %d", p.background, classes);
  ROIHEAD_REQUIRE(columns == 1 || columns == classes || (p.background == classes - 1 && columns == classes - 1),
                  "a row must have one box, or one for each of the %d classes in scores, but has %ld", classes,
                  columns);
  ROIHEAD_REQUIRE(thresholds == 1 || thresholds == classes,
                  "there must be one score threshold, or one for each of the %d classes in scores, but there are %ld",
                  classes, thresholds);
  return {};
}

}  // namespace

Op multiclass_nms_op() {
  Op op{"multiclass_nms",
        {{"class_boxes", Role::kReal, "B R _ 4"},
         {"class_scores", Role::kReal, "B R _"},
         {"row_count", Role::kIndex, "B"},
         {"image_sizes", Role::kIndex, "B 2"},
         {"score_thresholds", Role::kReal, "_"},
         {"iou_threshold", Role::kReal, "1"}},
        slot_ports(),
        {{"max_detections", Attribute::kInt, 1, kMaxKept, 100},
         {"background", Attribute::kInt, -1, INT_MAX, -1},
         {"across_classes", Attribute::kBool, 0, 1, false},
         {"method", Attribute::kInt, MulticlassNms::kHard, MulticlassNms::kGaussian, MulticlassNms::kHard},
         {"sigma", Attribute::kFloat, FLT_MIN, FLT_MAX, 0.5},
         {"min_score", Attribute::kFloat, 0, 1, 1},
         {"min_size", Attribute::kFloat, 0, FLT_MAX, 0}},
        launcher(parse, ROIHEAD_KERNELS(multiclass_nms))};
  op.constant_outputs = true;
  return op;
}

}  // namespace roihead
