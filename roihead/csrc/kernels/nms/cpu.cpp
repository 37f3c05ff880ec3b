#include "kernels/cpu/nms.h"

#include "kernels/nms/nms.h"

namespace roihead::ROIHEAD_ISA {

Status nms(const Nms& p, Launch& launch) {
  Key* keys = launch.workspace.take<Key>(p.size());
  const KeptBoxes kept(launch.workspace, p.size());
  RotatedBox* survivors = launch.workspace.take<RotatedBox>(p.rotated() ? p.size() : 0);
  if (launch.workspace.sizing()) return {};
  for (int i = 0; i < p.size(); ++i) {
    keys[i] = p.key(i);
    *p.keep.at<int32_t>(i) = 0;
  }
  auto decode = [&](auto&... candidate) { return p.decode(candidate...); };
  auto keep = [&](int rank, const Candidate& candidate) { *p.keep.at<int32_t>(rank) = key_index(candidate.key); };
  *p.count.at<int32_t>() = p.rotated()
                               ? suppress_rotated(keys, p.size(), p.threshold, p.size(), kept, survivors, decode, keep)
                               : suppress(keys, p.size(), p.threshold, p.size(), kept, decode, keep);
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
