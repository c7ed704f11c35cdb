// The gated delta rule, computed one token at a time. delta.py has the reference version. Per head and token:
//   write = strength * (value - decay * (key @ state));  state = decay * state + outer(key, write);
//   output = query @ state
//
// The columns of a state are independent. So each task runs a few columns of one head through all spans in order,
// keeping them in the L1 cache. A single pass over the columns both applies one token's update and computes
// key @ state for the next token.
#pragma once

#include <algorithm>
#include <vector>

#include "rowwise.h"

// A run of consecutive rows (tokens) of one sequence, as in scheduling/step.py.
struct Span {
  int32_t row_start;
  int32_t row_end;
  int32_t source;  // The slot of the state that it starts from, or -1 for zeros.
  int32_t target;  // The slot in which its final state is saved, or -1 to discard it.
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

constexpr int DELTA_VECTORS = WIDTH == 16 ? 4 : 2;  // The maximum number of vectors of columns in a task.

// Runs the recurrence over every span, for VECTORS * WIDTH columns of one value head's state, starting at `column`.
template <int VECTORS>
void recur(const DeltaInputs& in, int head, int column) {
  std::vector<Floats> state_buffer(in.key_dim * VECTORS);
  Floats* __restrict state = state_buffer.data();  // [key_dim][VECTORS]
  const int64_t channels = in.channels();
  // These point to this head's data in the first row. Several value heads may share one head of queries and keys.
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
      const float* next_key = row + 1 < span->row_end ? key + channels : key;  // It is a dummy for the last row.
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
    // Normalise queries and keys to unit length, and fold the output's factor of 1 / sqrt(key_dim) into the queries.
    // In each row, the first key_heads heads are queries and the next key_heads are keys.
#pragma omp for
    for (int64_t row = 0; row < in.rows; row++) {
      for (int head = 0; head < 2 * in.key_heads; head++) {
        float* vector = in.mixed + row * in.channels() + head * in.key_dim;
        const float sqrt_dim = std::sqrt(float(in.key_dim));
        // This equals 1 / sqrt(sum of squares + 1e-6), as in delta.py.
        const float inverse_length = inverse_rms(vector, in.key_dim, 1e-6f / in.key_dim) / sqrt_dim;
        const float factor = inverse_length / (head < in.key_heads ? sqrt_dim : 1);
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
