// The search without a screen: measure every distance, then select from each query's row of them.
#pragma once

#include <functional>

#include "common/threads.h"
#include "neighbors/cpu_distances.h"

namespace univfast::UNIVFAST_BACKEND {

// Gets a query's k nearest, in order, on any thread. It may overwrite them.
template <class R>
using Report = std::function<void(int64_t query, Neighbor<R>* nearest)>;

// One thread's memory for finding the k least in rows of `size` distances.
template <class R>
class RowSelector {
 public:
  RowSelector(int64_t size, int64_t k)
      : size_(size),
        k_(k),
        buckets_(size < 4 * k + 2 * kLanes<R> ? 0 : bucket_vectors<R>(size, k)),
        selector_(std::min(size, 2 * k + 2 * kRun)),
        minima_(buckets_ * kLanes<R>),
        keys_(buckets_ * kLanes<R>) {}

  // Reads whole vectors.
  Neighbor<R>* nearest(const R* row) {
    Neighbor<R>* const candidates = selector_.candidates();
    R limit = first_limit(row);
    int64_t count = 0;
    for (int64_t first = 0; first < size_; first += kRun) {
      if (count > 2 * k_ + kRun) {
        std::ranges::copy(selector_.select(count, k_), candidates);
        count = k_;
        // Later rows lose ties.
        limit = smaller(std::nextafter(candidates[k_ - 1].distance, -kInfinity<R>), limit);
      }
      const int length = std::min(kRun, size_ - first);
      int32_t places[kRun + kLanes<float>];
      int passed = 0;
      for (int i = 0; i < length; i += kLanes<R>) {
        const uint32_t mask = lanes_within(load(row + first + i), limit);
        if (mask) passed += list_lanes(places + passed, mask & first_lanes<R>(length - i), i);
      }
      for (int i = 0; i < passed; ++i) {
        candidates[count++] = {row[first + places[i]], first + places[i]};
      }
    }
    return selector_.select(count, k_).data();
  }

 private:
  static constexpr int64_t kRun = 128;

  R first_limit(const R* row) {
    if (k_ == 1) {
      Vector<R> least = broadcast(kInfinity<R>);
      for (int64_t i = 0; i < size_; i += kLanes<R>) {
        least = smaller(load_first(row + i, std::min<int64_t>(size_ - i, kLanes<R>), kInfinity<R>),
                        least);
      }
      return -max_of_lanes(-least);
    }
    const int64_t width = buckets_ * kLanes<R>;
    std::fill_n(minima_.data(), width, kInfinity<R>);
    for (int64_t first = 0; width > 0 && first + width <= size_; first += width) {
      for (int64_t i = 0; i < width; i += kLanes<R>) {
        store(&minima_[i], smaller(load(row + first + i), load(&minima_[i])));
      }
    }
    return kth_bound(minima_.data(), width, k_, keys_.data());
  }

  const int64_t size_, k_, buckets_;
  NearestSelector<R> selector_;
  Buffer<R> minima_;
  Buffer<IntegerLike<R>> keys_;
};

template <class R>
void brute_force_search(const DistanceComputer<R>& computer, Queries queries, int64_t k,
                        int threads, const Report<R>& report) {
  constexpr int64_t kMaxBlock = 64, kCacheBytes = 512 << 10;
  const int64_t size = computer.bank_size, count = queries.size();
  const int64_t stride = (ceil_div<int64_t>(size, 16) | 1) * 16;  // so that rows share no cache set
  // Enough queries to hide the reading of the bank, in a table that is small or smaller than it.
  const int64_t fitting = kCacheBytes / sizeof(R) / stride;
  const int64_t block = std::clamp<int64_t>(std::max(fitting, computer.dim) / 4 * 4, 4, kMaxBlock);
  const int64_t height = count == 1 ? 1 : std::min(block, round_up(count, 4));
  const auto block_from = [&](int64_t first) {
    return queries.subspan(first, std::min(block, count - first));
  };

  // Threads take blocks of queries where there are enough and the tables are small.
  if (threads == 1 || (count >= 4 * threads * block && block <= 4 * fitting)) {
    return share_tasks(threads, ceil_div(count, block), [&](Tasks& tasks) {
      const Buffer<R> table(height * stride);
      RowSelector<R> selector(size, k);
      for (int64_t task; tasks.next(task);) {
        const Queries some = block_from(task * block);
        computer.measure_all(some, 0, size, table.data(), stride);
        for (size_t i = 0; i < some.size(); ++i)
          report(some[i], selector.nearest(&table[i * stride]));
      }
    });
  }
  const Buffer<R> table(height * stride);
  const int64_t part = round_up(ceil_div(size, threads), 16);
  for (int64_t first = 0; first < count; first += block) {
    const Queries some = block_from(first);
    parallel_for(threads, ceil_div(size, part), [&](int64_t i) {
      computer.measure_all(some, i * part, std::min(size, (i + 1) * part), table.data(), stride);
    });
    share_tasks(threads, some.size(), [&](Tasks& tasks) {
      RowSelector<R> selector(size, k);
      for (int64_t i; tasks.next(i);) report(some[i], selector.nearest(&table[i * stride]));
    });
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
