// Generates the next random numbers of many PCG64 streams at once.
//
// PCG64 advances its state by s -> a * s + c. If d is the difference between the next state and s, then the state k
// steps later is s + d * (1 + a + ... + a^(k-1)). So each number takes one multiplication. See also streams.py.
#pragma once

#include <cstdint>

// A 128-bit number with its high word first, as streams.py stores it.
struct Uint128 {
  uint64_t high;
  uint64_t low;

  operator unsigned __int128() const { return (unsigned __int128)high << 64 | low; }
};

struct Stream {
  Uint128 state;
  Uint128 difference;  // The next state minus this one.
};

// Writes the top 52 bits of each stream's next numbers to output [rows, count], with one row per stream.
// jumps[i] is 1 + a + ... + a^i, the factor that advances a stream by i + 1 steps.
inline void random_bits(const Stream* streams, const Uint128* jumps, uint64_t* output, int rows, int count,
                        int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 16)
  for (int64_t row = 0; row < rows; row++) {
    const unsigned __int128 start = streams[row].state;
    const unsigned __int128 difference = streams[row].difference;
    for (int i = 0; i < count; i++) {
      const unsigned __int128 state = start + difference * jumps[i];
      // PCG64's output is the xor of the two halves, rotated right by the state's top six bits.
      const uint64_t folded = uint64_t(state >> 64) ^ uint64_t(state);
      const uint64_t rotation = state >> 122;
      const uint64_t number = folded >> rotation | folded << (-rotation & 63);
      output[row * count + i] = number >> 12;
    }
  }
}
