#include "kernels/cpu/simd.h"
#include "kernels/encode_boxes/encode_boxes.h"

namespace roihead::ROIHEAD_ISA {

// A batch has a few thousand rows, which one thread finishes before another would wake.
Status encode_boxes(const EncodeBoxes& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  for (int64_t first = 0; first < p.rows(); first += kLanes<float>) {
    const int64_t lanes = smaller<int64_t>(kLanes<float>, p.rows() - first);
    Floats references[4] = {}, boxes[4] = {}, deltas[4];
    for (int lane = 0; lane < lanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        references[i][lane] = p.references.real(first + lane, i);
        boxes[i][lane] = p.boxes.real(first + lane, i);
      }
    }
    p.encode(references, boxes, [](Floats x) { return logarithm(x); }, deltas);
    for (int lane = 0; lane < lanes; ++lane) {
      for (int i = 0; i < 4; ++i) *p.deltas.at<float>(first + lane, i) = deltas[i][lane];
    }
  }
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
