// Picking the k smallest of a short list, without branches that depend on the values.
#pragma once

#include "common/lanes.h"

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

// A number that at least k of the values do not exceed, and not many more than k unless they tie;
// infinity if there is none. Overwrites a vector's worth of values past the end.
inline float kth_bound(float* values, int64_t count, int64_t k) {
  if (count < k) return kInfinity<float>;
  const auto none = broadcast(std::numeric_limits<float>::quiet_NaN());
  store(values + count, none);
  auto least = broadcast(kInfinity<float>), most = broadcast(0.f);
  for (int64_t i = 0; i < count; i += kLanes<float>) {
    least = smaller(load(values + i), least);
    most = maximum(load(values + i), most);
  }
  const auto count_up_to = [&](int32_t bits) {
    Vector<int32_t> tally{};
    for (int64_t i = 0; i < count; i += kLanes<float>) {
      tally = load(values + i) <= bit_cast<float>(bits) ? tally + 1 : tally;
    }
    return sum_of_lanes(tally);
  };
  // Positive floats are ordered like their bits, on which bisection is quick at any scale.
  int32_t low = std::max(0, bit_cast<int32_t>(-max_of_lanes(-least)));
  int32_t high = bit_cast<int32_t>(max_of_lanes(most));
  int64_t reached = count_up_to(high);
  if (reached < k) return kInfinity<float>;
  while (low < high && reached > k + k / 16) {
    const int32_t middle = low + (high - low) / 2;
    const int64_t below = count_up_to(middle), enough = -int64_t{below >= k};
    reached += (below - reached) & enough;
    high += (middle - high) & enough;
    low += (middle + 1 - low) & ~enough;
  }
  return bit_cast<float>(high);
}

template <class R>
struct Neighbor {
  R distance;
  int64_t index;

  // Orders distances, which are never negative, with every NaN tied for last.
  IntegerLike<R> key() const {
    return distance == distance ? bit_cast<IntegerLike<R>>(distance)
                                : std::numeric_limits<IntegerLike<R>>::max();
  }

  bool operator<(const Neighbor& other) const {
    return key() < other.key() || (key() == other.key() && index < other.index);
  }
};

// Moves the k nearest to the front, in order.
template <class R>
void sort_nearest(Neighbor<R>* neighbors, int64_t count, int64_t k) {
  constexpr int kMostToRank = 32 * kLanes<R>;
  if (count > kMostToRank) {
    if (k < count) std::nth_element(neighbors, neighbors + k, neighbors + count);
    return std::sort(neighbors, neighbors + std::min(k, count));
  }
  // Each one's place is the number of smaller keys. Ties take the places that follow.
  IntegerLike<R> keys[kMostToRank + kLanes<R>];
  Neighbor<R> ranked[kMostToRank];
  int ties[kMostToRank];
  for (int i = 0; i < count; ++i) keys[i] = neighbors[i].key(), ties[i] = 0;
  store(keys + count, broadcast(std::numeric_limits<IntegerLike<R>>::max()));
  for (int first = 0; first < count; first += kLanes<R>) {
    const auto own = load(keys + first);
    Vector<IntegerLike<R>> ranks{};
    for (int i = 0; i < count; ++i) ranks = keys[i] < own ? ranks + 1 : ranks;
    for (int lane = 0; lane < std::min<int>(kLanes<R>, count - first); ++lane) {
      const Neighbor<R> neighbor = neighbors[first + lane];
      Neighbor<R>* const start = ranked + ranks[lane];
      Neighbor<R>* place = start + ties[ranks[lane]]++;
      for (; place > start && neighbor.index < place[-1].index; --place) *place = place[-1];
      *place = neighbor;
    }
  }
  std::copy_n(ranked, count, neighbors);
}

}  // namespace univfast::UNIVFAST_BACKEND
