// Products of bfloat16 values on Intel's matrix units (AMX).
//
// There are eight registers, each a square of SIDE by SIDE words. Four hold sums, and the others operands.
#pragma once

#include "simd.h"

#ifdef __AMX_BF16__
template <class T>
constexpr bool ON_AMX = PER_WORD<T> == 2;
#else
template <class T>
constexpr bool ON_AMX = false;
#endif

namespace amx {

constexpr int SIDE = 16;

constexpr int whole(int count, int unit = SIDE) { return (count + unit - 1) / unit * unit; }

// Holds the thread's registers while it lives. Other libraries give them other shapes between our calls.
template <bool IS_NEEDED>
struct Registers {
  Registers() {
    struct alignas(64) Shapes {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE};
    };
    static constexpr Shapes shapes;
    if constexpr (IS_NEEDED) asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~Registers() {
    if constexpr (IS_NEEDED) asm volatile("tilerelease");
  }
};

// GCC's intrinsics do not declare the memory that they touch. Strides are in words.
template <int TO>
inline void load(const void* source, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(stride), "i"(TO) : "memory");
}

// For what is read once, and should not push the other operand out of the first-level cache.
template <int TO>
inline void stream(const void* source, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(stride), "i"(TO) : "memory");
}

template <int FROM>
inline void store(void* target, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(target), "r"(stride), "i"(FROM) : "memory");
}

template <int SUMS>
inline void start(const float* earlier, int64_t stride, bool is_first) {
  if (is_first) asm volatile("tilezero %%tmm%c0" : : "i"(SUMS));
  else load<SUMS>(earlier, stride);
}

template <int SUMS, int LEFT, int RIGHT>
inline void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(LEFT), "i"(RIGHT));
}

// Word k of row i is at first[k / SIDE * step + i * stride + k % SIDE].
struct Left {
  const Word* first;
  int64_t stride, step;
};

// Sets or adds to ROWS by COLUMNS squares of sums, at most four. `right` is [depth][STRIDE] and `sums` [rows][STRIDE].
// The depth is a multiple of SIDE. `meanwhile` is called after each SIDE words of it.
template <int ROWS, int COLUMNS, int STRIDE, class Meanwhile>
inline void multiply(Left left, const Word* right, int depth, float* sums, bool is_first, Meanwhile meanwhile) {
  const auto each_square = [](auto body) {
    const auto visit = [&](auto index) {
      if constexpr (index.value < ROWS * COLUMNS) body(index);
    };
    visit(std::integral_constant<int, 0>{}), visit(std::integral_constant<int, 1>{});
    visit(std::integral_constant<int, 2>{}), visit(std::integral_constant<int, 3>{});
  };
  const auto place = [&](int square) { return sums + (square % ROWS * STRIDE + square / ROWS) * SIDE; };
  each_square([&](auto square) { start<square.value>(place(square), STRIDE, is_first); });
  for (int k = 0; k < depth; k += SIDE, left.first += left.step, right += SIDE * STRIDE) {
    each_square([&](auto square) {
      constexpr int ROW = square.value % ROWS, COLUMN = square.value / ROWS;
      if constexpr (COLUMN == 0) stream<4 + ROW>(left.first + ROW * SIDE * left.stride, left.stride);
      if constexpr (ROW == 0) load<6 + COLUMN % 2>(right + COLUMN * SIDE, STRIDE);
      add_product<square.value, 4 + ROW, 6 + COLUMN % 2>();
    });
    meanwhile();
  }
  each_square([&](auto square) { store<square.value>(place(square), STRIDE); });
}

}  // namespace amx
