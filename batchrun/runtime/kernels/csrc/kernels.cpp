// The C interface that native.py loads. It depends on neither Python's nor PyTorch's ABI.
//
// Each function here only forwards to a function in one of the headers, where its arguments are described. An exported
// name ends with the type that it works on, as in gate_bfloat16. To read the kernels, start with simd.h and rowwise.h.
#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "filters.h"
#include "greedy.h"
#include "random.h"
#include "rowwise.h"

// Defines the kernels whose activations are of type T, under names that end in NAME.
#define EXPORT_KERNELS(T, NAME)                                                                                        \
  extern "C" void add_and_norm_##NAME(float* residual, const T* update, const float* weight, T* output, int rows,      \
                                      int size, float epsilon, int threads) {                                          \
    add_and_norm(residual, update, weight, output, rows, size, epsilon, threads);                                      \
  }                                                                                                                    \
  extern "C" void add_and_layer_norm_##NAME(float* residual, const T* update, const float* weight, const float* bias,  \
                                            T* output, int rows, int size, float epsilon, int threads) {               \
    add_and_layer_norm(residual, update, weight, bias, output, rows, size, epsilon, threads);                          \
  }                                                                                                                    \
  extern "C" void gate_##NAME(const T* gate_up, T* output, int rows, int size, int activation, int threads) {          \
    gate(gate_up, output, rows, size, activation, threads);                                                            \
  }                                                                                                                    \
  extern "C" void rotate_and_store_##NAME(const T* qkv, T* queries, T* keys, T* values, const int64_t* slots,          \
                                          const float* cos, const float* sin, const float* query_norm,                 \
                                          const float* key_norm, int rows, int heads, int kv_heads, int dim,           \
                                          int64_t num_slots, float epsilon, int threads) {                             \
    rotate_and_store(qkv, queries, keys, values, slots, cos, sin, query_norm, key_norm, rows, heads, kv_heads, dim,    \
                     num_slots, epsilon, threads);                                                                     \
  }                                                                                                                    \
  extern "C" void convolve_##NAME(const T* table, const int64_t* taps, const float* weight, float* output, int rows,   \
                                  int kernel_size, int channels, int threads) {                                        \
    convolve(table, taps, weight, output, rows, kernel_size, channels, threads);                                       \
  }                                                                                                                    \
  extern "C" void norm_and_gate_##NAME(const float* heads, const T* gates, const float* weight, T* output,             \
                                       int num_heads, int dim, float epsilon, int threads) {                           \
    norm_and_gate(heads, gates, weight, output, num_heads, dim, epsilon, threads);                                     \
  }                                                                                                                    \
  extern "C" void delta_rule_##NAME(float* mixed, const float* decay, const float* strength, float* states,            \
                                    float* output, const Span* spans, int num_spans, int rows, int key_heads,          \
                                    int value_heads, int key_dim, int value_dim, int threads) {                        \
    delta_rule({mixed, decay, strength, states, output, spans, num_spans, rows, key_heads, value_heads, key_dim,       \
                value_dim},                                                                                            \
               threads);                                                                                               \
  }                                                                                                                    \
  extern "C" void multiply_##NAME(int threads, const T* inputs, const Matrix* matrix, T* output, int rows) {           \
    multiply_matrix(inputs, *matrix, output, rows, threads);                                                           \
  }                                                                                                                    \
  extern "C" void mix_experts_##NAME(const T* inputs, const int64_t* chosen, const float* routing_weights,             \
                                     T* output, const Matrix* matrices, int rows, int num_chosen, int num_experts,     \
                                     int threads) {                                                                    \
    mix_experts(inputs, matrices, chosen, routing_weights, output, rows, num_chosen, num_experts, threads);            \
  }                                                                                                                    \
  extern "C" void attend_##NAME(const T* queries, const T* keys, const T* values, T* output, const int32_t* positions, \
                                const Segment* segments, const float* sinks, int num_segments, int rows, int heads,    \
                                int kv_heads, int dim, int64_t num_slots, int window, float score_cap, int threads) {  \
    attend<T>({queries, keys, values, output, positions, segments, num_segments, rows, heads, kv_heads, dim,           \
               num_slots, window, score_cap, sinks},                                                                   \
              threads);                                                                                                \
  }

// Logits are in fp32 once they have been adjusted, whatever the model's type, so every build has this for fp32.
#define EXPORT_BEST_TOKENS(T, NAME)                                                                                    \
  extern "C" void best_tokens_##NAME(const T* logits, const uint32_t* masks, const int64_t* mask_of_row,               \
                                     float* largest, int64_t* tokens, int rows, int size, int mask_words,              \
                                     int threads) {                                                                    \
    best_tokens(logits, masks, mask_of_row, largest, tokens, rows, size, mask_words, threads);                         \
  }
EXPORT_BEST_TOKENS(float, float32)

// The next four functions do not depend on the type of the activations.
extern "C" void sampling_weights_float32(const float* logits, const Filters* filters, float* output, int rows, int size,
                                         int threads) {
  sampling_weights(logits, filters, output, rows, size, threads);
}

extern "C" void random_bits_int64(const Stream* streams, const Uint128* jumps, uint64_t* output, int rows, int count,
                                  int threads) {
  random_bits(streams, jumps, output, rows, count, threads);
}

extern "C" void pack_float32(const Word* rows, const Matrix* matrix, int threads) { pack(rows, *matrix, threads); }

extern "C" int panel_width() { return PANEL; }

// The AMX build is for models in bfloat16, since AMX cannot multiply fp32. Such a model needs fp32 only for a few small
// matrix products, so that is the only fp32 kernel of EXPORT_KERNELS that this build has.
#ifdef __AMX_BF16__
extern "C" void multiply_float32(int threads, const float* inputs, const Matrix* matrix, float* output, int rows) {
  Product<Alike<float>, float>{reinterpret_cast<const Word*>(inputs), *matrix, output, rows}.run(threads);
}
#else
EXPORT_KERNELS(float, float32)
#endif
#ifdef __AVX512BF16__
EXPORT_KERNELS(BFloat16, bfloat16)
EXPORT_BEST_TOKENS(BFloat16, bfloat16)
#endif
