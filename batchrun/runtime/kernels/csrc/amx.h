// Matrix products of bfloat16 values on Intel's matrix units (AMX).
//
// AMX has eight tile registers. Each holds a "square" of SIDE by SIDE 32-bit words, where a word is one fp32 sum or two
// bfloat16 values. We use registers 0 to 3 for sums, 4 and 5 for left operands, and 6 and 7 for right operands.
#pragma once

#include "simd.h"

// Whether this build multiplies values of type T on the matrix units.
#ifdef __AMX_BF16__
template <class T>
constexpr bool ON_AMX = PER_WORD<T> == 2;
#else
template <class T>
constexpr bool ON_AMX = false;
#endif

namespace amx {

constexpr int SIDE = 16;
constexpr int FIRST_LEFT_REGISTER = 4;
constexpr int FIRST_RIGHT_REGISTER = 6;

// Configures the thread's tile registers on construction, and releases them on destruction. It does nothing unless
// IS_NEEDED. Every kernel call must do this, because other libraries may reconfigure the registers between our calls.
template <bool IS_NEEDED>
struct Registers {
  Registers() {
    struct alignas(64) Shapes {  // This is the layout that the instruction ldtilecfg reads.
      uint8_t palette = 1;
      uint8_t unused[15] = {};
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

// The next functions use assembly because GCC's intrinsics do not declare the memory that they touch. A stride is the
// number of words from one row of a square to the next.

// Loads a square into register TO.
template <int TO>
inline void load(const void* source, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(stride), "i"(TO) : "memory");
}

// Loads a square with a hint that it is read only once, so that it does not evict the other operand from the L1 cache.
template <int TO>
inline void stream(const void* source, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(stride), "i"(TO) : "memory");
}

// Stores the square in register FROM.
template <int FROM>
inline void store(void* target, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(target), "r"(stride), "i"(FROM) : "memory");
}

// Initialises register SUMS: to zeros if `is_first`, and otherwise to `earlier_sums`.
template <int SUMS>
inline void start(const float* earlier_sums, int64_t stride, bool is_first) {
  if (is_first) {
    asm volatile("tilezero %%tmm%c0" : : "i"(SUMS));
  } else {
    load<SUMS>(earlier_sums, stride);
  }
}

// Adds the matrix product of registers LEFT and RIGHT to register SUMS.
template <int SUMS, int LEFT, int RIGHT>
inline void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(LEFT), "i"(RIGHT));
}

// The left operand of a product. Word k of row i is at first[k / SIDE * step + i * stride + k % SIDE].
struct Left {
  const Word* first;
  int64_t stride;  // The number of words from one row to the next.
  int64_t step;    // The number of words from one square to the next along a row.
};

// Multiplies `left` by `right` [depth][STRIDE]. The product overwrites `sums` [rows][STRIDE] if `is_first`, and is
// otherwise added to it. It covers ROWS by COLUMNS squares, which must be at most four in total.
// `depth` is a multiple of SIDE. `meanwhile` is called after every SIDE words of depth, so the caller can prefetch.
template <int ROWS, int COLUMNS, int STRIDE, class Meanwhile>
inline void multiply(Left left, const Word* right, int depth, float* sums, bool is_first, Meanwhile meanwhile) {
  // An instruction names its registers, so each square's number must be a compile-time constant.
  const auto for_each_square = [](auto body) {
    const auto visit = [&](auto square) {
      if constexpr (square.value < ROWS * COLUMNS) body(square);
    };
    visit(std::integral_constant<int, 0>{});
    visit(std::integral_constant<int, 1>{});
    visit(std::integral_constant<int, 2>{});
    visit(std::integral_constant<int, 3>{});
  };
  // Squares are numbered column by column.
  const auto sums_of = [&](int square) { return sums + (square % ROWS * STRIDE + square / ROWS) * SIDE; };

  for_each_square([&](auto square) { start<square.value>(sums_of(square), STRIDE, is_first); });
  for (int k = 0; k < depth; k += SIDE) {
    for_each_square([&](auto square) {
      constexpr int ROW = square.value % ROWS;
      constexpr int COLUMN = square.value / ROWS;
      constexpr int LEFT = FIRST_LEFT_REGISTER + ROW;
      constexpr int RIGHT = FIRST_RIGHT_REGISTER + COLUMN % 2;
      // Each operand is loaded by the first square that needs it.
      if constexpr (COLUMN == 0) stream<LEFT>(left.first + ROW * SIDE * left.stride, left.stride);
      if constexpr (ROW == 0) load<RIGHT>(right + COLUMN * SIDE, STRIDE);
      add_product<square.value, LEFT, RIGHT>();
    });
    meanwhile();
    left.first += left.step;
    right += SIDE * STRIDE;
  }
  for_each_square([&](auto square) { store<square.value>(sums_of(square), STRIDE); });
}

}  // namespace amx
