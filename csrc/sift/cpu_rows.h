// Rows of floats that are computed on demand, and weighted sums of them.
#pragma once

#include <span>
#include <vector>

#include "common/memory.h"
#include "common/simd_lanes.h"

namespace univfast::UNIVFAST_BACKEND {

// Rows are processed in whole blocks, so each needs room for one block past its end.
constexpr int kBlockVectors = 4, kBlock = kBlockVectors * kLanes<float>;

inline Buffer<float> zeroed_floats(int64_t count) {
  Buffer<float> buffer(count);
  std::fill_n(buffer.data(), count, 0.0f);
  return buffer;
}

// Keeps the latest rows of an image. A row lasts until one `capacity` rows away is asked for.
class RowCache {
 public:
  RowCache(int64_t capacity, int64_t length)
      : pitch_(round_up(length, kBlock) + kLanes<float>),  // uneven, to spread over cache sets
        held_(capacity, -1),
        rows_(capacity * pitch_) {}

  template <class Fill>
  const float* get(int64_t index, Fill&& fill) {
    const int64_t slot = index % held_.size();
    float* const row = rows_.data() + slot * pitch_;
    if (std::exchange(held_[slot], index) != index) fill(row);
    return row;
  }

 private:
  const int64_t pitch_;
  std::vector<int64_t> held_;
  const Buffer<float> rows_;
};

// target = the sum over i of taps[i] * rows[i]
UNIVFAST_HOT inline void combine_rows(std::span<const float> taps, const float* const* rows,
                                      int64_t length, float* target) {
  for (int64_t x = 0; x < length; x += kBlock) {
    Vector<float> sums[kBlockVectors] = {};
    for (size_t i = 0; i < taps.size(); ++i) {
      unroll<kBlockVectors>(
          [&](int v) { sums[v] += taps[i] * load(rows[i] + x + v * kLanes<float>); });
    }
    unroll<kBlockVectors>([&](int v) { store(target + x + v * kLanes<float>, sums[v]); });
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
