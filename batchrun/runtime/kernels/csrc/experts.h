// A matrix product that dispatches on the weights' storage format, and the mixture-of-experts layer built on it.
#pragma once

#include <numeric>

#include "quantise.h"

// An expert's rows are taken in blocks of at most this many.
constexpr int EXPERT_BLOCK_ROWS = ON_AMX<BFloat16> ? 12 * AMX_ROWS : 40 * PANEL_ROWS;
// The minimum number of blocks per thread at which handing out whole blocks keeps the threads evenly loaded.
constexpr int BLOCKS_PER_THREAD = 4;

// Multiplies inputs [rows, depth] by the matrix, into output [rows, width].
template <class T>
void multiply_matrix(const T* inputs, const Matrix& matrix, T* output, int rows, int threads) {
  const auto multiply_with = [&](auto arithmetic) {
    Product<decltype(arithmetic), T>{reinterpret_cast<const Word*>(inputs), matrix, output, rows}.run(threads);
  };
  switch (matrix.stored) {
    case ALIKE:  // The weights have the same type as the inputs.
      return multiply_with(Alike<T>{});
    case BFLOAT16:  // This occurs only with fp32 inputs. With bfloat16 inputs, such weights are ALIKE.
      if constexpr (PER_WORD<T> == 1) multiply_with(Widening{});
      return;
    case INT4:
      return multiply_with(Coded<Signed<4>, T>{});
    case INT8:
      return multiply_with(Coded<Signed<8>, T>{});
    case FP8:
      return multiply_with(Coded<E4M3, T>{});
    case FP4:
      return multiply_with(Coded<E2M1, T>{});
    case DYNAMIC_INT8:
      return multiply_int8(inputs, matrix, output, rows, threads);
  }
}

// Runs each row of inputs [rows, size] through the experts that it chose, and writes their weighted sum to the output.
//
// `matrices` has two entries per expert: its fused gate and up projection, then its down projection. `chosen` and
// `routing_weights` are [rows, num_chosen], and a "pair" is a flat index into them: one row with one of its experts.
// A row's results are summed in the order of its choices, so the sum does not depend on other rows.
template <class T>
void mix_experts(const T* inputs, const Matrix* matrices, const int64_t* chosen, const float* routing_weights,
                 T* output, int rows, int num_chosen, int num_experts, int threads) {
  const int num_pairs = rows * num_chosen;
  const int64_t size = matrices[0].depth;
  const int64_t inner_size = matrices[0].width;

  // Group the pairs by expert with a counting sort. A pair's "place" is its index in the sorted order.
  // `next_place` first holds the counts, and after the prefix sum it holds each expert's next free place.
  std::vector<int> next_place(num_experts + 1);
  std::vector<int> row_of_place(num_pairs);
  std::vector<int> place_of_pair(num_pairs);
  for (int pair = 0; pair < num_pairs; pair++) {
    next_place[chosen[pair] + 1]++;
  }

  struct Block {
    int expert;
    int first_place;
    int rows;
  };
  std::vector<Block> blocks;
  std::partial_sum(next_place.begin(), next_place.end(), next_place.begin());
  // Split each expert's rows into blocks of nearly equal size.
  for (int expert = 0; expert < num_experts; expert++) {
    const int64_t count = next_place[expert + 1] - next_place[expert];
    const int64_t num_parts = (count + EXPERT_BLOCK_ROWS - 1) / EXPERT_BLOCK_ROWS;
    for (int part = 0; part < num_parts; part++) {
      const int64_t begin = count * part / num_parts;
      const int64_t end = count * (part + 1) / num_parts;
      blocks.push_back({expert, int(next_place[expert] + begin), int(end - begin)});
    }
  }
  // The largest blocks start first, so that the threads finish together.
  std::sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.rows > b.rows; });
  for (int pair = 0; pair < num_pairs; pair++) {
    const int place = next_place[chosen[pair]]++;
    place_of_pair[pair] = place;
    row_of_place[place] = pair / num_chosen;
  }

  T* results = scratch<T, EXPERT_RESULTS>(num_pairs * size);
  const auto run_block = [&](const Block& block, int block_threads) {
    T* gathered = scratch<T, EXPERT_INPUTS>(block.rows * size);
    T* activations = scratch<T, EXPERT_ACTIVATIONS>(block.rows * inner_size);
    for (int i = 0; i < block.rows; i++) {
      std::memcpy(gathered + i * size, inputs + row_of_place[block.first_place + i] * size, size * sizeof(T));
    }
    multiply_matrix(gathered, matrices[2 * block.expert], activations, block.rows, block_threads);
    multiply_matrix(activations, matrices[2 * block.expert + 1], results + block.first_place * size, block.rows,
                    block_threads);
  };
  // With enough blocks, each runs on a single thread, so that threads need not wait for each other. Otherwise the
  // blocks run one after another, each on all threads. Only one of the two loops below does any work.
  const int num_blocks = blocks.size();
  const int num_single_threaded = num_blocks >= BLOCKS_PER_THREAD * threads ? num_blocks : 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (num_single_threaded)
  for (int index = 0; index < num_single_threaded; index++) {
    run_block(blocks[index], 1);
  }
  for (int index = num_single_threaded; index < num_blocks; index++) {
    run_block(blocks[index], threads);
  }

#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    for (int i = 0; i < size; i += WIDTH) {
      Floats sum = {};
      for (int pair = row * num_chosen; pair < (row + 1) * num_chosen; pair++) {
        sum += load_some(results + place_of_pair[pair] * size + i, size - i) * routing_weights[pair];
      }
      store_some(output + row * size + i, sum, size - i);
    }
  }
}
