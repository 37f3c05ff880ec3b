// Copies a matrix between any two layouts and element types.
#pragma once

#include "kernels/cpu/simd.h"

namespace roihead::ROIHEAD_ISA {

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;

  T* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Calls body(start) for runs of `Width` that cover `count`, which is at least that. The last run may overlap.
template <int Width, class Body>
ROIHEAD_INLINE void for_each_run(int64_t count, Body body) {
  for (int64_t start = 0; start < count; start += Width) body(smaller(start, count - Width));
}

template <class From, class To>
void copy_matrix(Matrix<From> from, Matrix<To> to, int64_t rows, int64_t columns) {
  using Real = RealFor<To>;
  constexpr int kWidth = kLanes<Real>;
  if (to.column_stride != 1 && to.row_stride == 1) {
    from = from.transposed();
    to = to.transposed();
    std::swap(rows, columns);
  }
  const bool vector_stores = to.column_stride == 1 && columns >= kWidth;
  if (vector_stores && from.column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      for_each_run<kWidth>(columns,
                           [&](int64_t column) { store(to.at(row, 0) + column, load(from.at(row, 0) + column)); });
    }
  } else if (vector_stores && from.row_stride == 1 && rows >= kWidth) {
    for_each_run<kWidth>(rows, [&](int64_t row) {
      for_each_run<kWidth>(columns, [&](int64_t column) {
        Vector<Real> tile[kWidth];
        ROIHEAD_UNROLL
        for (int i = 0; i < kWidth; ++i) tile[i] = load(from.at(0, column + i) + row);
        transpose(tile);
        ROIHEAD_UNROLL
        for (int i = 0; i < kWidth; ++i) store(to.at(row + i, 0) + column, tile[i]);
      });
    });
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        *to.at(row, column) = static_cast<To>(static_cast<Real>(*from.at(row, column)));
      }
    }
  }
}

constexpr size_t kLargestCached = 16 << 20;  // bytes of output that the next op might still find in a cache

// A memcpy that bypasses the caches where it can. Its thread must call finish_copies_past_cache before it is done.
inline void copy_past_cache(const void* from, void* to, size_t bytes) {
#ifdef __x86_64__
  if ((reinterpret_cast<uintptr_t>(to) | bytes) % sizeof(__m128i) == 0) {
    for (size_t i = 0; i < bytes / sizeof(__m128i); ++i) {
      _mm_stream_si128(static_cast<__m128i*>(to) + i, _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
    }
    return;
  }
#endif
  memcpy(to, from, bytes);
}

inline void finish_copies_past_cache() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace roihead::ROIHEAD_ISA
