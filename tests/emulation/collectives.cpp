// What a warp computes together. csrc/common/cuda_ptx.cuh documents the matrices' layouts.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "emulation.h"

namespace emulation {
namespace {

template <class T>
const T* share(const T& own) {
  static_assert(sizeof own <= kMostMessageBytes);
  return static_cast<const T*>(exchange(&own, sizeof own));
}

}  // namespace

uint64_t shuffle(uint64_t own, int source) { return share(own)[source]; }

uint32_t sum_over_warp(uint32_t own) {
  const uint32_t* all = share(own);
  return std::accumulate(all, all + 32, uint32_t{0});
}

uint32_t max_over_warp(uint32_t own) {
  const uint32_t* all = share(own);
  return std::accumulate(all, all + 32, own, [](auto a, auto b) { return std::max(a, b); });
}

uint4 load_matrices(uint4 row, bool transposed) {
  using Halves = std::array<uint16_t, 8>;
  const Halves* rows = share(std::bit_cast<Halves>(row));
  const int lane = thread_index().x;
  Halves own;
  for (int i = 0; i < 8; ++i) {
    const int group = lane / 4, place = lane % 4 * 2 + i % 2;
    own[i] = rows[i / 2 * 8 + (transposed ? place : group)][transposed ? group : place];
  }
  return std::bit_cast<uint4>(own);
}

void multiply_add(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  // A lane's four elements of each of its two rows of `a`, and of its column of `b`.
  using Operands = std::array<std::array<float, 4>, 3>;
  const auto halves =
      std::bit_cast<std::array<_Float16, 12>>(std::array{a.x, a.z, a.y, a.w, b0, b1});
  Operands own;
  for (int i = 0; i < 12; ++i) own[i / 4][i % 4] = halves[i];
  const Operands* of = share(own);
  const int lane = thread_index().x, group = lane / 4, first_column = lane % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    float terms[4] = {};
    for (int t = 0; t < 4; ++t) {
      const auto &row = of[4 * group + t][i / 2], &column = of[4 * (first_column + i % 2) + t][2];
      for (int k = 0; k < 4; ++k) terms[k] += row[k] * column[k];
    }
    for (const float term : terms) sums[i] += term;
  }
}

}  // namespace emulation
