// The gated delta rule, a token at a time. delta.py defines it.
//
// The columns of a state do not interact. So a task takes a few columns of one head through all spans in order, with
// them in the first-level cache, and one pass over them both writes a token and recalls for the next.
#pragma once

#include <algorithm>
#include <vector>

#include "rowwise.h"

// Some adjacent rows of one sequence, as in scheduling/step.py.
struct Span {
  int32_t row_start;
  int32_t row_end;
  int32_t source;  // The slot of the state that it starts from, or -1 for zeros.
  int32_t target;  // The slot that takes its last state, or -1.
};

struct DeltaInputs {
  float* mixed;           // [rows, queries + keys + values]. Queries and keys are scaled in place.
  const float* decay;     // [rows, value_heads]
  const float* strength;  // [rows, value_heads]
  float* states;          // [slots, value_heads, key_dim, value_dim]
  float* output;          // [rows, value_heads, value_dim]
  const Span* spans;
  int num_spans;
  int rows;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;

  int64_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};

constexpr int DELTA_VECTORS = WIDTH == 16 ? 4 : 2;  // A task takes up to so many vectors of columns.

// Takes VECTORS vectors of one head's columns, from `column` on, through every span.
template <int VECTORS>
void recur(const DeltaInputs& in, int head, int column) {
  std::vector<Floats> state_buffer(in.key_dim * VECTORS);
  Floats* __restrict state = state_buffer.data();  // [key_dim][VECTORS]
  const int64_t channels = in.channels();
  // These point into the first row.
  const float* queries = in.mixed + head / (in.value_heads / in.key_heads) * in.key_dim;
  const float* keys = queries + in.key_heads * in.key_dim;
  const float* values = in.mixed + 2 * in.key_heads * in.key_dim + head * in.value_dim + column;
  const auto stored_state = [&](int64_t slot, int i, int v) {
    return in.states + ((slot * in.value_heads + head) * in.key_dim + i) * in.value_dim + column + v * WIDTH;
  };

  for (const Span* span = in.spans; span < in.spans + in.num_spans; span++) {
    Floats recalled[VECTORS] = {};  // This is key @ state, for the row that comes next.
    for (int i = 0; i < in.key_dim; i++) {
      for (int v = 0; v < VECTORS; v++) {
        state[i * VECTORS + v] = span->source < 0 ? Floats{} : load<Floats>(stored_state(span->source, i, v));
        recalled[v] = fused(state[i * VECTORS + v], splat(keys[span->row_start * channels + i]), recalled[v]);
      }
    }

    for (int64_t row = span->row_start; row < span->row_end; row++) {
      const float* query = queries + row * channels;
      const float* key = keys + row * channels;
      const float* next_key = row + 1 < span->row_end ? key + channels : key;  // After the last row, any will do.
      const float decay = in.decay[row * in.value_heads + head];
      const float strength = in.strength[row * in.value_heads + head];
      Floats write[VECTORS];
      Floats output[VECTORS] = {};
      for (int v = 0; v < VECTORS; v++) {
        write[v] = (load<Floats>(values + row * channels + v * WIDTH) - recalled[v] * decay) * strength;
        recalled[v] = Floats{};
        __builtin_prefetch(values + (row + 2) * channels + v * WIDTH);
      }
      // Everything is fetched two rows before its first use. A key is first used one row early, as `next_key`.
      for (int i = 0; i < in.key_dim; i += CACHE_LINE / 4) {
        __builtin_prefetch(query + 2 * channels + i);
        __builtin_prefetch(key + 3 * channels + i);
      }
      for (int i = 0; i < in.key_dim; i++) {
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
          const Floats updated = state[i * VECTORS + v] * decay + write[v] * key[i];
          state[i * VECTORS + v] = updated;
          output[v] += updated * query[i];
          recalled[v] = fused(updated, splat(next_key[i]), recalled[v]);
        }
      }
      for (int v = 0; v < VECTORS; v++) {
        store(in.output + (row * in.value_heads + head) * in.value_dim + column + v * WIDTH, output[v]);
      }
    }

    if (span->target < 0) continue;
    for (int i = 0; i < in.key_dim; i++) {
      for (int v = 0; v < VECTORS; v++) {
        store(stored_state(span->target, i, v), state[i * VECTORS + v]);
      }
    }
  }
}

// Runs the delta rule over all spans. value_dim must be a multiple of WIDTH.
inline void delta_rule(const DeltaInputs& in, int threads) {
  constexpr int TASK_COLUMNS = DELTA_VECTORS * WIDTH;
  const int tasks_per_head = (in.value_dim + TASK_COLUMNS - 1) / TASK_COLUMNS;
#pragma omp parallel num_threads(threads)
  {
    // Queries and keys get unit length. Queries also take the output's factor of 1 / sqrt(key_dim).
#pragma omp for
    for (int64_t row = 0; row < in.rows; row++) {
      for (int head = 0; head < 2 * in.key_heads; head++) {
        float* vector = in.mixed + row * in.channels() + head * in.key_dim;
        const float root = std::sqrt(float(in.key_dim));
        const float inverse_length = inverse_rms(vector, in.key_dim, 1e-6f / in.key_dim) / root;
        const float factor = inverse_length / (head < in.key_heads ? root : 1);
        for (int i = 0; i < in.key_dim; i++) {
          vector[i] *= factor;
        }
      }
    }
#pragma omp for schedule(dynamic)
    for (int task = 0; task < in.value_heads * tasks_per_head; task++) {
      const int column = task % tasks_per_head * TASK_COLUMNS;
      with_constant<DELTA_VECTORS>((in.value_dim - column) / WIDTH,
                                   [&](auto vectors) { recur<vectors.value>(in, task / tasks_per_head, column); });
    }
  }
}
