// One query's search: the bank rows not yet ruled out, and the nearest measured so far.
#pragma once

#include "neighbors/cpu_distances.h"
#include "neighbors/cpu_scalar_quantizer.h"

namespace univfast::UNIVFAST_BACKEND {

// Bounds are floats even where distances are doubles, which is safe because rounding keeps their
// order.
template <class R>
struct alignas(64) Shortlist {
  int64_t query;
  float *lower, *upper;  // these three have a vector's worth to spare
  int32_t* rows;
  Neighbor<R>* nearest;
  int32_t size = 0, size_when_pruned = 0, found = 0;
  int32_t measured = 0;             // how many distances have been computed
  float cutoff = kInfinity<float>;  // no row with a lower bound above this is needed

  // For a query whose bounds rule out too little: it takes no more rows.
  void abandon() { cutoff = -kInfinity<float>; }
  bool is_abandoned() const { return cutoff == -kInfinity<float>; }

  // Between slabs, lists drop out of the cache.
  UNIVFAST_INLINE void fetch(int32_t first, int32_t end) const {
    for (int32_t i = first; i < end; i += kPanelRows) {
      prefetch(lower, 4 * i), prefetch(upper, 4 * i), prefetch(rows, 4 * i);
    }
  }

  // Writes the lanes that `mask` picks from place `end` on, and returns the new end.
  UNIVFAST_INLINE int32_t put(int32_t end, uint32_t mask, Floats lows, Floats highs,
                              Vector<int32_t> numbers) const {
    store_picked(lower + end, lows, mask);
    store_picked(upper + end, highs, mask);
    store_picked(rows + end, numbers, mask);
    return end + std::popcount(mask);
  }

  UNIVFAST_HOT void drop_beyond_cutoff() {
    const Shortlist own = *this;
    int32_t kept = 0;
    for (int32_t i = 0; i < own.size; i += kPanelRows) {
      const Floats lows = load(own.lower + i), highs = load(own.upper + i);
      const uint32_t mask = lanes_within(lows, own.cutoff) & first_lanes<float>(own.size - i);
      kept = own.put(kept, mask, lows, highs, load(own.rows + i));
    }
    size = size_when_pruned = kept;
  }
};

// The shortlists of some queries, and their memory.
template <class R>
class Shortlists {
 public:
  Shortlists(Queries queries, int64_t k, int64_t capacity)
      : count_(queries.size()),
        stride_(round_up(capacity + kPanelRows, kPanelRows)),
        lists_(count_),
        bounds_(2 * count_ * stride_),
        rows_(count_ * stride_),
        nearest_(count_ * k) {
    for (int64_t i = 0; i < count_; ++i) {
      float* const lower = &bounds_[2 * i * stride_];
      lists_[i] = {queries[i], lower, lower + stride_, &rows_[i * stride_], &nearest_[i * k]};
    }
  }

  std::span<Shortlist<R>> all() const { return {lists_.data(), size_t(count_)}; }
  int64_t tiles() const { return ceil_div(count_, kTileRows); }

  std::span<Shortlist<R>> tile(int64_t tile) const {
    return {&lists_[tile * kTileRows], &lists_[std::min(count_, (tile + 1) * kTileRows)]};
  }

 private:
  int64_t count_, stride_;
  Buffer<Shortlist<R>> lists_;
  Buffer<float> bounds_;
  Buffer<int32_t> rows_;
  Buffer<Neighbor<R>> nearest_;
};

// One thread's means of shortening lists.
template <class R>
class Reranker {
 public:
  Reranker(const DistanceComputer<R>& computer, int64_t k, int64_t capacity)
      : computer_(computer), k_(k), selector_(k + capacity), scratch_(capacity + kPanelRows) {}

  int64_t bank_size() const { return computer_.bank_size; }

  // Of at most `capacity` values.
  float kth_bound_of(const float* values, int64_t count) {
    return kth_bound(values, count, k_, scratch_.data());
  }

  // Drops the rows that the others' upper bounds rule out.
  void prune(Shortlist<R>& list) {
    list.cutoff = std::min(list.cutoff, kth_bound_of(list.upper, list.size));
    list.drop_beyond_cutoff();
  }

  // The same, by the distances of the most promising rows, which rule out many more.
  void prune_by_measuring(Shortlist<R>& list) {
    measure_promising(list, kth_bound_of(list.upper, list.size), selector_.candidates(), k_);
    list.drop_beyond_cutoff();
  }

  // Empties the list, and returns the nearest of all the rows that it has held.
  std::span<Neighbor<R>> rerank(Shortlist<R>& list) {
    Neighbor<R>* const candidates = selector_.candidates();
    int64_t count = std::copy_n(list.nearest, list.found, candidates) - candidates;
    const float promising = kth_bound_of(list.upper, list.size);
    count += measure_promising(list, promising, candidates + count, list.size);
    count += measure(list, candidates + count, list.size,
                     [&](Floats highs) { return lanes_above(highs, broadcast(promising)); });
    list.size = list.size_when_pruned = 0;
    return selector_.select(count, k_);
  }

  // The same, for a list that has more rows to come.
  void make_room(Shortlist<R>& list) {
    list.found = std::ranges::copy(rerank(list), list.nearest).out - list.nearest;
    if (list.found == k_) list.cutoff = smaller<float>(list.nearest[k_ - 1].distance, list.cutoff);
  }

 private:
  // Measures the rows whose upper bounds do not pass `limit`, and lowers the cutoff by them.
  int64_t measure_promising(Shortlist<R>& list, float limit, Neighbor<R>* neighbors, int64_t most) {
    const auto test = [=](Floats highs) { return ~lanes_above(highs, broadcast(limit)); };
    const int64_t count = measure(list, neighbors, most, test);
    R farthest = -kInfinity<R>;  // rows with upper bounds are not NaN
    for (int64_t i = 0; i < count; ++i) farthest = std::max(farthest, neighbors[i].distance);
    if (count >= k_) list.cutoff = std::min<float>(list.cutoff, farthest);
    return count;
  }

  // Measures the rows within the cutoff whose upper bounds pass `test`, stopping at about `most`.
  template <class Test>
  int64_t measure(Shortlist<R>& list, Neighbor<R>* neighbors, int64_t most, Test test) {
    int32_t* const rows = scratch_.data();
    int64_t count = 0;
    for (int32_t i = 0, size = list.size; i < size && count < most; i += kPanelRows) {
      const uint32_t mask = lanes_within(load(list.lower + i), list.cutoff) &
                            test(load(list.upper + i)) & first_lanes<float>(size - i);
      store_picked(rows + count, load(list.rows + i), mask);
      count += std::popcount(mask);
    }
    for (int64_t i = 0; i < count; ++i) neighbors[i].index = rows[i];
    computer_.measure(list.query, {neighbors, size_t(count)});
    list.measured += count;
    return count;
  }

  const DistanceComputer<R>& computer_;
  const int64_t k_;
  NearestSelector<R> selector_;
  Buffer<int32_t> scratch_;
};

}  // namespace univfast::UNIVFAST_BACKEND
