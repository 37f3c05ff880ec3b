// Vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/scalar.h"

#define ROIHEAD_INLINE inline __attribute__((always_inline))

namespace roihead::ROIHEAD_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
using Vector = typename std::enable_if_t<std::is_arithmetic_v<T>, VectorOf<T, kLanes<T>>>::type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Bytes = VectorOf<uint8_t, kLanes<float>>::type;
using HalfWords = VectorOf<uint16_t, kLanes<float>>::type;

template <class T>
ROIHEAD_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class V>
ROIHEAD_INLINE V load_bytes(const void* from) {
  V vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

// Loads and stores need no alignment, and convert between the stored type and RealFor<T>.
template <class T>
ROIHEAD_INLINE Vector<T> load(const T* from) {
  return load_bytes<Vector<T>>(from);
}

ROIHEAD_INLINE Floats load(const BFloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC splits the portable form into halves
  const auto words = Words(_mm256_cvtepu16_epi32(load_bytes<__m128i>(from)));
#else
  const Words words = __builtin_convertvector(load_bytes<HalfWords>(from), Words);
#endif
  return Floats(words << 16);
}

ROIHEAD_INLINE Floats load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_bytes<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_bytes<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_bytes<float16x4_t>(from));
#else
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
}

template <class Stored>
ROIHEAD_INLINE Floats load(const Quantised<Stored>* from) {
#if defined(__AVX512F__)  // GCC widens the portable form in steps
  const auto words = Ints(_mm512_maskz_cvtepu8_epi32(0xffff, load_bytes<__m128i>(from)));
#elif defined(__AVX2__)
  const auto words = Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bytes<int64_t>(from))));
#else
  const Ints words = __builtin_convertvector(load_bytes<Bytes>(from), Ints);
#endif
  return __builtin_convertvector((std::is_signed_v<Stored> ? words ^ 128 : words) - 128, Floats);
}

template <class Stored>
ROIHEAD_INLINE void store(Quantised<Stored>* to, Floats vector) {
  constexpr float kRounder = 0x1.8p23f + Quantised<Stored>::kZero;  // adding it leaves the result in the low bits
  const Bytes narrow =
      __builtin_convertvector(Ints(smaller(splat(127.f), larger(splat(-128.f), vector)) + kRounder), Bytes);
  memcpy(static_cast<void*>(to), &narrow, sizeof narrow);
}

template <class T>
ROIHEAD_INLINE void store(T* to, Vector<T> vector) {
  memcpy(to, &vector, sizeof vector);
}

ROIHEAD_INLINE void store(BFloat16* to, Floats vector) {
  const auto wide = Words(vector);
  const Words rounded = vector == vector ? (wide + 0x7fffu + (wide >> 16 & 1)) >> 16 : splat(0x7fc0u);
  const HalfWords narrow = __builtin_convertvector(rounded, HalfWords);
  memcpy(static_cast<void*>(to), &narrow, sizeof narrow);
}

ROIHEAD_INLINE void store(Half* to, Floats vector) {
#if defined(__AVX512F__)
  const __m256i narrow = _mm512_maskz_cvtps_ph(0xffff, vector, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i narrow = _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const float16x4_t narrow = vcvt_f16_f32(vector);
#else
  const Half narrow[] = {Half(vector[0]), Half(vector[1]), Half(vector[2]), Half(vector[3])};
#endif
  memcpy(static_cast<void*>(to), &narrow, sizeof narrow);
}

// The four bytes that start at each `from[index]`.
template <class T>
ROIHEAD_INLINE Ints gather(const T* from, Ints index) {
#if defined(__AVX512F__) && defined(__OPTIMIZE__)  // otherwise it is a macro that warns
  return Ints(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(index), from, sizeof(T)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return Ints(_mm256_i32gather_epi32(reinterpret_cast<const int*>(from), __m256i(index), sizeof(T)));
#else
  Ints words{};
  ROIHEAD_UNROLL
  for (int lane = 0; lane < kLanes<int32_t>; ++lane) words[lane] = load_bytes<int32_t>(from + index[lane]);
  return words;
#endif
}

// The same, and faster, where all those bytes lie within the first two vectors of `from`. It reads both whole.
template <class T>
ROIHEAD_INLINE Ints gather_near(const T* from, Ints index) {
#if defined(__AVX2__) && !defined(__clang__)
  const auto low = load_bytes<Words>(from), high = load_bytes<Words>(from + kLanes<T>);
  if constexpr (sizeof(T) == 4) return Ints(__builtin_shuffle(low, high, index));
  const Ints word = index >> 2;
  const auto shift = Words(index << 3 & 24);
  return Ints(__builtin_shuffle(low, high, word) >> shift | __builtin_shuffle(low, high, word + 1)
                                                                << 8 << (24 - shift));
#else
  return gather(from, index);
#endif
}

// a * b + c. The build fuses nothing on its own, so that geometry rounds alike on every target.
template <class V>
ROIHEAD_INLINE V multiply_add(V a, V b, V c) {
  if constexpr (std::is_same_v<V, Floats>) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#endif
  }
  return a * b + c;
}

ROIHEAD_INLINE float greatest_lane(Floats vector) {
  float greatest = vector[0];
  for (int lane = 1; lane < kLanes<float>; ++lane) greatest = larger(greatest, vector[lane]);
  return greatest;
}

// Lane by lane, the sum of the products of N vectors from `a` and N from `b`.
template <int N, class T>
ROIHEAD_INLINE Vector<T> products(const T* a, const T* b) {
  Vector<T> sum = load(a) * load(b);
  ROIHEAD_UNROLL
  for (int n = 1; n < N; ++n) sum = multiply_add(load(a + n * kLanes<T>), load(b + n * kLanes<T>), sum);
  return sum;
}

template <class V>
ROIHEAD_INLINE auto sum_of_lanes(V vector) {
  using T = std::decay_t<decltype(vector[0])>;
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return vector[0] + vector[1];
  } else {
    typename VectorOf<T, sizeof(V) / sizeof(T) / 2>::type halves[2];
    memcpy(halves, &vector, sizeof vector);
    return sum_of_lanes(halves[0] + halves[1]);
  }
}

// Whether a comparison held in any lane.
ROIHEAD_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  const auto halves = Vector<uint64_t>(mask);
  return halves[0] | halves[1];
#endif
}

// e^x for x <= 0, within 2 ulp. It gives 0 below the normal floats, and keeps NaN.
ROIHEAD_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats octaves = shifted - kRounder;
  const Floats rest = x - octaves * 0.693359375f + octaves * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  Floats series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return x < -87.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// ln x, within a few ulp. It gives NaN unless x is a positive normal float.
ROIHEAD_INLINE Floats logarithm(Floats x) {
  const Ints octaves = Ints(Words(x) - 0x3f3504f3u) >> 23;  // which leave a rest between sqrt(1/2) and sqrt(2)
  const auto rest = Floats(Words(x) - (Words(octaves) << 23));
  const Floats ratio = (rest - 1.f) / (rest + 1.f);  // ln rest = 2 artanh ratio
  Floats series = splat(2.f / 9);
  for (const float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = multiply_add(series, ratio * ratio, splat(term));
  const Floats result = multiply_add(__builtin_convertvector(octaves, Floats), splat(0.693147181f), series * ratio);
  return (x >= 0x1p-126f) & (x < INFINITY) ? result : splat(NAN);
}

// Trades the odd blocks of `Step` lanes in `a` for the even ones in `b`.
template <int Step, class V, int... Lane>
ROIHEAD_INLINE void trade_blocks(V& a, V& b, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
#ifdef __clang__
  const V first = __builtin_shufflevector(a, b, (Lane & Step ? kCount + Lane - Step : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & Step ? kCount + Lane : Lane + Step)...);
#else
  using Indices = decltype(a < b);
  const V first = __builtin_shuffle(a, b, Indices{(Lane & Step ? kCount + Lane - Step : Lane)...});
  b = __builtin_shuffle(a, b, Indices{(Lane & Step ? kCount + Lane : Lane + Step)...});
#endif
  a = first;
}

template <int Step = 1, class V, int Count>
ROIHEAD_INLINE void transpose(V (&rows)[Count]) {
  if constexpr (Step < Count) {
    ROIHEAD_UNROLL
    for (int row = 0; row < Count; ++row) {
      if (!(row & Step)) trade_blocks<Step>(rows[row], rows[row + Step], std::make_integer_sequence<int, Count>());
    }
    transpose<2 * Step>(rows);
  }
}

}  // namespace roihead::ROIHEAD_ISA
