#include "kernels/cuda/launch.cuh"
#include "kernels/mask_targets/mask_targets.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;

// A thread averages one bin.
__global__ void __launch_bounds__(kThreads) average_bins(ROIHEAD_PARAMS RoiAlign p) {
  const int bins = p.bins_y() * p.bins_x();
  const int64_t box = grid_thread_index() / bins;
  if (box >= p.box_count()) return;
  const int bin = static_cast<int>(grid_thread_index() % bins), bin_y = bin / p.bins_x(), bin_x = bin % p.bins_x();
  const Roi<float> roi = locate<float>(p, box);
  const SampleRun<float> ys = roi.y.run(bin_y, roi.y.first, roi.y.last), xs = roi.x.run(bin_x, roi.x.first, roi.x.last);
  float sum = 0;
  for (int j = 0; j < xs.count; ++j) {
    const Sample<float> x = roi.x.sample(bin_x, xs.first + static_cast<float>(j));
    auto along_row = [&](int y) {
      return (*p.maps[0].at<uint8_t>(roi.image, 0, y, x.low) ? x.low_weight : 0) +
             (*p.maps[0].at<uint8_t>(roi.image, 0, y, x.high) ? x.high_weight : 0);
    };
    float column = 0;
    for (int i = 0; i < ys.count && x.low >= 0; ++i) {
      const Sample<float> y = roi.y.sample(bin_y, ys.first + static_cast<float>(i));
      if (y.low >= 0) column += y.low_weight * along_row(y.low) + y.high_weight * along_row(y.high);
    }
    sum += column;
  }
  *p.pooled.at<float>(box, 0, bin_y, bin_x) = sum;
}

}  // namespace

Status mask_targets(const RoiAlign& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  return launch_kernel(launch, ceil_div(p.pooled.elements(), kThreads), kThreads, average_bins, p);
}

}  // namespace roihead::cuda
