// Matrix products on weights that are packed into panels. panels.py packs them, and tiles.h has the inner loops.
//
// Terms used in this file:
//   word   32 bits, holding one float, two bfloat16 values or several quantised weights;
//   panel  the weights of PANEL adjacent outputs, stored as [words][PANEL];
//   chunk  a range of a panel's words;
//   tile   a few rows of input, whose sums fit in registers;
//   block  a group of adjacent tiles.
//
// A chunk stays in the L2 cache while all tiles of a block are multiplied by it, and the next chunk is prefetched at
// the same time. So a decode step, which reads each weight only once, overlaps its arithmetic with its memory reads.
#pragma once

#include <atomic>
#include <vector>

#include "codes.h"
#include "rowwise.h"

constexpr int BLOCK_BYTES = 384 << 10;  // The target size of a block's inputs.
constexpr int HELPED_THREADS = 3;       // The number of other threads that a thread helps once its own work is done.
// With up to FEW_TILES tiles, weights are not reused enough to be worth a round trip through the L2 cache. So they are
// taken in chunks of SMALL_CHUNK_BYTES, which stay in L1.
constexpr int FEW_TILES = 8;
constexpr int SMALL_CHUNK_BYTES = 16 << 10;

// How a matrix's weights are stored, as in panels.py. ALIKE means in the same type as the inputs.
enum Stored { ALIKE, BFLOAT16, INT4, INT8, FP8, DYNAMIC_INT8, FP4 };

// A packed matrix, as in panels.py.
// A gated matrix has `width` rows of gate projection followed by `width` rows of up projection, and its output is
// activation(gate) * up. The first half of each panel's columns are gates, and the second half are their up rows.
struct Matrix {
  Word* panels;                // [panels][words][PANEL]
  const float* scales;         // [panels][PANEL], or null.
  const float* bias;           // [panels][PANEL], or null.
  const float* group_scales;   // [panels][groups][PANEL], or null.
  const float* group_offsets;  // [panels][groups][PANEL], or null.
  const float* balance;        // [depth]: a factor for each input, used only by DYNAMIC_INT8.
  int words;                   // The number of words of weights in a row.
  int width;                   // The number of outputs, after any gate.
  int gate;                    // A value of the enum Gate. It is 0 if the matrix is not gated.
  int stored;                  // A value of the enum Stored.
  int depth;                   // The number of inputs.
  int group_words;             // The number of words that share a scale.
  int ends_with_gelu;          // Whether the exact GELU is applied to the outputs.

  GroupFactors factors_of(int64_t panel) const {
    const int num_groups = (words + group_words - 1) / group_words;
    const int64_t first = panel * num_groups * PANEL;
    return {group_scales ? group_scales + first : nullptr, group_offsets ? group_offsets + first : nullptr,
            group_words};
  }
  int panel_outputs() const { return gate ? PANEL / 2 : PANEL; }
  int num_panels() const { return (width + panel_outputs() - 1) / panel_outputs(); }
};

// Copies weights [rows][words] into the matrix's panels, and pads the last panel with zeros.
inline void pack(const Word* rows, const Matrix& matrix, int threads) {
  constexpr int WORDS_AT_ONCE = 64;  // Copy in slices that are small enough to stay in the L1 cache.
  const int outputs = matrix.panel_outputs();
  const int words = matrix.words;
#pragma omp parallel for num_threads(threads)
  for (int64_t panel = 0; panel < matrix.num_panels(); panel++) {
    for (int first = 0; first < words; first += WORDS_AT_ONCE) {
      for (int column = 0; column < PANEL; column++) {
        const int64_t output = panel * outputs + column % outputs;
        // In a gated matrix, the second half of the columns come from the up projection, `width` rows further on.
        const int64_t row = output + column / outputs * matrix.width;
        for (int k = first; k < std::min(first + WORDS_AT_ONCE, words); k++) {
          matrix.panels[(panel * words + k) * PANEL + column] = output < matrix.width ? rows[row * words + k] : 0;
        }
      }
    }
  }
}

// Each use of scratch memory has its own buffer, so that none overwrites another.
enum ScratchUse {
  EXPERT_RESULTS,
  EXPERT_INPUTS,
  EXPERT_ACTIVATIONS,
  AMX_INPUTS,
  ATTENTION_QUERIES,
  ATTENTION_OUTPUTS,
  QUANTISED_INPUTS,
};

// Returns a thread-local buffer for `count` values. It is kept between calls, since touching fresh pages is slow.
template <class T, int USE>
T* scratch(int64_t count) {
  static thread_local std::vector<Words> vectors;
  vectors.resize(std::max<size_t>(vectors.size(), count * sizeof(T) / sizeof(Words) + 1));
  return reinterpret_cast<T*>(vectors.data());
}

// Returns a copy of the inputs [rows][words] in the layout that add_on_amx takes:
// [tiles][words / SIDE][AMX_ROWS][SIDE], padded with zeros.
inline const Word* in_squares(const Word* inputs, int rows, int64_t words, int threads) {
  const int64_t padded_words = round_up(words, amx::SIDE);
  Word* squares = scratch<Word, AMX_INPUTS>(round_up(rows, AMX_ROWS) * padded_words);
#pragma omp parallel for num_threads(threads) if (rows > AMX_ROWS)
  for (int row = 0; row < round_up(rows, amx::SIDE); row++) {
    Word* target = squares + row / AMX_ROWS * AMX_ROWS * padded_words + row % AMX_ROWS * amx::SIDE;
    const float* source = reinterpret_cast<const float*>(inputs) + row * words;
    for (int k = 0; k < words; k += WIDTH) {
      store(target + k * AMX_ROWS, row < rows ? load_some(source + k, words - k) : Floats{});
    }
  }
  return squares;
}

// Multiplies one tile by one chunk. It sets `totals` [ROWS] for a panel's first chunk, and adds to them for the others.
template <class Arithmetic, int ROWS>
__attribute__((noinline)) void multiply_tile(const Operands& operands, Floats (*totals)[PANEL_VECTORS], bool is_first) {
  if constexpr (std::is_same_v<Arithmetic, Integers>) {
    Integers::add<ROWS>(totals, operands, is_first);
  } else {
    Sums<ROWS> sums;
    UNROLLED(row, ROWS) {
      UNROLLED(v, PANEL_VECTORS) sums[row][v] = is_first ? Floats{} : totals[row][v];
    }
    Arithmetic::add(sums, operands);
    UNROLLED(row, ROWS) {
      UNROLLED(v, PANEL_VECTORS) totals[row][v] = sums[row][v];
    }
  }
}

// One product of input rows with a matrix, with an output of type T. `Arithmetic` is a struct from tiles.h or codes.h,
// which has the inner loop for the weights' storage format. To "widen" weights is to convert them to the inputs' type.
template <class Arithmetic, class T>
struct Product {
  static constexpr int ROWS = Arithmetic::MAX_ROWS;
  static constexpr int WIDENS_BY = Arithmetic::WIDENS_BY;
  static constexpr bool MAY_WIDEN = WIDENS_BY > 1;
  static constexpr bool USES_AMX = ROWS == AMX_ROWS;
  static constexpr int MIN_BLOCK_TILES = USES_AMX ? 8 : 24;
  static constexpr int MAX_BLOCK_TILES = USES_AMX ? 16 : 64;
  // These are chunk sizes in words. AMX consumes weights faster than the L2 cache delivers them, so its chunk fits L1.
  static constexpr int VECTOR_CHUNK = MAY_WIDEN ? 576 : 768;
  static constexpr int AMX_CHUNK = 128;
  static constexpr int CHUNK = (USES_AMX ? AMX_CHUNK : VECTOR_CHUNK) / WIDENS_BY;
  static constexpr int SMALL_CHUNK = SMALL_CHUNK_BYTES / (4 * PANEL * WIDENS_BY);

  const Word* inputs;  // [rows, words of input]
  const Matrix& matrix;
  T* output;  // [rows, width]
  int rows;

  // Computes the product on `threads` threads.
  //
  // A job multiplies one tile by one panel. Jobs are ordered by block, then panel, then tile, and each thread owns an
  // equal range of them. A thread claims its jobs in batches, where a batch is all tiles of one block for one panel.
  // When it has finished, it claims batches from the next few threads, since a core that is shared with other programs
  // falls behind.
  void run(int threads) {
    if constexpr (USES_AMX) inputs = in_squares(inputs, rows, Arithmetic::input_words(matrix.words), threads);
    const int num_tiles = (rows + ROWS - 1) / ROWS;
    const int num_panels = matrix.num_panels();
    const int tile_bytes = Arithmetic::input_words(matrix.words) * 4 * ROWS;
    const int max_block_tiles = std::clamp(BLOCK_BYTES / tile_bytes, MIN_BLOCK_TILES, MAX_BLOCK_TILES);
    const int num_blocks = (num_tiles + max_block_tiles - 1) / max_block_tiles;
    if (num_blocks == 0) return;
    const int block_tiles = (num_tiles + num_blocks - 1) / num_blocks;
    const int64_t num_jobs = int64_t(num_blocks) * num_panels * block_tiles;
    // Each thread's counter has its own cache line, to avoid false sharing.
    struct alignas(CACHE_LINE) Cursor {
      std::atomic<int> batches_taken{0};
    };
    std::vector<Cursor> cursors(threads);
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int thread = 0; thread < threads; thread++) {
      const amx::Registers<USES_AMX> registers;
      for (int turn = 0; turn < std::min(threads, 1 + HELPED_THREADS); turn++) {
        const int owner = (thread + turn) % threads;
        const int64_t first_job = num_jobs * owner / threads;
        const int64_t end_job = num_jobs * (owner + 1) / threads;
        while (true) {
          const int64_t batch = first_job / block_tiles + cursors[owner].batches_taken++;
          const int64_t batch_start = batch * block_tiles;
          if (batch_start >= end_job) break;
          // A batch at either end of the owner's range may be shared with a neighbour, so clip it to the range.
          const int64_t block_start = batch / num_panels * block_tiles;
          const int first_tile = block_start + std::max(first_job - batch_start, int64_t(0));
          const int end_tile =
              std::min<int64_t>(block_start + std::min<int64_t>(end_job - batch_start, block_tiles), num_tiles);
          if (first_tile < end_tile) multiply_panel(batch % num_panels, first_tile, end_tile - first_tile);
        }
      }
    }
  }

  // Computes one panel's outputs for some adjacent tiles, a chunk at a time.
  void multiply_panel(int panel, int first_tile, int num_tiles) const {
    Floats totals[MAX_BLOCK_TILES * ROWS][PANEL_VECTORS];
    alignas(CACHE_LINE) Word widened[MAY_WIDEN ? WIDENS_BY * CHUNK * PANEL : 1];
    bool widens = false;
    if constexpr (MAY_WIDEN) {
      constexpr bool ALWAYS_WIDENS = Arithmetic::MAX_TILES_UNWIDENED == 0;  // Then the other loop is not compiled.
      widens = ALWAYS_WIDENS || num_tiles > Arithmetic::MAX_TILES_UNWIDENED;
    }
    const int chunk_words = !USES_AMX && num_tiles <= FEW_TILES ? SMALL_CHUNK : CHUNK;
    // Without AMX, the rows are spread evenly over the tiles, and the first `num_larger` tiles get one extra row. A
    // very small tile would have too few independent sums to hide the latency of the multiply-adds.
    const int all_tiles = (rows + ROWS - 1) / ROWS;
    const int base_rows = USES_AMX ? ROWS : rows / all_tiles;
    const int num_larger = USES_AMX ? 0 : rows % all_tiles;
    const int64_t row_words = round_up(Arithmetic::input_words(matrix.words), USES_AMX ? amx::SIDE : 1);
    const GroupFactors factors = matrix.factors_of(panel);

    for (int words_done = 0; words_done < matrix.words; words_done += chunk_words) {
      const int words = std::min(chunk_words, matrix.words - words_done);
      const int words_left = matrix.words - words_done - words;
      const Word* chunk = matrix.panels + (int64_t(panel) * matrix.words + words_done) * PANEL;
      // Each tile prefetches an equal part of the next chunk, which may be the first chunk of the next panel.
      const int next_chunk_bytes = std::min(chunk_words, words_left ? words_left : matrix.words) * PANEL * 4;
      const int loop_words = widens ? WIDENS_BY * words : words;
      if constexpr (MAY_WIDEN) {
        if (widens) Arithmetic::widen(chunk, words_done, words, factors, widened);
      }
      for (int tile = 0; tile < num_tiles; tile++) {
        const int tile_number = first_tile + tile;
        const int first_row = tile_number * base_rows + std::min(tile_number, num_larger);
        const int num_rows = std::min(base_rows + (tile_number < num_larger), rows - first_row);
        // With AMX, a tile's rows are interleaved (see in_squares), so an offset along a row is multiplied by ROWS.
        // The + 1 in ahead_stride makes up for the division rounding down.
        const Operands operands = {
            /* inputs */ inputs + first_row * row_words + Arithmetic::input_words(words_done) * (USES_AMX ? ROWS : 1),
            /* row_words */ row_words,
            /* weights */ widens ? widened : chunk,
            /* words */ loop_words,
            /* ahead */ reinterpret_cast<const char*>(chunk + words * PANEL) + next_chunk_bytes / num_tiles * tile,
            /* ahead_stride */ next_chunk_bytes / num_tiles / loop_words + 1,
            /* factors */ factors,
            /* first_word */ words_done,
        };
        // During the last chunk, the output is prefetched for writing.
        for (int64_t row = first_row; words_left == 0 && row < first_row + num_rows; row++) {
          const T* row_output = output + row * matrix.width + panel * matrix.panel_outputs();
          for (int column = 0; column < matrix.panel_outputs(); column += CACHE_LINE / sizeof(T)) {
            __builtin_prefetch(row_output + column, 1);
          }
        }
        if constexpr (USES_AMX) {
          float* sums = reinterpret_cast<float*>(totals + tile * ROWS);
          const auto add = num_rows > amx::SIDE ? add_on_amx<2> : add_on_amx<1>;
          add(sums, operands, words_done == 0);
        } else {
          with_constant<ROWS>(num_rows, [&](auto tile_rows) {
            if (widens) {
              multiply_tile<Alike<T>, tile_rows.value>(operands, totals + tile * ROWS, words_done == 0);
            } else {
              multiply_tile<Arithmetic, tile_rows.value>(operands, totals + tile * ROWS, words_done == 0);
            }
          });
        }
        if (words_left == 0) {
          for (int i = 0; i < num_rows; i++) {
            finish(totals[tile * ROWS + i], first_row + i, panel);
          }
        }
      }
    }
  }

  // Applies the scales, the bias and the activation to one row's totals for one panel, and writes them to the output.
  void finish(const Floats* totals, int64_t row, int panel) const {
    Floats sums[PANEL_VECTORS];
    UNROLLED(v, PANEL_VECTORS) {
      sums[v] = totals[v];
      if (matrix.scales) sums[v] *= load<Floats>(matrix.scales + panel * PANEL + v * WIDTH);
      if (matrix.bias) sums[v] += load<Floats>(matrix.bias + panel * PANEL + v * WIDTH);
    }
    if (matrix.gate) {
      UNROLLED(v, PANEL_VECTORS / 2) sums[v] = gated<T>(sums[v], sums[v + PANEL_VECTORS / 2], matrix.gate);
    }
    if (matrix.ends_with_gelu) {
      UNROLLED(v, PANEL_VECTORS) sums[v] = exact_gelu<T>(sums[v]);
    }
    const int first_output = panel * matrix.panel_outputs();
    const int num_outputs = std::min(matrix.panel_outputs(), matrix.width - first_output);
    UNROLLED(v, PANEL_VECTORS) {
      if (v * WIDTH < num_outputs) {
        store_some(output + row * matrix.width + first_output + v * WIDTH, sums[v], num_outputs - v * WIDTH);
      }
    }
  }
};
