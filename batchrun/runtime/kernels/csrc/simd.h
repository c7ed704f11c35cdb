// SIMD vector types for the instruction set being compiled for (AVX2 or AVX-512), and helpers that all kernels share.
//
// The types are GCC's vector extensions. Operators work lane by lane, a cast keeps the bits, and `scalar + Words{}`
// copies a scalar into every lane. Throughout csrc/, T is float or BFloat16, and `v` is the index of a vector.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// The number of floats in a vector.
#ifdef __AVX512F__
constexpr int WIDTH = 16;
#else
constexpr int WIDTH = 8;
#endif

constexpr int CACHE_LINE = 64;  // In bytes.

typedef float Floats __attribute__((vector_size(WIDTH * 4)));
typedef int32_t Ints __attribute__((vector_size(WIDTH * 4)));
typedef uint32_t Words __attribute__((vector_size(WIDTH * 4)));
typedef int16_t Shorts __attribute__((vector_size(WIDTH * 4)));
typedef uint16_t Halves __attribute__((vector_size(WIDTH * 4)));
// A word is 32 bits, holding one float or two bfloat16 values. Working in words lets both types share the same code.
typedef uint32_t Word __attribute__((may_alias));

// A bfloat16 value is the upper 16 bits of a float.
struct BFloat16 {
  uint16_t bits;
};

// The number of values of type T in a word.
template <class T>
constexpr int PER_WORD = 4 / sizeof(T);

// A loop from 0 to `count` that the compiler unrolls, so that an array which it indexes can live in registers.
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < count; index++)

// Reads a vector from an address of any type and alignment.
template <class Vector>
inline Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

// Writes a vector to an address of any type and alignment.
template <class Vector>
inline void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Asks for a cache line to be brought into the second-level cache, without waiting for it.
__attribute__((always_inline)) inline void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// Returns a vector with the value in every lane. Subtracting zero, unlike adding it, also preserves -0.0.
inline Floats splat(float value) { return value - Floats{}; }

// Returns the larger value of each lane.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Returns a * b + c, rounded once. If written with operators, the compiler might fuse it in one copy of a loop but not
// in another, and the two copies would round differently.
#ifdef __AVX512F__
inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#else
inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#endif

// Returns sum + a * b, over the one or two values of type T in each word.
template <class T>
inline Floats dot(Floats sum, Words a, Words b);

template <>
inline Floats dot<float>(Floats sum, Words a, Words b) {
  return fused((Floats)a, (Floats)b, sum);
}

// These read and write WIDTH values of either type as floats.
inline Floats load_floats(const float* source) { return load<Floats>(source); }
inline void store_floats(float* target, Floats values) { store(target, values); }

// Writes as many vectors of floats as fill one vector of the target's type: one for float, and two for bfloat16.
inline void store_several(float* target, const Floats* values) { store(target, *values); }

#ifdef __AVX512BF16__
template <>
inline Floats dot<BFloat16>(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

inline Floats load_floats(const BFloat16* source) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(source)) << 16);
}

inline void store_floats(BFloat16* target, Floats values) { store(target, _mm512_cvtneps_pbh(values)); }

inline void store_several(BFloat16* target, const Floats* values) {
  store(target, _mm512_cvtne2ps_pbh(values[1], values[0]));
}
#endif

// These four operations need intrinsics, because the vector extensions have no operator for them:
//   look_up returns table[lane modulo WIDTH] for each of `lanes`.
//   any_above returns whether some lane is over the bound.
//   nearest rounds each lane to the nearest integer.
//   dot_shorts multiplies 16-bit integers, and adds the two products in each word.
#ifdef __AVX512F__
inline Floats look_up(Floats table, Words lanes) { return _mm512_permutexvar_ps((__m512i)lanes, table); }
inline bool any_above(Floats values, float bound) { return _mm512_cmp_ps_mask(values, splat(bound), _CMP_GT_OQ); }
inline Ints nearest(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }
inline Ints dot_shorts(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
inline Floats look_up(Floats table, Words lanes) { return _mm256_permutevar8x32_ps(table, (__m256i)lanes); }
inline bool any_above(Floats values, float bound) { return _mm256_movemask_ps((Floats)(values > bound)); }
inline Ints nearest(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
inline Ints dot_shorts(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

// dot_bytes adds to each lane of `sum` the dot product of that lane's four unsigned bytes of `weights` with four signed
// 8-bit inputs. All lanes use the same four inputs. Narrow is the integer type in which an input is stored.
#ifdef __AVX512VNNI__
typedef int8_t Narrow;

inline Ints dot_bytes(Ints sum, Words weights, const Word* inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)(*inputs + Words{}));
}
#else
// Without VNNI, the byte instruction (vpmaddubsw) would saturate, so inputs are stored in 16 bits for vpmaddwd instead.
// Their order is 0, 2, 1, 3: the first word multiplies the even bytes of the weights, and the second the odd bytes.
typedef int16_t Narrow;

inline Ints dot_bytes(Ints sum, Words weights, const Word* inputs) {
  sum += dot_shorts((Shorts)(weights & 0x00ff00ff), (Shorts)(inputs[0] + Words{}));
  // This empty asm stops the compiler from reordering the additions, which would need more registers than there are.
  asm("" : "+v"(sum));
  return sum + dot_shorts((Shorts)((Halves)weights >> 8), (Shorts)(inputs[1] + Words{}));
}
#endif

// Reads the first `count` values and pads them with zeros, or a whole vector if `count` is at least WIDTH.
template <class T>
inline Floats load_some(const T* source, int count) {
  if (count >= WIDTH) return load_floats(source);
  T padded[WIDTH] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load_floats(padded);
}

// Writes the first `count` values, or the whole vector if `count` is at least WIDTH.
template <class T>
inline void store_some(T* target, Floats values, int count) {
  if (count >= WIDTH) return store_floats(target, values);
  T padded[WIDTH];
  store_floats(padded, values);
  std::memcpy(target, padded, count * sizeof(T));
}

constexpr int MANTISSA_BITS = 23;
// This is 1.5 * 2^23, plus the exponent bias of 127. Floats of that size have no fractional bits, so x + ROUNDER rounds
// x to an integer n and holds n + 127 in its low bits. Shifting those left by MANTISSA_BITS gives the float 2^n.
constexpr float ROUNDER = 12582912.0f + 127.0f;

// Returns 2^x for x below 127, with a relative error of at most 3e-7. NaN is passed through.
// For x below -100 the result is exactly 0, which avoids denormals.
inline Floats exp2(Floats x) {
  x = x < -100.0f ? splat(-127.0f) : x;  // -127 has a biased exponent of 0, which makes the result 0.
  const Floats rounder = splat(ROUNDER);
  const Floats shifted = x + rounder;
  const Floats fraction = x - (shifted - rounder);
  // This is the Taylor series of 2^fraction, whose coefficients are ln(2)^n / n!.
  Floats two_to_fraction = splat(1.5403530e-4f);
  two_to_fraction = two_to_fraction * fraction + 1.3333558e-3f;
  two_to_fraction = two_to_fraction * fraction + 9.6181291e-3f;
  two_to_fraction = two_to_fraction * fraction + 5.5504109e-2f;
  two_to_fraction = two_to_fraction * fraction + 2.4022651e-1f;
  two_to_fraction = two_to_fraction * fraction + 6.9314718e-1f;
  two_to_fraction = two_to_fraction * fraction + 1.0f;
  return two_to_fraction * (Floats)((Words)shifted << MANTISSA_BITS);
}

// Returns 2^x, with only as much precision as the type T needs.
template <class T>
inline Floats exp2_for(Floats x) {
  return exp2(x);
}

#ifdef __AVX512BF16__
// A cubic polynomial gives a relative error of 1e-4. This avoids the dedicated instructions vreduceps and vscalefps,
// which are slower on AMD processors.
template <>
inline Floats exp2_for<BFloat16>(Floats x) {
  const Floats rounder = splat(ROUNDER);
  const Floats shifted = x + rounder;
  const Floats fraction = x - (shifted - rounder);
  const Floats two_to_fraction =
      ((0.05517166f * fraction + 0.24261113f) * fraction + 0.69326099f) * fraction + 0.99992807f;
  const Floats two_to_integer = (Floats)((Words)shifted << MANTISSA_BITS);
  const __mmask16 is_not_tiny = _mm512_cmp_ps_mask(x, splat(-100.0f), _CMP_NLT_UQ);
  return _mm512_maskz_mul_ps(is_not_tiny, two_to_fraction, two_to_integer);
}
#endif

constexpr float LOG2_E = 1.44269504f;

// Returns 1 + e^x, the denominator of a sigmoid. It stops growing at 2^100, so it never overflows.
template <class T = float>
inline Floats one_plus_exp(Floats x) {
  const Floats exponent = x * LOG2_E;
  return 1.0f + exp2_for<T>(exponent > 100.0f ? splat(100.0f) : exponent);
}

// Rounds two floats (given as bits) to the nearest bfloat16, and packs them into one word with `first` in the low half.
inline Words as_pairs(Words first, Words second) {
  return ((first + 0x8000) >> 16) | ((second + 0x8000) & 0xffff0000);
}

// A function that is passed LANES gets the template parameter pack LANE = 0, 1, ... WIDTH - 1. It can then compute the
// indices of a shuffle at compile time.
constexpr auto LANES = std::make_integer_sequence<int, WIDTH>{};

// Returns the listed lanes of a and b, where the lanes of b are numbered from WIDTH.
template <int... LANE>
inline Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, LANE...);
#else
  return __builtin_shuffle(a, b, Ints{LANE...});
#endif
}

// Returns every second value of a and then of b, from lane OFFSET on.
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

// Returns 0, 1, ... WIDTH - 1.
template <int... LANE>
inline Ints lane_numbers(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}

// Transposes a WIDTH by WIDTH matrix in place, by interleaving its upper and lower halves log2(WIDTH) times.
inline void transpose(Floats (&rows)[WIDTH]) {
  UNROLLED(round, __builtin_ctz(WIDTH)) {
    Floats next[WIDTH];
    UNROLLED(i, WIDTH / 2) {
      next[2 * i + 1] = rows[i + WIDTH / 2];
      next[2 * i] = rows[i];
      interleave(next[2 * i], next[2 * i + 1], LANES);
    }
    UNROLLED(i, WIDTH) rows[i] = next[i];
  }
}

// Returns the sums of the adjacent pairs of a, and then those of b.
inline Floats add_neighbours(Floats a, Floats b) { return alternate<0>(a, b, LANES) + alternate<1>(a, b, LANES); }

// Returns the sum of all lanes, added up in a fixed order.
inline float sum_of(Floats values) {
  for (int remaining = WIDTH; remaining > 1; remaining /= 2) {
    values = add_neighbours(values, values);
  }
  return values[0];
}

// Returns the largest of all lanes.
inline float largest_of(Floats values) {
  for (int remaining = WIDTH; remaining > 1; remaining /= 2) {
    values = larger(alternate<0>(values, values, LANES), alternate<1>(values, values, LANES));
  }
  return values[0];
}

// Calls `body` with min(count, MAX) as a std::integral_constant, so that it can be used as a template argument.
// `count` must be at least 1.
template <int MAX, class Body>
inline void with_constant(int count, Body body) {
  if constexpr (MAX > 1) {
    if (count < MAX) return with_constant<MAX - 1>(count, body);
  }
  body(std::integral_constant<int, MAX>{});
}

// Rounds `count` up to a multiple of `unit`.
constexpr int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }
