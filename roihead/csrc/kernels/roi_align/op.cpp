#include <algorithm>

#include "kernels/roi_align/roi_align.h"
#include "kernels/table.h"

namespace roihead {
namespace {

std::vector<Attribute> attributes() {
  return {{"output_height", Attribute::kInt, 1, kMaxBins},           {"output_width", Attribute::kInt, 1, kMaxBins},
          {"scales", Attribute::kFloats, FLT_MIN, FLT_MAX},          {"level_areas", Attribute::kFloats, 0, FLT_MAX},
          {"sampling_ratio", Attribute::kInt, 0, kMaxSamplingRatio}, {"aligned", Attribute::kBool}};
}

Status parse(const Call& call, const Tensor* maps, size_t levels, const Tensor& pooled, RoiAlign& p) {
  const Values& scales = call.list("scales");
  const Values& areas = call.list("level_areas");
  ROIHEAD_REQUIRE(levels <= kMaxLevels, "got %zu feature maps, and the limit is %d", levels, kMaxLevels);
  ROIHEAD_REQUIRE(scales.size() == levels, "got %zu feature maps but %zu scales", levels, scales.size());
  // An upright box may fall past the last level, as torchvision's does.
  const size_t most_steps = call.inputs[0].size[1] == 4 ? levels : levels - 1;
  ROIHEAD_REQUIRE(areas.size() <= most_steps, "got %zu level_areas for only %zu feature maps", areas.size(), levels);
  p.boxes = call.inputs[0];
  p.image_index = call.inputs[1];
  p.pooled = pooled;
  std::copy_n(maps, levels, p.maps);
  std::copy(scales.begin(), scales.end(), p.scales);
  std::copy(areas.begin(), areas.end(), p.level_areas);
  p.levels = static_cast<int>(levels);
  p.level_steps = static_cast<int>(areas.size());
  p.sampling_ratio = call.get<int>("sampling_ratio");
  p.aligned = call.get<bool>("aligned");
  return {};
}

Status parse_forward(const Call& call, RoiAlign& p) {
  return parse(call, &call.inputs[2], call.inputs.size() - 2, call.outputs[0], p);
}

// The kernels take channels as the second axis, wherever they lie in memory.
Status parse_quantised(const Call& call, RoiAlign& p) {
  ROIHEAD_TRY(parse_forward(call, p));
  for (int i = 0; i <= p.levels; ++i) {
    Tensor& tensor = i < p.levels ? p.maps[i] : p.pooled;
    std::rotate(tensor.size + 1, tensor.size + 3, tensor.size + 4);
    std::rotate(tensor.stride + 1, tensor.stride + 3, tensor.stride + 4);
  }
  return {};
}

Status parse_backward(const Call& call, RoiAlign& p) {
  return parse(call, call.outputs.data(), call.outputs.size(), call.inputs[2], p);
}

Op forward_op() {
  Op op{"pyramid_roi_align",
        {{"boxes", Role::kReal, "K 4"},
         {"image_index", Role::kIndex, "K"},
         {"features", Role::kFeatures, "B C _ _", true}},
        {{"pooled", Role::kFeatures, "K C output_height output_width"}},
        attributes(),
        launcher(parse_forward, ROIHEAD_KERNELS(roi_align))};
  op.backward = {{"features", "pyramid_roi_align_backward", true}};
  op.offers_channels_last = true;
  return op;
}

// Only the shapes of `features` are used.
Op backward_op() {
  Op op{"pyramid_roi_align_backward",
        {{"boxes", Role::kReal, "K 4"},
         {"image_index", Role::kIndex, "K"},
         {"pooled_grad", Role::kFeatures, "K C output_height output_width"},
         {"features", Role::kFeatures, "B C _ _", true}},
        {{"feature_grads", Role::kFeatures, "", true}},
        attributes(),
        launcher(parse_backward, ROIHEAD_KERNELS(roi_align_backward))};
  op.deployable = false;
  op.offers_channels_last = true;
  return op;
}

// Integer convolutions take and give channels as the last axis. All its maps and its output have one scale.
Op quantised_op() {
  Op op{"quantised_roi_align",
        {{"boxes", Role::kReal, "K 4"},
         {"image_index", Role::kIndex, "K"},
         {"features", Role::kFeatures, "B _ _ C", true}},
        {{"pooled", Role::kFeatures, "K output_height output_width C"}},
        attributes(),
        launcher(parse_quantised, ROIHEAD_KERNELS(quantised_align))};
  op.constant_outputs = op.quantised = true;
  return op;
}

}  // namespace

std::vector<Op> roi_align_ops() {
  Op forward = forward_op(), backward = backward_op();
  forward.name = "oriented_roi_align";
  backward.name = forward.backward[0].op = "oriented_roi_align_backward";
  forward.inputs[0].shape = backward.inputs[0].shape = "K 5";
  forward.launcher = launcher(parse_forward, ROIHEAD_KERNELS(oriented_align));
  backward.launcher = launcher(parse_backward, ROIHEAD_KERNELS(oriented_align_backward));
  return {forward_op(), backward_op(), forward, backward, quantised_op()};
}

}  // namespace roihead
