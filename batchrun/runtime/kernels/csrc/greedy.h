// Picks each row's best token, among those that its constraint allows. greedy.py has the reference version.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

// Returns whether a comparison was true in some lane.
inline bool any_set(Ints comparison) { return any_above(comparison != 0 ? splat(1) : Floats{}, 0); }

// Returns the logits from `first` on, with -infinity past `size`, and for each token whose bit in `allowed` is not set.
template <class T>
inline Floats allowed_logits(const T* logits, const uint32_t* allowed, int first, int size) {
  uint32_t bits = allowed ? allowed[first / 32] >> first % 32 : ~0u;
  if (size - first < WIDTH) bits &= (1u << (size - first)) - 1;
  const Words bit_of_lane = (1 + Words{}) << (Words)lane_numbers(LANES);
  return (bits & bit_of_lane) != 0 ? load_some(logits + first, size - first) : splat(-INFINITY);
}

// Returns the largest allowed logit, or NaN if one of those is NaN. `allowed` may be null, which allows every token.
template <class T>
float largest_logit(const T* logits, const uint32_t* allowed, int size) {
  Floats peaks = splat(-INFINITY);
  Ints is_nan = {};
  for (int first = 0; first < size; first += WIDTH) {
    const Floats part = allowed_logits(logits, allowed, first, size);
    peaks = larger(part, peaks);
    is_nan |= part != part;
  }
  return any_set(is_nan) ? NAN : largest_of(peaks);
}

// Returns the first allowed token whose logit is `largest`, or 0 if that is NaN or -infinity.
template <class T>
int first_token_with(float largest, const T* logits, const uint32_t* allowed, int size) {
  for (int first = 0; first < size; first += WIDTH) {
    const Floats part = allowed_logits(logits, allowed, first, size);
    if (!any_set(part == largest)) continue;
    for (int lane = 0; lane < WIDTH; lane++) {
      if (part[lane] == largest) return first + lane;
    }
  }
  return 0;
}

// For each row of logits [rows, size], writes the largest of all its logits, and its best allowed token.
// `masks` is [any, mask_words], with a bit for each token. A row's index in it is mask_of_row[row], or -1 for none.
template <class T>
void best_tokens(const T* logits, const uint32_t* masks, const int64_t* mask_of_row, float* largest, int64_t* tokens,
                 int rows, int size, int mask_words, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
  for (int64_t row = 0; row < rows; row++) {
    const T* row_logits = logits + row * size;
    const uint32_t* allowed = mask_of_row[row] < 0 ? nullptr : masks + mask_of_row[row] * mask_words;
    largest[row] = largest_logit<T>(row_logits, nullptr, size);
    const float best = allowed ? largest_logit(row_logits, allowed, size) : largest[row];
    tokens[row] = first_token_with(best, row_logits, allowed, size);
  }
}
