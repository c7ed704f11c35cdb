// Turns rows of activations into groups of 8-bit integers, and multiplies those by 8-bit weights.
// dynamic_int8.py defines the recipe, and this gives the same bits.
#pragma once

#include "product.h"

// The Hadamard transform of a block of 64 values has six stages. So many of them combine whole vectors, and the others
// combine lanes of one vector.
constexpr int STAGES_BETWEEN_VECTORS = WIDTH == 16 ? 2 : 3;

typedef Narrow NarrowInts __attribute__((vector_size(WIDTH * sizeof(Narrow))));

// Returns the values in the order that dot_bytes wants: as they are for bytes, and else as 0, 2, 1, 3 in each four.
template <int... LANE>
inline Floats in_stored_order(Floats values, std::integer_sequence<int, LANE...>) {
  return sizeof(Narrow) == 1 ? values : shuffle<(LANE / 4 * 4 + LANE % 2 * 2 + LANE % 4 / 2)...>(values, values);
}

// Runs the stages within a vector, from DISTANCE on. In each, lanes that are so far apart become their sum and their
// difference.
template <int DISTANCE, int... LANE>
inline Floats butterflies(Floats values, std::integer_sequence<int, LANE...> lanes) {
  const Floats partners = shuffle<(LANE ^ DISTANCE)...>(values, values);
  const Floats signs = {(LANE & DISTANCE ? -1.0f : 1.0f)...};
  values = partners + values * signs;
  if constexpr (2 * DISTANCE < WIDTH) return butterflies<2 * DISTANCE>(values, lanes);
  return values;
}

// Balances, transforms and rounds the next GROUP inputs of a row. If only `count` are left, zeros follow them.
template <class T>
inline void quantise_group(const T* inputs, const float* balance, int count, InputGroup& group) {
  constexpr int VECTORS = GROUP / WIDTH;
  Floats values[VECTORS];
  UNROLLED(v, VECTORS) {
    const int first = v * WIDTH;
    const int remaining = count - first;
    values[v] =
        remaining > 0
            ? butterflies<1>(load_some(inputs + first, remaining) * load_some(balance + first, remaining), LANES)
            : Floats{};
  }
  UNROLLED(stage, STAGES_BETWEEN_VECTORS) {
    UNROLLED(v, VECTORS) {
      const int distance = 1 << stage;
      if (!(v & distance)) {
        const Floats first = values[v];
        const Floats second = values[v + distance];
        values[v] = first + second;
        values[v + distance] = first - second;
      }
    }
  }

  // Magnitudes are compared as integers, so that NaN wins and reaches the output.
  Ints peaks = (Ints)splat(1e-30f);
  UNROLLED(v, VECTORS) {
    const Ints magnitudes = (Ints)values[v] & 0x7fffffff;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  }
  int32_t peak_bits = 0;
  UNROLLED(lane, WIDTH) peak_bits = std::max(peak_bits, peaks[lane]);
  group.scale = load<float>(&peak_bits) * (1.0f / 127);

  const float inverse_scale = 1 / group.scale;
  Words totals = {};
  UNROLLED(v, VECTORS) {
    const Ints rounded = nearest(in_stored_order(values[v], LANES) * inverse_scale);
    totals += (Words)rounded;
    store(group.values + v * WIDTH, __builtin_convertvector(rounded, NarrowInts));
  }
  uint32_t total = 0;
  UNROLLED(lane, WIDTH) total += totals[lane];
  group.offset = -128 * total;
}

// Multiplies inputs [rows, depth] by a matrix that is stored as DYNAMIC_INT8, into output [rows, width].
template <class T>
void multiply_int8(const T* inputs, const Matrix& matrix, T* output, int rows, int threads) {
  const int depth = matrix.depth;
  const int64_t num_groups = (depth + GROUP - 1) / GROUP;
  InputGroup* groups = scratch<InputGroup, QUANTISED_INPUTS>(rows * num_groups);
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    for (int first = 0; first < depth; first += GROUP) {
      InputGroup& group = groups[row * num_groups + first / GROUP];
      quantise_group(inputs + row * depth + first, matrix.balance + first, depth - first, group);
    }
  }
  Product<Integers, T>{reinterpret_cast<const Word*>(groups), matrix, output, rows}.run(threads);
}
