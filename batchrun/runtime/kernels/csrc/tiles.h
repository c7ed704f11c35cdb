// The inner loops of a matrix product. Each multiplies a tile by a panel, keeping the sums in registers.
//
// A tile is a few rows of input. A panel holds the weights of PANEL adjacent outputs, as [words of input][PANEL].
// A word is 32 bits: one float, two bfloat16 values or several quantised weights.
//
// Each storage format of weights has an "arithmetic" struct, here or in codes.h, which gives product.h these members:
//   MAX_ROWS       the maximum number of rows in a tile;
//   input_words    the number of words of an input row that a given number of words of weights multiply;
//   add            the loop that adds a tile's products to its sums;
//   WIDENS_BY      the number of words that one word of weights becomes when widened (converted to the inputs' type).
// If WIDENS_BY is over 1, there are two more:
//   widen                widens a chunk of a panel into a buffer, which all tiles can then share;
//   MAX_TILES_UNWIDENED  the number of tiles up to which `add` on the stored weights is faster than calling `widen`.
#pragma once

#include <algorithm>

#include "amx.h"

constexpr int PANEL_VECTORS = WIDTH / 4;
constexpr int PANEL = PANEL_VECTORS * WIDTH;  // The number of outputs in a panel.
constexpr int PANEL_ROWS = 6;                 // The number of rows whose sums fit in the vector registers.
constexpr int AMX_ROWS = 2 * amx::SIDE;       // The number of rows whose sums fit in the AMX registers.

template <int ROWS>
using Sums = Floats[ROWS][PANEL_VECTORS];

// The scales and offsets of one panel of quantised weights. Each applies to a group of consecutive inputs.
struct GroupFactors {
  const float* scales;   // [groups][PANEL], or null.
  const float* offsets;  // [groups][PANEL], or null.
  int words;             // The number of words of weights in each group.
};

// The inputs and weights of one tile's product.
struct Operands {
  const Word* inputs;
  int64_t row_words;    // The number of words from one row of inputs to the next.
  const Word* weights;  // [words][PANEL]
  int words;
  const char* ahead;  // The next address to prefetch, within weights that will be needed later.
  int ahead_stride;   // The number of bytes to prefetch for each word of weights.
  // Only quantised weights need these two: their panel's factors, and the offset of `weights` within that panel.
  GroupFactors factors;
  int first_word;

  // Moves on to the next word of weights, and prefetches a little from `ahead`.
  void advance() {
    prefetch_to_l2(ahead);
    constexpr bool READS_SEVERAL_LINES = PANEL * sizeof(Word) > CACHE_LINE;  // With AVX2, one line keeps pace.
    if (READS_SEVERAL_LINES && ahead_stride > CACHE_LINE) {
      prefetch_to_l2(ahead + CACHE_LINE);
      if (ahead_stride > 3 * CACHE_LINE) {  // A lone tile has to fetch as much as it reads.
        prefetch_to_l2(ahead + 2 * CACHE_LINE);
        prefetch_to_l2(ahead + 3 * CACHE_LINE);
      }
    }
    ahead += ahead_stride;
    weights += PANEL;
  }
};

// Multiplies one word of each input row by that word's weights for all of the panel's outputs, and adds to the sums.
template <class T, int ROWS>
inline void add_outer_product(Sums<ROWS>& sums, const Word* inputs, int64_t row_words, const Words* weights) {
  UNROLLED(row, ROWS) {
    const Words input = inputs[row * row_words] + Words{};
    UNROLLED(v, PANEL_VECTORS) sums[row][v] = dot<T>(sums[row][v], weights[v], input);
  }
}

// The arithmetic for inputs and weights of the same floating-point type.
template <class T>
struct Alike {
  static constexpr int MAX_ROWS = ON_AMX<T> ? AMX_ROWS : PANEL_ROWS;
  static constexpr int WIDENS_BY = 1;
  static constexpr int input_words(int weight_words) { return weight_words; }

  template <int ROWS>
  static void add(Sums<ROWS>& sums, Operands operands) {
    constexpr int LINE_WORDS = CACHE_LINE / 4;
    constexpr int WORDS_AHEAD = 4;  // Weights are prefetched into L1 this many iterations before their use.
#pragma GCC unroll 2
    for (int k = 0; k < operands.words; k++, operands.advance()) {
      UNROLLED(line, PANEL / LINE_WORDS) __builtin_prefetch(operands.weights + WORDS_AHEAD * PANEL + LINE_WORDS * line);
      Words weights[PANEL_VECTORS];
      UNROLLED(v, PANEL_VECTORS) weights[v] = load<Words>(operands.weights + v * WIDTH);
      add_outer_product<T>(sums, operands.inputs + k, operands.row_words, weights);
    }
  }
};

// The AMX version of Alike<BFloat16>::add, for up to ROW_SQUARES * SIDE rows. A square is one SIDE by SIDE register.
// The inputs are [words / SIDE][AMX_ROWS][SIDE], padded with zeros, and the sums are [rows][PANEL].
template <int ROW_SQUARES>
inline void add_on_amx(float* sums, Operands operands, bool is_first) {
  constexpr int COLUMN_SQUARES = 4 / ROW_SQUARES;  // Four registers are available for sums.
  constexpr int SIDE = amx::SIDE;
  const int whole_words = operands.words / SIDE * SIDE;
  // `fetch_ahead` runs ROW_SQUARES times for every SIDE words of weights, once in each pass over the columns.
  const int ahead_bytes = operands.ahead_stride * SIDE / ROW_SQUARES;
  const auto fetch_ahead = [&] {
    for (int offset = 0; offset < ahead_bytes; offset += CACHE_LINE) {
      prefetch_to_l2(operands.ahead + offset);
    }
    operands.ahead += ahead_bytes;
  };
  const auto add = [&](const Word* inputs, const Word* weights, int words) {
    for (int column = 0; column < PANEL; column += COLUMN_SQUARES * SIDE) {
      amx::multiply<ROW_SQUARES, COLUMN_SQUARES, PANEL>({inputs, SIDE, AMX_ROWS * SIDE}, weights + column, words,
                                                        sums + column, is_first, fetch_ahead);
    }
    is_first = false;
  };
  add(operands.inputs, operands.weights, whole_words);
  if (whole_words < operands.words) {  // The last weights are padded to a whole square.
    alignas(CACHE_LINE) Word padded[SIDE * PANEL] = {};
    std::memcpy(padded, operands.weights + whole_words * PANEL, (operands.words - whole_words) * PANEL * 4);
    add(operands.inputs + whole_words * AMX_ROWS, padded, SIDE);
  }
}

// The arithmetic for fp32 inputs and bfloat16 weights. Keeping such weights in bfloat16 saves memory, and widening them
// to fp32 is exact.
struct Widening {
  static constexpr int MAX_ROWS = PANEL_ROWS;
  static constexpr int WIDENS_BY = 2;
  static constexpr int MAX_TILES_UNWIDENED = WIDTH / 2 - 1;
  static constexpr int input_words(int weight_words) { return WIDENS_BY * weight_words; }

  // Returns the first or the second bfloat16 value of each word, as the bits of a float.
  static Words widened(const Word* weights, int part) {
    return part ? load<Words>(weights) & 0xffff0000 : load<Words>(weights) << 16;
  }

  // With few rows, each weight is widened in a register as it is used.
  template <int ROWS>
  static void add(Sums<ROWS>& sums, Operands operands) {
    for (int k = 0; k < operands.words; k++, operands.advance()) {
      UNROLLED(part, WIDENS_BY) {
        Words weights[PANEL_VECTORS];
        UNROLLED(v, PANEL_VECTORS) weights[v] = widened(operands.weights + v * WIDTH, part);
        add_outer_product<float>(sums, operands.inputs + WIDENS_BY * k + part, operands.row_words, weights);
      }
    }
  }

  // With many rows, a chunk is widened once and then multiplied by Alike<float>. That does the same additions in the
  // same order as `add` above, so the results are identical.
  static void widen(const Word* weights, int /* first_word */, int words, const GroupFactors&, Word* target) {
    for (int k = 0; k < words; k++) {
      UNROLLED(part, WIDENS_BY) {
        UNROLLED(v, PANEL_VECTORS) {
          store(target + (WIDENS_BY * k + part) * PANEL + v * WIDTH, widened(weights + k * PANEL + v * WIDTH, part));
        }
      }
    }
  }
};

constexpr int GROUP = 128;  // The number of 8-bit inputs that share a scale, as in dynamic_int8.py.
constexpr int GROUP_WORDS = GROUP / 4;

// One group of a row's inputs, quantised to 8 bits by quantise.h.
struct InputGroup {
  Narrow values[GROUP];
  float scale;
  // dot_bytes needs unsigned weights, so 128 is added to each. This is -128 * sum(values), which cancels that out.
  int32_t offset;
};

// The arithmetic for inputs in InputGroups and 8-bit weights. A group's sum is an exact integer, so it is the same on
// every processor.
struct Integers {
  // The number of words in an InputGroup. Word STRIDE - 2 is its scale, and word STRIDE - 1 is its offset.
  static constexpr int STRIDE = sizeof(InputGroup) / 4;
  static constexpr int MAX_ROWS = sizeof(Narrow) == 1 ? PANEL_ROWS : 4;  // Narrow is one byte only with VNNI.
  static constexpr int WIDENS_BY = 1;
  static constexpr int input_words(int weight_words) { return (weight_words + GROUP_WORDS - 1) / GROUP_WORDS * STRIDE; }

  // The integer sums fill the registers, so the floating-point sums stay in memory.
  template <int ROWS>
  static void add(Floats (*sums)[PANEL_VECTORS], Operands operands, bool is_first) {
    while (operands.words > 0) {
      Ints group_sums[ROWS][PANEL_VECTORS];
      UNROLLED(row, ROWS) {
        UNROLLED(v, PANEL_VECTORS) {  // Each sum starts from its group's offset.
          group_sums[row][v] = (Ints)(operands.inputs[row * operands.row_words + STRIDE - 1] + Words{});
        }
      }
      const int group_words = std::min(operands.words, GROUP_WORDS);
      for (int k = 0; k < group_words; k++, operands.advance()) {
        Words weights[PANEL_VECTORS];
        UNROLLED(v, PANEL_VECTORS) weights[v] = load<Words>(operands.weights + v * WIDTH);
        UNROLLED(row, ROWS) {
          UNROLLED(v, PANEL_VECTORS) {
            // A word of weights multiplies four inputs, which take up sizeof(Narrow) words.
            const Word* inputs = operands.inputs + row * operands.row_words + k * sizeof(Narrow);
            group_sums[row][v] = dot_bytes(group_sums[row][v], weights[v], inputs);
          }
        }
      }
      const auto scale_and_add_to = [&](auto earlier_sum) {
        UNROLLED(row, ROWS) {
          const Floats scale = (Floats)(operands.inputs[row * operands.row_words + STRIDE - 2] + Words{});
          UNROLLED(v, PANEL_VECTORS) {
            sums[row][v] = fused(__builtin_convertvector(group_sums[row][v], Floats), scale, earlier_sum(row, v));
          }
        }
      };
      if (is_first) {
        scale_and_add_to([](int, int) { return Floats{}; });
      } else {
        scale_and_add_to([&](int row, int v) { return sums[row][v]; });
      }
      operands.words -= GROUP_WORDS;
      operands.inputs += STRIDE;
      is_first = false;
    }
  }
};
