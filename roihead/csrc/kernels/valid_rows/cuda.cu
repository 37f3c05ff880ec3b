#include "kernels/cuda/launch.cuh"
#include "kernels/valid_rows/valid_rows.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) list_all_rows(ROIHEAD_PARAMS ValidRows p) {
  const int64_t n = grid_thread_index();
  if (n < p.images() * p.rows()) {
    const int64_t image = n / p.rows(), row = n % p.rows();
    p.write(n, image, row, row < real_rows(p.count, image, p.rows()) ? load_box(p.padded, image, row) : Box{});
    *p.position.at<int32_t>(image, row) = static_cast<int32_t>(n);
  } else if (n == 0) {
    p.write(0, 0, 0, {});
  }
}

}  // namespace

Status valid_rows(const ValidRows& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return launch_kernel(launch, ceil_div(p.boxes.size[0], kThreads), kThreads, list_all_rows, p);
}

}  // namespace roihead::cuda
