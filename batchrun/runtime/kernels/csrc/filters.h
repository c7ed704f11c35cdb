// The sampling filters: temperature, min-p, top-k and top-p. filters.py has the reference version. Each row goes
// through all the filters while it is in the processor's cache.
//
// A token's weight is its probability, scaled so that the largest is 1. Min-p, top-k and top-p each amount to a cutoff:
// the smallest weight that is kept. It is found by binary search over a few candidate weights, so nothing is sorted.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

constexpr float MIN_TEMPERATURE = 1e-6f;
// Top-k first searches only the tokens of at least this weight, since there are usually more than top_k of them.
constexpr float LIKELY_WEIGHT = 1e-5f;

// One row's settings, in the order of filters_of in filters.py.
struct Filters {
  float temperature;
  float min_p;
  float top_k;
  float top_p;
};

// Returns the largest threshold for which `is_enough(measure)` is true, or 0 if there is none. The measure is the count
// of the weights at or above the threshold if BY_COUNT, and otherwise their sum. `weights` is padded with zeros to a
// whole vector.
//
// Floats from 0 to 1 use only their low 30 bits, and sort in the same order as those bits do as integers. So the
// threshold is built one bit at a time, from the highest.
template <bool BY_COUNT, class IsEnough>
float cutoff(const float* weights, int count, IsEnough is_enough) {
  uint32_t cutoff_bits = 0;
  for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
    const Floats threshold = (Floats)(Words{} + (cutoff_bits | bit));
    Floats measure = {};
    for (int i = 0; i < count; i += WIDTH) {
      const Floats part = load<Floats>(weights + i);
      const Floats contribution = BY_COUNT ? splat(1) : part;
      measure += part >= threshold ? contribution : Floats{};
    }
    if (is_enough(sum_of(measure))) cutoff_bits |= bit;
  }
  return load<float>(&cutoff_bits);
}

// Zeroes the weights below `min_weight`, and returns the sum of the rest.
inline float keep_from(float* weights, int size, float min_weight) {
  Floats total = {};
  for (int i = 0; i < size; i += WIDTH) {
    const Floats part = load_some(weights + i, size - i);
    const Floats kept = part < min_weight ? Floats{} : part;
    store_some(weights + i, kept, size - i);
    total += kept;
  }
  return sum_of(total);
}

// Copies the weights of at least `min_weight` to `candidates`, pads them with zeros, and returns their count.
inline int gather_from(const float* weights, int size, float min_weight, float* candidates) {
  int count = 0;
  for (int i = 0; i < size; i++) {
    candidates[count] = weights[i];  // Always write, and advance only to keep the weight. This avoids a branch.
    count += weights[i] >= min_weight;
  }
  store(candidates + count, Floats{});
  return count;
}

// Zeroes the weights outside the top p. `total` is the sum of all weights, and `candidates` is a scratch buffer.
inline void keep_top_p(float* weights, int size, float total, float top_p, float* candidates) {
  const float allowed_mass = top_p * total;
  // Together, the tokens below this bound hold less than half of the mass outside the top p, so none of them is kept.
  const float bound = 0.5f * (total - allowed_mass) / size;
  const int count = gather_from(weights, size, bound, candidates);
  const float min_weight = cutoff<false>(candidates, count, [&](float mass) { return mass > allowed_mass; });
  keep_from(weights, size, min_weight);

  // Several tokens may tie at the cutoff. Rank them by id, and keep each one only if the mass ranked before it is at
  // most `allowed_mass`. At least one is always kept. With a cutoff of 0, the tied weights are zero already.
  double mass_above = 0;
  int num_tied = 0;
  for (int i = 0; i < count; i++) {
    mass_above += candidates[i] > min_weight ? candidates[i] : 0;
    num_tied += candidates[i] == min_weight;
  }
  const double max_tied =
      min_weight > 0 ? std::max(std::floor((allowed_mass - mass_above) / min_weight) + 1, 1.0) : num_tied;
  for (int i = size - 1; i >= 0 && num_tied > max_tied; i--) {
    if (weights[i] == min_weight) {
      weights[i] = 0;
      num_tied--;
    }
  }
}

// Turns logits [rows, size] into weights [rows, size], with zeros for the tokens that each row's filters drop.
inline void sampling_weights(const float* logits, const Filters* filters, float* output, int rows, int size,
                             int threads) {
#pragma omp parallel num_threads(threads) if (rows > 1)
  {
    std::vector<float> candidates(size + WIDTH);
#pragma omp for schedule(dynamic)
    for (int64_t row = 0; row < rows; row++) {
      const float* row_logits = logits + row * size;
      float* weights = output + row * size;
      const Filters& settings = filters[row];

      Floats peaks = splat(row_logits[0]);
      for (int i = 0; i + WIDTH <= size; i += WIDTH) {
        peaks = larger(peaks, load<Floats>(row_logits + i));
      }
      float peak = largest_of(peaks);
      for (int i = size / WIDTH * WIDTH; i < size; i++) {
        peak = std::max(peak, row_logits[i]);
      }
      const float scale = LOG2_E / std::max(settings.temperature, MIN_TEMPERATURE);
      for (int i = 0; i < size; i += WIDTH) {
        store_some(weights + i, exp2((load_some(row_logits + i, size - i) - peak) * scale), size - i);
      }

      float min_weight = settings.min_p;  // The largest weight is 1, so min_p is itself a cutoff.
      if (settings.top_k > 0 && settings.top_k < size) {
        int count = gather_from(weights, size, std::max(min_weight, LIKELY_WEIGHT), candidates.data());
        if (count < settings.top_k) count = gather_from(weights, size, min_weight, candidates.data());
        const auto reaches_top_k = [&](float num_tokens) { return num_tokens >= settings.top_k; };
        min_weight = std::max(min_weight, cutoff<true>(candidates.data(), count, reaches_top_k));
      }
      const float total = keep_from(weights, size, min_weight);
      if (settings.top_p < 1) keep_top_p(weights, size, total, settings.top_p, candidates.data());
    }
  }
}
