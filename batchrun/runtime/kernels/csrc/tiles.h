// The inner loops of a matrix product: a tile of a few input rows against one panel of weights, with sums in registers.
//
// A panel is [words of input][PANEL outputs]. A word holds one float, two bfloat16 values or several codes.
//
// Each way to store weights has an "arithmetic" struct, here or in codes.h, from which product.h reads:
//   MAX_ROWS       the most rows in a tile;
//   input_words    how many words of an input row meet so many words of weights;
//   add            the loop that adds a tile's products to its sums;
//   WIDENS_BY      how many words one word of weights becomes when it is widened to the inputs' type.
// If WIDENS_BY is over 1, `widen` does that for a chunk of a panel, which pays beyond MAX_TILES_UNWIDENED tiles.
#pragma once

#include <algorithm>

#include "amx.h"

constexpr int PANEL_VECTORS = WIDTH / 4;
constexpr int PANEL = PANEL_VECTORS * WIDTH;  // The number of outputs in a panel.
constexpr int PANEL_ROWS = 6;                 // The sums of so many rows fit in the vector registers.
constexpr int AMX_ROWS = 2 * amx::SIDE;       // The sums of so many rows fit in the matrix units.

template <int ROWS>
using Sums = Floats[ROWS][PANEL_VECTORS];

// What one tile multiplies.
struct Operands {
  const Word* inputs;
  int64_t row_words;    // From one row of inputs to the next.
  const Word* weights;  // [words][PANEL]
  int words;
  const char* ahead;  // Weights that are needed later. Each turn of the loop fetches a little of them.
  int ahead_stride;   // The bytes that a turn fetches.

  // Moves on to the next word of weights.
  void advance() {
    prefetch_to_l2(ahead);
    if (ahead_stride > CACHE_LINE) prefetch_to_l2(ahead + CACHE_LINE);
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

// The arithmetic of inputs and weights that have one floating-point type.
template <class T>
struct Alike {
  static constexpr int MAX_ROWS = ON_AMX<T> ? AMX_ROWS : PANEL_ROWS;
  static constexpr int WIDENS_BY = 1;
  static constexpr int input_words(int weight_words) { return weight_words; }

  template <int ROWS>
  static void add(Sums<ROWS>& sums, Operands operands) {
    constexpr int LINE_WORDS = CACHE_LINE / 4;
    constexpr int TURNS_AHEAD = 4;  // Weights are brought into the first-level cache so long before their use.
#pragma GCC unroll 2
    for (int k = 0; k < operands.words; k++, operands.advance()) {
      UNROLLED(line, PANEL / LINE_WORDS) __builtin_prefetch(operands.weights + TURNS_AHEAD * PANEL + LINE_WORDS * line);
      Words weights[PANEL_VECTORS];
      UNROLLED(v, PANEL_VECTORS) weights[v] = load<Words>(operands.weights + v * WIDTH);
      add_outer_product<T>(sums, operands.inputs + k, operands.row_words, weights);
    }
  }
};

// Does the work of Alike<BFloat16> on the matrix units, for ROW_SQUARES squares of rows.
// The inputs are [words / SIDE][AMX_ROWS][SIDE], padded with zeros, and the sums are [rows][PANEL].
template <int ROW_SQUARES>
inline void add_on_amx(float* sums, Operands operands, bool is_first) {
  constexpr int COLUMN_SQUARES = 4 / ROW_SQUARES;
  constexpr int SIDE = amx::SIDE;
  const int whole_words = operands.words / SIDE * SIDE;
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

// The factors of one panel of quantised weights.
struct GroupFactors {
  const float* scales;   // [groups][PANEL], or null.
  const float* offsets;  // The same.
  int words;             // The number of words of weights in each group.
};

// The arithmetic of inputs in fp32, and weights that are stored in bfloat16. Widening is exact, and saves memory.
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

  // With many rows, a chunk is widened once. They then take Alike<float>, which does the same sums in the same order.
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

constexpr int GROUP = 128;  // As in dynamic_int8.py.
constexpr int GROUP_WORDS = GROUP / 4;

// One group of a row's inputs, quantised to 8 bits by quantise.h.
struct InputGroup {
  Narrow values[GROUP];
  float scale;
  int32_t offset;  // The instruction wants one side unsigned, so weights are stored plus 128. This takes that off.
};

// The arithmetic of inputs in InputGroups, and weights of 8 bits. A group's sum is an exact integer, so it is the same
// on every processor.
struct Integers {
  static constexpr int STRIDE = sizeof(InputGroup) / 4;  // In words. The last two are the scale and the offset.
  static constexpr int MAX_ROWS = sizeof(Narrow) == 1 ? PANEL_ROWS : 4;
  static constexpr int WIDENS_BY = 1;
  static constexpr int input_words(int weight_words) { return (weight_words + GROUP_WORDS - 1) / GROUP_WORDS * STRIDE; }

  // The registers are needed for the integers, so the floating-point sums stay in memory.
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
