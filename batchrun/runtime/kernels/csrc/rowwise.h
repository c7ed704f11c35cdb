// The operations between the matrix products (norms, activations, convolution and RoPE), each computed one row at a
// time. A row is one token. plain.py has the reference version of each operation.
//
// `load_some` and `store_some` take the number of values that are left, and handle at most one vector of them.
#pragma once

#include <cmath>

#include "simd.h"

constexpr int PARALLEL_ROWS = 16;  // With fewer rows, waking the other threads costs more than it saves.

// The activation of a gated product. The numbers must match those in panels.py.
enum Gate { UNGATED, SILU, GELU, CLAMPED };

// The constants of the CLAMPED gate, as in runtime/config.py.
constexpr float CLAMPED_GATE_LIMIT = 7;
constexpr float CLAMPED_GATE_SLOPE = 1.702f;

inline Floats silu(Floats x) { return x / one_plus_exp(-x); }

// Returns the SiLU or the GELU of x, with only as much precision as the type T needs. `gate` must be one of those two.
// GELU's tanh form is x * sigmoid(c * x + 0.044715 * c * x^3), where c is 2 * sqrt(2 / pi).
// Below, 1.595769122 is c and 0.07135481627 is 0.044715 * c. Both are negated because sigmoid(y) is 1 / (1 + e^-y).
template <class T>
inline Floats activated(Floats x, int gate) {
  return x / one_plus_exp<T>(gate == SILU ? -x : x * (x * x * -0.07135481627f - 1.595769122f));
}

// Returns activation(gates) * ups. The CLAMPED gate limits both, and adds 1 to the ups.
template <class T>
inline Floats gated(Floats gates, Floats ups, int gate) {
  if (gate != CLAMPED) return activated<T>(gates, gate) * ups;
  const Floats limit = splat(CLAMPED_GATE_LIMIT);
  gates = gates > limit ? limit : gates;
  ups = ups > limit ? limit : ups;
  ups = ups < -limit ? -limit : ups;
  return gates / one_plus_exp<T>(gates * -CLAMPED_GATE_SLOPE) * (ups + 1.0f);
}

// Returns x times the normal distribution function of x. The upper tail at |x| is 2 to the power of a polynomial, which
// was fitted up to TAIL_END. The result is within 5e-7 of the exact one.
template <class T>
inline Floats exact_gelu(Floats x) {
  constexpr float TAIL_END = 6;
  const Floats magnitude = larger(x, -x);
  const Floats clipped = magnitude > TAIL_END ? splat(TAIL_END) : magnitude;
  Floats log2_tail = splat(3.30945592e-05f);
  log2_tail = fused(log2_tail, clipped, splat(-7.69235143e-04f));
  log2_tail = fused(log2_tail, clipped, splat(8.08076768e-03f));
  log2_tail = fused(log2_tail, clipped, splat(-5.34121837e-02f));
  log2_tail = fused(log2_tail, clipped, splat(-4.58770914e-01f));
  log2_tail = fused(log2_tail, clipped, splat(-1.15120172e+00f));
  log2_tail = fused(log2_tail, clipped, splat(-9.99993059e-01f));
  return fused(-clipped, exp2_for<T>(log2_tail), x < 0.0f ? Floats{} : x);
}

// Returns the factor by which an RMS norm scales these values.
template <class T>
float inverse_rms(const T* values, int count, float epsilon) {
  Floats squares = {};
  for (int i = 0; i < count; i += WIDTH) {
    const Floats part = load_some(values + i, count - i);
    squares += part * part;
  }
  return 1 / std::sqrt(sum_of(squares) / count + epsilon);
}

// Adds `update` to `residual` in place, and writes the RMS norm of the sum to `output`. All three are [rows, size].
template <class T>
void add_and_norm(float* residual, const T* update, const float* weight, T* output, int rows, int size, float epsilon,
                  int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    float* hidden = residual + row * size;
    for (int i = 0; i < size; i += WIDTH) {
      const Floats sum = load_some(hidden + i, size - i) + load_some(update + row * size + i, size - i);
      store_some(hidden + i, sum, size - i);
    }
    const float factor = inverse_rms(hidden, size, epsilon);
    for (int i = 0; i < size; i += WIDTH) {
      const Floats normed = load_some(hidden + i, size - i) * factor * load_some(weight + i, size - i);
      store_some(output + row * size + i, normed, size - i);
    }
  }
}

// Replaces `residual` by the layer norm of its sum with `update`, and also writes that to `output`, which may be
// `residual` itself. All three are [rows, size].
template <class T>
void add_and_layer_norm(float* residual, const T* update, const float* weight, const float* bias, T* output, int rows,
                        int size, float epsilon, int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    float* hidden = residual + row * size;
    Floats total = {};
    for (int i = 0; i < size; i += WIDTH) {
      const Floats sum = load_some(hidden + i, size - i) + load_some(update + row * size + i, size - i);
      store_some(hidden + i, sum, size - i);
      total += sum;
    }
    const float mean = sum_of(total) / size;
    for (int i = 0; i < size; i += WIDTH) {
      store_some(hidden + i, load_some(hidden + i, size - i) - mean, size - i);
    }
    const float factor = inverse_rms(hidden, size, epsilon);
    for (int i = 0; i < size; i += WIDTH) {
      const Floats standardised = load_some(hidden + i, size - i) * factor;
      const Floats normed = fused(standardised, load_some(weight + i, size - i), load_some(bias + i, size - i));
      store_some(hidden + i, normed, size - i);
      store_some(output + row * size + i, normed, size - i);
    }
  }
}

// Writes activation(gate) * up to output [rows, size]. Each row of gate_up [rows, 2 * size] is gate followed by up.
template <class T>
void gate(const T* gate_up, T* output, int rows, int size, int activation, int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    const T* source = gate_up + row * 2 * size;
    for (int i = 0; i < size; i += WIDTH) {
      const Floats gates = load_some(source + i, size - i);
      const Floats ups = load_some(source + size + i, size - i);
      store_some(output + row * size + i, gated<T>(gates, ups, activation), size - i);
    }
  }
}

// Writes the SiLU of each channel's convolution to output [rows, channels].
// `weight` is [kernel_size, channels], and `table` [any number of rows, channels] holds the inputs.
// taps[row][tap] is the row of `table` that is multiplied by weight[tap].
template <class T>
void convolve(const T* table, const int64_t* taps, const float* weight, float* output, int rows, int kernel_size,
              int channels, int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    for (int i = 0; i < channels; i += WIDTH) {
      Floats sum = {};
      for (int tap = 0; tap < kernel_size; tap++) {
        const Floats inputs = load_some(table + taps[row * kernel_size + tap] * channels + i, channels - i);
        sum += inputs * load_some(weight + tap * channels + i, channels - i);
      }
      store_some(output + row * channels + i, silu(sum), channels - i);
    }
  }
}

// Writes the RMS norm of each head, times the SiLU of its gates. Heads, gates and output are [num_heads, dim], where
// num_heads is the total over all rows: rows * heads per row.
template <class T>
void norm_and_gate(const float* heads, const T* gates, const float* weight, T* output, int num_heads, int dim,
                   float epsilon, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t head = 0; head < num_heads; head++) {
    const float factor = inverse_rms(heads + head * dim, dim, epsilon);
    for (int i = 0; i < dim; i += WIDTH) {
      const int64_t offset = head * dim + i;
      const Floats normed = load_some(heads + offset, dim - i) * factor * load_some(weight + i, dim - i);
      store_some(output + offset, normed * silu(load_some(gates + offset, dim - i)), dim - i);
    }
  }
}

// Applies RoPE to one head [dim], after an RMS norm unless `norm` is null. `cos` and `sin` are [dim / 2].
template <class T>
void rotate_head(const T* source, T* target, const float* cos, const float* sin, const float* norm, int dim,
                 float epsilon) {
  const int half = dim / 2;
  const float factor = norm ? inverse_rms(source, dim, epsilon) : 1;
  for (int i = 0; i < half; i += WIDTH) {
    const int count = half - i;
    Floats first = load_some(source + i, count);
    Floats second = load_some(source + half + i, count);
    if (norm) {
      first *= factor * load_some(norm + i, count);
      second *= factor * load_some(norm + half + i, count);
    }
    const Floats cosines = load_some(cos + i, count);
    const Floats sines = load_some(sin + i, count);
    store_some(target + i, first * cosines - second * sines, count);
    store_some(target + half + i, second * cosines + first * sines, count);
  }
}

// Splits qkv [rows, heads + 2 * kv_heads, dim], and applies RoPE to the queries and keys. The queries go to `queries`
// [rows, heads, dim]. The keys and values go into the KV cache [kv_heads, num_slots, dim], at each row's slot.
template <class T>
void rotate_and_store(const T* qkv, T* queries, T* keys, T* values, const int64_t* slots, const float* cos,
                      const float* sin, const float* query_norm, const float* key_norm, int rows, int heads,
                      int kv_heads, int dim, int64_t num_slots, float epsilon, int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    const T* source = qkv + row * (heads + 2 * kv_heads) * dim;
    const float* row_cos = cos + row * (dim / 2);
    const float* row_sin = sin + row * (dim / 2);
    for (int head = 0; head < heads; head++) {
      T* query = queries + (row * heads + head) * dim;
      rotate_head(source + head * dim, query, row_cos, row_sin, query_norm, dim, epsilon);
    }
    for (int head = 0; head < kv_heads; head++) {
      const int64_t cache_offset = (head * num_slots + slots[row]) * dim;
      rotate_head(source + (heads + head) * dim, keys + cache_offset, row_cos, row_sin, key_norm, dim, epsilon);
      std::memcpy(values + cache_offset, source + (heads + kv_heads + head) * dim, dim * sizeof(T));
    }
  }
}
