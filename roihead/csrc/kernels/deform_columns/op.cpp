#include "kernels/deform_columns/deform_columns.h"
#include "kernels/table.h"

namespace roihead {
namespace {

constexpr const char *kFeaturesBackward = "deform_columns_backward",
                     *kOffsetsBackward = "deform_columns_offsets_backward";

int64_t output_size(const DeformColumns::Side& side, int64_t size) {
  const int64_t room = size + side.padding - 1 - side.undeformed(0, side.kernel - 1);
  return room < 0 ? 0 : room / side.stride + 1;
}

Status parse(const Call& call, DeformColumns& p) {
  p.offsets = call.inputs[0];
  p.features = call.inputs.back();
  p.columns = call.op.deployable ? call.outputs[0] : call.inputs[1];
  p.grad = call.outputs[0];
  auto get = [&](const char* name) { return call.get<int>(name); };
  p.ys = {get("kernel_height"), get("stride_y"), get("padding_y"), get("dilation_y")};
  p.xs = {get("kernel_width"), get("stride_x"), get("padding_x"), get("dilation_x")};
  p.modulated = call.get<bool>("modulated");

  const int per_group = (2 + p.modulated) * p.taps();
  const int64_t channels = p.features.size[1], given = p.offsets.size[1];
  ROIHEAD_REQUIRE(given > 0 && given % per_group == 0, "offsets%s have %ld channels, but need %d for each offset group",
                  p.modulated ? " and masks" : "", given, per_group);
  p.groups = static_cast<int>(given / per_group);
  ROIHEAD_REQUIRE(channels % p.groups == 0, "features have %ld channels, which %d offset groups do not divide",
                  channels, p.groups);
  ROIHEAD_REQUIRE(p.columns.size[1] == channels * p.taps(), "columns_grad has %ld channels, but needs %ld",
                  p.columns.size[1], channels * p.taps());
  const int64_t height = output_size(p.ys, p.height()), width = output_size(p.xs, p.width());
  ROIHEAD_REQUIRE(p.offsets.size[2] == height && p.offsets.size[3] == width,
                  "offsets are %ld by %ld, but the convolution's output is %ld by %ld", p.offsets.size[2],
                  p.offsets.size[3], height, width);
  return {};
}

Op row(const char* name, bool backward, Port output, std::array<Status (*)(const DeformColumns&, Launch&), 4> kernels) {
  Op op{name,
        {{"offsets", Role::kReal, "B D h w"}, {"features", Role::kFeatures, "B C H W"}},
        {output},
        {{"kernel_height", Attribute::kInt, 1, kMaxKernelSide},
         {"kernel_width", Attribute::kInt, 1, kMaxKernelSide},
         {"stride_y", Attribute::kInt, 1, kMaxConvolutionStep},
         {"stride_x", Attribute::kInt, 1, kMaxConvolutionStep},
         {"padding_y", Attribute::kInt, 0, kMaxConvolutionStep},
         {"padding_x", Attribute::kInt, 0, kMaxConvolutionStep},
         {"dilation_y", Attribute::kInt, 1, kMaxConvolutionStep},
         {"dilation_x", Attribute::kInt, 1, kMaxConvolutionStep},
         {"modulated", Attribute::kBool}},
        launcher(parse, kernels)};
  if (backward) op.inputs.insert(op.inputs.begin() + 1, {"columns_grad", Role::kFeatures, "B _ h w"});
  if (!backward) op.backward = {{"features", kFeaturesBackward, true}, {"offsets", kOffsetsBackward, false}};
  op.deployable = !backward;
  op.offers_channels_last = output.role == Role::kFeatures;
  return op;
}

}  // namespace

std::vector<Op> deform_columns_ops() {
  return {
      row("deform_columns", false, {"columns", Role::kFeatures, "B C*kernel_height*kernel_width h w"},
          ROIHEAD_KERNELS(deform_columns)),
      row(kFeaturesBackward, true, {"features_grad", Role::kFeatures, "B C H W"},
          ROIHEAD_KERNELS(deform_columns_backward)),
      row(kOffsetsBackward, true, {"offsets_grad", Role::kWide, "B D h w"}, ROIHEAD_KERNELS(deform_offsets_backward))};
}

}  // namespace roihead
