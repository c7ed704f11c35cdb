// Attention over the token tree, with an online softmax in fp32.
//
// A query is one row of the step under one query head. A tile is up to TILE consecutive queries of one key-value head,
// and goes once through each segment that any of them can see.
//  - Where many of its queries see a segment, queries lie along the vector lanes. Keys are then used as the cache holds
//    them, and the softmax needs no sum across lanes.
//  - Where few do, as in a sequence's own generated tokens, the head dimension lies along the lanes.
// Each way keeps its own running softmax, and the two are merged at the end.
#pragma once

#include <algorithm>
#include <cmath>

#include "amx.h"

constexpr int TILE_VECTORS = WIDTH == 16 ? 4 : 3;  // As many as leave four rows of sums in registers.
constexpr int TILE = TILE_VECTORS * WIDTH;
constexpr int KEY_BLOCK = 64;
constexpr int MAX_HEAD_DIM = 256;
constexpr int FEW_QUERIES = WIDTH / 2;
constexpr float NO_SCORE = -1e30f;  // Finite, so that the difference of two is not NaN.

struct Segment {  // As in step.py.
  int32_t row_start, own_end, row_end, slot, position, length;
};

template <class T>
struct AttentionInputs {
  const T* queries;  // [rows, heads, head_dim]
  const T* keys;     // [kv_heads, slots, head_dim]
  const T* values;
  T* output;  // [rows, heads, head_dim]
  const int32_t* positions;
  const Segment* segments;
  int num_segments, num_rows, num_heads, num_kv_heads, head_dim;
  int64_t num_slots;
  int window;
  float score_cap;  // Or 0.
};

// finish(i, v, sum over k of a[i * row_stride + k * depth_stride] * b[k][v]), for i < rows and v < VECTORS.
template <class T, int VECTORS, class Finish>
inline void multiply(const Word* a, int rows, int row_stride, int depth_stride, const Word* b, int depth, Finish finish) {
  constexpr int ROWS = VECTORS == 1 ? 8 : 4;
  for (int first = 0; first < rows; first += ROWS) {
    const Word* row[ROWS];
    for (int i = 0; i < ROWS; i++) row[i] = a + std::min(first + i, rows - 1) * row_stride;
    Floats sums[ROWS][VECTORS] = {};
    for (int k = 0; k < depth; k++) {
      Words column[VECTORS];
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) column[v] = load<Words>(b + k * TILE + v * WIDTH);
#pragma GCC unroll 8
      for (int i = 0; i < ROWS; i++) {
        const Words word = row[i][k * depth_stride] + Words{};
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) sums[i][v] = dot<T>(sums[i][v], column[v], word);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++) {
      if (first + i >= rows) break;
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) finish(first + i, v, sums[i][v]);
    }
  }
}

// The same on the matrix units, where a is whole squares and its depth_stride 1.
template <int VECTORS, class Finish>
inline void multiply_on_amx(const Word* a, int rows, int row_stride, const Word* b, int depth, Finish finish) {
  alignas(64) float sums[2 * amx::SIDE][TILE];
  for (int first = 0; first < rows; first += 2 * amx::SIDE) {
    const int count = std::min(rows - first, 2 * amx::SIDE);
    const amx::Left left = {a + first * row_stride, row_stride, amx::SIDE};
    with_constant<2>(amx::whole(count) / amx::SIDE, [&](auto squares) {
      amx::multiply<squares.value, std::min(VECTORS, 2), TILE>(left, b, depth, sums[0], true, [] {});
      if constexpr (VECTORS > 2)
        amx::multiply<squares.value, VECTORS - 2, TILE>(left, b + 2 * WIDTH, depth, sums[0] + 2 * WIDTH, true, [] {});
    });
    for (int i = 0; i < count; i++) UNROLLED(v, VECTORS) finish(first + i, v, load<Floats>(sums[i] + v * WIDTH));
  }
}

template <class T>
class Tile {
 public:
  Tile(const AttentionInputs<T>& inputs, int kv_head, int first_query, int num_queries)
      : in(inputs), dim(inputs.head_dim), words(dim / PER_WORD<T>), group(inputs.num_heads / inputs.num_kv_heads),
        kv_head(kv_head), first_query(first_query), num_queries(num_queries), scale(LOG2_E / std::sqrt(float(dim))) {}

  void run() {
    const amx::Registers<ON_AMX<T>> registers;
    start();
    for (int index = 0; index < in.num_segments; index++) {
      const Segment& segment = in.segments[index];
      const int begin = std::max(segment.row_start * group - first_query, 0);
      const int end = std::min(segment.row_end * group - first_query, num_queries);
      if (begin < end) cut_into_blocks(segment, begin, end);
    }
    advance(upcoming);
    merge_and_store();
  }

 private:
  struct Block {
    const T *keys, *values;
    int position, length;
    int begin, end;  // The tile's queries that see the segment.
    bool all_visible;
  };

  int64_t offset_of(int query) const {
    const int index = first_query + query;
    return (int64_t(index / group) * in.num_heads + kv_head * group + index % group) * dim;
  }

  void start() {
    for (int query = 0; query < TILE; query++) {
      const int real = std::min(query, num_queries - 1);
      const Word* source = reinterpret_cast<const Word*>(in.queries + offset_of(real));
      for (int word = 0; word < words; word++) query_columns[word][query] = source[word];
      position[query] = in.positions[(first_query + real) / group];
      lane[query] = query;
      many_peak[query] = few_peak[query] = NO_SCORE;
      many_total[query] = few_total[query] = 0;
    }
    std::memset(many_output, 0, dim * sizeof many_output[0]);
    std::memset(few_output, 0, num_queries * dim * sizeof(float));
  }

  void cut_into_blocks(const Segment& segment, int begin, int end) {
    const auto [earliest, latest] = std::minmax_element(position + begin, position + end);
    const int first_key = std::max(*earliest - in.window + 1 - segment.position, 0);
    const int end_key = std::min(*latest + 1 - segment.position, segment.length);
    for (int key = first_key; key < end_key; key += KEY_BLOCK) {
      const int64_t offset = (kv_head * in.num_slots + segment.slot + key) * dim;
      const int start = segment.position + key, length = std::min(KEY_BLOCK, end_key - key);
      const bool all_visible = start + length - 1 <= *earliest && start > *latest - in.window;
      advance({in.keys + offset, in.values + offset, start, length, begin, end, all_visible});
    }
  }

  // Works one block behind, so that the next can be fetched meanwhile: decoding is bound by memory.
  void advance(Block next) {
    const Block block = std::exchange(upcoming, next);
    if (block.length == 0) return;
    if (block.end - block.begin <= FEW_QUERIES && words % WIDTH == 0) {
      for (int query = block.begin; query < block.end; query += 4)
        with_constant<4>(block.end - query, [&](auto count) { attend_few<count.value>(block, query); });
    } else {
      with_constant<TILE_VECTORS>((block.end - 1) / WIDTH - block.begin / WIDTH + 1,
                                  [&](auto count) { attend_many<count.value>(block); });
    }
  }

  template <int VECTORS>
  void attend_many(const Block& block) {
    const int begin = block.begin, end = block.end;
    const int base = begin / WIDTH * WIDTH;
    const bool is_on_amx = ON_AMX<T> && words % amx::SIDE == 0;
    const auto keep_score = [&](int key, int v, Floats sum) { store(&scores[key][base + v * WIDTH], sum); };
    const Word *keys = reinterpret_cast<const Word*>(block.keys), *queries = &query_columns[0][base];
    if (!is_on_amx) multiply<T, VECTORS>(keys, block.length, words, 1, queries, words, keep_score);
    else if constexpr (ON_AMX<T>) multiply_on_amx<VECTORS>(key_squares(block), block.length, words, queries, words, keep_score);
    Floats decay[VECTORS];
    Ints active[VECTORS];
    for (int v = 0; v < VECTORS; v++) {
      const int at = base + v * WIDTH;
      active[v] = (load<Ints>(lane + at) >= begin) & (load<Ints>(lane + at) < end);
      if (in.score_cap)
        for (int key = 0; key < block.length; key++) store(&scores[key][at], capped(load<Floats>(&scores[key][at])));
      if (!block.all_visible) hide_unseen_keys(block, at);
      decay[v] = weigh(block.length, at, active[v]);
    }
    const auto add_output = [&](int d, int v, Floats sum) {
      float* target = &many_output[d][base + v * WIDTH];
      const Floats old = load<Floats>(target);
      store(target, active[v] ? old * decay[v] + sum : old);
    };
    const int depth = (block.length + PER_WORD<T> - 1) / PER_WORD<T>;
    if (!is_on_amx) {
      multiply<T, VECTORS>(value_words(block), dim, 1, dim, &weights[0][base], depth, add_output);
    } else if constexpr (ON_AMX<T>) {
      std::memset(weights + depth, 0, (amx::whole(depth) - depth) * sizeof weights[0]);
      multiply_on_amx<VECTORS>(value_squares(block), dim, KEY_BLOCK / 2, &weights[0][base], amx::whole(depth), add_output);
    }
  }

  // A square that the block does not fill could reach past the cache's end.
  const Word* key_squares(const Block& block) {
    if (block.length % amx::SIDE == 0) return reinterpret_cast<const Word*>(block.keys);
    return static_cast<Word*>(std::memcpy(rearranged, block.keys, block.length * words * 4));
  }

  // The block's values as [dim][KEY_BLOCK / 2] words, each a key's and the next's, padded with zeros to whole squares.
  const Word* value_squares(const Block& block) {
    const Word* values = reinterpret_cast<const Word*>(block.values);
    for (int first = 0; first < block.length; first += 2 * WIDTH) {
      for (int word = 0; word < words; word += WIDTH) {
        const auto of_key = [&](int key) { return key < block.length ? load<Words>(values + key * words + word) : Words{}; };
        UNROLLED(half, 2) {
          Floats pairs[WIDTH];
          UNROLLED(i, WIDTH) {
            const Words even = of_key(first + 2 * i), odd = of_key(first + 2 * i + 1);
            pairs[i] = (Floats)(half ? (even >> 16) | (odd & 0xffff0000) : (even & 0xffff) | (odd << 16));
          }
          transpose(pairs);
          UNROLLED(i, WIDTH) store(rearranged + (2 * (word + i) + half) * (KEY_BLOCK / 2) + first / 2, pairs[i]);
        }
      }
    }
    return rearranged;
  }

  // Of products that `scale` has yet to be applied to.
  Floats capped(Floats products) const {
    const float cap = in.score_cap * LOG2_E / scale;
    return cap - 2 * cap / one_plus_exp(products * (2 / cap));
  }

  void hide_unseen_keys(const Block& block, int at) {
    for (int key = 0; key < block.length; key++) {
      const Ints distance = load<Ints>(position + at) - (block.position + key);
      store(&scores[key][at], (distance >= 0) & (distance < in.window) ? load<Floats>(&scores[key][at]) : splat(-INFINITY));
    }
  }

  // Turns one vector of queries' scores into weights. Returns the factor by which their earlier sums shrink.
  Floats weigh(int num_keys, int at, Ints active) {
    const Floats old_peak = load<Floats>(many_peak + at), old_total = load<Floats>(many_total + at);
    Floats peak = splat(NO_SCORE);
    const auto score_of = [&](int key) { return load<Floats>(&scores[std::min(key, num_keys - 1)][at]); };
    for (int key = 0; key < num_keys; key += 4)  // In fours, since each step waits for the last.
      peak = larger(peak, larger(larger(score_of(key), score_of(key + 1)), larger(score_of(key + 2), score_of(key + 3))));
    peak = larger(old_peak, peak * scale);
    Floats total = {};
    const auto weight_of = [&](int key) {
      const Floats weight = exp2_for<T>(load<Floats>(&scores[key][at]) * scale - peak);
      total += weight;
      return (Words)weight;
    };
    for (int key = 0; key < num_keys; key += PER_WORD<T>) {
      Words word = weight_of(key);
      if constexpr (PER_WORD<T> == 2) {
        const Words next = key + 1 < num_keys ? weight_of(key + 1) : Words{};
        word = as_pairs(word, next);
      }
      store(&weights[key / PER_WORD<T>][at], word);
    }
    const Floats decay = exp2(old_peak - peak);
    store(many_peak + at, active ? peak : old_peak);
    store(many_total + at, active ? old_total * decay + total : old_total);
    return decay;
  }

  // The block's values as [keys / PER_WORD][dim] words: bfloat16 products pair each key with the next.
  const Word* value_words(const Block& block) {
    if constexpr (PER_WORD<T> == 1) {
      return reinterpret_cast<const Word*>(block.values);
    } else {
      for (int key = 0; key < block.length; key += 2) {
        const T* even = block.values + key * dim;
        for (int d = 0; d < dim; d += WIDTH) {
          const Words odd = key + 1 < block.length ? (Words)load_some(even + dim + d, dim - d) : Words{};
          store(rearranged + key / 2 * dim + d, ((Words)load_some(even + d, dim - d) >> 16) | odd);
        }
      }
      return rearranged;
    }
  }

  template <int QUERIES>
  void attend_few(const Block& block, int first) {
    alignas(64) float weight[QUERIES][KEY_BLOCK];
    float decay[QUERIES];
    for (int i = 0; i < QUERIES; i++) decay[i] = weigh_one(block, first + i, weight[i]);
    const Word *values = reinterpret_cast<const Word*>(block.values);
    const Word *next_keys = reinterpret_cast<const Word*>(upcoming.keys);
    const Word *next_values = reinterpret_cast<const Word*>(upcoming.values);
    for (int word = 0; word < words; word += WIDTH) {
      Floats sums[QUERIES][PER_WORD<T>] = {};
      const int fetched = word * upcoming.length;
      for (int key = 0; key < std::max(block.length, upcoming.length); key++) {
        if (key < upcoming.length) {
          __builtin_prefetch(next_keys + fetched + key * WIDTH, 0, 2);
          __builtin_prefetch(next_values + fetched + key * WIDTH, 0, 2);
        }
        if (key >= block.length) continue;
        const Words value = load<Words>(values + key * words + word);
        for (int i = 0; i < QUERIES; i++) {
          if constexpr (PER_WORD<T> == 1) {
            sums[i][0] += (Floats)value * weight[i][key];
          } else {
            sums[i][0] += (Floats)(value << 16) * weight[i][key];
            sums[i][1] += (Floats)(value & 0xffff0000) * weight[i][key];
          }
        }
      }
      for (int i = 0; i < QUERIES; i++) {
        if constexpr (PER_WORD<T> == 2) interleave(sums[i][0], sums[i][1], LANES);
        for (int part = 0; part < PER_WORD<T>; part++) {
          float* target = few_output + (first + i) * dim + word * PER_WORD<T> + part * WIDTH;
          store(target, load<Floats>(target) * decay[i] + sums[i][part]);
        }
      }
    }
  }

  // One query's weights for a block, padded with zeros to whole vectors. Returns the decay of its earlier sums.
  float weigh_one(const Block& block, int query, float* weight) {
    const Word* source = reinterpret_cast<const Word*>(in.queries + offset_of(query));
    const Word* keys = reinterpret_cast<const Word*>(block.keys);
    Floats peaks = splat(few_peak[query]);
    for (int first = 0; first < block.length; first += WIDTH) {
      Floats sums[WIDTH] = {};
      for (int word = 0; word < words; word += WIDTH) {
        const Words part = load<Words>(source + word);
#pragma GCC unroll 16
        for (int i = 0; i < WIDTH; i++)
          sums[i] = dot<T>(sums[i], part, load<Words>(keys + std::min(first + i, block.length - 1) * words + word));
      }
      const Ints key = load<Ints>(lane) + first, distance = position[query] - block.position - key;
      const Ints visible = (key < block.length) & (distance >= 0) & (distance < in.window);
      const Floats products = in.score_cap ? capped(sum_each(sums)) : sum_each(sums);
      const Floats score = visible ? products * scale : splat(-INFINITY);
      store(weight + first, score);
      peaks = larger(peaks, score);
    }
    const float peak = largest_of(peaks), decay = exp2(splat(few_peak[query] - peak))[0];
    Floats totals = {};
    for (int first = 0; first < block.length; first += WIDTH) {
      const Floats part = exp2(load<Floats>(weight + first) - peak);
      store(weight + first, part);
      totals += part;
    }
    few_peak[query] = peak;
    few_total[query] = few_total[query] * decay + sum_of(totals);
    return decay;
  }

  void merge_and_store() {
    for (int first = 0; first < num_queries; first += WIDTH) merge_and_store(first, std::min(WIDTH, num_queries - first));
  }

  void merge_and_store(int first, int count) {
    const Floats of_many = load<Floats>(many_peak + first), of_few = load<Floats>(few_peak + first);
    const Floats many = exp2(of_many - larger(of_many, of_few)), few = exp2(of_few - larger(of_many, of_few));
    const Floats normaliser = 1 / (many * load<Floats>(many_total + first) + few * load<Floats>(few_total + first));
    T* targets[WIDTH];
    for (int i = 0; i < count; i++) targets[i] = in.output + offset_of(first + i);
    for (int d = 0; d < dim; d += WIDTH) {
      Floats rows[WIDTH];
      UNROLLED(i, WIDTH) rows[i] = load<Floats>(&many_output[std::min(d + i, dim - 1)][first]) * many;
      transpose(rows);
      for (int i = 0; i < count; i++) {
        const Floats sum = rows[i] + load_some(few_output + (first + i) * dim + d, dim - d) * few[i];
        store_some(targets[i] + d, sum * normaliser[i], dim - d);
      }
    }
  }

  const AttentionInputs<T>& in;
  const int dim, words, group, kv_head, first_query, num_queries;
  const float scale;
  Block upcoming = {};
  alignas(64) int32_t lane[TILE], position[TILE];
  alignas(64) float many_peak[TILE], many_total[TILE], few_peak[TILE], few_total[TILE];
  alignas(64) Word query_columns[MAX_HEAD_DIM / PER_WORD<T>][TILE];
  alignas(64) float scores[KEY_BLOCK][TILE];
  alignas(64) Word weights[KEY_BLOCK / PER_WORD<T>][TILE];
  alignas(64) Word rearranged[KEY_BLOCK / 2 * MAX_HEAD_DIM + WIDTH];
  alignas(64) float many_output[MAX_HEAD_DIM][TILE];
  alignas(64) float few_output[TILE * MAX_HEAD_DIM];
};

template <class T>
void attend(const AttentionInputs<T>& in, int threads) {
  const int num_queries = in.num_rows * (in.num_heads / in.num_kv_heads);
  const int size = num_queries * in.num_kv_heads >= 2 * threads * TILE ? TILE : WIDTH;
  const int num_tiles = (num_queries + size - 1) / size;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int task = 0; task < num_tiles * in.num_kv_heads; task++) {
    const int first = (num_tiles - 1 - task % num_tiles) * size;  // Late rows see the most keys, so they start first.
    Tile<T>(in, task / num_tiles, first, std::min(size, num_queries - first)).run();
  }
}
