#include "kernels/cuda/launch.cuh"
#include "kernels/encode_boxes/encode_boxes.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) encode_rows(ROIHEAD_PARAMS EncodeBoxes p) {
  const int64_t row = grid_thread_index();
  if (row >= p.rows()) return;
  float reference[4], box[4], deltas[4];
  ROIHEAD_UNROLL
  for (int i = 0; i < 4; ++i) reference[i] = p.references.real(row, i), box[i] = p.boxes.real(row, i);
  p.encode(reference, box, [](float x) { return logf(x); }, deltas);
  ROIHEAD_UNROLL
  for (int i = 0; i < 4; ++i) *p.deltas.at<float>(row, i) = deltas[i];
}

}  // namespace

Status encode_boxes(const EncodeBoxes& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return launch_kernel(launch, ceil_div(p.rows(), kThreads), kThreads, encode_rows, p);
}

}  // namespace roihead::cuda
