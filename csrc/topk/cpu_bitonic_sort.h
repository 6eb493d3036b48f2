// Sorts a few vectors of 32-bit keys in registers, by a bitonic network.
//
// A key's position rides in its lowest bits, which makes the sort stable. Where the keys span too
// wide a range to leave room, they lose those bits, and the order holds only if no two then tie.
#pragma once

#include "common/simd_lanes.h"
#include "common/sort_keys.h"

namespace univfast::UNIVFAST_BACKEND {

template <int vectors>
class SortingNetwork {
  using Keys = Vector<int32_t>;
  using Words = Vector<uint32_t>;
  static constexpr int kWidth = kLanes<int32_t>, kBits = std::bit_width(vectors * kWidth - 1u);
  static constexpr int32_t kLastPosition = vectors * kWidth - 1;

 public:
  // Writes the positions of the `count` keys from the highest down, or else returns false. `order`
  // needs room for one more vector than the network has.
  UNIVFAST_HOT static bool sort(const int32_t* keys, int count, int32_t* order) {
    const auto used = [&](int i) { return lane_numbers<float>() + i * kWidth < count; };
    Keys v[vectors], highest = broadcast(keys[0]), lowest = highest;
    unroll<vectors>([&](int i) {
      v[i] = used(i) ? load(keys + std::min(i * kWidth, (count - 1) / kWidth * kWidth)) : keys[0];
      highest = maximum(v[i], highest), lowest = smaller(v[i], lowest);
    });
    const uint32_t low = fold(lowest, [](Keys a, Keys b) { return smaller(a, b); });
    const int lost = std::max(0, int(std::bit_width(max_of_lanes(highest) - low)) + kBits - 31);
    Words all_bits{};
    unroll<vectors>([&](int i) {
      const Words offsets = Words(v[i]) - low;
      const Keys positions = kLastPosition - i * kWidth - lane_numbers<float>();
      v[i] = used(i) ? Keys(offsets >> lost << kBits) | positions : -1;
      all_bits |= offsets;
    });

    sort_runs<vectors * kWidth>(v);

    unroll<vectors>([&](int i) { store(order + i * kWidth, v[i]); });
    store(order + vectors * kWidth, broadcast(-1));
    uint32_t ties = 0;
    unroll<vectors>([&](int i) {
      const Keys differences = (v[i] ^ load(order + i * kWidth + 1)) >> kBits;
      ties |= lanes_above(used(i) & (differences == 0) & 1, Keys{});
    });
    unroll<vectors>([&](int i) { store(order + i * kWidth, ~v[i] & kLastPosition); });
    return !ties || !lanes_above(Keys(all_bits & ((1u << lost) - 1)), Keys{});
  }

 private:
  template <int mask>
  UNIVFAST_INLINE static Keys partners(Keys keys) {
    return [&]<int... lane>(std::integer_sequence<int, lane...>) __attribute__((always_inline)) {
      return __builtin_shufflevector(keys, keys, (lane ^ mask)...);
    }(std::make_integer_sequence<int, kWidth>());
  }

  // Of the elements i and i ^ mask, the earlier gets the higher key.
  template <int mask>
  UNIVFAST_INLINE static void exchange(Keys (&v)[vectors]) {
    constexpr int kTop = std::bit_floor(unsigned{mask});
    unroll<vectors>([&](int i) __attribute__((always_inline)) {
      const int other = i ^ mask / kWidth;
      if (other < i) return;
      const Keys own = v[i], rivals = partners<mask % kWidth>(v[other]);
      if constexpr (mask < kWidth) {
        v[i] = lane_numbers<float>() & kTop ? smaller(own, rivals) : maximum(own, rivals);
      } else {  // The later half stays mirrored within its vectors, which does it no harm.
        v[i] = maximum(own, rivals), v[other] = smaller(own, rivals);
      }
    });
  }

  template <int length>
  UNIVFAST_INLINE static void sort_runs(Keys (&v)[vectors]) {
    if constexpr (length > 2) sort_runs<length / 2>(v);
    exchange<length - 1>(v);
    [&]<int... step>(std::integer_sequence<int, step...>) __attribute__((always_inline)) {
      (exchange<(length >> (step + 2))>(v), ...);
    }(std::make_integer_sequence<int, std::bit_width(unsigned{length}) - 2>());
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
