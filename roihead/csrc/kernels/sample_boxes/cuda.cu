// Each image has a list for each kind of box. The whole GPU sorts them, and a thread fills each slot.
#include "kernels/cuda/sort.cuh"
#include "kernels/sample_boxes/sample_boxes.h"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) list_boxes(ROIHEAD_PARAMS SampleBoxes p, ROIHEAD_PARAMS Lists lists) {
  const int64_t image = grid_thread_index() / p.boxes();
  const int row = static_cast<int>(grid_thread_index() % p.boxes());
  if (image >= p.images()) return;
  const SampleBoxes::Kind kind = p.kind(image, row);
  if (kind != SampleBoxes::kNeither) lists.append(2 * image + kind, p.key(image, row));
}

__global__ void __launch_bounds__(kThreads) fill_slots(ROIHEAD_PARAMS SampleBoxes p, ROIHEAD_PARAMS Lists lists) {
  const int64_t image = grid_thread_index() / p.slots(), list = 2 * image;
  if (image >= p.images()) return;
  p.write(image, static_cast<int>(grid_thread_index() % p.slots()), lists.keys + lists.offset(list), lists.sizes[list],
          lists.keys + lists.offset(list + 1), lists.sizes[list + 1]);
}

}  // namespace

Status sample_boxes(const SampleBoxes& p, Launch& launch) {
  const int rooms[] = {p.boxes(), p.boxes()};
  Lists lists(launch.workspace, p.images(), rooms, 2);
  if (launch.workspace.sizing()) return {};
  ROIHEAD_TRY(zero(launch, lists.sizes, lists.count));
  ROIHEAD_TRY(launch_kernel(launch, ceil_div(p.images() * p.boxes(), kThreads), kThreads, list_boxes, p, lists));
  ROIHEAD_TRY(sort(launch, lists));
  return launch_kernel(launch, ceil_div(p.images() * p.slots(), kThreads), kThreads, fill_slots, p, lists);
}

}  // namespace roihead::cuda
