#include "kernels/paste_masks/paste_masks.h"
#include "kernels/table.h"

namespace roihead {
namespace {

constexpr int64_t kMaxCells = 1 << 20;

Status parse(const Call& call, PasteMasks& p) {
  p = {call.inputs[0],
       call.inputs[1],
       call.inputs.size() > 3 ? call.inputs[3] : Tensor{},
       call.outputs[0],
       0,
       call.get<bool>("aligned"),
       call.outputs_are_zero};
  if (p.pasted.dtype == DType::kBool) p.threshold = call.get<float>("threshold");
  const int64_t height = p.masks.size[1], width = p.masks.size[2];
  ROIHEAD_REQUIRE(smaller(height, width) >= 1 && larger(height, width) <= kMaxCells,
                  "masks are %ld by %ld, outside the limits of 1 to %ld", height, width, kMaxCells);
  return {};
}

// Only the shape of `canvas` is used, so that the image's size can change from call to call in every runtime.
Op paste_op(const char* name, Role result, std::vector<Attribute> attributes) {
  Op op{name,
        {{"masks", Role::kReal, "K _ _"}, {"boxes", Role::kReal, "K 4"}, {"canvas", Role::kReal, "_ H W"}},
        {{"pasted", result, "K H W"}},
        std::move(attributes),
        launcher(parse, ROIHEAD_KERNELS(paste_masks))};
  op.sparse_outputs = true;
  op.constant_outputs = result == Role::kMask;
  return op;
}

}  // namespace

Op paste_masks_op() { return paste_op("paste_masks", Role::kReal, {{"aligned", Attribute::kBool}}); }

Op paste_binary_masks_op() {
  return paste_op("paste_binary_masks", Role::kMask,
                  {{"aligned", Attribute::kBool}, {"threshold", Attribute::kFloat, FLT_MIN, 1}});
}

// A window of each binary mask's image, so that a mask costs what its box does. `canvas` has the windows' size.
Op paste_mask_windows_op() {
  Op op = paste_binary_masks_op();
  op.name = "paste_mask_windows";
  op.inputs.push_back({"corners", Role::kIndex, "K 2"});
  op.deployable = false;
  return op;
}

}  // namespace roihead
