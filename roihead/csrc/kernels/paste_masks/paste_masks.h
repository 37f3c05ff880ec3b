// Stretches each small mask over its box, on an image of zeros. Reference: roihead/reference/masks.py
#pragma once

#include "kernels/launch.h"
#include "kernels/tensor.h"

namespace roihead {

// Both methods interpolate bilinearly in the mask with a border of one zero, and differ only in where a pixel falls.
struct PasteAxis {
  int first, last;  // the output's pixels that the mask may reach; none if last < first
  float origin, scale, shift;
  int cells;   // of the mask, without the border
  int corner;  // where the output starts in the image

  // `low` counts the border, so it runs from 0 to `cells`, and the pixel lies `fraction` of the way to the next.
  ROIHEAD_HD void locate(int pixel, int& low, float& fraction) const {
    const float at = clamp((static_cast<float>(int64_t{corner} + pixel) - origin + 0.5f) * scale + shift, 0.f,
                           static_cast<float>(cells + 1));
    low = smaller(static_cast<int>(at), cells);
    fraction = at - static_cast<float>(low);
  }
};

struct PasteMasks {
  Tensor masks;     // [K, M, M]
  Tensor boxes;     // [K, 4]
  Tensor corners;   // [K, 2]: y and x in the image of each output's first pixel. Of rank 0 for whole images
  Tensor pasted;    // out [K, H, W]: float32, or bool
  float threshold;  // for bool
  // True samples at the centres of the image's pixels, as detectron2 and MMDetection do. False is torchvision's method:
  // grow the box to take in the border, truncate it to whole pixels, and resize the mask to that.
  bool aligned;
  bool is_zero;  // whether `pasted` holds zeros already

  ROIHEAD_HD int height() const { return static_cast<int>(pasted.size[1]); }
  ROIHEAD_HD int width() const { return static_cast<int>(pasted.size[2]); }

  // `axis` is 1 for y and 2 for x, as in `masks` and `pasted`.
  ROIHEAD_HD PasteAxis axis(int64_t box, int axis) const {
    const float from = boxes.real(box, 2 - axis), to = boxes.real(box, 4 - axis);
    const int cells = static_cast<int>(masks.size[axis]);
    const auto inner = static_cast<float>(cells), outer = static_cast<float>(cells + 2);
    const float centre = (to + from) * 0.5f, half = (to - from) * 0.5f * (outer / inner);
    const float low = truncf(centre - half), high = truncf(centre + half);
    const int corner = corners.rank ? static_cast<int>(corners.integer(box, axis - 1)) : 0;
    PasteAxis result{0, -1, low, outer / (high - low + 1), -0.5f, cells, corner};
    if (aligned) result = {0, -1, from, inner / (to - from), 0.5f, cells, corner};
    const auto size = static_cast<double>(pasted.size[axis]);
    if (is_finite(high - low) && is_finite(result.scale) && result.scale > 0) {
      result.first = static_cast<int>(clamp<double>(double{low} - corner, 0, size));
      result.last = static_cast<int>(clamp<double>(double{high} - corner, -1, size - 1));
    }
    return result;
  }

  // The mask's row `y` at a column's place. Both count the border.
  ROIHEAD_HD float along_row(int64_t box, int y, int low, float fraction) const {
    if (y == 0 || y > masks.size[1]) return 0;
    const float left = low > 0 ? masks.real(box, y - 1, low - 1) : 0;
    const float right = low < masks.size[2] ? masks.real(box, y - 1, low) : 0;
    return blend(left, right, fraction);
  }

  ROIHEAD_HD static float blend(float a, float b, float fraction) { return a * (1 - fraction) + b * fraction; }

  template <class T>
  ROIHEAD_HD T result(float value) const {
    if constexpr (std::is_same_v<T, float>) {
      return value;
    } else {
      return value >= threshold;
    }
  }
};

ROIHEAD_DECLARE_KERNEL(paste_masks, PasteMasks)

}  // namespace roihead
