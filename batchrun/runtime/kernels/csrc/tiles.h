// The inner loops of a matrix product: a few rows of inputs against one panel of weights, with the sums in registers.
//
// A panel is [words of input][PANEL outputs]. A word holds one float, two bfloat16 values or several codes.
#pragma once

#include <algorithm>

#include "amx.h"

constexpr int PANEL_VECTORS = WIDTH / 4, PANEL = PANEL_VECTORS * WIDTH, PANEL_ROWS = 6, AMX_ROWS = 2 * amx::SIDE;

template <int ROWS>
using Sums = Floats[ROWS][PANEL_VECTORS];

// What one tile multiplies. `ahead` is weights that are needed later: each turn of the loop fetches a little of them.
struct Operands {
  const Word* inputs;
  int64_t row_words;
  const Word* weights;
  int words;
  const char* ahead;
  int ahead_stride;

  void advance() {
    __builtin_prefetch(ahead, 0, 2);
    if (ahead_stride > 64) __builtin_prefetch(ahead + 64, 0, 2);
    ahead += ahead_stride, weights += PANEL;
  }
};

template <class T, int ROWS>
inline void add_outer_product(Sums<ROWS>& sums, const Word* inputs, int64_t row_words, const Words* column) {
  UNROLLED(i, ROWS) {
    const Words word = inputs[i * row_words] + Words{};
    UNROLLED(v, PANEL_VECTORS) sums[i][v] = dot<T>(sums[i][v], column[v], word);
  }
}

// Inputs and weights of one floating-point type.
template <class T>
struct Alike {
  static constexpr int MOST_ROWS = ON_AMX<T> ? AMX_ROWS : PANEL_ROWS, WIDENS_BY = 1;
  static constexpr int input_words(int weight_words) { return weight_words; }

  template <int ROWS>
  static void add(Sums<ROWS>& sums, Operands in) {
#pragma GCC unroll 2
    for (int k = 0; k < in.words; k++, in.advance()) {
      UNROLLED(line, PANEL / 16) __builtin_prefetch(in.weights + 4 * PANEL + 16 * line);
      Words column[PANEL_VECTORS];
      UNROLLED(v, PANEL_VECTORS) column[v] = load<Words>(in.weights + v * WIDTH);
      add_outer_product<T>(sums, in.inputs + k, in.row_words, column);
    }
  }
};

// Alike<BFloat16> on the matrix units. The inputs are [words / SIDE][AMX_ROWS][SIDE], padded with zeros.
template <int SQUARES>  // Of rows.
inline void add_on_amx(float* sums, Operands in, bool is_first) {
  constexpr int COLUMNS = 4 / SQUARES, SIDE = amx::SIDE;
  const int depth = in.words / SIDE * SIDE, ahead_bytes = in.ahead_stride * SIDE / SQUARES;
  const auto fetch = [&] {
    for (int at = 0; at < ahead_bytes; at += 64) __builtin_prefetch(in.ahead + at, 0, 2);
    in.ahead += ahead_bytes;
  };
  const auto add = [&](const Word* inputs, const Word* weights, int words) {
    for (int at = 0; at < PANEL; at += COLUMNS * SIDE)
      amx::multiply<SQUARES, COLUMNS, PANEL>({inputs, SIDE, AMX_ROWS * SIDE}, weights + at, words, sums + at, is_first, fetch);
    is_first = false;
  };
  add(in.inputs, in.weights, depth);
  if (depth < in.words) {
    alignas(64) Word padded[SIDE * PANEL] = {};
    std::memcpy(padded, in.weights + depth * PANEL, (in.words - depth) * PANEL * 4);
    add(in.inputs + depth * AMX_ROWS, padded, SIDE);
  }
}

// Of one panel of quantised weights, each [groups][PANEL] or null.
struct Groups {
  const float *scales, *offsets;
  int words;  // In each.
};

// Inputs in fp32, and weights that are stored in bfloat16. Widening is exact, and less memory is read.
struct Widening {
  static constexpr int MOST_ROWS = PANEL_ROWS, WIDENS_BY = 2, MOST_TILES_UNWIDENED = WIDTH / 2 - 1;
  static constexpr int input_words(int weight_words) { return WIDENS_BY * weight_words; }

  static Words widened(const Word* weights, int part) {
    return part ? load<Words>(weights) & 0xffff0000 : load<Words>(weights) << 16;
  }

  template <int ROWS>
  static void add(Sums<ROWS>& sums, Operands in) {
    for (int k = 0; k < in.words; k++, in.advance()) {
      UNROLLED(part, WIDENS_BY) {
        Words column[PANEL_VECTORS];
        UNROLLED(v, PANEL_VECTORS) column[v] = widened(in.weights + v * WIDTH, part);
        add_outer_product<float>(sums, in.inputs + WIDENS_BY * k + part, in.row_words, column);
      }
    }
  }

  // For many rows, which then take Alike<float> and the same sums in the same order.
  static void widen(const Word* weights, int, int words, const Groups&, Word* target) {
    for (int k = 0; k < words; k++)
      UNROLLED(part, WIDENS_BY) UNROLLED(v, PANEL_VECTORS)
        store(target + (WIDENS_BY * k + part) * PANEL + v * WIDTH, widened(weights + k * PANEL + v * WIDTH, part));
  }
};

constexpr int GROUP = 128, GROUP_WORDS = GROUP / 4;  // As in dynamic_int8.py.

struct Group {  // Of one row's quantised inputs.
  Narrow values[GROUP];
  float scale;
  int32_t offset;  // The instruction wants one side unsigned, so weights are stored plus 128. This takes that off.
};

// Inputs in groups, and weights of 8 bits. A group's sum is an exact integer, the same on every processor.
struct Integers {
  static constexpr int STRIDE = sizeof(Group) / 4;
  static constexpr int MOST_ROWS = sizeof(Narrow) == 1 ? PANEL_ROWS : 4, WIDENS_BY = 1;
  static constexpr int input_words(int weight_words) { return (weight_words + GROUP_WORDS - 1) / GROUP_WORDS * STRIDE; }

  // The registers are for the integers, so these sums stay in memory.
  template <int ROWS>
  static void add(Floats (*sums)[PANEL_VECTORS], Operands in, bool is_first) {
    for (; in.words > 0; in.words -= GROUP_WORDS, in.inputs += STRIDE, is_first = false) {
      Ints exact[ROWS][PANEL_VECTORS];
      UNROLLED(i, ROWS) UNROLLED(v, PANEL_VECTORS) exact[i][v] = (Ints)(in.inputs[i * in.row_words + STRIDE - 1] + Words{});
      for (int k = 0, end = std::min(in.words, GROUP_WORDS); k < end; k++, in.advance()) {
        Words column[PANEL_VECTORS];
        UNROLLED(v, PANEL_VECTORS) column[v] = load<Words>(in.weights + v * WIDTH);
        UNROLLED(i, ROWS) UNROLLED(v, PANEL_VECTORS)
          exact[i][v] = dot_bytes(exact[i][v], column[v], in.inputs + i * in.row_words + k * sizeof(Narrow));
      }
      const auto keep = [&](auto earlier) {
        UNROLLED(i, ROWS) {
          const Floats scale = (Floats)(in.inputs[i * in.row_words + STRIDE - 2] + Words{});
          UNROLLED(v, PANEL_VECTORS) sums[i][v] = fused(__builtin_convertvector(exact[i][v], Floats), scale, earlier(i, v));
        }
      };
      if (is_first) keep([](int, int) { return Floats{}; });
      else keep([&](int i, int v) { return sums[i][v]; });
    }
  }
};
