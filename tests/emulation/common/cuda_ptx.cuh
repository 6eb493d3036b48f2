// Stands in for csrc/common/cuda_ptx.cuh, which documents these functions.
#pragma once

#include <cuda_runtime.h>

#include "common/scalars.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(emulation::shared_memory());
}

// Each caller is a barrier of its own, for the check that leaves them out.
inline void sync_team(std::source_location site = std::source_location::current()) {
  emulation::barrier(blockDim.y > 1, site);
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
  const auto [x, y, z, w] = *static_cast<const uint4*>(row);
  return emulation::load_matrices({x, y, z, w}, kTransposed);
}

using emulation::multiply_add;

}  // namespace univfast::UNIVFAST_BACKEND
