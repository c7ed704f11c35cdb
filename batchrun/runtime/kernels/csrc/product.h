// Matrix products on weights that are packed into panels. panels.py packs them, and tiles.h has the inner loops.
//
// The rows of input are cut into tiles, and tiles are grouped into blocks. A panel is cut along its words into chunks.
// A chunk stays in the second-level cache while a block of rows passes over it, and the next is fetched meanwhile. So a
// decode step, which reads each weight once, does its arithmetic while it waits for memory.
#pragma once

#include <atomic>
#include <vector>

#include "codes.h"
#include "rowwise.h"

constexpr int BLOCK_BYTES = 384 << 10;  // The size of the inputs that a block aims for.
constexpr int HELPED_THREADS = 3;       // A thread that is done takes over work from so many neighbours.
// So few tiles would not repay a trip to the second-level cache, so their weights are widened in smaller chunks.
constexpr int FEW_TILES = 3;
constexpr int SMALL_CHUNK_BYTES = 16 << 10;

// How a matrix's weights are stored, as in panels.py.
enum Stored { ALIKE, BFLOAT16, INT4, INT8, FP8, DYNAMIC_INT8 };

// A packed matrix, as in panels.py.
// If it is gated, its first `width` rows are gates and the rest are what they scale. A panel holds half of each.
struct Matrix {
  Word* panels;                // [panels][words][PANEL]
  const float* scales;         // [panels][PANEL], or null.
  const float* bias;           // The same.
  const float* group_scales;   // [panels][groups][PANEL], or null.
  const float* group_offsets;  // The same.
  const float* balance;        // [depth], for DYNAMIC_INT8.
  int words;                   // The number of words of weights in a row.
  int width;                   // The number of outputs, after any gate.
  int gate;                    // A Gate.
  int stored;                  // A Stored.
  int depth;                   // The number of inputs.
  int group_words;             // The number of words that share a scale.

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
  constexpr int WORDS_AT_ONCE = 64;  // What they read and write stays in the first-level cache.
  const int outputs = matrix.panel_outputs();
  const int words = matrix.words;
#pragma omp parallel for num_threads(threads)
  for (int64_t panel = 0; panel < matrix.num_panels(); panel++) {
    for (int first = 0; first < words; first += WORDS_AT_ONCE) {
      for (int column = 0; column < PANEL; column++) {
        const int64_t output = panel * outputs + column % outputs;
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

// Returns the calling thread's room for `count` values. It is kept between calls, since fresh pages are slow.
template <class T, int USE>
T* scratch(int64_t count) {
  static thread_local std::vector<Words> vectors;
  vectors.resize(std::max<size_t>(vectors.size(), count * sizeof(T) / sizeof(Words) + 1));
  return reinterpret_cast<T*>(vectors.data());
}

// Returns a copy of the inputs [rows][words] in squares, one tile after another, as add_on_amx takes them.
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

// One product of some rows with a matrix, in one of the arithmetics of tiles.h. The output is of type T.
template <class Arithmetic, class T>
struct Product {
  static constexpr int ROWS = Arithmetic::MAX_ROWS;
  static constexpr int WIDENS_BY = Arithmetic::WIDENS_BY;
  static constexpr bool MAY_WIDEN = WIDENS_BY > 1;
  static constexpr bool USES_AMX = ROWS == AMX_ROWS;
  static constexpr int MIN_BLOCK_TILES = USES_AMX ? 8 : 24;
  static constexpr int MAX_BLOCK_TILES = USES_AMX ? 16 : 64;
  // These are the words in a chunk. The matrix units outrun the second-level cache, so their chunk fits the first.
  static constexpr int VECTOR_CHUNK = MAY_WIDEN ? 576 : 768;
  static constexpr int AMX_CHUNK = 128;
  static constexpr int CHUNK = (USES_AMX ? AMX_CHUNK : VECTOR_CHUNK) / WIDENS_BY;
  static constexpr int SMALL_CHUNK = SMALL_CHUNK_BYTES / (4 * PANEL * WIDENS_BY);

  const Word* inputs;  // [rows, words of input]
  const Matrix& matrix;
  T* output;  // [rows, width]
  int rows;

  // A job is one tile against one panel, and a piece is a block of tiles against one panel. Each thread owns an equal
  // stretch of the jobs, in the order: block, panel, tile. It takes them a piece at a time. One that is done helps its
  // neighbours, since cores that are shared with other programs do not keep pace.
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
    struct alignas(CACHE_LINE) Cursor {
      std::atomic<int> pieces_taken{0};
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
          const int64_t piece = first_job / block_tiles + cursors[owner].pieces_taken++;
          const int64_t piece_start = piece * block_tiles;
          if (piece_start >= end_job) break;
          // The first and the last piece of a stretch may belong in part to a neighbour.
          const int64_t block_start = piece / num_panels * block_tiles;
          const int first_tile = block_start + std::max(first_job - piece_start, int64_t(0));
          const int end_tile =
              std::min<int64_t>(block_start + std::min<int64_t>(end_job - piece_start, block_tiles), num_tiles);
          if (first_tile < end_tile) multiply_panel(piece % num_panels, first_tile, end_tile - first_tile);
        }
      }
    }
  }

  // Computes one panel's outputs for some adjacent tiles, a chunk at a time.
  void multiply_panel(int panel, int first_tile, int num_tiles) const {
    Floats totals[MAX_BLOCK_TILES * ROWS][PANEL_VECTORS];
    alignas(CACHE_LINE) Word widened[MAY_WIDEN ? WIDENS_BY * CHUNK * PANEL : 1];
    bool widens = false;
    if constexpr (MAY_WIDEN) widens = num_tiles > Arithmetic::MAX_TILES_UNWIDENED;
    const int chunk_words = widens && !USES_AMX && num_tiles <= FEW_TILES ? SMALL_CHUNK : CHUNK;
    // On the vector units, tiles differ by one row at most, since a thin one would wait on its own sums.
    // The first `num_thick` tiles have the extra row.
    const int all_tiles = (rows + ROWS - 1) / ROWS;
    const int thin_rows = USES_AMX ? ROWS : rows / all_tiles;
    const int num_thick = USES_AMX ? 0 : rows % all_tiles;
    const int64_t row_words = round_up(Arithmetic::input_words(matrix.words), USES_AMX ? amx::SIDE : 1);

    for (int words_done = 0; words_done < matrix.words; words_done += chunk_words) {
      const int words = std::min(chunk_words, matrix.words - words_done);
      const int words_left = matrix.words - words_done - words;
      const Word* chunk = matrix.panels + (int64_t(panel) * matrix.words + words_done) * PANEL;
      // After a panel's last chunk comes the next panel's first. Each tile prefetches an equal part of it.
      const int next_chunk_bytes = std::min(chunk_words, words_left ? words_left : matrix.words) * PANEL * 4;
      const int turns = widens ? WIDENS_BY * words : words;
      if constexpr (MAY_WIDEN) {
        if (widens) Arithmetic::widen(chunk, words_done, words, matrix.factors_of(panel), widened);
      }
      for (int tile = 0; tile < num_tiles; tile++) {
        const int tile_number = first_tile + tile;
        const int first_row = tile_number * thin_rows + std::min(tile_number, num_thick);
        const int num_rows = std::min(thin_rows + (tile_number < num_thick), rows - first_row);
        const Operands operands = {
            /* inputs */ inputs + first_row * row_words + Arithmetic::input_words(words_done) * (USES_AMX ? ROWS : 1),
            /* row_words */ row_words,
            /* weights */ widens ? widened : chunk,
            /* words */ turns,
            /* ahead */ reinterpret_cast<const char*>(chunk + words * PANEL) + next_chunk_bytes / num_tiles * tile,
            /* ahead_stride */ next_chunk_bytes / num_tiles / turns + 1,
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

  // Applies the scales, the bias and the gate to one row's totals for one panel, and writes them to the output.
  void finish(const Floats* totals, int64_t row, int panel) const {
    Floats sums[PANEL_VECTORS];
    UNROLLED(v, PANEL_VECTORS) {
      sums[v] = totals[v];
      if (matrix.scales) sums[v] *= load<Floats>(matrix.scales + panel * PANEL + v * WIDTH);
      if (matrix.bias) sums[v] += load<Floats>(matrix.bias + panel * PANEL + v * WIDTH);
    }
    if (matrix.gate) {
      UNROLLED(v, PANEL_VECTORS / 2) sums[v] = activated<T>(sums[v], matrix.gate) * sums[v + PANEL_VECTORS / 2];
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
