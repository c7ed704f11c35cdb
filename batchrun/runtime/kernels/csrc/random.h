// The next numbers of many PCG64 streams. streams.py says how they are found.
#pragma once

#include <cstdint>

struct Wide {
  uint64_t high, low;

  operator unsigned __int128() const { return (unsigned __int128)high << 64 | low; }
};

struct Stream {
  Wide state, difference;
};

inline void random_bits(const Stream* streams, const Wide* jumps, uint64_t* output, int rows, int count, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 16)
  for (int64_t row = 0; row < rows; row++) {
    const unsigned __int128 start = streams[row].state, difference = streams[row].difference;
    for (int i = 0; i < count; i++) {
      const unsigned __int128 state = start + difference * jumps[i];
      const uint64_t mixed = uint64_t(state >> 64) ^ uint64_t(state), turn = state >> 122;
      output[row * count + i] = (mixed >> turn | mixed << (-turn & 63)) >> 12;
    }
  }
}
