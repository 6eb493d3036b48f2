// Picking the k smallest of a short list, without branches that depend on the values.
#pragma once

#include <span>

#include "common/keys.h"
#include "common/lanes.h"
#include "common/memory.h"

namespace univfast::UNIVFAST_BACKEND {

// The mask of the lanes that are not above a limit, NaN among them.
struct NotAbove {
  float limit;

  uint32_t operator()(Vector<float> values) const {
    return lanes_not_below(broadcast(limit), values);
  }
};

// Calls `visit` with the position of each value in the masks that `test` gives, in order. Reads a
// vector's worth past the end.
template <class Test, class Visit>
UNIVFAST_INLINE void for_each_passing(const float* values, int64_t count, Test test, Visit visit) {
  constexpr int kRun = 512;
  int32_t positions[kRun + kLanes<float>];
  for (int64_t first = 0; first < count; first += kRun) {
    const int length = std::min<int64_t>(kRun, count - first);
    int passed = 0;
    for (int i = 0; i < length; i += kLanes<float>) {
      const uint32_t present = (1 << std::min(length - i, kLanes<float>)) - 1;
      passed += list_lanes(positions + passed, test(load(values + first + i)) & present, i);
    }
    for (int i = 0; i < passed; ++i) visit(first + positions[i]);
  }
}

// A key that grows as a distance shrinks to zero. NaN comes just below infinity's.
template <class R, class Key = IntegerLike<R>>
UNIVFAST_INLINE Key nearness(R distance) {
  const Key bits = bit_cast<Key>(distance);
  return distance != distance ? -bit_cast<Key>(kInfinity<R>) - 1 : -std::max<Key>(bits, 0);
}

template <class R>
struct Neighbor {
  R distance;
  int64_t index;

  // Nearer first, NaN last, and ties by index.
  bool operator<(const Neighbor& other) const {
    const auto own = nearness(distance), theirs = nearness(other.distance);
    return own > theirs || (own == theirs && index < other.index);
  }
};

// One thread's memory for selecting among at most `capacity` neighbours.
template <class R>
class NearestPicker {
 public:
  explicit NearestPicker(int64_t capacity)
      : stride_(round_up(capacity + 1, kLanes<float>)),
        bound_keys_(stride_),
        keys_(2 * stride_),
        positions_(2 * stride_),
        neighbors_(2 * stride_) {}

  // A number that at least k of the values do not exceed, and not many more than k unless they tie;
  // infinity if there is none.
  float kth_bound(const float* values, int64_t count, int64_t k) {
    if (count < k) return kInfinity<float>;
    int32_t* const keys = bound_keys_.data();
    for (int64_t i = 0; i < count; ++i) keys[i] = nearness(values[i]);
    std::fill(keys + count, keys + round_up(count, kLanes<float>), kNoKey<int32_t>);
    return smaller(bit_cast<float>(-find_cut(keys, count, k, k / 16)), kInfinity<float>);
  }

  // Where to put the neighbours to pick from, in order of index.
  Neighbor<R>* candidates() const { return neighbors_.data(); }

  // The k nearest of the first `count` candidates in order, or all of them.
  std::span<const Neighbor<R>> pick(int64_t count, int64_t k) {
    Neighbor<R>*const from = candidates(), *const sorted = from + stride_;
    Key *const keys = keys_.data(), *const spare = keys + stride_;
    const auto pad = [&] {
      std::fill(keys + count, keys + round_up(count, kLanes<R>), kNoKey<Key>);
    };
    for (int64_t i = 0; i < count; ++i) keys[i] = nearness(from[i].distance);
    pad();
    if (count > 2 * k) {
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
    return {sorted, size_t(std::min(count, k))};
  }

  // Merges two sorted lists into `nearest`, which keeps at most k. Returns its new length.
  int64_t merge(Neighbor<R>* nearest, int64_t found, std::span<const Neighbor<R>> more, int64_t k) {
    Neighbor<R>* const old = candidates();
    std::copy_n(nearest, found, old);
    const int64_t length = std::min<int64_t>(k, found + more.size());
    for (int64_t i = 0, j = 0; i + j < length;) {
      const bool take_more = i == found || (j < std::ssize(more) && more[j] < old[i]);
      nearest[i + j] = take_more ? more[j] : old[i];
      ++(take_more ? j : i);
    }
    return length;
  }

 private:
  using Key = IntegerLike<R>;
  static constexpr int kMostToCount = 24 * kLanes<R>;  // counting takes quadratic time

  const int64_t stride_;
  Buffer<int32_t> bound_keys_;
  Buffer<Key> keys_;
  Buffer<int64_t> positions_;
  Buffer<Neighbor<R>> neighbors_;
};

}  // namespace univfast::UNIVFAST_BACKEND
