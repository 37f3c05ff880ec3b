#include "kernels/keypoints/keypoints.h"
#include "kernels/table.h"

namespace roihead {
namespace {

constexpr int64_t kMaxSide = 1024;  // so that a resized pixel's index fits a key

Status parse(const Call& call, Keypoints& p) {
  p = {call.inputs[0], call.inputs[1], call.outputs[0], call.get<bool>("softmax_score")};
  const int64_t height = p.heatmaps.size[2], width = p.heatmaps.size[3];
  ROIHEAD_REQUIRE(smaller(height, width) >= 1 && larger(height, width) <= kMaxSide,
                  "heatmaps are %ld by %ld, outside the limits of 1 to %ld", height, width, kMaxSide);
  return {};
}

}  // namespace

Op keypoints_op() {
  return {"keypoints",
          {{"heatmaps", Role::kReal, "N K _ _"}, {"boxes", Role::kReal, "N 4"}},
          {{"keypoints", Role::kReal, "N K 3"}},
          {{"softmax_score", Attribute::kBool}},
          launcher(parse, ROIHEAD_KERNELS(keypoints))};
}

}  // namespace roihead
