// Attention over the token tree, with an online softmax in fp32.
//
// A query is one row of the step under one query head. Its keys are taken in blocks that start at multiples of
// KEY_BLOCK along its path, wherever the tree branches, and every query meets a block with the same arithmetic. So its
// result depends on its own keys alone. A block belongs to the segment in which it ends, and gathers its start from the
// segments above. A tile of adjacent queries rearranges each block once for all of them that see it.
#pragma once

#include <cmath>

#include "product.h"

constexpr int KEY_BLOCK = 64, BLOCK_VECTORS = KEY_BLOCK / WIDTH;
constexpr int MAX_HEAD_DIM = 256;
constexpr int MOST_TILE_QUERIES = 384, TILES_PER_THREAD = 6;
constexpr float NO_SCORE = -1e30f;  // Finite, so that the difference of two is not NaN.
constexpr float HEADROOM = 16;      // Weights may grow by so many powers of two before earlier sums are scaled down.

struct Segment {  // As in step.py.
  int32_t row_start, own_end, row_end, slot, position, length;
};

struct Link {
  int parent;  // Or -1.
  int start;   // The keys above it on its path. That is its position, unless the cache is pruned.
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

// Memory that is needed next, and is fetched a line at a time meanwhile: decoding is bound by it.
struct Ahead {
  const char *next, *end;

  void fetch(int lines) {
    for (; lines > 0 && next < end; lines--, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// Rows of `left` times [depth][KEY_BLOCK] words of `right`, set or added to the first vectors of [ROWS][KEY_BLOCK] sums.
template <class T, int ROWS, int VECTORS, bool ADDS>
__attribute__((noinline)) void multiply_rows(const Word* left, int64_t stride, const Word* right, int depth, float* target,
                                             Ahead& ahead) {
  Floats sums[ROWS][VECTORS];
  UNROLLED(i, ROWS) UNROLLED(v, VECTORS) sums[i][v] = ADDS ? load<Floats>(target + i * KEY_BLOCK + v * WIDTH) : Floats{};
  const auto add = [&] {
    Words column[VECTORS];
    UNROLLED(v, VECTORS) column[v] = load<Words>(right + v * WIDTH);
    UNROLLED(i, ROWS) {
      const Words word = left[i * stride] + Words{};
      UNROLLED(v, VECTORS) sums[i][v] = dot<T>(sums[i][v], column[v], word);
    }
    left++, right += KEY_BLOCK;
  };
  const Word* end = left + depth;
  for (; left < end && ahead.next < ahead.end; ahead.next += 128)
    __builtin_prefetch(ahead.next, 0, 2), __builtin_prefetch(ahead.next + 64, 0, 2), add();
  while (left < end) add();
  UNROLLED(i, ROWS) UNROLLED(v, VECTORS) store(target + i * KEY_BLOCK + v * WIDTH, sums[i][v]);
}

template <class T>
class Tile {
 public:
  static constexpr int ROWS = ON_AMX<T> ? AMX_ROWS : PANEL_ROWS;  // The queries that meet a block together.

  Tile(const AttentionInputs<T>& inputs, const Link* links, int kv_head, int first_query, int num_queries)
      : in(inputs), links(links), dim(inputs.head_dim), words(dim / PER_WORD<T>), padded_words(amx::whole(words, WIDTH)),
        vectors(padded_words * PER_WORD<T> / WIDTH), group(inputs.num_heads / inputs.num_kv_heads), kv_head(kv_head),
        first_query(first_query), num_queries(num_queries), scale(LOG2_E / std::sqrt(float(dim))) {}

  void run() {
    const amx::Registers<ON_AMX<T>> registers;
    start();
    for (int index = 0; index < in.num_segments; index++) cut_into_blocks(index);
    advance({});
    for (int query = 0; query < num_queries; query++) finish(query);
  }

 private:
  static constexpr int DEPTH = KEY_BLOCK / PER_WORD<T>;  // Of a block's weights, in words.

  struct Block {
    int segment, start, length;  // `start` counts along the path.
    int begin, end;              // The tile's queries that see it.
    bool is_all_seen;
  };

  int64_t offset_of(int query) const {
    const int index = first_query + query;
    return (int64_t(index / group) * in.num_heads + kv_head * group + index % group) * dim;
  }

  // Outputs and values lie in panels of KEY_BLOCK columns. In bfloat16, a vector of even dimensions precedes one of odd.
  float* output_at(int query, int v) const {
    return outputs + (v / BLOCK_VECTORS * num_queries + query) * KEY_BLOCK + v % BLOCK_VECTORS * WIDTH;
  }

  void start() {
    const int num_outputs = amx::whole(vectors * WIDTH, KEY_BLOCK) * num_queries;
    queries = scratch<Word, 4>((num_queries + ROWS) * padded_words), outputs = scratch<float, 5>(num_outputs);
    std::memset(outputs, 0, num_outputs * sizeof(float));
    for (int query = 0; query < num_queries; query++) {
      const T* source = in.queries + offset_of(query);
      for (int word = 0; word < words; word += WIDTH) store(queries + query * padded_words + word, words_of(source, word));
      position[query] = in.positions[(first_query + query) / group];
      peak[query] = NO_SCORE, total[query] = Floats{};
    }
  }

  Floats words_of(const T* row, int first) const { return load_some(reinterpret_cast<const float*>(row) + first, words - first); }

  void cut_into_blocks(int index) {
    const Segment& segment = in.segments[index];
    const int begin = std::max(segment.row_start * group - first_query, 0);
    const int end = std::min(segment.row_end * group - first_query, num_queries);
    if (begin >= end) return;
    const int shift = links[index].start - segment.position, end_key = links[index].start + segment.length;
    int own_end = begin;  // Own queries come first, by position.
    while (own_end < end && position[own_end] + shift < end_key) own_end++;
    const auto [lowest, highest] = std::minmax_element(position + begin, position + end);
    const int earliest = *lowest + shift - in.window + 1;
    for (int start = std::max(links[index].start, earliest) / KEY_BLOCK * KEY_BLOCK, from = begin; start < end_key; start += KEY_BLOCK) {
      while (from < own_end && position[from] + shift < start) from++;
      const int until = start + KEY_BLOCK <= end_key ? end : own_end;
      const int last = until > own_end || from == until ? end_key : position[until - 1] + shift + 1;
      const bool is_all_seen = start + KEY_BLOCK - 1 <= *lowest + shift && *highest + shift - start < in.window;
      if (from < until) advance({index, start, std::min(last - start, KEY_BLOCK), from, until, is_all_seen});
    }
  }

  // Works one block behind, so that the next can be fetched meanwhile.
  void advance(Block next) {
    const Block block = std::exchange(upcoming, next);
    if (block.length == 0) return;
    const int skipped = std::max(links[next.segment].start - next.start, 0);
    const auto ahead_in = [&](const T* cache) {
      const T* first = cache + place_of(next.segment, next.start + skipped);
      return Ahead{reinterpret_cast<const char*>(first), reinterpret_cast<const char*>(first + std::max(next.length - skipped, 0) * dim)};
    };
    Ahead next_keys = ahead_in(in.keys), next_values = ahead_in(in.values);
    gather(block, next_keys);
    // Groups differ by one query at most, since a thin one would wait on its own sums.
    const int count = block.end - block.begin, num_groups = (count + ROWS - 1) / ROWS;
    for (int at = 0; at < num_groups; at++)
      attend(block, block.begin + count * at / num_groups, block.begin + count * (at + 1) / num_groups, next_values);
  }

  int64_t place_of(int segment, int key) const {
    return (kv_head * in.num_slots + in.segments[segment].slot + key - links[segment].start) * dim;
  }

  // Keys as [word][key], and values as [word of keys][dimension]. Both are padded with the last key, which gets no weight.
  void gather(const Block& block, Ahead& ahead) {
    int64_t places[KEY_BLOCK];
    for (int key = block.length - 1, segment = block.segment; key >= 0; key--) {
      while (block.start + key < links[segment].start) segment = links[segment].parent;
      places[key] = place_of(segment, block.start + key);
    }
    std::fill(places + block.length, places + KEY_BLOCK, places[block.length - 1]);
    for (int first = 0; first < block.length; first += WIDTH) {
      for (int word = 0; word < words; word += WIDTH) {
        Floats square[WIDTH];
        if (word + WIDTH <= words) UNROLLED(i, WIDTH) square[i] = load<Floats>(in.keys + places[first + i] + word * PER_WORD<T>);
        else for (int i = 0; i < WIDTH; i++) square[i] = words_of(in.keys + places[first + i], word);
        ahead.fetch(WIDTH * WIDTH / 32);
        transpose(square);
        UNROLLED(i, WIDTH) store(&keys[word + i][first], square[i]);
      }
    }
    for (int word = 0; word < words; word += WIDTH) {
      const int column = word * PER_WORD<T>;
      for (int k = 0; k < depth_of(block.length); k++) {
        Word* target = &values[column / KEY_BLOCK][k][column % KEY_BLOCK];
        const Words first = (Words)words_of(in.values + places[k * PER_WORD<T>], word);
        if constexpr (PER_WORD<T> == 1) {
          store(target, first);
        } else {
          const Words second = (Words)words_of(in.values + places[2 * k + 1], word);
          store(target, (first & 0xffff) | (second << 16));
          store(target + WIDTH, (first >> 16) | (second & 0xffff0000));
        }
        ahead.fetch(1);
      }
    }
  }

  static int depth_of(int num_keys) { return amx::whole((num_keys + PER_WORD<T> - 1) / PER_WORD<T>, ON_AMX<T> ? amx::SIDE : 1); }

  // Keys that none of the queries sees are left out. They would only add zeros.
  void attend(const Block& block, int begin, int end, Ahead& ahead) {
    const int rows = end - begin, origin = block.start + in.segments[block.segment].position - links[block.segment].start;
    const int length = block.is_all_seen ? KEY_BLOCK : std::min(*std::max_element(position + begin, position + end) - origin + 1, block.length);
    multiply<false>(queries + begin * padded_words, padded_words, rows, keys[0], ON_AMX<T> ? padded_words : words,
                    (length + WIDTH - 1) / WIDTH, scores[0], ahead);
    if (in.score_cap) cap_scores(rows, length);
    if (block.is_all_seen) weigh<false>(begin, rows, origin, length);
    else weigh<true>(begin, rows, origin, length);
    for (int v = 0; v < vectors; v += BLOCK_VECTORS)
      multiply<true>(weights[0], DEPTH, rows, values[v / BLOCK_VECTORS][0], depth_of(length),
                     std::min(vectors - v, BLOCK_VECTORS), output_at(begin, v), ahead);
  }

  template <bool ADDS>
  void multiply(const Word* left, int stride, int rows, const Word* right, int depth, int count, float* target, Ahead& ahead) {
    if constexpr (ON_AMX<T>) {
      // Whole squares would reach the sums of other queries, so those are added afterwards.
      float* sums = scores[0];
      for (int v = 0; v < count; v += 2)
        with_constant<2>(amx::whole(rows) / amx::SIDE, [&](auto high) {
          with_constant<2>(count - v, [&](auto wide) {
            amx::multiply<high.value, wide.value, KEY_BLOCK>({left, stride, amx::SIDE}, right + v * WIDTH, depth,
                                                             sums + v * WIDTH, true, [&] { ahead.fetch(16); });
          });
        });
      for (int i = 0; ADDS && i < rows; i++)
        for (int at = i * KEY_BLOCK; at < i * KEY_BLOCK + count * WIDTH; at += WIDTH)
          store(target + at, load<Floats>(target + at) + load<Floats>(sums + at));
    } else {
      // Few rows leave registers for more columns, which keeps enough sums under way.
      with_constant<ROWS>(rows, [&](auto high) {
        constexpr int WIDE = WIDTH == 16 ? PANEL_VECTORS : high.value <= 2 ? 4 : PANEL_VECTORS;
        for (int v = 0; v < count; v += WIDE)
          with_constant<WIDE>(count - v, [&](auto wide) {
            multiply_rows<T, high.value, wide.value, ADDS>(left, stride, right + v * WIDTH, depth, target + v * WIDTH, ahead);
          });
      });
    }
  }

  // Turns scores into weights. `origin` is the position of the block's first key.
  template <bool IS_PARTIAL>
  __attribute__((noinline)) void weigh(int begin, int rows, int origin, int length) {
    const int count = IS_PARTIAL ? (length + WIDTH - 1) / WIDTH : BLOCK_VECTORS;
    const Floats factor = splat(scale);
    for (int row = 0; row < rows; row++) {
      Floats largest = splat(NO_SCORE);
      for (int v = 0; v < count; v++) {
        Floats score = load<Floats>(&scores[row][v * WIDTH]);
        if constexpr (IS_PARTIAL) {
          const Words distance = (Words)(position[begin + row] - origin - v * WIDTH - lane_numbers(LANES));
          store(&scores[row][v * WIDTH], score = distance < uint32_t(in.window) ? score : splat(-INFINITY));
        }
        largest = larger(largest, score);
      }
      largest *= factor;
      if (any_above(largest, peak[begin + row] + HEADROOM)) raise_peak(begin + row, largest_of(largest));
    }
    for (int row = 0; row < rows; row++) {
      const Floats lowered = splat(-peak[begin + row]);
      Floats own[BLOCK_VECTORS], sum = total[begin + row];
      UNROLLED(v, BLOCK_VECTORS)
        sum += own[v] = v < count ? exp2_for<T>(fused(load<Floats>(&scores[row][v * WIDTH]), factor, lowered)) : Floats{};
      total[begin + row] = sum;
      UNROLLED(v, BLOCK_VECTORS / PER_WORD<T>) store_several(reinterpret_cast<T*>(&weights[row][v * WIDTH]), own + v * PER_WORD<T>);
    }
  }

  __attribute__((noinline)) void raise_peak(int query, float higher) {
    const float before = std::exchange(peak[query], higher);
    if (before == NO_SCORE) return;
    const Floats decay = exp2(splat(before - higher));
    total[query] *= decay;
    for (int v = 0; v < vectors; v++) store(output_at(query, v), load<Floats>(output_at(query, v)) * decay);
  }

  void cap_scores(int rows, int length) {
    const float cap = in.score_cap * LOG2_E / scale;  // `scale` has yet to be applied.
    for (int row = 0; row < rows; row++)
      for (float* at = scores[row]; at < scores[row] + length; at += WIDTH)
        store(at, cap - 2 * cap / one_plus_exp(load<Floats>(at) * (2 / cap)));
  }

  void finish(int query) {
    const float normaliser = 1 / sum_of(total[query]);
    T* target = in.output + offset_of(query);
    for (int v = 0; v < vectors; v += PER_WORD<T>) {
      Floats parts[PER_WORD<T>];
      UNROLLED(part, PER_WORD<T>) parts[part] = load<Floats>(output_at(query, v + part)) * normaliser;
      if constexpr (PER_WORD<T> == 2) interleave(parts[0], parts[1], LANES);
      UNROLLED(part, PER_WORD<T>)
        if (const int at = (v + part) * WIDTH; at < dim) store_some(target + at, parts[part], dim - at);
    }
  }

  const AttentionInputs<T>& in;
  const Link* links;
  const int dim, words, padded_words, vectors, group, kv_head, first_query, num_queries;
  const float scale;
  Block upcoming = {};
  Word* queries;
  float* outputs;
  int32_t position[MOST_TILE_QUERIES];
  float peak[MOST_TILE_QUERIES];
  Floats total[MOST_TILE_QUERIES];  // A lane for each of a vector's keys.
  alignas(64) Word keys[MAX_HEAD_DIM / PER_WORD<T>][KEY_BLOCK];
  alignas(64) Word values[MAX_HEAD_DIM / KEY_BLOCK][DEPTH][KEY_BLOCK];
  alignas(64) float scores[ROWS][KEY_BLOCK];
  alignas(64) Word weights[ROWS][DEPTH];
};

// Segments come depth first, so one's parent is the latest whose rows hold its own.
inline std::vector<Link> links_of(const Segment* segments, int count) {
  std::vector<Link> links(count);
  for (int index = 0; index < count; index++) {
    int parent = index - 1;
    while (parent >= 0 && segments[parent].row_end <= segments[index].row_start) parent = links[parent].parent;
    links[index] = {parent, parent < 0 ? 0 : links[parent].start + segments[parent].length};
  }
  return links;
}

template <class T>
void attend(const AttentionInputs<T>& in, int threads) {
  const std::vector<Link> links = links_of(in.segments, in.num_segments);
  const int group = in.num_heads / in.num_kv_heads, num_queries = in.num_rows * group;
  const int wanted = amx::whole(num_queries * in.num_kv_heads / (TILES_PER_THREAD * threads) + 1, group);
  const int size = std::min(amx::whole(wanted, Tile<T>::ROWS), MOST_TILE_QUERIES), num_tiles = (num_queries + size - 1) / size;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int task = 0; task < num_tiles * in.num_kv_heads; task++) {
    const int first = (num_tiles - 1 - task / in.num_kv_heads) * size;  // Late rows see the most keys, so they start first.
    Tile<T>(in, links.data(), task % in.num_kv_heads, first, std::min(size, num_queries - first)).run();
  }
}
