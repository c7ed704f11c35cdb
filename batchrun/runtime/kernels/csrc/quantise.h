// Turns rows of activations into groups of 8-bit integers, and multiplies those by 8-bit weights.
// dynamic_int8.py explains the method and has the reference version. The quantised inputs match it bit for bit.
#pragma once

#include "product.h"

// The Hadamard transform of a block of 64 values has six stages. The first log2(WIDTH) stages combine lanes within one
// vector. This is the number of remaining stages, which combine whole vectors.
constexpr int STAGES_BETWEEN_VECTORS = WIDTH == 16 ? 2 : 3;

typedef Narrow NarrowInts __attribute__((vector_size(WIDTH * sizeof(Narrow))));

// Returns the values in the order that dot_bytes expects. If Narrow is one byte, the order is unchanged. Otherwise each
// run of four values is reordered to 0, 2, 1, 3.
template <int... LANE>
inline Floats in_stored_order(Floats values, std::integer_sequence<int, LANE...>) {
  return sizeof(Narrow) == 1 ? values : shuffle<(LANE / 4 * 4 + LANE % 2 * 2 + LANE % 4 / 2)...>(values, values);
}

// Runs the Hadamard stages within one vector, for distances DISTANCE, 2 * DISTANCE, ... WIDTH / 2. Each stage replaces
// every pair of lanes at that distance by their sum and their difference.
template <int DISTANCE, int... LANE>
inline Floats butterflies(Floats values, std::integer_sequence<int, LANE...> lanes) {
  const Floats partners = shuffle<(LANE ^ DISTANCE)...>(values, values);
  const Floats signs = {(LANE & DISTANCE ? -1.0f : 1.0f)...};
  values = partners + values * signs;
  if constexpr (2 * DISTANCE < WIDTH) return butterflies<2 * DISTANCE>(values, lanes);
  return values;
}

// Quantises the next GROUP inputs of a row: multiplies them by `balance`, applies the Hadamard transform, and rounds to
// 8 bits. `count` is the number of inputs left in the row. If it is less than GROUP, the group is padded with zeros.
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

  // Find the largest magnitude. Comparing the bits as integers makes NaN the largest, so that it reaches the output.
  Ints peaks = (Ints)splat(1e-30f);  // This lower bound avoids dividing by zero when all values are zero.
  UNROLLED(v, VECTORS) {
    const Ints magnitudes = (Ints)values[v] & 0x7fffffff;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  }
  int32_t peak_bits = 0;
  UNROLLED(lane, WIDTH) peak_bits = std::max(peak_bits, peaks[lane]);
  // Multiply by reciprocals here and below, as dynamic_int8.py does. Dividing could round differently.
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
  group.offset = -128 * total;  // Weights are stored with 128 added, and this cancels that in the dot product.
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
