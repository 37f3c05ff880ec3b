// The outputs of the ops that give detections, for their rows.
#pragma once

#include <climits>

#include "kernels/detections/detections.h"
#include "kernels/table.h"

namespace roihead {

inline std::vector<Port> slot_ports(bool oriented = false) {
  return {{"boxes", Role::kReal, oriented ? "B max_detections 5" : "B max_detections 4"},
          {"scores", Role::kReal, "B max_detections"},
          {"labels", Role::kIndex, "B max_detections"},
          {"source", Role::kIndex, "B max_detections"},
          {"count", Role::kIndex, "B"}};
}

// `by_class` is the op's [B, R, classes] input.
inline Status parse_slots(const Call& call, const Tensor& by_class, DetectionSlots& slots) {
  const std::vector<Tensor>& out = call.outputs;
  const int64_t rows = by_class.size[1], classes = by_class.size[2];
  slots = {out[0], out[1], out[2], out[3], out[4], static_cast<int>(classes)};
  ROIHEAD_REQUIRE(classes >= 1, "there must be a column for the background or a class, but there is none");
  ROIHEAD_REQUIRE(rows * classes <= INT_MAX, "%ld proposals times %ld classes passes the limit of %d", rows, classes,
                  INT_MAX);
  return {};
}

}  // namespace roihead
