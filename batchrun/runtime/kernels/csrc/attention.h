// Attention for sequences that share prefixes in a tree, with an online softmax in fp32.
//
// Terms used in this file:
//   segment  a node of the tree: a run of keys in the KV cache, shared by all the sequences that pass through it;
//   query    one row (token) of the forward pass, for one query head;
//   tile     a range of adjacent queries, which is one thread's unit of work;
//   block    up to KEY_BLOCK consecutive keys of one sequence;
//   weight   an attention weight before normalisation;
//   word     32 bits, holding one float or two bfloat16 values.
//
// Keys are numbered along their path from the root. That number is their position, unless the KV cache is pruned.
// Blocks start at multiples of KEY_BLOCK in this numbering, no matter where the tree branches, and every query does the
// same arithmetic on a block. So a query's result depends only on its own keys, and not on the rest of the batch.
//
// A block can cross segments. It is processed with the segment in which it ends, and its earlier keys are gathered from
// that segment's ancestors. A tile rearranges each block in memory once, for all of its queries that attend to it.
#pragma once

#include <cmath>

#include "product.h"

constexpr int KEY_BLOCK = 64;
constexpr int BLOCK_VECTORS = KEY_BLOCK / WIDTH;
constexpr int MAX_HEAD_DIM = 512;
constexpr int MAX_TILE_QUERIES = 384;
constexpr int TILES_PER_THREAD = 6;  // Aim for this many tiles per thread, so that the threads finish together.
constexpr float NO_SCORE = -1e30f;   // This stands in for -infinity, which would give NaN when subtracted from itself.
// A score may exceed its query's `peak` by this much (so a weight may reach 2^16) before the running sums are rescaled.
constexpr float HEADROOM = 16;
// Prefetching works best at an even pace. A quarter of the next block is fetched while keys are copied, a quarter while
// values are, and the other half before the three stages of the arithmetic.
constexpr int KEYS_PER_FETCH = 4;
constexpr int FETCHES_PER_STAGE = KEY_BLOCK / 2 / 3 + 1;

// Adjacent keys in the KV cache, and the adjacent rows that attend to them, as in scheduling/step.py.
struct Segment {
  int32_t row_start;
  int32_t own_end;  // The rows before this are the segment's own last tokens. The others belong to its descendants.
  int32_t row_end;
  int32_t slot;      // The KV cache slot of its first key.
  int32_t position;  // The position of its first key.
  int32_t length;    // The number of keys.
};

// A segment's place in the tree.
struct Link {
  int parent;     // The index of the parent segment, or -1 for a root.
  int first_key;  // The number of its first key, which is the total length of its ancestors.
};

template <class T>
struct AttentionInputs {
  const T* queries;          // [rows, heads, head_dim]
  const T* keys;             // [kv_heads, slots, head_dim]
  const T* values;           // [kv_heads, slots, head_dim]
  T* output;                 // [rows, heads, head_dim]
  const int32_t* positions;  // [rows]
  const Segment* segments;
  int num_segments;
  int num_rows;
  int num_heads;
  int num_kv_heads;
  int head_dim;
  int64_t num_slots;
  int window;       // A query attends to at most this many of the latest positions, including its own.
  float score_cap;  // The soft cap on attention scores, or 0 for none.
  // [heads], or null. A sink is one more score in a head's softmax, for a key that has no value.
  const float* sinks;
};

// The keys and values of the block that is needed next. They are prefetched a few at a time during other work, because
// decoding is limited by memory bandwidth.
template <class T>
struct Ahead {
  const T* keys;
  const T* values;
  int dim;
  const int64_t* offset;  // The next key's offset in the KV cache.
  const int64_t* end;

  void fetch(int num_keys) {
    for (const int64_t* stop = std::min(offset + num_keys, end); offset < stop; offset++) {
      for (int i = 0; i < dim; i += CACHE_LINE / sizeof(T)) {
        prefetch_to_l2(keys + *offset + i);
        prefetch_to_l2(values + *offset + i);
      }
    }
  }
};

// Multiplies ROWS rows of `left`, which lie `stride` words apart, by `right` [depth][KEY_BLOCK]. The result is added to
// the first VECTORS vectors of each row of `target` [ROWS][KEY_BLOCK] if ADDS, and otherwise replaces them.
template <class T, int ROWS, int VECTORS, bool ADDS>
__attribute__((noinline)) void multiply_rows(const Word* left, int64_t stride, const Word* right, int depth,
                                             float* target) {
  Floats sums[ROWS][VECTORS];
  UNROLLED(row, ROWS) {
    UNROLLED(v, VECTORS) sums[row][v] = ADDS ? load<Floats>(target + row * KEY_BLOCK + v * WIDTH) : Floats{};
  }
#pragma GCC unroll 2
  for (int k = 0; k < depth; k++) {
    Words right_words[VECTORS];
    UNROLLED(v, VECTORS) right_words[v] = load<Words>(right + k * KEY_BLOCK + v * WIDTH);
    UNROLLED(row, ROWS) {
      const Words left_word = left[row * stride + k] + Words{};
      UNROLLED(v, VECTORS) sums[row][v] = dot<T>(sums[row][v], right_words[v], left_word);
    }
  }
  UNROLLED(row, ROWS) {
    UNROLLED(v, VECTORS) store(target + row * KEY_BLOCK + v * WIDTH, sums[row][v]);
  }
}

// One thread's task: a range of adjacent queries of one KV head, against all the keys that they attend to.
// The queries of a KV head are numbered row * group + (head within the group), and `first_query` is such a number.
// The methods take a query's index within the tile, starting from 0.
template <class T>
class Tile {
 public:
  static constexpr int ROWS = ON_AMX<T> ? AMX_ROWS : PANEL_ROWS;  // The number of queries multiplied at once.

  Tile(const AttentionInputs<T>& inputs, const Link* links, int kv_head, int first_query, int num_queries)
      : in(inputs),
        links(links),
        dim(inputs.head_dim),
        words(dim / PER_WORD<T>),
        padded_words(round_up(words, WIDTH)),
        vectors(padded_words * PER_WORD<T> / WIDTH),
        group(inputs.num_heads / inputs.num_kv_heads),
        kv_head(kv_head),
        first_query(first_query),
        num_queries(num_queries),
        scale(LOG2_E / std::sqrt(float(dim))) {}

  // Computes the tile's part of the output.
  void run() {
    const amx::Registers<ON_AMX<T>> registers;
    start();
    for (int segment_index = 0; segment_index < in.num_segments; segment_index++) {
      cut_into_blocks(segment_index);
    }
    advance({});  // `advance` runs one block behind, so pass an empty block to process the last real one.
    for (int query = 0; query < num_queries; query++) {
      finish(query);
    }
  }

 private:
  static constexpr int WEIGHT_WORDS = KEY_BLOCK / PER_WORD<T>;  // The words in one query's weights for a block.

  // Up to KEY_BLOCK keys, and the tile's queries that see them.
  struct Block {
    int segment;  // The segment in which the block ends.
    int first_key;
    int length;
    int begin_query;
    int end_query;
    bool is_all_seen;  // Whether all of these queries attend to all KEY_BLOCK keys, so that no mask is needed.
  };

  // Returns a query's offset in `in.queries`, which is also its offset in `in.output`.
  int64_t offset_of(int query) const {
    const int number = first_query + query;
    return (int64_t(number / group) * in.num_heads + kv_head * group + number % group) * dim;
  }

  // Returns vector v of a query's running output. Like `values`, outputs are stored in panels of KEY_BLOCK dimensions.
  // In bfloat16, the vectors come in pairs: the first holds the even dimensions, and the second the odd ones.
  float* output_at(int query, int v) const {
    return outputs + (v / BLOCK_VECTORS * num_queries + query) * KEY_BLOCK + v % BLOCK_VECTORS * WIDTH;
  }

  // Gathers the queries, and clears the softmax's running state.
  void start() {
    const int num_outputs = round_up(vectors * WIDTH, KEY_BLOCK) * num_queries;
    queries = scratch<Word, ATTENTION_QUERIES>((num_queries + ROWS) * padded_words);
    outputs = scratch<float, ATTENTION_OUTPUTS>(num_outputs);
    std::memset(outputs, 0, num_outputs * sizeof(float));
    for (int query = 0; query < num_queries; query++) {
      const T* source = in.queries + offset_of(query);
      for (int word = 0; word < words; word += WIDTH) {
        store(queries + query * padded_words + word, words_of(source, word, words));
      }
      position[query] = in.positions[(first_query + query) / group];
      peak[query] = NO_SCORE;
      total[query] = Floats{};
    }
  }

  // Returns a vector of a head's words from `first_word` on, padded with zeros past the head's end.
  static Floats words_of(const T* head, int first_word, int head_words) {
    return load_some(reinterpret_cast<const float*>(head) + first_word, head_words - first_word);
  }

  // Passes to `advance` each block that ends in this segment for some query of the tile.
  void cut_into_blocks(int segment_index) {
    const Segment& segment = in.segments[segment_index];
    // The tile's queries from `begin` to `end` attend to this segment.
    const int begin = std::max(segment.row_start * group - first_query, 0);
    const int end = std::min(segment.row_end * group - first_query, num_queries);
    if (begin >= end) return;
    const int shift = links[segment_index].first_key - segment.position;  // This turns a position into a key's number.
    const int end_key = links[segment_index].first_key + segment.length;
    // The segment's own queries come first, in order of position. Its descendants' queries follow from `own_end` on.
    int own_end = begin;
    while (own_end < end && position[own_end] + shift < end_key) {
      own_end++;
    }
    const auto [lowest, highest] = std::minmax_element(position + begin, position + end);
    // Skip the blocks that lie before every query's sliding window.
    const int earliest_key = *lowest + shift - in.window + 1;
    int first_key = std::max(links[segment_index].first_key, earliest_key) / KEY_BLOCK * KEY_BLOCK;
    for (int begin_query = begin; first_key < end_key; first_key += KEY_BLOCK) {
      // Attention is causal, so drop the queries that come before this block.
      while (begin_query < own_end && position[begin_query] + shift < first_key) {
        begin_query++;
      }
      // Descendants' queries take only full blocks here. A partial block is completed in a later segment of their path.
      const int end_query = first_key + KEY_BLOCK <= end_key ? end : own_end;
      // This is one past the last key that these queries see: the segment's end if descendants are among them, and
      // otherwise just after the last query's own key. It is unused if there are no queries.
      const int end_seen =
          end_query > own_end || begin_query == end_query ? end_key : position[end_query - 1] + shift + 1;
      // No mask is needed if the earliest query sees the block's last key, and the latest still sees its first key.
      const bool is_all_seen = first_key + KEY_BLOCK - 1 <= *lowest + shift && *highest + shift - first_key < in.window;
      if (begin_query < end_query) {
        const int length = std::min(end_seen - first_key, KEY_BLOCK);
        advance({segment_index, first_key, length, begin_query, end_query, is_all_seen});
      }
    }
  }

  // Attends to the block from the previous call, while prefetching the keys and values of `next`.
  void advance(Block next) {
    const Block block = std::exchange(upcoming, next);
    std::swap(offsets, upcoming_offsets);
    locate(next, upcoming_offsets);
    if (block.length == 0) return;
    Ahead<T> ahead = {in.keys, in.values, dim, upcoming_offsets, upcoming_offsets + next.length};
    gather(block, ahead);
    // Split the queries into batches of nearly equal size. A very small batch would have too few independent sums to
    // hide the latency of the multiply-adds.
    const int count = block.end_query - block.begin_query;
    const int num_batches = (count + ROWS - 1) / ROWS;
    for (int batch = 0; batch < num_batches; batch++) {
      const int end = block.begin_query + count * (batch + 1) / num_batches;
      const int begin = block.begin_query + count * batch / num_batches;
      attend(block, begin, end, ahead);
    }
    ahead.fetch(KEY_BLOCK);
  }

  // Writes where each of a block's keys, and its value, lies in the KV cache. The last key also pads the block.
  void locate(const Block& block, int64_t* target) const {
    if (block.length == 0) return;
    int end = block.length;
    for (int segment = block.segment; end > 0; segment = links[segment].parent) {
      const int keys_before = links[segment].first_key - block.first_key;  // Those of the block in its ancestors.
      const int64_t first_slot = kv_head * in.num_slots + in.segments[segment].slot - keys_before;
      const int begin = std::clamp(keys_before, 0, end);
      for (int key = begin; key < end; key++) {
        target[key] = (first_slot + key) * dim;
      }
      end = begin;
    }
    std::fill(target + block.length, target + KEY_BLOCK, target[block.length - 1]);
  }

  // Copies a block from the KV cache into `keys` and `values`. Both are padded with the last key, which gets no weight.
  __attribute__((noinline)) void gather(const Block& block, Ahead<T>& shared_ahead) {
    // The compiler must assume that storing a word may change any member, so the loops work on local copies.
    Ahead<T> ahead = shared_ahead;
    const int64_t* const places = offsets;
    const T* const cached_keys = in.keys;
    const T* const cached_values = in.values;
    const int head_words = words;
    const int length = block.length;

    // Transpose the keys, in squares of WIDTH keys by WIDTH words.
    for (int key = 0; key < length; key += WIDTH) {
      ahead.fetch(WIDTH / KEYS_PER_FETCH);
      for (int word = 0; word < head_words; word += WIDTH) {
        Floats square[WIDTH];
        if (word + WIDTH <= head_words) {
          UNROLLED(i, WIDTH) square[i] = load<Floats>(cached_keys + places[key + i] + word * PER_WORD<T>);
        } else {
          for (int i = 0; i < WIDTH; i++) {
            square[i] = words_of(cached_keys + places[key + i], word, head_words);
          }
        }
        transpose(square);
        UNROLLED(i, WIDTH) store(&keys[word + i][key], square[i]);
      }
    }

    // Copy the values. In bfloat16, each word pairs up the same dimension of two adjacent tokens, as `dot` requires.
    for (int k = 0; k < weight_words_for(length); k++) {
      if (k * PER_WORD<T> % KEYS_PER_FETCH == 0) ahead.fetch(1);
      const T* first_value = cached_values + places[k * PER_WORD<T>];
      const T* second_value = cached_values + places[(k + 1) * PER_WORD<T> - 1];
      for (int word = 0; word < head_words; word += WIDTH) {
        const unsigned column = word * PER_WORD<T>;
        Word* target = &values[column / KEY_BLOCK][k][column % KEY_BLOCK];
        const Words first = (Words)words_of(first_value, word, head_words);
        if constexpr (PER_WORD<T> == 1) {
          store(target, first);
        } else {
          const Words second = (Words)words_of(second_value, word, head_words);
          store(target, (first & 0xffff) | (second << 16));
          store(target + WIDTH, (first >> 16) | (second & 0xffff0000));
        }
      }
    }
    shared_ahead = ahead;
  }

  // Returns the number of words that hold the weights of `num_keys` keys. AMX needs a multiple of its register width.
  static int weight_words_for(int num_keys) {
    return round_up((num_keys + PER_WORD<T> - 1) / PER_WORD<T>, ON_AMX<T> ? amx::SIDE : 1);
  }

  // Adds the gathered block to the running outputs of the queries from `begin` to `end` (at most ROWS of them).
  void attend(const Block& block, int begin, int end, Ahead<T>& ahead) {
    const int rows = end - begin;
    const int first_position = block.first_key + in.segments[block.segment].position - links[block.segment].first_key;
    // Keys that none of the queries sees are left out. They would only add zeros.
    const int length =
        block.is_all_seen
            ? KEY_BLOCK
            : std::min(*std::max_element(position + begin, position + end) - first_position + 1, block.length);
    ahead.fetch(FETCHES_PER_STAGE);
    multiply<false>(queries + begin * padded_words, padded_words, rows, keys[0], ON_AMX<T> ? padded_words : words,
                    (length + WIDTH - 1) / WIDTH, scores[0]);
    ahead.fetch(FETCHES_PER_STAGE);
    if (in.score_cap) cap_scores(rows, length);
    if (block.is_all_seen) {
      weigh<false>(begin, rows, first_position, length);
    } else {
      weigh<true>(begin, rows, first_position, length);
    }
    ahead.fetch(FETCHES_PER_STAGE);
    for (int v = 0; v < vectors; v += BLOCK_VECTORS) {
      multiply<true>(weights[0], WEIGHT_WORDS, rows, values[v / BLOCK_VECTORS][0], weight_words_for(length),
                     std::min(vectors - v, BLOCK_VECTORS), output_at(begin, v));
    }
  }

  // Does what multiply_rows does, for numbers of rows and of vectors that are known only at run time.
  template <bool ADDS>
  void multiply(const Word* left, int stride, int rows, const Word* right, int depth, int num_vectors, float* target) {
    if constexpr (ON_AMX<T>) {
      // AMX always writes whole registers of SIDE rows, which could overwrite the outputs of other queries. So the
      // product goes to `scores`. If ADDS, it is then added to `target`. Otherwise `target` is `scores` itself.
      float* sums = scores[0];
      for (int v = 0; v < num_vectors; v += 2) {
        with_constant<2>(round_up(rows, amx::SIDE) / amx::SIDE, [&](auto height) {
          with_constant<2>(num_vectors - v, [&](auto width) {
            amx::multiply<height.value, width.value, KEY_BLOCK>({left, stride, amx::SIDE}, right + v * WIDTH, depth,
                                                                sums + v * WIDTH, true, [] {});
          });
        });
      }
      if constexpr (ADDS) {
        for (int row = 0; row < rows; row++) {
          for (int i = row * KEY_BLOCK; i < row * KEY_BLOCK + num_vectors * WIDTH; i += WIDTH) {
            store(target + i, load<Floats>(target + i) + load<Floats>(sums + i));
          }
        }
      }
    } else {
      with_constant<ROWS>(rows, [&](auto height) {
        // With AVX2 and one or two rows, use the free registers for more columns, to have enough independent sums.
        constexpr int MAX_VECTORS = WIDTH != 16 && height.value <= 2 ? 4 : PANEL_VECTORS;
        for (int v = 0; v < num_vectors; v += MAX_VECTORS) {
          with_constant<MAX_VECTORS>(num_vectors - v, [&](auto width) {
            multiply_rows<T, height.value, width.value, ADDS>(left, stride, right + v * WIDTH, depth,
                                                              target + v * WIDTH);
          });
        }
      });
    }
  }

  // Turns `scores` into `weights`, and adds those to the queries' totals. `first_position` is the position of the
  // block's first key. If IS_MASKED, keys after a query or outside its window get no weight.
  template <bool IS_MASKED>
  __attribute__((noinline)) void weigh(int begin, int rows, int first_position, int length) {
    const int num_vectors = IS_MASKED ? (length + WIDTH - 1) / WIDTH : BLOCK_VECTORS;
    const Floats factor = splat(scale);
    for (int row = 0; row < rows; row++) {
      Floats largest = splat(NO_SCORE);
      for (int v = 0; v < num_vectors; v++) {
        Floats score = load<Floats>(&scores[row][v * WIDTH]);
        if constexpr (IS_MASKED) {
          // As an unsigned number, the distance to a later key is larger than any window.
          const Words distance = (Words)(position[begin + row] - first_position - v * WIDTH - lane_numbers(LANES));
          score = distance < uint32_t(in.window) ? score : splat(-INFINITY);
          store(&scores[row][v * WIDTH], score);
        }
        largest = larger(largest, score);
      }
      largest *= factor;
      if (any_above(largest, peak[begin + row] + HEADROOM)) raise_peak(begin + row, largest_of(largest));
    }
    for (int row = 0; row < rows; row++) {
      const Floats minus_peak = splat(-peak[begin + row]);
      Floats row_weights[BLOCK_VECTORS];
      Floats sum = total[begin + row];
      UNROLLED(v, BLOCK_VECTORS) {
        const Floats weight =
            v < num_vectors ? exp2_for<T>(fused(load<Floats>(&scores[row][v * WIDTH]), factor, minus_peak)) : Floats{};
        row_weights[v] = weight;
        sum += weight;
      }
      total[begin + row] = sum;
      UNROLLED(v, BLOCK_VECTORS / PER_WORD<T>) {
        store_several(reinterpret_cast<T*>(&weights[row][v * WIDTH]), row_weights + v * PER_WORD<T>);
      }
    }
  }

  // Gives a query a higher peak, and rescales its running total and output to match.
  __attribute__((noinline)) void raise_peak(int query, float new_peak) {
    const float old_peak = std::exchange(peak[query], new_peak);
    if (old_peak == NO_SCORE) return;
    const Floats decay = exp2(splat(old_peak - new_peak));
    total[query] *= decay;
    for (int v = 0; v < vectors; v++) {
      store(output_at(query, v), load<Floats>(output_at(query, v)) * decay);
    }
  }

  // Replaces each score by cap * tanh(score / cap), where tanh(x) is 1 - 2 / (1 + e^2x).
  void cap_scores(int rows, int length) {
    const float cap = in.score_cap * LOG2_E / scale;  // `scale` has yet to be applied to the scores.
    for (int row = 0; row < rows; row++) {
      for (float* score = scores[row]; score < scores[row] + length; score += WIDTH) {
        store(score, cap - 2 * cap / one_plus_exp(load<Floats>(score) * (2 / cap)));
      }
    }
  }

  // Divides a query's running output by its total weight, and writes it to the step's output.
  void finish(int query) {
    float total_weight = sum_of(total[query]);
    if (in.sinks) {
      const int head = kv_head * group + (first_query + query) % group;
      total_weight += std::exp2(in.sinks[head] * LOG2_E - peak[query]);
    }
    const float normaliser = 1 / total_weight;
    T* target = in.output + offset_of(query);
    for (int v = 0; v < vectors; v += PER_WORD<T>) {
      Floats parts[PER_WORD<T>];
      UNROLLED(part, PER_WORD<T>) parts[part] = load<Floats>(output_at(query, v + part)) * normaliser;
      if constexpr (PER_WORD<T> == 2) interleave(parts[0], parts[1], LANES);
      UNROLLED(part, PER_WORD<T>) {
        const int first_dim = (v + part) * WIDTH;
        if (first_dim < dim) store_some(target + first_dim, parts[part], dim - first_dim);
      }
    }
  }

  const AttentionInputs<T>& in;
  const Link* links;       // There is one link for each segment.
  const int dim;           // The number of values in a head.
  const int words;         // The number of words in a head.
  const int padded_words;  // `words`, rounded up to whole vectors.
  const int vectors;       // The number of vectors in a padded head, once it is converted to floats.
  const int group;         // The number of query heads that share a KV head.
  const int kv_head;
  const int first_query;
  const int num_queries;
  const float scale;    // This is log2(e) / sqrt(dim), so that the softmax can use exp2 instead of exp.
  Block upcoming = {};  // The block that the next call to `advance` will process.
  // Where the keys of the current block and of the upcoming one lie in the KV cache. The two arrays take turns.
  int64_t offset_arrays[2][KEY_BLOCK];
  int64_t* offsets = offset_arrays[0];
  int64_t* upcoming_offsets = offset_arrays[1];

  // These have an entry for each query.
  Word* queries;                       // [queries][padded_words]
  float* outputs;                      // The weighted sums of values. See output_at.
  int32_t position[MAX_TILE_QUERIES];  // The position of the query's token.
  float peak[MAX_TILE_QUERIES];        // The softmax's running maximum, up to HEADROOM. A weight is 2^(score - peak).
  Floats total[MAX_TILE_QUERIES];      // The sum of its weights, spread over the lanes.

  // These hold the current block: keys as [word][key], and values as [panel][word of keys][dimension].
  alignas(CACHE_LINE) Word keys[MAX_HEAD_DIM / PER_WORD<T>][KEY_BLOCK];
  alignas(CACHE_LINE) Word values[MAX_HEAD_DIM / KEY_BLOCK][WEIGHT_WORDS][KEY_BLOCK];
  alignas(CACHE_LINE) float scores[ROWS][KEY_BLOCK];
  alignas(CACHE_LINE) Word weights[ROWS][WEIGHT_WORDS];
};

// Returns each segment's link. Segments are in depth-first order, so a segment's parent is the nearest earlier segment
// whose range of rows contains its own.
inline std::vector<Link> links_of(const Segment* segments, int count) {
  std::vector<Link> links(count);
  for (int index = 0; index < count; index++) {
    int parent = index - 1;
    while (parent >= 0 && segments[parent].row_end <= segments[index].row_start) {
      parent = links[parent].parent;
    }
    links[index] = {parent, parent < 0 ? 0 : links[parent].first_key + segments[parent].length};
  }
  return links;
}

// Computes one layer's attention for a step, by cutting each KV head's queries into tiles for the threads.
template <class T>
void attend(const AttentionInputs<T>& in, int threads) {
  const std::vector<Link> links = links_of(in.segments, in.num_segments);
  const int group = in.num_heads / in.num_kv_heads;
  const int num_queries = in.num_rows * group;
  const int wanted_size = round_up(num_queries * in.num_kv_heads / (TILES_PER_THREAD * threads) + 1, group);
  const int tile_size = std::min(round_up(wanted_size, Tile<T>::ROWS), MAX_TILE_QUERIES);
  const int num_tiles = (num_queries + tile_size - 1) / tile_size;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int task = 0; task < num_tiles * in.num_kv_heads; task++) {
    // Later rows attend to the most keys, so start their tiles first.
    const int first_query = (num_tiles - 1 - task / in.num_kv_heads) * tile_size;
    const int tile_queries = std::min(tile_size, num_queries - first_query);
    Tile<T>(in, links.data(), task % in.num_kv_heads, first_query, tile_queries).run();
  }
}
