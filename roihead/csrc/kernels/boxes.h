// Box decoding, overlap and ranking, written once for the host and the device.
#pragma once

#include "kernels/tensor.h"

namespace roihead {

struct alignas(16) Box {
  float x1, y1, x2, y2;

  ROIHEAD_HD float area() const { return (x2 - x1) * (y2 - y1); }
  ROIHEAD_HD bool finite() const { return is_finite(x1) && is_finite(y1) && is_finite(x2) && is_finite(y2); }
};

// Row `row` of image `image` in a [B, R, 4] tensor.
ROIHEAD_HD Box load_box(const Tensor& boxes, int64_t image, int64_t row) {
  return {boxes.real(image, row, 0), boxes.real(image, row, 1), boxes.real(image, row, 2), boxes.real(image, row, 3)};
}

// `coordinates` is four adjacent floats of an output.
ROIHEAD_HD void store_box(float* coordinates, const Box& box) {
  coordinates[0] = box.x1;
  coordinates[1] = box.y1;
  coordinates[2] = box.x2;
  coordinates[3] = box.y2;
}

// The real rows of an image, in a padded tensor with `rows` of them.
ROIHEAD_HD int real_rows(const Tensor& count, int64_t image, int64_t rows) {
  return static_cast<int>(clamp<int64_t>(count.integer(image), 0, rows));
}

// The area that two boxes share. `V` is float, or a vector of floats to test one box against many.
template <class V>
ROIHEAD_HD V shared_area(const Box& a, V x1, V y1, V x2, V y2) {
  const V zero{};
  const V width = larger(smaller(x2, a.x2 - zero) - larger(x1, a.x1 - zero), zero);
  const V height = larger(smaller(y2, a.y2 - zero) - larger(y1, a.y1 - zero), zero);
  return width * height;
}

// Intersection over union. Two boxes of no area give NaN, which is greater than no threshold.
template <class V>
ROIHEAD_HD V overlap(const Box& a, V x1, V y1, V x2, V y2) {
  const V intersection = shared_area(a, x1, y1, x2, y2);
  return intersection / (a.area() + (x2 - x1) * (y2 - y1) - intersection);
}

ROIHEAD_HD float overlap(const Box& a, const Box& b) { return overlap(a, b.x1, b.y1, b.x2, b.y2); }

// Clips a box to its image. False if it is not finite, or too small once clipped.
ROIHEAD_HD bool clip(Box& box, const Tensor& image_sizes, int64_t image, float min_size) {
  if (!box.finite()) return false;
  const float height = static_cast<float>(image_sizes.integer(image, 0));
  const float width = static_cast<float>(image_sizes.integer(image, 1));
  box = {clamp(box.x1, 0.f, width), clamp(box.y1, 0.f, height), clamp(box.x2, 0.f, width), clamp(box.y2, 0.f, height)};
  return box.x2 - box.x1 >= min_size && box.y2 - box.y1 >= min_size;
}

// Turns a reference box and a regressor's (dx, dy, dw, dh) into a box on the image.
struct BoxDecoder {
  float weights[4], means[4];
  float min_log_scale, max_log_scale;
  float min_size;

  ROIHEAD_HD bool decode(const Box& reference, const float (&deltas)[4], const Tensor& image_sizes, int64_t image,
                         Box& box) const {
    decode_axis(reference.x1, reference.x2, deltas[0] / weights[0] + means[0], deltas[2] / weights[2] + means[2],
                box.x1, box.x2);
    decode_axis(reference.y1, reference.y2, deltas[1] / weights[1] + means[1], deltas[3] / weights[3] + means[3],
                box.y1, box.y2);
    return clip(box, image_sizes, image, min_size);
  }

  ROIHEAD_HD void decode_axis(float from, float to, float shift, float log_scale, float& low, float& high) const {
    const float size = to - from;
    const float centre = shift * size + (from + 0.5f * size);
    const float half = 0.5f * (expf(clamp(log_scale, min_log_scale, max_log_scale)) * size);
    low = centre - half;
    high = centre + half;
  }
};

// Note: keys
// A key packs a score and an index into one integer, so that a greater key is a higher score or, at equal scores, a
// lower index. Keys are unique, so their order does not depend on how threads collected them. No key is 0 or all ones.
using Key = unsigned long long;

ROIHEAD_HD Key make_key(float score, int index) {
  const uint32_t bits = bit_cast<uint32_t>(score + 0.f);  // -0 becomes 0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return static_cast<Key>(ordered) << 32 | ~static_cast<uint32_t>(index);
}

ROIHEAD_HD int key_index(Key key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

ROIHEAD_HD float key_score(Key key) {
  const auto ordered = static_cast<uint32_t>(key >> 32);
  return bit_cast<float>(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

// A box in NMS. It can only suppress boxes of its own group.
struct Candidate {
  Box box;
  Key key;
  int group;
  int place = 0;  // in its sorted list, on a GPU
};

}  // namespace roihead
