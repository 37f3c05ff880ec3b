#include "kernels/cpu/nms.h"

#include "kernels/nms/nms.h"

namespace roihead::ROIHEAD_ISA {

Status nms(const Nms& p, Launch& launch) {
  Key* keys = launch.workspace.take<Key>(p.size());
  const KeptBoxes kept(launch.workspace, p.size());
  RotatedBox* turned = launch.workspace.take<RotatedBox>(p.rotated() ? p.size() : 0);
  if (launch.workspace.sizing()) return {};
  for (int i = 0; i < p.size(); ++i) {
    keys[i] = p.key(i);
    *p.keep.at<int32_t>(i) = 0;
    if (p.rotated()) turned[i] = RotatedBox::load(p.boxes, i, p.radians_per_unit);
  }
  *p.count.at<int32_t>() = suppress(
      keys, p.size(), p.upright_threshold(), p.size(), kept,
      [&](Candidate& candidate) { return p.decode(turned, candidate); },
      [&](int rank, const Candidate& candidate) { *p.keep.at<int32_t>(rank) = key_index(candidate.key); },
      [&](int a, int b) { return !p.rotated() || p.confirm(turned, a, b); });
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
