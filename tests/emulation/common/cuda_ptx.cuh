// Stands in for csrc/common/cuda_ptx.cuh, which documents these functions.
#pragma once

#include <cuda_runtime.h>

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

inline uint32_t square_halves(uint32_t pair) {
  return pack_halves(half_of(pair, 0) * half_of(pair, 0), half_of(pair, 1) * half_of(pair, 1));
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
