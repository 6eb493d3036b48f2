// Sorts each lane of an array of vectors by itself, with a bitonic network. No key changes lanes,
// so a step is one maximum and one minimum for a vector's worth of rows.
#pragma once

#include "common/simd_lanes.h"

namespace univfast::UNIVFAST_BACKEND {

class LaneSort {
  using Keys = Vector<int32_t>;

 public:
  static constexpr int kBlock = kRegisters / 2;  // vectors that are sorted in registers

  // From the highest down. `count` is a multiple of kBlock.
  UNIVFAST_HOT static void sort(Keys* keys, int count) {
    for_each_block(keys, count, [](Block& block) { sort_runs<kBlock>(block); });
    for (int run = 2 * kBlock; run < 2 * count; run *= 2) {
      // Keys past the end would be the lowest, so they would never move.
      for (int middle = run / 2; middle < count; middle += run) {
        for (int i = 0; i < std::min(run / 2, count - middle); ++i) {
          exchange(keys[middle - 1 - i], keys[middle + i]);
        }
      }
      for (int gap = run / 4; gap >= kBlock; gap /= 2) {
        for (int middle = gap; middle < count; middle += 2 * gap) {
          for (int i = middle; i < std::min(middle + gap, count); ++i) {
            exchange(keys[i - gap], keys[i]);
          }
        }
      }
      for_each_block(keys, count, [](Block& block) { merge<kBlock / 2>(block); });
    }
  }

 private:
  using Block = Keys[kBlock];

  template <class Body>
  UNIVFAST_INLINE static void for_each_block(Keys* keys, int count, Body body) {
    for (Keys* first = keys; first < keys + count; first += kBlock) {
      Block block;
      unroll<kBlock>([&](int i) { block[i] = first[i]; });
      body(block);
      unroll<kBlock>([&](int i) { first[i] = block[i]; });
    }
  }

  UNIVFAST_INLINE static void exchange(Keys& earlier, Keys& later) {
    const Keys a = earlier, b = later;
    earlier = maximum(a, b), later = smaller(a, b);
  }

  template <int mask>
  UNIVFAST_INLINE static void exchange(Block& block) {
    unroll<kBlock>([&](int i) {
      if (i < (i ^ mask)) exchange(block[i], block[i ^ mask]);
    });
  }

  template <int gap>
  UNIVFAST_INLINE static void merge(Block& block) {
    if constexpr (gap > 0) exchange<gap>(block), merge<gap / 2>(block);
  }

  template <int length>
  UNIVFAST_INLINE static void sort_runs(Block& block) {
    if constexpr (length > 2) sort_runs<length / 2>(block);
    exchange<length - 1>(block);
    merge<length / 4>(block);
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
