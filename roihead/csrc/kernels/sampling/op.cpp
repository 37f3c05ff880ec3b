#include "kernels/sampling/sampling.h"
#include "kernels/table.h"

namespace roihead {
namespace {

// One op of the family. Its attributes come after the output size.
struct Member {
  const char *name, *backward_name;
  Port regions;
  std::vector<Attribute> attributes;
  Sampling::Grid grid;
  bool takes_max, position_sensitive;
  // Where a gradient can move the grid: the input that it reaches, the op that gives it, and that op's output.
  const char *moving_input = nullptr, *moving_backward_name = nullptr;
  Port moving_grad = {};
};

constexpr const char* kOffsetsShape = "K 2 output_height output_width";

const std::vector<Member>& members() {
  const Port boxes{"boxes", Role::kReal, "K 4"};
  const Attribute scale{"spatial_scale", Attribute::kFloat, FLT_MIN, FLT_MAX};
  const Attribute ratio{"sampling_ratio", Attribute::kInt, 0, kMaxSamplingRatio}, aligned{"aligned", Attribute::kBool};
  static const std::vector<Member> all = {
      {"roi_align_max", "roi_align_max_backward", boxes, {scale, ratio, aligned}, Sampling::kAligned, true, false},
      {"ps_roi_align", "ps_roi_align_backward", boxes, {scale, ratio}, Sampling::kAligned, false, true},
      {"roi_pool", "roi_pool_backward", boxes, {scale}, Sampling::kPixels, true, false},
      {"ps_roi_pool", "ps_roi_pool_backward", boxes, {scale}, Sampling::kPixels, false, true},
      {"legacy_roi_align",
       "legacy_roi_align_backward",
       boxes,
       {scale, {"takes_max", Attribute::kBool}},
       Sampling::kLegacy,
       false,
       false},
      {"roi_align_rotated",
       "roi_align_rotated_backward",
       {"boxes", Role::kReal, "K 5"},
       {scale, ratio, aligned, {"degrees", Attribute::kBool}, {"clockwise", Attribute::kBool}},
       Sampling::kRotated,
       false,
       false},
      {"affine_crop",
       "affine_crop_backward",
       {"theta", Role::kReal, "K 2 3"},
       {{"align_corners", Attribute::kBool}},
       Sampling::kAffine,
       false,
       false,
       "theta",
       "affine_crop_theta_backward",
       {"theta_grad", Role::kWide, "K 2 3"}},
      {"deform_roi_pool",
       "deform_roi_pool_backward",
       boxes,
       {scale, ratio, {"gamma", Attribute::kFloat, -FLT_MAX, FLT_MAX}},
       Sampling::kDeformed,
       false,
       false,
       "offsets",
       "deform_roi_pool_offsets_backward",
       {"offsets_grad", Role::kWide, kOffsetsShape}},
      {"prroi_pool",
       "prroi_pool_backward",
       boxes,
       {scale},
       Sampling::kPrecise,
       false,
       false,
       "boxes",
       "prroi_pool_boxes_backward",
       {"boxes_grad", Role::kWide, "K 4"}},
  };
  return all;
}

Status parse(const Member& member, const Call& call, Sampling& p) {
  p.regions = call.inputs[0];
  p.image_index = call.inputs[1];
  if (member.grid == Sampling::kDeformed) p.offsets = call.inputs[2];
  p.features = call.inputs.back();
  p.pooled = call.op.deployable ? call.outputs[0] : call.inputs[call.inputs.size() - 2];
  p.grad = call.outputs[0];
  p.grid = member.grid;
  p.pooled_is_zero = call.outputs_are_zero;
  p.takes_max = member.takes_max;
  p.position_sensitive = member.position_sensitive;
  p.scale = 1;  // like `aligned`, for the ops without such an attribute
  p.aligned = true;
  for (const Attribute& attribute : member.attributes) {
    const std::string_view name = attribute.name;
    if (name == "spatial_scale") p.scale = call.get<double>(name);
    if (name == "sampling_ratio") p.sampling_ratio = call.get<int>(name);
    if (name == "aligned" || name == "align_corners") p.aligned = call.get<bool>(name);
    if (name == "gamma") p.gamma = call.get<double>(name);
    if (name == "takes_max") p.takes_max = call.get<bool>(name);
    if (name == "degrees") p.radians_per_unit = radians_per_unit(call.get<bool>(name), call.get<bool>("clockwise"));
  }
  const int64_t per_channel = p.position_sensitive ? p.bins() : 1;
  ROIHEAD_REQUIRE(p.features.size[1] == p.channels() * per_channel,
                  "features have %ld channels, but need %ld for each of the pooled tensor's", p.features.size[1],
                  per_channel);
  return {};
}

Op row(const Member& member, const char* name, std::vector<Port> middle, Port output,
       std::array<Status (*)(const Sampling&, Launch&), 4> kernels) {
  Op op{name,
        {member.regions, {"image_index", Role::kIndex, "K"}},
        {output},
        {{"output_height", Attribute::kInt, 1, kMaxBins}, {"output_width", Attribute::kInt, 1, kMaxBins}},
        launcher([&member](const Call& call, Sampling& p) { return parse(member, call, p); }, kernels)};
  if (member.grid == Sampling::kDeformed) op.inputs.push_back({"offsets", Role::kReal, kOffsetsShape});
  op.inputs.insert(op.inputs.end(), middle.begin(), middle.end());
  op.inputs.push_back({"features", Role::kFeatures, "B C H W"});
  op.attributes.insert(op.attributes.end(), member.attributes.begin(), member.attributes.end());
  op.deployable = middle.empty();
  op.offers_channels_last = output.role == Role::kFeatures;
  return op;
}

}  // namespace

std::vector<Op> sampling_ops() {
  const Port pooled_grad{"pooled_grad", Role::kFeatures, "K _ output_height output_width"};
  std::vector<Op> ops;
  for (const Member& member : members()) {
    const char* shape = member.position_sensitive ? "K C/output_height/output_width output_height output_width"
                                                  : "K C output_height output_width";
    ops.push_back(row(member, member.name, {}, {"pooled", Role::kFeatures, shape}, ROIHEAD_KERNELS(sample)));
    // A maximum is found again rather than stored. Whether a legacy op takes one is up to its attribute.
    ops.back().backward = {{"features", member.backward_name, !member.takes_max && member.grid != Sampling::kLegacy}};
    // A pyramid calls it for each level, with the other levels' boxes as NaN.
    ops.back().sparse_outputs = member.grid == Sampling::kDeformed;
    if (member.moving_input) ops.back().backward.push_back({member.moving_input, member.moving_backward_name, false});
    ops.push_back(row(member, member.backward_name, {pooled_grad}, {"features_grad", Role::kFeatures, "B C H W"},
                      ROIHEAD_KERNELS(sample_backward)));
    if (member.moving_input) {
      ops.push_back(
          row(member, member.moving_backward_name, {pooled_grad}, member.moving_grad, ROIHEAD_KERNELS(grid_backward)));
    }
  }
  return ops;
}

}  // namespace roihead
