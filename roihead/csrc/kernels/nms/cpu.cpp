#include "kernels/cpu/nms.h"

#include "kernels/nms/nms.h"

namespace roihead::ROIHEAD_ISA {
namespace {

template <class Shape>
Status run(const Nms& p, Launch& launch) {
  Key* keys = launch.workspace.take<Key>(p.size());
  const KeptBoxes<Shape> kept(launch.workspace, p.size());
  if (launch.workspace.sizing()) return {};
  for (int i = 0; i < p.size(); ++i) {
    keys[i] = p.key(i);
    *p.keep.at<int32_t>(i) = 0;
  }
  auto decode = [&](auto&... candidate) { return p.decode(candidate...); };
  auto keep = [&](int rank, const Candidate& candidate) { *p.keep.at<int32_t>(rank) = key_index(candidate.key); };
  *p.count.at<int32_t>() = suppress(keys, p.size(), p.threshold, p.size(), kept, decode, keep);
  return {};
}

}  // namespace

Status nms(const Nms& p, Launch& launch) {
  return p.rotated() ? run<RotatedShape>(p, launch) : run<UprightShape>(p, launch);
}

}  // namespace roihead::ROIHEAD_ISA
