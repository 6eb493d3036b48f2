// Selecting and sorting among integer keys, by counting instead of branching.
#pragma once

#include <functional>
#include <limits>
#include <numeric>
#include <optional>

#include "common/simd_lanes.h"

namespace univfast::UNIVFAST_BACKEND {

// Arrays of keys are padded to whole vectors with this. Coming last, it loses even to itself.
template <class Key>
constexpr Key kNoKey = std::numeric_limits<Key>::min();

// Keys in the order of rank_key, but signed: before AVX-512, vectors compare no other integers.
template <class V, class Key = IntegerLike<Element<V>>>
UNIVFAST_INLINE Vector<Key> keys_of(V scores) {
  constexpr Key kHighest = std::numeric_limits<Key>::max();
  const auto bits = bit_cast<Vector<Key>>(scores);
  return scores != scores ? kHighest : bits < 0 ? -(bits & kHighest) : bits;
}

template <class R>
UNIVFAST_INLINE R score_of(IntegerLike<R> key) {
  return key < 0 ? -bit_cast<R>(-key) : bit_cast<R>(key);
}

template <class Key>
UNIVFAST_INLINE int64_t count_above(const Key* keys, int64_t count, Key bound) {
  int64_t above = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += kLanes<Key>) {
    above += std::popcount(lanes_above(load(keys + i), broadcast(bound)));
  }
  return above;
}

// Gives each key's position in a stable descending order, by counting the keys that come before it.
template <class Key>
UNIVFAST_INLINE void rank_by_counting(const Key* keys, int64_t count, Key* ranks) {
  constexpr int kWidth = kLanes<Key>;
  Key lowest_so_far = 0;
  for (int64_t first = 0; first < count; first += kWidth) {
    const Vector<Key> own = load(keys + first);
    Vector<Key> before[4] = {};  // several counters, so that additions overlap
    const auto count_vector = [&](int64_t start, auto bound_for_lane) {
#pragma GCC unroll 16
      for (int lane = 0; lane < kWidth; ++lane) {
        Vector<Key>& counter = before[lane % 4];
        counter = keys[start + lane] > bound_for_lane(lane) ? counter + 1 : counter;
      }
    };
    // An equal key comes before only if it is earlier in the array.
    const Vector<Key> under = maximum(own, broadcast<Key>(kNoKey<Key> + 1)) - 1;
    for (int64_t i = 0; i < first; i += kWidth) count_vector(i, [&](int) { return under; });
    count_vector(first, [&](int lane) { return lane_numbers<Key>() > lane ? under : own; });
    for (int64_t i = first + kWidth; i < count; i += kWidth) {
      count_vector(i, [&](int) { return own; });
    }
    const Vector<Key> sums = before[0] + before[1] + before[2] + before[3];
    store(ranks + first, sums);
    // Nothing is under the lowest key, so those that have it have yet to count each other.
    uint32_t lowest = ~lanes_above(own, broadcast(kNoKey<Key>)) & first_lanes<Key>(count - first);
    for (; lowest; lowest &= lowest - 1) ranks[first + std::countr_zero(lowest)] += lowest_so_far++;
  }
}

// A key with k to k + slack keys above it, or else the k-th largest itself.
template <class Key>
Key find_cut(const Key* keys, int64_t count, int64_t k, int64_t slack);

// The same among many keys: a search in a sorted sample leaves a narrow band of them to cut. Gives
// nothing if the band is too wide.
template <class Key>
__attribute__((noinline)) std::optional<Key> cut_by_sample(const Key* keys, int64_t count,
                                                           int64_t k, int64_t slack) {
  constexpr int kWidth = kLanes<Key>, kSamples = 32, kWidestBand = 4096;
  Key sample[kSamples], ranks[kSamples], pivots[kSamples];
  for (int i = 0; i < kSamples; ++i) sample[i] = keys[i * count / kSamples];
  rank_by_counting(sample, kSamples, ranks);
  for (int i = 0; i < kSamples; ++i) pivots[ranks[i]] = sample[i];

  int place = 0;  // of the last pivot with too few keys above it, or else the first
  int64_t above[kSamples];
  for (int step = kSamples / 2; step > 0; step /= 2) {
    const int64_t found = above[place + step] = count_above(keys, count, pivots[place + step]);
    if (static_cast<uint64_t>(found - k) <= static_cast<uint64_t>(slack))
      return pivots[place + step];
    place += found < k ? step : 0;
  }
  const bool top = place == 0, bottom = place == kSamples - 1;
  const Key high = top ? std::numeric_limits<Key>::max() : pivots[place];
  const Key low = bottom ? kNoKey<Key> : pivots[place + 1] + 1;
  const int64_t higher = top ? 0 : above[place],
                width = (bottom ? count : above[place + 1]) - higher;
  if (width > std::min<int64_t>(kWidestBand, count / 2)) return std::nullopt;

  Key band[kWidestBand + 2 * kWidth];
  for (int64_t i = 0, size = 0; i < count; i += kWidth) {
    const Vector<Key> some = load(keys + i);
    const uint32_t outside = lanes_above(some, broadcast(high)) | lanes_above(broadcast(low), some);
    const uint32_t inside = outside ^ first_lanes<Key>(kWidth);
    store_picked(band + size, some, inside);
    size += std::popcount(inside);
  }
  store(band + width, broadcast(kNoKey<Key>));
  return find_cut(band, width, k - higher, slack);
}

template <class Key>
Key find_cut(const Key* keys, int64_t count, int64_t k, int64_t slack) {
  constexpr int kFew = 2 * kLanes<Key>, kManyKeys = 20 * kLanes<Key>;
  if (count <= kFew) {
    Key ranks[kFew];
    rank_by_counting(keys, count, ranks);
    Vector<Key> cut = broadcast(kNoKey<Key>);
    for (int64_t i = 0; i < count; i += kLanes<Key>) {
      cut = load(ranks + i) == static_cast<Key>(std::min(k, count - 1)) ? load(keys + i) : cut;
    }
    return max_of_lanes(cut);
  }
  if (count >= kManyKeys) {
    if (const std::optional<Key> cut = cut_by_sample(keys, count, k, slack)) return *cut;
  }
  Vector<Key> highest = load(keys + count - kLanes<Key>), lowest = highest;  // without padding
  for (int64_t i = 0; i + kLanes<Key> < count; i += kLanes<Key>) {
    highest = maximum(load(keys + i), highest), lowest = smaller(load(keys + i), lowest);
  }
  Key low = ~max_of_lanes(~lowest), high = max_of_lanes(highest);
  if (count_above(keys, count, low) <= k + slack) return low;
  while (low + 1 < high) {
    const Key middle = (low >> 1) + (high >> 1) + (low & 1);
    const int64_t above = count_above(keys, count, middle);
    if (static_cast<uint64_t>(above - k) <= static_cast<uint64_t>(slack)) return middle;
    const Key too_few = -Key{above < k};  // a mask, because a branch here cannot be predicted
    high ^= (high ^ middle) & too_few;
    low ^= (low ^ middle) & ~too_few;
  }
  return high;
}

// A stable descending sort of keys and their columns, a byte at a time, through two spare arrays.
template <class Key>
void radix_sort(Key* keys, int64_t* columns, int64_t count, Key* spare_keys,
                int64_t* spare_columns) {
  if (std::is_sorted(keys, keys + count, std::greater())) return;
  if (std::adjacent_find(keys, keys + count, std::greater_equal()) == keys + count) {
    std::reverse(keys, keys + count);
    return std::reverse(columns, columns + count);
  }
  const auto digit = [](Key key, size_t byte) {
    return static_cast<uint8_t>((key ^ std::numeric_limits<Key>::max()) >> 8 * byte);
  };
  int64_t counts[sizeof(Key)][256] = {};
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 8
    for (size_t byte = 0; byte < sizeof(Key); ++byte) ++counts[byte][digit(keys[i], byte)];
  }
  bool in_place = true;
  for (size_t byte = 0; byte < sizeof(Key); ++byte) {
    int64_t* places = counts[byte];
    if (places[digit(keys[0], byte)] == count) continue;
    std::exclusive_scan(places, places + 256, places, int64_t{0});
    for (int64_t i = 0; i < count; ++i) {
      const Key key = keys[i];
      const int64_t place = places[digit(key, byte)]++;
      spare_keys[place] = key;
      spare_columns[place] = columns[i];
    }
    std::swap(keys, spare_keys);
    std::swap(columns, spare_columns);
    in_place = !in_place;
  }
  if (in_place) return;
  std::copy_n(keys, count, spare_keys);
  std::copy_n(columns, count, spare_columns);
}

}  // namespace univfast::UNIVFAST_BACKEND
