// Stands in for csrc/common/cuda_ptx.cuh, which documents these functions.
#pragma once

#include <cuda_runtime.h>

#include <array>

#include "common/scalars.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(emulation::shared_memory());
}

inline float fast_log2(float value) { return std::log2(value); }
inline float fast_sqrt(float value) { return std::sqrt(value); }

inline uint32_t pack_halves(float first, float second) {
  return narrow<Half>(first).bits | uint32_t{narrow<Half>(second).bits} << 16;
}

inline float half_of(uint32_t pair, int which) { return widen(Half{uint16_t(pair >> 16 * which)}); }

inline float2 unpack_halves(uint32_t pair) { return {half_of(pair, 0), half_of(pair, 1)}; }

inline uint32_t square_halves(uint32_t pair) {
  return pack_halves(half_of(pair, 0) * half_of(pair, 0), half_of(pair, 1) * half_of(pair, 1));
}

inline int afresh(int value) { return value; }
inline void prefetch(const void*) {}

template <bool kTransposed>
uint4 load_matrices(const void* row) {
  const auto row_of = emulation::share(*static_cast<const uint4*>(row));
  const auto pair = [&](int matrix) {
    uint32_t bits = 0;
    for (int i = 0; i < 2; ++i) {
      const int group = emulation::lane() / 4, place = emulation::lane() % 4 * 2 + i;
      const auto halves =
          bit_cast<std::array<uint16_t, 8>>(row_of(8 * matrix + (kTransposed ? place : group)));
      bits |= uint32_t{halves[kTransposed ? group : place]} << 16 * i;
    }
    return bits;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline void multiply_add(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  struct Operands {
    uint32_t a[4], b[2];
  };
  const auto of = emulation::share(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
  const int group = emulation::lane() / 4, first_column = emulation::lane() % 4 * 2;
  for (int t = 0; t < 4; ++t) {
    const Operands rows = of(4 * group + t);
    for (int i = 0; i < 4; ++i) {
      const Operands column = of(4 * (first_column + i % 2) + t);
      for (int k = 0; k < 4; ++k) {
        sums[i] += half_of(rows.a[i / 2 + k / 2 * 2], k % 2) * half_of(column.b[k / 2], k % 2);
      }
    }
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
