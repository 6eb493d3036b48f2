// One query's search: the bank rows that bounds have not ruled out, and the nearest measured so
// far.
#pragma once

#include <functional>

#include "common/memory.h"
#include "neighbors/cpu_selection.h"

namespace univfast::UNIVFAST_BACKEND {

// Sets the distances of some neighbours from their indices.
template <class R>
using Measure = std::function<void(Neighbor<R>*, int64_t count)>;

// One thread's scratch memory for Shortlist::settle.
template <class R>
struct Pool {
  explicit Pool(int64_t capacity) : neighbors(capacity), rounded(capacity + kLanes<float>) {}

  Buffer<Neighbor<R>> neighbors;
  Buffer<float> rounded;
};

// Candidates must come in order of index. Bounds are floats even where distances are doubles, which
// is safe because rounding keeps their order.
template <class R>
struct alignas(64) Shortlist {
  int64_t k, capacity;
  float *lower, *upper;  // each with a vector's worth to spare
  int64_t* indices;
  Neighbor<R>* nearest;
  int64_t size = 0, size_when_pruned = 0, found = 0;
  float cutoff = kInfinity<float>;  // no candidate with a lower bound above this is needed

  // Whether enough has been added for pruning to be worth its time.
  bool is_stale() const { return size >= std::min(capacity, 2 * (size_when_pruned + k)); }

  void prune() {
    cutoff = std::min(cutoff, kth_bound(upper, size, k));
    keep(NotAbove{cutoff});
  }

  // Shortens the list to at most `room`, and returns how many distances that took. The most
  // promising candidates go first, because their distances rule out many of the others.
  int64_t settle(int64_t room, const Measure<R>& measure, Pool<R>& pool) {
    prune();
    int64_t measured = 0;
    if (size > std::max(room, 2 * k)) {
      measured += measure_up_to(kth_bound(lower, size, k), measure, pool);
      keep(NotAbove{cutoff});
    }
    if (size > room) measured += measure_up_to(kInfinity<float>, measure, pool);
    return measured;
  }

  // Takes in what a settled search of other rows found.
  void merge(const Shortlist& other, Pool<R>& pool) {
    std::copy_n(other.nearest, other.found, std::copy_n(nearest, found, pool.neighbors.data()));
    keep_nearest(pool.neighbors.data(), found + other.found);
  }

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
  int64_t measure_up_to(float limit, const Measure<R>& measure, Pool<R>& pool) {
    Neighbor<R>* const pooled = pool.neighbors.data();
    Neighbor<R>* const fresh = std::copy_n(nearest, found, pooled);
    int64_t measured = 0;
    for_each_passing(lower, size, NotAbove{limit},
                     [&](int64_t i) { fresh[measured++].index = indices[i]; });
    keep([&](Vector<float> lows) { return NotAbove{limit}(lows) ^ ((1 << kLanes<float>)-1); });
    measure(fresh, measured);

    int64_t count = found + measured;
    if (count > 2 * k) {
      float* const rounded = pool.rounded.data();
      for (int64_t i = 0; i < count; ++i) rounded[i] = pooled[i].distance;
      const int64_t all = std::exchange(count, 0);
      for_each_passing(rounded, all, NotAbove{kth_bound(rounded, all, k)},
                       [&](int64_t i) { pooled[count++] = pooled[i]; });
    }
    keep_nearest(pooled, count);
    return measured;
  }

  void keep_nearest(Neighbor<R>* neighbors, int64_t count) {
    sort_nearest(neighbors, count, k);
    found = std::min(count, k);
    std::copy_n(neighbors, found, nearest);
    if (found < k) return;
    // Rows yet to come lose ties, so once no earlier ones wait, only nearer rows count.
    const R last = nearest[k - 1].distance;
    cutoff = smaller<float>(size == 0 ? std::nextafter(last, R(-1)) : last, cutoff);
  }
};

// The memory of many shortlists.
template <class R>
class Shortlists {
 public:
  Shortlists(int64_t count, int64_t k, int64_t capacity)
      : lists_(count),
        bounds_(2 * count * (capacity + kLanes<float>)),
        indices_(count * capacity),
        nearest_(count * k) {
    for (int64_t i = 0; i < count; ++i) {
      float* lower = &bounds_[2 * i * (capacity + kLanes<float>)];
      float* upper = lower + capacity + kLanes<float>;
      lists_[i] = {k, capacity, lower, upper, &indices_[i * capacity], &nearest_[i * k]};
    }
  }

  Shortlist<R>& operator[](int64_t i) const { return lists_[i]; }

 private:
  Buffer<Shortlist<R>> lists_;
  Buffer<float> bounds_;
  Buffer<int64_t> indices_;
  Buffer<Neighbor<R>> nearest_;
};

}  // namespace univfast::UNIVFAST_BACKEND
