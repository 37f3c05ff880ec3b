// Large outputs on a CPU. Faulting in fresh memory 4 KB at a time costs more than computing what goes into it.
#pragma once

#include <sys/mman.h>

#include "kernels/launch.h"
#include "kernels/tensor.h"

namespace roihead {

// A dense tensor's bytes, and the whole huge pages among them.
struct Pages {
  static constexpr int64_t kHuge = 2 << 20;

  char *begin, *first, *last, *end;

  explicit Pages(const Tensor& tensor) {
    const auto from = reinterpret_cast<int64_t>(tensor.data);
    const int64_t to = from + tensor.elements() * kElementBytes[static_cast<int>(tensor.dtype)];
    begin = reinterpret_cast<char*>(from), end = reinterpret_cast<char*>(to);
    first = reinterpret_cast<char*>(round_up(from, kHuge)), last = reinterpret_cast<char*>(to / kHuge * kHuge);
  }

  bool advise(int advice) const { return first < last && madvise(first, last - first, advice) == 0; }
};

// Threads that fault in the same huge page each clear it in vain, so they share out the first touch here.
inline void fault_in(const Tensor& output, const Threads& threads) {
  const Pages pages(output);
  if (!pages.advise(MADV_HUGEPAGE)) return;
  threads.for_each((pages.last - pages.first) / Pages::kHuge,
                   [&](int64_t page, int) { *static_cast<volatile char*>(pages.first + page * Pages::kHuge) = 0; });
}

// Zeroes a large output as calloc does: a page that is never written costs neither time nor memory. Returns whether it
// did. It hands the pages back to the system, which only their owner may do.
inline bool zero_lazily(const Tensor& output, bool is_owned) {
  constexpr int64_t kLargestRecycled = 32 << 20;  // malloc reuses smaller blocks, and clearing those is quicker
  const Pages pages(output);
  pages.advise(MADV_HUGEPAGE);
  if (!is_owned || pages.end - pages.begin <= kLargestRecycled) return false;
  volatile char& witness = *pages.first;  // shared memory keeps its contents, and so do some emulators
  witness = 1;
  if (!pages.advise(MADV_DONTNEED) || witness) return false;
  memset(pages.begin, 0, pages.first - pages.begin);
  memset(pages.last, 0, pages.end - pages.last);
  return true;
}

}  // namespace roihead
