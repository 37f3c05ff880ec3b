// Sorts lists of keys, greatest first, with the whole GPU. Only the device knows their lengths.
#pragma once

#include "kernels/boxes.h"
#include "kernels/cuda/launch.cuh"

namespace roihead::cuda {

// The same few lists for each image.
struct Lists {
  Key *keys, *spare;  // [images, start[per_image]] each
  int* sizes;         // [count]
  int64_t count;
  int per_image;
  int start[kMaxLevels + 1];  // of each list's room, within its image's
  int longest;                // room

  Lists(Workspace& workspace, int64_t images, const int* rooms, int per_image)
      : count(images * per_image), per_image(per_image), start{}, longest(0) {
    for (int i = 0; i < per_image; ++i) {
      start[i + 1] = start[i] + rooms[i];
      longest = larger(longest, rooms[i]);
    }
    keys = workspace.take<Key>(images * start[per_image]);
    spare = workspace.take<Key>(images * start[per_image]);
    sizes = workspace.take<int>(count);
  }

  __device__ int64_t offset(int64_t list) const {
    return list / per_image * start[per_image] + start[list % per_image];
  }
  __device__ void append(int64_t list, Key key) const { keys[offset(list) + atomicAdd(&sizes[list], 1)] = key; }
};

// A list's blocks stride over it, so that mostly empty room costs few of them.
inline int blocks_for(int64_t items, int per_block) {
  return static_cast<int>(clamp<int64_t>(ceil_div(items, per_block), 1, 256));
}

// How many of `count` sorted items have a greater key. key_at(i) gives an item's.
template <class KeyAt>
__device__ int count_greater(int count, Key key, KeyAt key_at) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (key_at(middle) > key) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// May swap `keys` and `spare`.
Status sort(const Launch& launch, Lists& lists);

}  // namespace roihead::cuda
