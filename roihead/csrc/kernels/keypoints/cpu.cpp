#include "kernels/keypoints/keypoints.h"

namespace roihead::ROIHEAD_ISA {
namespace {

// Calls body(y, x) for y from `first` to the heatmap's last row, and likewise for x.
template <class Body>
void for_each_from(const Heatmap& map, int first, Body body) {
  for (int y = first; y < map.ys.size; ++y) {
    for (int x = first; x < map.xs.size; ++x) body(y, x);
  }
}

}  // namespace

Status keypoints(const Keypoints& p, Launch& launch) {
  if (launch.workspace.sizing()) return {};
  launch.threads.for_each(p.count(), [&](int64_t index, int) {
    const Heatmap map(p, index);
    if (!map.has_box()) return map.write(0, 0);
    Key maximum = 0;
    for_each_from(map, 0,
                  [&](int y, int x) { maximum = larger(maximum, map.key_of(map.value(y, x), y * map.xs.size + x)); });
    Key peak = map.first_guess(maximum);
    for_each_from(map, -1, [&](int y, int x) { peak = map.search(y, x, peak); });
    double total = 0;
    if (p.softmax_score) for_each_from(map, 0, [&](int y, int x) { total += expf(map.value(y, x) - key_score(peak)); });
    map.write(peak, static_cast<float>(total));
  });
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
