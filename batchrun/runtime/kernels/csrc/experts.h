// Any stored matrix's product, and a mixture of experts made of them.
#pragma once

#include <numeric>

#include "quantise.h"

constexpr int EXPERT_BLOCK_ROWS = ON_AMX<BFloat16> ? 12 * AMX_ROWS : 40 * PANEL_ROWS;

template <class T>
void multiply_matrix(const T* inputs, const Matrix& matrix, T* output, int rows, int threads) {
  const auto with = [&](auto arithmetic) {
    Product<decltype(arithmetic), T>{reinterpret_cast<const Word*>(inputs), matrix, output, rows}.run(threads);
  };
  switch (matrix.stored) {
    case ALIKE: return with(Alike<T>{});
    case BFLOAT16:
      if constexpr (PER_WORD<T> == 1) with(Widening{});
      return;
    case INT4: return with(Coded<Signed<4>, T>{});
    case INT8: return with(Coded<Signed<8>, T>{});
    case FP8: return with(Coded<E4M3, T>{});
    case DYNAMIC_INT8: return multiply_int8(inputs, matrix, output, rows, threads);
  }
}

// `matrices` has each expert's gated product and then its second. A pair is a row and one of the experts that it chose.
// A row's sum follows the order of its choices, so it depends on no other row.
template <class T>
void mix_experts(const T* inputs, const Matrix* matrices, const int64_t* chosen, const float* shares, T* output, int rows,
                 int num_chosen, int num_experts, int threads) {
  const int num_pairs = rows * num_chosen;
  const int64_t size = matrices[0].depth, inner = matrices[0].width;
  std::vector<int> ends(num_experts + 1), row_at(num_pairs), place_of(num_pairs);
  for (int pair = 0; pair < num_pairs; pair++) ends[chosen[pair] + 1]++;

  struct Block {
    int expert, first, rows;
  };
  std::vector<Block> blocks;
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  for (int expert = 0; expert < num_experts; expert++) {
    const int64_t count = ends[expert + 1] - ends[expert], cuts = (count + EXPERT_BLOCK_ROWS - 1) / EXPERT_BLOCK_ROWS;
    for (int cut = 0; cut < cuts; cut++)
      blocks.push_back({expert, int(ends[expert] + count * cut / cuts), int(count * (cut + 1) / cuts - count * cut / cuts)});
  }
  std::sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.rows > b.rows; });
  for (int pair = 0; pair < num_pairs; pair++) row_at[place_of[pair] = ends[chosen[pair]]++] = pair / num_chosen;

  T* results = scratch<T, 0>(num_pairs * size);
  const auto run = [&](const Block& block, int own_threads) {
    T *gathered = scratch<T, 1>(block.rows * size), *gated = scratch<T, 2>(block.rows * inner);
    for (int i = 0; i < block.rows; i++) std::memcpy(gathered + i * size, inputs + row_at[block.first + i] * size, size * sizeof(T));
    multiply_matrix(gathered, matrices[2 * block.expert], gated, block.rows, own_threads);
    multiply_matrix(gated, matrices[2 * block.expert + 1], results + block.first * size, block.rows, own_threads);
  };
  // Whole blocks for each thread need no waiting, as long as there are enough to share out evenly.
  const int num_blocks = blocks.size(), num_whole = num_blocks >= 4 * threads ? num_blocks : 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (num_whole)
  for (int index = 0; index < num_whole; index++) run(blocks[index], 1);
  for (int index = num_whole; index < num_blocks; index++) run(blocks[index], threads);

#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    for (int i = 0; i < size; i += WIDTH) {
      Floats sum = {};
      for (int pair = row * num_chosen; pair < (row + 1) * num_chosen; pair++)
        sum += load_some(results + place_of[pair] * size + i, size - i) * shares[pair];
      store_some(output + row * size + i, sum, size - i);
    }
  }
}
