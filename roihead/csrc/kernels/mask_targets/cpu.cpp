// For each row of bins, the mask's rows are summed into one line, and the bins are then taken from that line.
#include "kernels/mask_targets/mask_targets.h"
#include "kernels/roi_align/cpu_plan.h"

namespace roihead::ROIHEAD_ISA {
namespace {

void add_row(float* __restrict line, const uint8_t* __restrict row, int64_t stride, int first, int last, float weight) {
  if (stride == 1) {  // which the compiler vectorises
    for (int64_t x = first; x <= last; ++x) line[x] += weight * static_cast<float>(std::min<uint8_t>(row[x], 1));
  } else {
    for (int64_t x = first; x <= last; ++x) line[x] += row[x * stride] ? weight : 0;
  }
}

}  // namespace

Status mask_targets(const RoiAlign& p, Launch& launch) {
  const Tensor& masks = p.maps[0];
  const auto pool = scratch_pool<float>(launch, p, 0);
  float* lines = launch.workspace.take<float>(pool.workers() * masks.size[3]);
  if (launch.workspace.sizing()) return {};
  for (int64_t box = 0; box < p.box_count(); ++box) {
    const int64_t mask = p.image_index.integer(box);
    ROIHEAD_REQUIRE(mask >= 0 && mask < p.images(), "box %ld has mask index %ld, but there are %ld masks", box, mask,
                    p.images());
  }

  launch.threads.for_each(p.box_count(), pool.workers(), [&](int64_t box, int worker) {
    Scratch<float> scratch = pool[worker];
    float* line = lines + worker * masks.size[3];
    const Roi<float> roi = locate<float>(p, box);
    scratch.ys.build(roi.y, masks.stride[2]);
    scratch.xs.build(roi.x, 1);
    for (int bin_y = 0; bin_y < p.bins_y(); ++bin_y) {
      if (!roi.empty) std::fill(line + roi.x.first, line + roi.x.last + 1, 0.f);
      for (const Tap<float>* y = scratch.ys.begin(bin_y); y < scratch.ys.end(bin_y); ++y) {
        add_row(line, masks.at<uint8_t>(roi.image) + y->offset, masks.stride[3], roi.x.first, roi.x.last, y->weight);
      }
      for (int bin_x = 0; bin_x < p.bins_x(); ++bin_x) {
        float sum = 0;
        for (const Tap<float>* x = scratch.xs.begin(bin_x); x < scratch.xs.end(bin_x); ++x)
          sum += x->weight * line[x->offset];
        *p.pooled.at<float>(box, 0, bin_y, bin_x) = sum;
      }
    }
  });
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
