#include "kernels/rotated_iou/rotated_iou.h"

namespace roihead::ROIHEAD_ISA {

Status rotated_iou(const RotatedIou& p, Launch& launch) {
  const int64_t columns = p.second.size[0];
  RotatedBox* others = launch.workspace.take<RotatedBox>(columns);
  if (launch.workspace.sizing()) return {};
  for (int64_t column = 0; column < columns; ++column)
    others[column] = RotatedBox::load(p.second, column, p.radians_per_unit);
  launch.threads.for_each(p.first.size[0], [&](int64_t row, int) {
    const RotatedBox box = RotatedBox::load(p.first, row, p.radians_per_unit);
    for (int64_t column = 0; column < columns; ++column) *p.iou.at<float>(row, column) = box.iou(others[column]);
  });
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
