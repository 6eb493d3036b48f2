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

  void add(float low, float high, int64_t index) {
    lower[size] = low, upper[size] = high, indices[size++] = index;
  }

  // Whether enough has been added for pruning to be worth its time.
  bool is_stale() const { return size >= std::min(capacity, size_when_pruned + 2 * k); }

  void prune() {
    cutoff = std::min(cutoff, kth_bound(upper, size, k));
    int64_t kept = 0;
    for (int64_t i = 0; i < size; ++i) {
      const float low = lower[i];
      lower[kept] = low, upper[kept] = upper[i], indices[kept] = indices[i];
      kept += !(low > cutoff);
    }
    size = size_when_pruned = kept;
  }

  // Empties the list into `nearest`, and returns how many distances that took. The most promising
  // candidates go first, because their distances rule out many of the others.
  int64_t settle(const Measure<R>& measure, Pool<R>& pool) {
    Neighbor<R>* const pooled = pool.neighbors.data();
    std::copy_n(nearest, found, pooled);
    int64_t count = found;
    const auto measure_where = [&](auto wanted) {
      const int64_t first = count;
      for (int64_t i = 0; i < size; ++i) {
        pooled[count].index = indices[i];
        count += wanted(lower[i]);
      }
      measure(pooled + first, count - first);
      for (int64_t i = 0; i < count; ++i) pool.rounded[i] = pooled[i].distance;
      return kth_bound(pool.rounded.data(), count, k);
    };
    const float promising = std::min(cutoff, kth_bound(lower, size, k));
    const float reach = std::min(cutoff, measure_where([&](float x) { return x <= promising; }));
    const float farthest = measure_where([&](float x) { return !(x <= promising) & !(x > reach); });

    const int64_t measured = count - found;
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
      pooled[kept] = pooled[i];
      kept += !(pool.rounded[i] > farthest);
    }
    keep_nearest(pooled, kept);
    size = size_when_pruned = 0;
    return measured;
  }

  // Takes in what a settled search of other rows found.
  void merge(const Shortlist& other, Pool<R>& pool) {
    std::copy_n(other.nearest, other.found, std::copy_n(nearest, found, pool.neighbors.data()));
    keep_nearest(pool.neighbors.data(), found + other.found);
  }

  void keep_nearest(Neighbor<R>* neighbors, int64_t count) {
    sort_nearest(neighbors, count, k);
    found = std::min(count, k);
    std::copy_n(neighbors, found, nearest);
    if (found < k) return;
    // Later rows lose ties, so they must be strictly nearer.
    cutoff = smaller<float>(std::nextafter(nearest[k - 1].distance, R(-1)), cutoff);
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
