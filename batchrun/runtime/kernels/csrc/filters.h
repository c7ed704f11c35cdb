// Sampling's filters, a row at a time while it is in the cache. filters.py says what they mean.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

struct Filters {
  float temperature, min_p, top_k, top_p;
};

// The largest weight for which `is_enough` holds of the measure of the weights that reach it, or 0. Floats that are
// not negative are ordered as their bits are, so this bisects on those. `weights` is padded with zeros.
template <bool COUNTS, class IsEnough>
float cutoff(const float* weights, int count, IsEnough is_enough) {
  uint32_t bits = 0;
  for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
    const Floats least = (Floats)(Words{} + (bits | bit));
    Floats measure = {};
    for (int i = 0; i < count; i += WIDTH) {
      const Floats part = load<Floats>(weights + i);
      measure += part >= least ? (COUNTS ? splat(1) : part) : Floats{};
    }
    if (is_enough(sum_of(measure))) bits |= bit;
  }
  return load<float>(&bits);
}

// Zeroes the weights below `least`, and returns the sum of the rest.
inline float keep_from(float* weights, int size, float least) {
  Floats total = {};
  for (int i = 0; i < size; i += WIDTH) {
    const Floats part = load_some(weights + i, size - i), kept = part < least ? Floats{} : part;
    store_some(weights + i, kept, size - i);
    total += kept;
  }
  return sum_of(total);
}

// Copies the weights that reach `least`, and pads them.
inline int gather_from(const float* weights, int size, float least, float* found) {
  int count = 0;
  for (int i = 0; i < size; i++) found[count] = weights[i], count += weights[i] >= least;
  store(found + count, Floats{});
  return count;
}

inline void keep_top_p(float* weights, int size, float total, float top_p, float* found) {
  // The tokens below this bound hold too little, all together, to reach into the top p.
  const float allowed = top_p * total;
  const int count = gather_from(weights, size, 0.5f * (total - allowed) / size, found);
  const float least = cutoff<false>(found, count, [&](float mass) { return mass > allowed; });
  keep_from(weights, size, least);
  double before = 0;
  int tied = 0;
  for (int i = 0; i < count; i++) before += found[i] > least ? found[i] : 0, tied += found[i] == least;
  const double kept = least > 0 ? std::max(std::floor((allowed - before) / least) + 1, 1.0) : tied;
  for (int i = size - 1; i >= 0 && tied > kept; i--)
    if (weights[i] == least) weights[i] = 0, tied--;
}

inline void sampling_weights(const float* logits, const Filters* filters, float* output, int rows, int size, int threads) {
#pragma omp parallel num_threads(threads) if (rows > 1)
  {
    std::vector<float> found(size + WIDTH);
#pragma omp for schedule(dynamic)
    for (int64_t row = 0; row < rows; row++) {
      const float* source = logits + row * size;
      float* weights = output + row * size;
      const Filters& own = filters[row];
      Floats peaks = splat(source[0]);
      for (int i = 0; i + WIDTH <= size; i += WIDTH) peaks = larger(peaks, load<Floats>(source + i));
      float peak = largest_of(peaks);
      for (int i = size / WIDTH * WIDTH; i < size; i++) peak = std::max(peak, source[i]);
      const float scale = LOG2_E / std::max(own.temperature, 1e-6f);
      for (int i = 0; i < size; i += WIDTH)
        store_some(weights + i, exp2((load_some(source + i, size - i) - peak) * scale), size - i);

      float least = own.min_p;
      if (own.top_k > 0 && own.top_k < size) {
        int count = gather_from(weights, size, std::max(least, 1e-5f), found.data());
        if (count < own.top_k) count = gather_from(weights, size, least, found.data());
        least = std::max(least, cutoff<true>(found.data(), count, [&](float n) { return n >= own.top_k; }));
      }
      const float total = keep_from(weights, size, least);
      if (own.top_p < 1) keep_top_p(weights, size, total, own.top_p, found.data());
    }
  }
}
