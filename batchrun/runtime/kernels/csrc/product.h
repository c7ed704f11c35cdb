// Matrix products on weights that native.py has packed into panels of PANEL outputs: [panels][words of input][PANEL].
//
// A panel stays in the second-level cache while a block of rows passes over it, and the next one is fetched meanwhile.
// So a decode step, which reads each weight once, does its arithmetic while it waits for memory.
#pragma once

#include <algorithm>

#include "simd.h"

constexpr int PANEL_VECTORS = 4, PANEL = PANEL_VECTORS * WIDTH, PANEL_ROWS = 6;
constexpr int BLOCK_BYTES = 384 << 10;  // Of inputs.

template <class T>
struct Product {
  const T* inputs;  // [rows, depth]
  const Word* panels;
  const float* bias;  // Padded to whole panels, or null.
  T* output;          // [rows, width]
  int rows, depth, width;
};

template <class T, int ROWS>
void multiply_tile(const Product<T>& in, int first_row, int panel, const char* ahead, int ahead_stride) {
  const int words = in.depth / PER_WORD<T>;
  const Word* inputs = reinterpret_cast<const Word*>(in.inputs) + int64_t(first_row) * words;
  const Word* weights = in.panels + int64_t(panel) * words * PANEL;
  Floats sums[ROWS][PANEL_VECTORS];
  for (int v = 0; v < PANEL_VECTORS; v++)
    for (int i = 0; i < ROWS; i++) sums[i][v] = in.bias ? load<Floats>(in.bias + panel * PANEL + v * WIDTH) : Floats{};
  for (int k = 0; k < words; k++, weights += PANEL, ahead += ahead_stride) {
    __builtin_prefetch(ahead, 0, 2);
    if (ahead_stride > 64) __builtin_prefetch(ahead + 64, 0, 2);
    Words column[PANEL_VECTORS];
#pragma GCC unroll 8
    for (int v = 0; v < PANEL_VECTORS; v++) column[v] = load<Words>(weights + v * WIDTH);
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++) {
      const Words word = inputs[i * words + k] + Words{};
#pragma GCC unroll 8
      for (int v = 0; v < PANEL_VECTORS; v++) sums[i][v] = dot<T>(sums[i][v], column[v], word);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < ROWS; i++) {
#pragma GCC unroll 8
    for (int v = 0; v < PANEL_VECTORS; v++) {
      const int column = panel * PANEL + v * WIDTH;
      if (column < in.width) store_some(in.output + int64_t(first_row + i) * in.width + column, sums[i][v], in.width - column);
    }
  }
}

template <class T>
void multiply_panels(const Product<T>& in, int threads) {
  const int num_panels = (in.width + PANEL - 1) / PANEL;
  const int64_t panel_bytes = int64_t(in.depth) * sizeof(T) * PANEL;
  const int num_tiles = (in.rows + PANEL_ROWS - 1) / PANEL_ROWS;
  const int most_tiles = std::max(BLOCK_BYTES / int(in.depth * sizeof(T) * PANEL_ROWS), 16);
  const int num_blocks = (num_tiles + most_tiles - 1) / most_tiles, block_tiles = (num_tiles + num_blocks - 1) / num_blocks;
  // Each thread takes an equal stretch of the tiles, in the order: block of rows, panel, tile.
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; thread++) {
    const int64_t count = int64_t(num_blocks) * num_panels * block_tiles;
    for (int64_t at = count * thread / threads; at < count * (thread + 1) / threads; at++) {
      const int tile = at % block_tiles, panel = at / block_tiles % num_panels, block = at / block_tiles / num_panels;
      const int first_row = (block * block_tiles + tile) * PANEL_ROWS;
      if (first_row >= in.rows) continue;
      const int stride = (PANEL * 4 + block_tiles - 1) / block_tiles;
      const char* next = reinterpret_cast<const char*>(in.panels) + (panel + 1) % num_panels * panel_bytes;
      const char* ahead = next + panel_bytes * tile / block_tiles;  // Each tile fetches its share.
      with_constant<PANEL_ROWS>(in.rows - first_row,
                                [&](auto rows) { multiply_tile<T, rows.value>(in, first_row, panel, ahead, stride); });
    }
  }
}
