// The deltas that lead from reference boxes to others: the inverse of BoxDecoder. Reference:
// roihead/reference/targets.py
#pragma once

#include "kernels/boxes.h"
#include "kernels/launch.h"

namespace roihead {

struct EncodeBoxes {
  Tensor references;  // [K, 4]
  Tensor boxes;       // [K, 4]
  Tensor deltas;      // out [K, 4]
  float weights[4], means[4];

  ROIHEAD_HD int64_t rows() const { return boxes.size[0]; }

  // `V` is float, or a vector with a row in each lane. A row whose deltas are not all finite gets zeros.
  template <class V, class Log>
  ROIHEAD_HD void encode(const V (&reference)[4], const V (&box)[4], Log log, V (&result)[4]) const {
    V spoilt{};
    ROIHEAD_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      const V from = reference[axis + 2] - reference[axis], to = box[axis + 2] - box[axis];
      const V shift = (box[axis] + 0.5f * to) - (reference[axis] + 0.5f * from);
      result[axis] = (shift / from - means[axis]) * weights[axis];
      result[axis + 2] = (log(to / from) - means[axis + 2]) * weights[axis + 2];
      spoilt += result[axis] * 0.f + result[axis + 2] * 0.f;
    }
    ROIHEAD_UNROLL
    for (int i = 0; i < 4; ++i) result[i] = spoilt == 0.f ? result[i] : V{};
  }
};

ROIHEAD_DECLARE_KERNEL(encode_boxes, EncodeBoxes)

}  // namespace roihead
