#include <algorithm>
#include <climits>

#include "kernels/decoder_attributes.h"
#include "kernels/proposals/proposals.h"

namespace roihead {
namespace {

Status parse_levels(const Call& call, int deltas_each, Proposals& p) {
  const Tensor& images = call.inputs[0];
  const Tensor* maps = &call.inputs[2];
  const size_t levels = (call.inputs.size() - 2) / 2;
  const Values& strides = call.list("strides");
  const Values& anchors = call.list("cell_anchors");
  ROIHEAD_REQUIRE(call.inputs.size() % 2 == 0, "maps must hold each level's objectness and then each level's deltas");
  ROIHEAD_REQUIRE(levels <= kMaxLevels, "got %zu levels, and the limit is %d", levels, kMaxLevels);
  ROIHEAD_REQUIRE(strides.empty() || strides.size() == levels, "got %zu levels but %zu strides", levels,
                  strides.size());

  int64_t cell_anchors = 0;
  for (size_t i = 0; i < levels; ++i) {
    const Tensor &objectness = maps[i], &deltas = maps[levels + i];
    const int64_t per_cell = objectness.size[1], height = objectness.size[2], width = objectness.size[3];
    ROIHEAD_REQUIRE(
        deltas.size[1] == deltas_each * per_cell && deltas.size[2] == height && deltas.size[3] == width,
        "level %zu has objectness [B %ld %ld %ld], so its deltas must be [B %ld %ld %ld], but are [B %ld %ld %ld]", i,
        per_cell, height, width, deltas_each * per_cell, height, width, deltas.size[1], deltas.size[2], deltas.size[3]);
    ROIHEAD_REQUIRE(cell_anchors + per_cell <= kMaxCellAnchors, "the limit is %d cell anchors, over all levels",
                    kMaxCellAnchors);
    ROIHEAD_REQUIRE(height * width <= (INT_MAX - p.anchors) / std::max<int64_t>(per_cell, 1),
                    "the limit is %d anchors in an image", INT_MAX);
    auto stride = [&](int axis) {
      return static_cast<int>(strides.empty() || strides[i] == 0
                                  ? images.size[axis] / std::max<int64_t>(objectness.size[axis], 1)
                                  : static_cast<int64_t>(strides[i]));
    };
    const auto count = static_cast<int>(per_cell * height * width);
    p.levels[i] = {objectness, deltas, stride(2), stride(3), p.anchors, count, static_cast<int>(cell_anchors)};
    p.anchors += count;
    cell_anchors += per_cell;
  }
  ROIHEAD_REQUIRE(
      static_cast<int64_t>(anchors.size()) == 4 * cell_anchors,
      "the maps have %ld anchors per cell over all levels, but cell_anchors holds %zu numbers, not 4 for each",
      cell_anchors, anchors.size());
  for (size_t i = 0; i < anchors.size(); ++i) p.cell_anchors[i / 4][i % 4] = static_cast<float>(anchors[i]);
  p.level_count = static_cast<int>(levels);
  return {};
}

Status parse_common(const Call& call, int deltas_each, Proposals& p) {
  p.image_sizes = call.inputs[1];
  p.boxes = call.outputs[0];
  p.scores = call.outputs[1];
  p.count = call.outputs[2];
  p.top_per_level = call.get<int>("top_per_level");
  p.score_threshold = call.get<float>("score_threshold");
  p.iou_threshold = call.get<float>("iou_threshold");
  return parse_levels(call, deltas_each, p);
}

Status parse(const Call& call, Proposals& p) {
  ROIHEAD_TRY(parse_common(call, 4, p));
  return parse_decoder(call, p.decoder);
}

Status parse_oriented(const Call& call, OrientedProposals& p) {
  const bool are_turned = call.get<bool>("as_detectron2");
  const Values& angles = call.list("angles");
  ROIHEAD_REQUIRE(angles.size() <= kMaxAngles, "got %zu angles, and the limit is %d", angles.size(), kMaxAngles);
  ROIHEAD_REQUIRE(are_turned || angles.empty(), "midpoint offsets start from upright anchors, so they take no angles");
  for (const double angle : angles) p.angles[p.angle_count++] = static_cast<float>(angle);
  ROIHEAD_TRY(parse_common(call, are_turned ? 5 : 6, p));
  return parse_decoder(call, are_turned ? 5 : 6, p.oriented);
}

}  // namespace

// Only the shape of `images` is used: with no `strides`, or one of 0, a level's stride is the padded size over its own.
std::vector<Op> proposals_ops() {
  const std::vector<Attribute> common = {{"cell_anchors", Attribute::kFloats, -FLT_MAX, FLT_MAX},
                                         {"strides", Attribute::kInts, 0, INT_MAX},
                                         {"top_per_level", Attribute::kInt, 1, INT_MAX},
                                         {"max_proposals", Attribute::kInt, 1, kMaxKept},
                                         {"score_threshold", Attribute::kFloat, -FLT_MAX, FLT_MAX},
                                         {"iou_threshold", Attribute::kFloat, -FLT_MAX, FLT_MAX}};
  Op op{"proposals",
        {{"images", Role::kReal, "B _ _ _"},
         {"image_sizes", Role::kIndex, "B 2"},
         {"maps", Role::kReal, "B _ _ _", true}},
        {{"boxes", Role::kReal, "B max_proposals 4"},
         {"scores", Role::kReal, "B max_proposals"},
         {"count", Role::kIndex, "B"}},
        with_decoder_attributes(common),
        launcher(parse, ROIHEAD_KERNELS(proposals))};
  Op oriented{"oriented_proposals", op.inputs, op.outputs, with_oriented_attributes(common),
              launcher(parse_oriented, ROIHEAD_KERNELS(oriented_proposals))};
  oriented.outputs[0].shape = "B max_proposals 5";
  oriented.attributes.push_back({"angles", Attribute::kFloats, -FLT_MAX, FLT_MAX});
  op.constant_outputs = oriented.constant_outputs = true;
  return {op, oriented};
}

}  // namespace roihead
