// Weights of 4 or 8 bits, which a product widens a chunk at a time. quantised.py says what the codes mean.
#pragma once

#include "tiles.h"

template <int BITS>
struct Signed {
  static constexpr int PER_WORD = 32 / BITS;

  template <int... CODE>
  static Floats every_value(std::integer_sequence<int, CODE...>) {
    return Floats{float(CODE < WIDTH / 2 ? CODE : CODE - WIDTH)...};
  }

  static Floats value(Words words, int part) {
    if constexpr (WIDTH == 1 << BITS) return look_up(every_value(LANES), words >> (BITS * part));
    return __builtin_convertvector((Ints)(words << (32 - BITS * (part + 1))) >> (32 - BITS), Floats);
  }
};

struct E4M3 {
  static constexpr int PER_WORD = 4;
  static Floats value(Words words, int part) {
    const Words top = words << (24 - 8 * part);
    const Floats normal = (Floats)(((top & 0x7f000000) >> 4) + (120 << 23));
    const Floats subnormal = normal * 2.0f - 0.015625f;  // The smaller of the two exactly where the exponent is 0.
    return (Floats)((Words)(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
  }
};

constexpr int CODES_AHEAD = 32 * PANEL;  // With few rows, widening is most of the work, so the fetching goes on meanwhile.

template <class Code, class T>
struct Coded : Alike<T> {
  static constexpr int WIDENS_BY = Code::PER_WORD / PER_WORD<T>, MOST_TILES_UNWIDENED = 0;
  static constexpr int input_words(int weight_words) { return WIDENS_BY * weight_words; }

  // `weights` starts at word `first` of its panel.
  static void widen(const Word* weights, int first, int words, const Groups& groups, Word* target) {
    for (int k = 0, group = first / groups.words; k < words; group++) {
      const int end = std::min(words, (group + 1) * groups.words - first);
      UNROLLED(v, PANEL_VECTORS) {
        const int at = group * PANEL + v * WIDTH;
        const Floats scale = groups.scales ? load<Floats>(groups.scales + at) : splat(1);
        const Floats offset = groups.offsets ? load<Floats>(groups.offsets + at) : Floats{};
        if (groups.scales) __builtin_prefetch(groups.scales + at + 2 * PANEL);
        if (groups.offsets) __builtin_prefetch(groups.offsets + at + 2 * PANEL);
        for (int word = k; word < end; word++) {
          __builtin_prefetch(weights + word * PANEL + v * WIDTH + CODES_AHEAD, 0, 2);
          const Words codes = load<Words>(weights + word * PANEL + v * WIDTH);
          const auto wide = [&](int part) { return (Words)(Code::value(codes, part) * scale + offset); };
          UNROLLED(part, WIDENS_BY) {
            Word* place = target + (WIDENS_BY * word + part) * PANEL + v * WIDTH;
            if constexpr (PER_WORD<T> == 1) store(place, wide(part));
            else store(place, as_pairs(wide(2 * part), wide(2 * part + 1)));
          }
        }
      }
      k = end;
    }
  }
};
