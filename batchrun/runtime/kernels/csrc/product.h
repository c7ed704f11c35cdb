// Matrix products on weights that are packed into panels.
//
// A chunk of a panel stays in the second-level cache while a block of rows passes over it, and the next is fetched
// meanwhile. So a decode step, which reads each weight once, does its arithmetic while it waits for memory.
#pragma once

#include <atomic>
#include <vector>

#include "codes.h"
#include "rowwise.h"

constexpr int BLOCK_BYTES = 384 << 10;  // Of inputs.
constexpr int HELPED_THREADS = 3;
// So few tiles would not repay a trip to the second-level cache, so their weights are widened in smaller chunks.
constexpr int FEW_TILES = 3, SMALL_CHUNK_BYTES = 16 << 10;

enum Stored { ALIKE, BFLOAT16, INT4, INT8, FP8, DYNAMIC_INT8 };  // As in panels.py.

// If a matrix is gated, its first `width` rows are gates and the rest what they scale. A panel holds half of each.
struct Matrix {  // As in panels.py.
  Word* panels;
  const float *scales, *bias;  // Packed like one word of input, or null.
  const float *group_scales, *group_offsets;  // Packed like a word for each group, or null.
  const float* balance;
  int words, width, gate, stored, depth, group_words;

  Groups groups_of(int64_t panel) const {
    const int64_t at = panel * ((words + group_words - 1) / group_words) * PANEL;
    return {group_scales ? group_scales + at : nullptr, group_offsets ? group_offsets + at : nullptr, group_words};
  }
  int panel_outputs() const { return gate ? PANEL / 2 : PANEL; }
  int num_panels() const { return (width + panel_outputs() - 1) / panel_outputs(); }
};

inline void pack(const Word* rows, const Matrix& matrix, int threads) {
  const int outputs = matrix.panel_outputs(), words = matrix.words;
#pragma omp parallel for num_threads(threads)
  for (int64_t panel = 0; panel < matrix.num_panels(); panel++) {
    for (int first = 0; first < words; first += 64) {
      for (int column = 0; column < PANEL; column++) {
        const int64_t output = panel * outputs + column % outputs, row = output + column / outputs * matrix.width;
        for (int k = first; k < std::min(first + 64, words); k++)
          matrix.panels[(panel * words + k) * PANEL + column] = output < matrix.width ? rows[row * words + k] : 0;
      }
    }
  }
}

// Kept between calls, since fresh pages are slow. Each thread has its own of each USE.
template <class T, int USE>
T* scratch(int64_t count) {
  static thread_local std::vector<Words> vectors;
  vectors.resize(std::max<size_t>(vectors.size(), count * sizeof(T) / sizeof(Words) + 1));
  return reinterpret_cast<T*>(vectors.data());
}

// Rows of inputs, a tile after another, as add_on_amx takes them.
inline const Word* in_squares(const Word* inputs, int rows, int64_t words, int threads) {
  const int64_t padded = amx::whole(words);
  Word* squares = scratch<Word, 3>(amx::whole(rows, AMX_ROWS) * padded);
#pragma omp parallel for num_threads(threads) if (rows > AMX_ROWS)
  for (int row = 0; row < amx::whole(rows); row++) {
    Word* target = squares + row / AMX_ROWS * AMX_ROWS * padded + row % AMX_ROWS * amx::SIDE;
    const float* source = reinterpret_cast<const float*>(inputs) + row * words;
    for (int k = 0; k < words; k += WIDTH) store(target + k * AMX_ROWS, row < rows ? load_some(source + k, words - k) : Floats{});
  }
  return squares;
}

template <class Arithmetic, int ROWS>
__attribute__((noinline)) void multiply_tile(const Operands& operands, Floats (*totals)[PANEL_VECTORS], bool is_first) {
  if constexpr (std::is_same_v<Arithmetic, Integers>) {
    Integers::add<ROWS>(totals, operands, is_first);
  } else {
    Sums<ROWS> sums;
    UNROLLED(i, ROWS) UNROLLED(v, PANEL_VECTORS) sums[i][v] = is_first ? Floats{} : totals[i][v];
    Arithmetic::add(sums, operands);
    UNROLLED(i, ROWS) UNROLLED(v, PANEL_VECTORS) totals[i][v] = sums[i][v];
  }
}

template <class Arithmetic, class T>
struct Product {
  static constexpr int ROWS = Arithmetic::MOST_ROWS, WIDENS_BY = Arithmetic::WIDENS_BY;
  static constexpr bool MAY_WIDEN = WIDENS_BY > 1, USES_AMX = ROWS == AMX_ROWS;
  static constexpr int LEAST_BLOCK_TILES = USES_AMX ? 8 : 24, MOST_BLOCK_TILES = USES_AMX ? 16 : 64;
  // In words. The matrix units outrun the second-level cache, so theirs fits the first.
  static constexpr int CHUNK = (USES_AMX ? 128 : MAY_WIDEN ? 576 : 768) / WIDENS_BY;

  const Word* inputs;
  const Matrix& matrix;
  T* output;  // [rows, width]
  int rows;

  // Each thread has an equal stretch of the tiles, in the order: block of rows, panel, tile. One that is done helps
  // its neighbours, since cores that are shared with other jobs do not keep pace.
  void run(int threads) {
    if constexpr (USES_AMX) inputs = in_squares(inputs, rows, Arithmetic::input_words(matrix.words), threads);
    const int num_tiles = (rows + ROWS - 1) / ROWS, num_panels = matrix.num_panels();
    const int tile_bytes = Arithmetic::input_words(matrix.words) * 4 * ROWS;
    const int most_tiles = std::clamp(BLOCK_BYTES / tile_bytes, LEAST_BLOCK_TILES, MOST_BLOCK_TILES);
    const int num_blocks = (num_tiles + most_tiles - 1) / most_tiles;
    if (num_blocks == 0) return;
    const int block_tiles = (num_tiles + num_blocks - 1) / num_blocks;
    const int64_t count = int64_t(num_blocks) * num_panels * block_tiles;
    struct alignas(64) Cursor {
      std::atomic<int> taken{0};
    };
    std::vector<Cursor> cursors(threads);
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int thread = 0; thread < threads; thread++) {
      const amx::Registers<USES_AMX> registers;
      for (int turn = 0; turn < std::min(threads, 1 + HELPED_THREADS); turn++) {
        const int owner = (thread + turn) % threads;
        const int64_t begin = count * owner / threads, end = count * (owner + 1) / threads;
        for (int64_t piece; (piece = begin / block_tiles + cursors[owner].taken++) * block_tiles < end;) {
          const int64_t start = piece * block_tiles, block_start = piece / num_panels * block_tiles;
          const int first = block_start + std::max(begin - start, int64_t(0));
          const int last = std::min<int64_t>(block_start + std::min<int64_t>(end - start, block_tiles), num_tiles);
          if (first < last) multiply_panel(piece % num_panels, first, last - first);
        }
      }
    }
  }

  void multiply_panel(int panel, int first_tile, int num_tiles) const {
    Floats totals[MOST_BLOCK_TILES * ROWS][PANEL_VECTORS];
    alignas(64) Word widened[MAY_WIDEN ? WIDENS_BY * CHUNK * PANEL : 1];
    bool widens = false;
    if constexpr (MAY_WIDEN) widens = num_tiles > Arithmetic::MOST_TILES_UNWIDENED;
    const int most = widens && !USES_AMX && num_tiles <= FEW_TILES ? SMALL_CHUNK_BYTES / (4 * PANEL * WIDENS_BY) : CHUNK;
    // In vectors, tiles differ by one row at most, since a thin one would wait on its own sums.
    const int all_tiles = (rows + ROWS - 1) / ROWS;
    const int thin = USES_AMX ? ROWS : rows / all_tiles, num_thick = USES_AMX ? 0 : rows % all_tiles;
    const int64_t row_words = amx::whole(Arithmetic::input_words(matrix.words), USES_AMX ? amx::SIDE : 1);
    for (int done = 0; done < matrix.words; done += most) {
      const int words = std::min(most, matrix.words - done), left = matrix.words - done - words;
      const Word* chunk = matrix.panels + (int64_t(panel) * matrix.words + done) * PANEL;
      const int next_bytes = std::min(most, left ? left : matrix.words) * PANEL * 4;
      const int turns = widens ? WIDENS_BY * words : words;
      if constexpr (MAY_WIDEN)
        if (widens) Arithmetic::widen(chunk, done, words, matrix.groups_of(panel), widened);
      for (int tile = 0; tile < num_tiles; tile++) {
        const int number = first_tile + tile;
        const int first_row = number * thin + std::min(number, num_thick);
        const int num_rows = std::min(thin + (number < num_thick), rows - first_row);
        const Operands operands = {
            inputs + first_row * row_words + Arithmetic::input_words(done) * (USES_AMX ? ROWS : 1),
            row_words,
            widens ? widened : chunk,
            turns,
            reinterpret_cast<const char*>(chunk + words * PANEL) + next_bytes / num_tiles * tile,  // Its share.
            next_bytes / num_tiles / turns + 1};
        for (int64_t row = first_row; left == 0 && row < first_row + num_rows; row++) {
          const T* place = output + row * matrix.width + panel * matrix.panel_outputs();
          for (int at = 0; at < matrix.panel_outputs(); at += 64 / sizeof(T)) __builtin_prefetch(place + at, 1);
        }
        if constexpr (USES_AMX) {
          float* sums = reinterpret_cast<float*>(totals + tile * ROWS);
          (num_rows > amx::SIDE ? add_on_amx<2> : add_on_amx<1>)(sums, operands, done == 0);
        } else {
          with_constant<ROWS>(num_rows, [&](auto count) {
            if (widens) multiply_tile<Alike<T>, count.value>(operands, totals + tile * ROWS, done == 0);
            else multiply_tile<Arithmetic, count.value>(operands, totals + tile * ROWS, done == 0);
          });
        }
        if (left == 0)
          for (int i = 0; i < num_rows; i++) finish(totals[tile * ROWS + i], first_row + i, panel);
      }
    }
  }

  void finish(const Floats* totals, int64_t row, int panel) const {
    Floats sums[PANEL_VECTORS];
    UNROLLED(v, PANEL_VECTORS) {
      sums[v] = totals[v];
      if (matrix.scales) sums[v] *= load<Floats>(matrix.scales + panel * PANEL + v * WIDTH);
      if (matrix.bias) sums[v] += load<Floats>(matrix.bias + panel * PANEL + v * WIDTH);
    }
    if (matrix.gate) UNROLLED(v, PANEL_VECTORS / 2) sums[v] = activated<T>(sums[v], matrix.gate) * sums[v + PANEL_VECTORS / 2];
    const int first = panel * matrix.panel_outputs(), count = std::min(matrix.panel_outputs(), matrix.width - first);
    UNROLLED(v, PANEL_VECTORS)
      if (v * WIDTH < count) store_some(output + row * matrix.width + first + v * WIDTH, sums[v], count - v * WIDTH);
  }
};
