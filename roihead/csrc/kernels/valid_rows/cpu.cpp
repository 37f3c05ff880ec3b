#include "kernels/valid_rows/valid_rows.h"

namespace roihead::ROIHEAD_ISA {

Status valid_rows(const ValidRows& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  p.write(0, 0, 0, {});  // the one row that stands in when none is real
  int32_t n = 0;
  for (int64_t image = 0; image < p.images(); ++image) {
    const int real = real_rows(p.count, image, p.rows());
    for (int64_t row = 0; row < p.rows(); ++row) {
      *p.position.at<int32_t>(image, row) = row < real ? n : 0;
      if (row < real) p.write(n++, image, row, load_box(p.padded, image, row));
    }
  }
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
