// Decodes quantised weights of 4 or 8 bits for the matrix product, which widens them to floating point chunk by chunk.
//
// A "code" is the stored form of one weight: weight = value of the code * scale + offset (see quantised.py). Each
// 32-bit word packs PER_WORD codes, starting from its low bits. Each code format has a function `value`, which returns
// code number `part` of each word as a float.
#pragma once

#include "tiles.h"

// Integers of BITS bits, in two's complement.
template <int BITS>
struct Signed {
  static constexpr int PER_WORD = 32 / BITS;

  // Returns a lookup table of the values of all codes. It fits one vector exactly for 4-bit codes with 16 lanes.
  template <int... CODE>
  static Floats every_value(std::integer_sequence<int, CODE...>) {
    return Floats{float(CODE < WIDTH / 2 ? CODE : CODE - WIDTH)...};
  }

  static Floats value(Words words, int part) {
    if constexpr (WIDTH == 1 << BITS) return look_up(every_value(LANES), words >> (BITS * part));
    const Ints code_in_top_bits = (Ints)(words << (32 - BITS * (part + 1)));
    return __builtin_convertvector(code_in_top_bits >> (32 - BITS), Floats);  // This shift extends the sign.
  }
};

// Floats of 8 bits: a sign, 4 bits of exponent with a bias of 7, and 3 bits of mantissa.
struct E4M3 {
  static constexpr int PER_WORD = 4;
  static constexpr int BIAS_DIFFERENCE = 127 - 7;      // The exponent bias of fp32, minus that of this format.
  static constexpr float SMALLEST_NORMAL = 0.015625f;  // This is 2^-6.

  static Floats value(Words words, int part) {
    const Words code_in_top_bits = words << (24 - 8 * part);
    // The exponent and the mantissa are moved to their places in a float.
    const Floats normal = (Floats)(((code_in_top_bits & 0x7f000000) >> 4) + (BIAS_DIFFERENCE << MANTISSA_BITS));
    // A code with an exponent of 0 is subnormal, and its true value is 2 * normal - 2^-6. That formula is less than
    // `normal` for these codes only, so the minimum of the two is always the right value.
    const Floats subnormal = normal * 2.0f - SMALLEST_NORMAL;
    const Floats magnitude = subnormal < normal ? subnormal : normal;
    return (Floats)((Words)magnitude | (code_in_top_bits & 0x80000000));
  }
};

// Floats of 4 bits: a sign, 2 bits of exponent with a bias of 1, and 1 bit of mantissa.
struct E2M1 {
  static constexpr int PER_WORD = 8;
  static constexpr int BIAS_DIFFERENCE = 127 - 1;

  // This works as E4M3 does. The smallest normal number is 1.
  static Floats value(Words words, int part) {
    const Words code_in_top_bits = words << (28 - 4 * part);
    const Floats normal = (Floats)(((code_in_top_bits & 0x70000000) >> 6) + (BIAS_DIFFERENCE << MANTISSA_BITS));
    const Floats subnormal = normal * 2.0f - 1.0f;
    const Floats magnitude = subnormal < normal ? subnormal : normal;
    return (Floats)((Words)magnitude | (code_in_top_bits & 0x80000000));
  }
};

// The prefetch distance of `widen`, in words. It does its own prefetching because with few rows it is most of the work.
constexpr int CODES_AHEAD = 32 * PANEL;
constexpr int GROUPS_AHEAD = 2;  // The prefetch distance for scales and offsets.

// The scales and offsets of one group of inputs, for one vector of a panel's outputs.
struct Dequantiser {
  Floats scale;
  Floats offset;

  // Loads the factors, and prefetches those of a later group.
  static Dequantiser of(const GroupFactors& factors, int group, int v) {
    const int index = group * PANEL + v * WIDTH;
    if (factors.scales) __builtin_prefetch(factors.scales + index + GROUPS_AHEAD * PANEL);
    if (factors.offsets) __builtin_prefetch(factors.offsets + index + GROUPS_AHEAD * PANEL);
    return {factors.scales ? load<Floats>(factors.scales + index) : splat(1),
            factors.offsets ? load<Floats>(factors.offsets + index) : Floats{}};
  }

  // Returns word number `part` of the weights of type T that the codes stand for.
  template <class Code, class T>
  Words weights(Words codes, int part) const {
    const auto weight = [&](int code) { return (Words)fused(Code::value(codes, code), scale, offset); };
    if constexpr (PER_WORD<T> == 1) {
      return weight(part);
    } else {
      return as_pairs(weight(2 * part), weight(2 * part + 1));
    }
  }
};

// The "arithmetic" (see tiles.h) for inputs of type T and quantised weights. The weights are widened to T, and then
// multiplied like unquantised ones.
template <class Code, class T>
struct Coded : Alike<T> {
  static constexpr int WIDENS_BY = Code::PER_WORD / PER_WORD<T>;
  // A lone tile is faster without the buffer. AMX reads its weights from memory, so it always needs one.
  static constexpr int MAX_TILES_UNWIDENED = ON_AMX<T> ? 0 : 1;
  static constexpr int input_words(int weight_words) { return WIDENS_BY * weight_words; }

  // Multiplies a tile by a chunk, widening each weight in a register as it is used. That does the same additions in
  // the same order as `widen` followed by Alike<T>::add, so the results are identical.
  template <int ROWS>
  static void add(Sums<ROWS>& sums, Operands operands) {
    const GroupFactors& factors = operands.factors;
    const int first_word = operands.first_word;
    int begin = 0;
    for (int group = first_word / factors.words; begin < operands.words; group++) {
      const int end = std::min(operands.words, (group + 1) * factors.words - first_word);
      Dequantiser dequantisers[PANEL_VECTORS];
      UNROLLED(v, PANEL_VECTORS) dequantisers[v] = Dequantiser::of(factors, group, v);
      for (int word = begin; word < end; word++, operands.advance()) {
        UNROLLED(part, WIDENS_BY) {
          Words weights[PANEL_VECTORS];
          UNROLLED(v, PANEL_VECTORS) {
            weights[v] = dequantisers[v].weights<Code, T>(load<Words>(operands.weights + v * WIDTH), part);
          }
          add_outer_product<T>(sums, operands.inputs, operands.row_words, weights);
          operands.inputs++;
        }
      }
      begin = end;
    }
  }

  // Dequantises `weights` [words][PANEL] into `target` [WIDENS_BY * words][PANEL].
  // `first_word` is the chunk's offset within its panel, which determines the groups whose scales and offsets apply.
  static void widen(const Word* weights, int first_word, int words, const GroupFactors& factors, Word* target) {
    int begin = 0;
    for (int group = first_word / factors.words; begin < words; group++) {
      const int end = std::min(words, (group + 1) * factors.words - first_word);
      UNROLLED(v, PANEL_VECTORS) {
        const Dequantiser dequantiser = Dequantiser::of(factors, group, v);
        for (int word = begin; word < end; word++) {
          prefetch_to_l2(weights + word * PANEL + v * WIDTH + CODES_AHEAD);
          const Words codes = load<Words>(weights + word * PANEL + v * WIDTH);
          UNROLLED(part, WIDENS_BY) {
            store(target + (WIDENS_BY * word + part) * PANEL + v * WIDTH, dequantiser.weights<Code, T>(codes, part));
          }
        }
      }
      begin = end;
    }
  }
};
