// One query's search: the bank rows not yet ruled out, and the nearest measured so far.
#pragma once

#include "neighbors/cpu_keys.h"

namespace univfast::UNIVFAST_BACKEND {

// Candidates must come in order of index. Bounds are floats even where distances are doubles, which
// is safe because rounding keeps their order.
template <class R>
struct alignas(64) Shortlist {
  int64_t query, k, capacity;
  float *lower, *upper;  // each with a vector's worth to spare
  int64_t* indices;
  Neighbor<R>* nearest;
  int64_t size = 0, size_when_pruned = 0, found = 0;
  int64_t measured = 0;             // how many distances have been computed
  float cutoff = kInfinity<float>;  // no candidate with a lower bound above this is needed

  // Whether enough has been added for settling to be worth its time.
  bool is_stale() const { return size >= std::min(capacity, 2 * (size_when_pruned + k)); }

  // Shortens the list to at most `room`: by its upper bounds, then by measuring the most promising
  // candidates, whose distances rule out many of the others, and at last by measuring all.
  void settle(int64_t room, const Keys<R>& keys, NearestPicker<R>& picker) {
    cutoff = std::min(cutoff, picker.kth_bound(upper, size, k));
    keep(NotAbove{cutoff});
    if (size > std::max(room, 3 * k)) {
      measure_up_to(picker.kth_bound(lower, size, k), keys, picker);
      keep(NotAbove{cutoff});
    }
    if (size > room) measure_up_to(kInfinity<float>, keys, picker);
  }

  void merge(std::span<const Neighbor<R>> sorted, NearestPicker<R>& picker) {
    found = picker.merge(nearest, found, sorted, k);
    if (found < k) return;
    // Rows yet to come lose ties, so once no earlier ones wait, only nearer rows count.
    const R last = nearest[k - 1].distance;
    cutoff = smaller<float>(size == 0 ? std::nextafter(last, R(-1)) : last, cutoff);
  }

 private:
  // Keeps the candidates whose lower bounds pass `test`.
  template <class Test>
  void keep(Test test) {
    int64_t kept = 0;
    for_each_passing(lower, size, test, [&, self = *this](int64_t i) {
      self.lower[kept] = self.lower[i];
      self.upper[kept] = self.upper[i];
      self.indices[kept++] = self.indices[i];
    });
    size = size_when_pruned = kept;
  }

  // Takes out the candidates whose lower bound is not above `limit`, and measures them.
  void measure_up_to(float limit, const Keys<R>& keys, NearestPicker<R>& picker) {
    Neighbor<R>* const taken = picker.candidates();
    int64_t count = 0;
    for_each_passing(lower, size, NotAbove{limit},
                     [&](int64_t i) { taken[count++].index = indices[i]; });
    keep([&](Vector<float> lows) { return ~NotAbove{limit}(lows); });
    keys.measure(query, taken, count);
    measured += count;
    merge(picker.pick(count, k), picker);
  }
};

// The shortlists of `count` queries from `first` on, and their memory.
template <class R>
class Shortlists {
 public:
  Shortlists(int64_t first, int64_t count, int64_t k, int64_t capacity)
      : count_(count),
        lists_(count),
        bounds_(2 * count * (capacity + kLanes<float>)),
        indices_(count * capacity),
        nearest_(count * k) {
    for (int64_t i = 0; i < count; ++i) {
      float* lower = &bounds_[2 * i * (capacity + kLanes<float>)];
      float* upper = lower + capacity + kLanes<float>;
      lists_[i] = {first + i, k, capacity, lower, upper, &indices_[i * capacity], &nearest_[i * k]};
    }
  }

  Shortlist<R>& operator[](int64_t i) const { return lists_[i]; }

  std::span<Shortlist<R>> tile(int64_t tile) const {
    return {&lists_[tile * kTileRows], &lists_[std::min(count_, (tile + 1) * kTileRows)]};
  }

 private:
  int64_t count_;
  Buffer<Shortlist<R>> lists_;
  Buffer<float> bounds_;
  Buffer<int64_t> indices_;
  Buffer<Neighbor<R>> nearest_;
};

}  // namespace univfast::UNIVFAST_BACKEND
