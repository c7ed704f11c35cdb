// Turns rows of activations into groups of 8-bit integers. dynamic_int8.py defines it, and this gives the same bits.
#pragma once

#include "product.h"

constexpr int MIXING_STAGES = WIDTH == 16 ? 2 : 3;  // Between vectors, for blocks of 64.

typedef Narrow NarrowInts __attribute__((vector_size(WIDTH * sizeof(Narrow))));

template <int... LANE>
inline Floats in_stored_order(Floats values, std::integer_sequence<int, LANE...>) {
  return sizeof(Narrow) == 1 ? values : shuffle<(LANE / 4 * 4 + LANE % 2 * 2 + LANE % 4 / 2)...>(values, values);
}

// Lanes that are DISTANCE apart become their sum and their difference.
template <int DISTANCE, int... LANE>
inline Floats butterflies(Floats values, std::integer_sequence<int, LANE...> lanes) {
  values = shuffle<(LANE ^ DISTANCE)...>(values, values) + values * Floats{(LANE & DISTANCE ? -1.0f : 1.0f)...};
  if constexpr (2 * DISTANCE < WIDTH) return butterflies<2 * DISTANCE>(values, lanes);
  return values;
}

template <class T>
inline void quantise_group(const T* inputs, const float* balance, int count, Group& group) {
  constexpr int VECTORS = GROUP / WIDTH;
  Floats values[VECTORS];
  UNROLLED(v, VECTORS) {
    const int at = v * WIDTH, left = count - at;
    values[v] = left > 0 ? butterflies<1>(load_some(inputs + at, left) * load_some(balance + at, left), LANES) : Floats{};
  }
  UNROLLED(stage, MIXING_STAGES) UNROLLED(v, VECTORS) {
    if (const int distance = 1 << stage; !(v & distance)) {
      const Floats first = values[v], second = values[v + distance];
      values[v] = first + second, values[v + distance] = first - second;
    }
  }
  Ints peaks = (Ints)splat(1e-30f);  // Compared as integers, so that NaN wins and reaches the output.
  UNROLLED(v, VECTORS) {
    const Ints size = (Ints)values[v] & 0x7fffffff;
    peaks = size > peaks ? size : peaks;
  }
  int32_t peak = 0;
  UNROLLED(lane, WIDTH) peak = std::max(peak, peaks[lane]);
  group.scale = load<float>(&peak) * (1.0f / 127);
  const float factor = 1 / group.scale;
  Words totals = {};
  UNROLLED(v, VECTORS) {
    const Ints rounded = nearest(in_stored_order(values[v], LANES) * factor);
    totals += (Words)rounded;
    store(group.values + v * WIDTH, __builtin_convertvector(rounded, NarrowInts));
  }
  uint32_t total = 0;
  UNROLLED(lane, WIDTH) total += totals[lane];
  group.offset = -128 * total;
}

template <class T>
void multiply_int8(const T* inputs, const Matrix& matrix, T* output, int rows, int threads) {
  const int depth = matrix.depth;
  const int64_t num_groups = (depth + GROUP - 1) / GROUP;
  Group* groups = scratch<Group, 6>(rows * num_groups);
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++)
    for (int at = 0; at < depth; at += GROUP)
      quantise_group(inputs + row * depth + at, matrix.balance + at, depth - at, groups[row * num_groups + at / GROUP]);
  Product<Integers, T>{reinterpret_cast<const Word*>(groups), matrix, output, rows}.run(threads);
}
