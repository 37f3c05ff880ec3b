// A mask's row is stretched to the box's width once, and the image's rows between two such lines blend them.
#include <algorithm>

#include "kernels/paste_masks/paste_masks.h"

namespace roihead::ROIHEAD_ISA {
namespace {

constexpr int64_t kRowsPerTask = 256;

void stretch_row(const PasteMasks& p, int64_t box, const PasteAxis& xs, int y, float* line) {
  for (int x = xs.first; x <= xs.last; ++x) {
    int low;
    float fraction;
    xs.locate(x, low, fraction);
    line[x] = p.along_row(box, y, low, fraction);
  }
}

// `p` is a copy, so that the compiler knows that no store changes it, and vectorises the loop.
template <class T>
void paste_rows(const PasteMasks p, int64_t box, int begin, int end, float* above, float* below) {
  const PasteAxis ys = p.axis(box, 1), xs = p.axis(box, 2);
  const int64_t first = xs.first, last = xs.last;
  int stretched = -2;  // the mask's row in `above`
  for (int y = begin; y < end; ++y) {
    T* __restrict row = p.pasted.at<T>(box, y);
    if (y < ys.first || y > ys.last || last < first) {
      if (!p.is_zero) std::fill_n(row, p.width(), T{});
      continue;
    }
    int low;
    float fraction;
    ys.locate(y, low, fraction);
    if (low != stretched) {
      std::swap(above, below);
      if (low != stretched + 1) stretch_row(p, box, xs, low, above);
      stretch_row(p, box, xs, low + 1, below);
      stretched = low;
    }
    for (int64_t x = first; x <= last; ++x) row[x] = p.result<T>(p.blend(above[x], below[x], fraction));
    if (p.is_zero) continue;
    std::fill(row, row + first, T{});
    std::fill(row + last + 1, row + p.width(), T{});
  }
}

}  // namespace

Status paste_masks(const PasteMasks& p, Launch& launch) {
  float* lines = launch.workspace.take<float>(int64_t{2} * launch.threads.count * p.width());
  if (launch.workspace.sizing() || p.pasted.elements() == 0) return {};
  const int64_t bands = ceil_div(p.height(), kRowsPerTask);
  const auto paste = p.pasted.dtype == DType::kBool ? paste_rows<uint8_t> : paste_rows<float>;
  // Threads that fault in the same huge page wait for each other, so with enough masks each takes whole ones.
  const int64_t split = p.pasted.size[0] >= 4 * launch.threads.count ? 1 : bands;
  launch.threads.for_each(p.pasted.size[0] * split, [&](int64_t task, int worker) {
    const int64_t begin = task % split * kRowsPerTask,
                  end = task % split == split - 1 ? p.height() : begin + kRowsPerTask;
    float* line = lines + int64_t{2} * worker * p.width();
    paste(p, task / split, static_cast<int>(begin), static_cast<int>(end), line, line + p.width());
  });
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
