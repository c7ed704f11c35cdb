// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX512F__
constexpr int WIDTH = 16;
#else
constexpr int WIDTH = 8;
#endif

typedef float Floats __attribute__((vector_size(WIDTH * 4)));
typedef int32_t Ints __attribute__((vector_size(WIDTH * 4)));
typedef uint32_t Words __attribute__((vector_size(WIDTH * 4)));
typedef int16_t Shorts __attribute__((vector_size(WIDTH * 4)));
typedef uint16_t Halves __attribute__((vector_size(WIDTH * 4)));
// A word holds one float or two bfloat16 values, which lets both types share the matrix products.
typedef uint32_t Word __attribute__((may_alias));

struct BFloat16 {
  uint16_t bits;
};

template <class T>
constexpr int PER_WORD = 4 / sizeof(T);

#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < count; index++)

template <class Vector>
inline Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// a * b + c, rounded once. Left to choose, a compiler may fuse one copy of a loop and not another.
#ifdef __AVX512F__
inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#else
inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#endif

// sum + a * b, over the one or two values in each word.
template <class T>
inline Floats dot(Floats sum, Words a, Words b);

template <>
inline Floats dot<float>(Floats sum, Words a, Words b) {
  return fused((Floats)a, (Floats)b, sum);
}

inline Floats load_floats(const float* source) { return load<Floats>(source); }
inline void store_floats(float* target, Floats values) { store(target, values); }
inline void store_several(float* target, const Floats* values) { store(target, *values); }  // As many as fill a vector.

#ifdef __AVX512BF16__
template <>
inline Floats dot<BFloat16>(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

inline Floats load_floats(const BFloat16* source) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(source)) << 16);
}

inline void store_floats(BFloat16* target, Floats values) { store(target, _mm512_cvtneps_pbh(values)); }
inline void store_several(BFloat16* target, const Floats* values) { store(target, _mm512_cvtne2ps_pbh(values[1], values[0])); }
#endif

#ifdef __AVX512F__
inline Floats look_up(Floats table, Words lanes) { return _mm512_permutexvar_ps((__m512i)lanes, table); }  // Modulo WIDTH.
inline bool any_above(Floats values, float bound) { return _mm512_cmp_ps_mask(values, splat(bound), _CMP_GT_OQ); }
inline Ints nearest(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }
inline Ints dot_shorts(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
inline Floats look_up(Floats table, Words lanes) { return _mm256_permutevar8x32_ps(table, (__m256i)lanes); }
inline bool any_above(Floats values, float bound) { return _mm256_movemask_ps((Floats)(values > bound)); }
inline Ints nearest(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
inline Ints dot_shorts(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

// sum + a * b, over the four bytes in each word of a, which are unsigned. b is one word's four values, as they are stored.
#ifdef __AVX512VNNI__
typedef int8_t Narrow;
inline Ints dot_bytes(Ints sum, Words a, const Word* b) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)(*b + Words{}));
}
#else
typedef int16_t Narrow;  // The older instruction for bytes would saturate. These are stored in the order 0, 2, 1, 3.
inline Ints dot_bytes(Ints sum, Words a, const Word* b) {
  sum += dot_shorts((Shorts)(a & 0x00ff00ff), (Shorts)(b[0] + Words{}));
  asm("" : "+v"(sum));  // Added up in another order, they would need more registers than there are.
  return sum + dot_shorts((Shorts)((Halves)a >> 8), (Shorts)(b[1] + Words{}));
}
#endif

// The first `count` values, or a whole vector if there are as many.
template <class T>
inline Floats load_some(const T* source, int count) {
  if (count >= WIDTH) return load_floats(source);
  T padded[WIDTH] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load_floats(padded);
}

template <class T>
inline void store_some(T* target, Floats values, int count) {
  if (count >= WIDTH) return store_floats(target, values);
  T padded[WIDTH];
  store_floats(padded, values);
  std::memcpy(target, padded, count * sizeof(T));
}

// 2^x for x below 127, to a relative 3e-7. Exactly 0 below -100, which keeps denormals out. NaN stays NaN.
inline Floats exp2(Floats x) {
  x = x < -100.0f ? splat(-127.0f) : x;
  const Floats rounder = splat(12582912.0f + 127.0f);  // 1.5 * 2^23, plus the exponent's bias
  const Floats shifted = x + rounder;
  const Floats fraction = x - (shifted - rounder);
  Floats power = splat(1.5403530e-4f);  // ln(2)^n / n!
  power = power * fraction + 1.3333558e-3f;
  power = power * fraction + 9.6181291e-3f;
  power = power * fraction + 5.5504109e-2f;
  power = power * fraction + 2.4022651e-1f;
  power = power * fraction + 6.9314718e-1f;
  power = power * fraction + 1.0f;
  return power * (Floats)((Words)shifted << 23);
}

// The same, only as exactly as a T can hold it.
template <class T>
inline Floats exp2_for(Floats x) {
  return exp2(x);
}

#ifdef __AVX512BF16__
template <>
inline Floats exp2_for<BFloat16>(Floats x) {  // To a relative 1e-4. The instructions made for this are slower on AMD's.
  const Floats rounder = splat(12582912.0f + 127.0f), shifted = x + rounder, fraction = x - (shifted - rounder);
  const Floats power = ((0.05517166f * fraction + 0.24261113f) * fraction + 0.69326099f) * fraction + 0.99992807f;
  return _mm512_maskz_mul_ps(_mm512_cmp_ps_mask(x, splat(-100.0f), _CMP_NLT_UQ), power, (Floats)((Words)shifted << 23));
}
#endif

constexpr float LOG2_E = 1.44269504f;

template <class T = float>
inline Floats one_plus_exp(Floats x) {
  const Floats exponent = x * LOG2_E;
  return 1.0f + exp2_for<T>(exponent > 100.0f ? splat(100.0f) : exponent);
}

// Two floats as the bfloat16 values of one word, each rounded to the nearest.
inline Words as_pairs(Words first, Words second) { return ((first + 0x8000) >> 16) | ((second + 0x8000) & 0xffff0000); }

// The given lanes of a followed by b.
template <int... LANE>
inline Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, LANE...);
#else
  return __builtin_shuffle(a, b, Ints{LANE...});
#endif
}

// Every second value of a, then of b.
template <int OFFSET, int... LANE>
inline Floats alternate(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
  return shuffle<(2 * LANE + OFFSET)...>(a, b);
}

// Undoes `alternate`: afterwards a and b together hold a[0], b[0], a[1], b[1] and so on.
template <int... LANE>
inline void interleave(Floats& a, Floats& b, std::integer_sequence<int, LANE...>) {
  const Floats first = shuffle<(LANE / 2 + LANE % 2 * WIDTH)...>(a, b);
  b = shuffle<((WIDTH + LANE) / 2 + LANE % 2 * WIDTH)...>(a, b);
  a = first;
}

constexpr auto LANES = std::make_integer_sequence<int, WIDTH>{};

template <int... LANE>
inline Ints lane_numbers(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}

inline void transpose(Floats (&rows)[WIDTH]) {
  UNROLLED(round, __builtin_ctz(WIDTH)) {
    Floats next[WIDTH];
    UNROLLED(i, WIDTH / 2) interleave(next[2 * i] = rows[i], next[2 * i + 1] = rows[i + WIDTH / 2], LANES);
    UNROLLED(i, WIDTH) rows[i] = next[i];
  }
}

inline Floats add_neighbours(Floats a, Floats b) { return alternate<0>(a, b, LANES) + alternate<1>(a, b, LANES); }

inline float sum_of(Floats values) {
  for (int left = WIDTH; left > 1; left /= 2) values = add_neighbours(values, values);
  return values[0];
}

inline float largest_of(Floats values) {
  for (int left = WIDTH; left > 1; left /= 2)
    values = larger(alternate<0>(values, values, LANES), alternate<1>(values, values, LANES));
  return values[0];
}

// Calls body with a compile-time copy of count, which lies between 1 and MOST.
template <int MOST, class Body>
inline void with_constant(int count, Body body) {
  if constexpr (MOST > 1) {
    if (count < MOST) return with_constant<MOST - 1>(count, body);
  }
  body(std::integral_constant<int, MOST>{});
}
