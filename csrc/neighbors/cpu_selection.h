// Picking the k smallest of some distances, with few branches that depend on the values.
#pragma once

#include <span>

#include "common/memory.h"
#include "common/simd_lanes.h"
#include "common/sort_keys.h"

namespace univfast::UNIVFAST_BACKEND {

// The mask of the lanes that are not above a limit, NaN among them.
template <class V>
UNIVFAST_INLINE uint32_t lanes_within(V values, Element<V> limit) {
  return lanes_not_below(broadcast(limit), values);
}

// A key that grows as a distance falls. NaN comes just below infinity's.
template <class R, class Key = IntegerLike<R>>
UNIVFAST_INLINE Key nearness(R distance) {
  const Key size = bit_cast<Key>(std::abs(distance));
  return distance != distance ? -bit_cast<Key>(kInfinity<R>) - 1 : distance < 0 ? size : -size;
}

// A number that at least k of the values do not exceed, and not many more than k unless they tie;
// infinity if there is none. Reads whole vectors, and needs as many `keys` of scratch.
template <class R, class Key = IntegerLike<R>>
R kth_bound(const R* values, int64_t count, int64_t k, Key* keys) {
  if (count < k) return kInfinity<R>;
  for (int64_t i = 0; i < count; i += kLanes<R>) {
    const Vector<R> value = smaller(load(values + i), broadcast(kInfinity<R>));  // and not NaN
    store(keys + i, lane_numbers<R>() < Key(count - i) ? -keys_of(value) : kNoKey<Key>);
  }
  return score_of<R>(-find_cut(keys, count, k, k / 16));
}

// Values that are dealt into about 2k buckets have minima whose k-th least is nearly as good a
// bound as the k-th least of all. This is how many vectors those minima fill.
template <class R>
int64_t bucket_vectors(int64_t count, int64_t k) {
  return std::min(count / kLanes<R>, ceil_div(2 * k, kLanes<R>));
}

template <class R>
struct Neighbor {
  R distance;
  int64_t index;
};

// One thread's memory for selecting among at most `capacity` neighbours.
template <class R>
class NearestSelector {
 public:
  explicit NearestSelector(int64_t capacity)
      : stride_(round_up(capacity + 1, kLanes<float>)),
        keys_(2 * stride_),
        positions_(capacity > kMostToCount ? 2 * stride_ : 0),
        neighbors_(2 * stride_) {}

  // Where to put the neighbours to select from.
  Neighbor<R>* candidates() const { return neighbors_.data(); }

  // The k nearest of the first `count` candidates, or all of them: NaN last, and ties by index.
  std::span<Neighbor<R>> select(int64_t count, int64_t k) {
    Neighbor<R>*const from = candidates(), *const sorted = from + stride_;
    if (count == 1) return {from, 1};
    Key *const keys = keys_.data(), *const spare = keys + stride_;
    const auto pad = [&] { store(keys + count, broadcast(kNoKey<Key>)); };
    for (int64_t i = 0; i < count; ++i) keys[i] = nearness(from[i].distance);
    pad();
    if (count > 2 * k + 2 * kLanes<R>) {
      const Key cut = find_cut(keys, count, k, k / 4);
      int64_t kept = 0;
      for (int64_t i = 0; i < count; ++i) {
        const Key key = keys[i];
        keys[kept] = key, from[kept] = from[i];
        kept += key >= cut;
      }
      count = kept;
      pad();
    }
    if (count <= kMostToCount) {
      rank_by_counting(keys, count, spare);
      for (int64_t i = 0; i < count; ++i) sorted[spare[i]] = from[i];
    } else {
      std::iota(&positions_[0], &positions_[count], 0);
      radix_sort(keys, &positions_[0], count, spare, &positions_[stride_]);
      for (int64_t i = 0; i < count; ++i) sorted[i] = from[positions_[i]];
    }
    order_ties(sorted, count, k);
    return {sorted, size_t(std::min(count, k))};
  }

 private:
  using Key = IntegerLike<R>;
  static constexpr int kMostToCount = 24 * kLanes<R>;  // counting takes quadratic time

  static void order_ties(Neighbor<R>* sorted, int64_t count, int64_t k) {
    const auto tie = [&](int64_t i) {
      return nearness(sorted[i].distance) == nearness(sorted[i - 1].distance);
    };
    for (int64_t first = 0, end = 1; first < std::min(count, k); first = end++) {
      bool ordered = true;
      for (; end < count && tie(end); ++end) ordered &= sorted[end - 1].index < sorted[end].index;
      if (!ordered) std::ranges::sort(sorted + first, sorted + end, {}, &Neighbor<R>::index);
    }
  }

  const int64_t stride_;
  Buffer<Key> keys_;
  Buffer<int64_t> positions_;
  Buffer<Neighbor<R>> neighbors_;
};

}  // namespace univfast::UNIVFAST_BACKEND
