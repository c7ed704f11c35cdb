// The work between the matrix products, in one pass over each row. plain.py says what each function means.
#pragma once

#include <cmath>

#include "simd.h"

constexpr int PARALLEL_ROWS = 16;  // Below this, waking the other threads costs more than it saves.

enum Gate { UNGATED, SILU, GELU };  // As in panels.py.

inline Floats silu(Floats x) { return x / one_plus_exp(-x); }

template <class T>  // Of the result.
inline Floats activated(Floats x, int gate) {
  return x / one_plus_exp<T>(gate == SILU ? -x : x * (x * x * -0.07135481627f - 1.595769122f));  // GELU's tanh form.
}

template <class T>
float inverse_rms(const T* values, int count, float epsilon) {
  Floats squares = {};
  for (int i = 0; i < count; i += WIDTH) {
    const Floats part = load_some(values + i, count - i);
    squares += part * part;
  }
  return 1 / std::sqrt(sum_of(squares) / count + epsilon);
}

template <class T>
void add_and_norm(float* residual, const T* update, const float* weight, T* output, int rows, int size, float epsilon,
                  int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    float* state = residual + row * size;
    for (int i = 0; i < size; i += WIDTH)
      store_some(state + i, load_some(state + i, size - i) + load_some(update + row * size + i, size - i), size - i);
    const float factor = inverse_rms(state, size, epsilon);
    for (int i = 0; i < size; i += WIDTH)
      store_some(output + row * size + i, load_some(state + i, size - i) * factor * load_some(weight + i, size - i), size - i);
  }
}

template <class T>
void gate(const T* gate_up, T* output, int rows, int size, int kind, int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    const T* source = gate_up + row * 2 * size;
    for (int i = 0; i < size; i += WIDTH) {
      const Floats gated = activated<T>(load_some(source + i, size - i), kind) * load_some(source + size + i, size - i);
      store_some(output + row * size + i, gated, size - i);
    }
  }
}

template <class T>
void convolve(const T* table, const int64_t* taps, const float* weight, float* output, int rows, int kernel, int size,
              int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    for (int i = 0; i < size; i += WIDTH) {
      Floats sum = {};
      for (int tap = 0; tap < kernel; tap++)
        sum += load_some(table + taps[row * kernel + tap] * size + i, size - i) * load_some(weight + tap * size + i, size - i);
      store_some(output + row * size + i, silu(sum), size - i);
    }
  }
}

template <class T>
void norm_and_gate(const float* heads, const T* gates, const float* weight, T* output, int count, int dim, float epsilon,
                   int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t head = 0; head < count; head++) {
    const float factor = inverse_rms(heads + head * dim, dim, epsilon);
    for (int i = 0; i < dim; i += WIDTH) {
      const int64_t at = head * dim + i;
      const Floats normed = load_some(heads + at, dim - i) * factor * load_some(weight + i, dim - i);
      store_some(output + at, normed * silu(load_some(gates + at, dim - i)), dim - i);
    }
  }
}

template <class T>
void rotate_head(const T* source, T* target, const float* cos, const float* sin, const float* norm, int dim, float epsilon) {
  const int half = dim / 2;
  const float factor = norm ? inverse_rms(source, dim, epsilon) : 1;
  for (int i = 0; i < half; i += WIDTH) {
    const int count = half - i;
    Floats a = load_some(source + i, count), b = load_some(source + half + i, count);
    if (norm) a *= factor * load_some(norm + i, count), b *= factor * load_some(norm + half + i, count);
    const Floats c = load_some(cos + i, count), s = load_some(sin + i, count);
    store_some(target + i, a * c - b * s, count);
    store_some(target + half + i, b * c + a * s, count);
  }
}

template <class T>
void rotate_and_store(const T* qkv, T* queries, T* keys, T* values, const int64_t* slots, const float* cos, const float* sin,
                      const float* query_norm, const float* key_norm, int rows, int heads, int kv_heads, int dim,
                      int64_t num_slots, float epsilon, int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    const T* source = qkv + row * (heads + 2 * kv_heads) * dim;
    const float *c = cos + row * (dim / 2), *s = sin + row * (dim / 2);
    for (int head = 0; head < heads; head++)
      rotate_head(source + head * dim, queries + (row * heads + head) * dim, c, s, query_norm, dim, epsilon);
    for (int head = 0; head < kv_heads; head++) {
      const int64_t offset = (head * num_slots + slots[row]) * dim;
      rotate_head(source + (heads + head) * dim, keys + offset, c, s, key_norm, dim, epsilon);
      std::memcpy(values + offset, source + (heads + kv_heads + head) * dim, dim * sizeof(T));
    }
  }
}
