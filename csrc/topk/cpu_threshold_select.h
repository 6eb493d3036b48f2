// Finds the k best columns of a row in two vectorised passes.
//
// The first deals the scores into a few times k groups and keeps each group's maximum. At least k
// scores reach the k-th largest of those maxima, and seldom many more, so it serves as a threshold.
// The second lists the columns above the threshold, and only these candidates are ever ranked.
#pragma once

#include <cmath>

#include "common/memory.h"
#include "common/sort_keys.h"
#include "topk/cpu_bitonic_sort.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T>
class ThresholdSelect {
 public:
  ThresholdSelect(int64_t width, int64_t largest_k)
      : width_(width),
        capacity_(std::min(width, max_candidates(largest_k) + kChunk) + kWidth),
        scores_(capacity_),
        keys_(capacity_),
        spare_keys_(capacity_),
        columns_(capacity_),
        spare_columns_(capacity_) {}

  // The k best columns in ascending order, except that ties for the last place may come last.
  const int64_t* select(const T* row, int64_t k) {
    collect(row, k);
    if (count_ > k) keep_best(k);
    return columns_.data();
  }

  // The k best columns, best first.
  const int64_t* select_sorted(const T* row, int64_t k) {
    collect(row, k);
    if (count_ > k + k / 2 + 2 * kWidth) keep_best(k);
    make_keys();
    if (sort_in_registers(k)) return spare_columns_.data();
    if (count_ > kMostToCount) {
      radix_sort(keys_.data(), columns_.data(), count_, spare_keys_.data(), spare_columns_.data());
      return columns_.data();
    }
    rank_by_counting(keys_.data(), count_, spare_keys_.data());
    for (int64_t i = 0, count = count_; i < count; ++i)
      spare_columns_[spare_keys_[i]] = columns_[i];
    return spare_columns_.data();
  }

 private:
  using R = Real<T>;
  using Key = IntegerLike<R>;
  static constexpr int kWidth = kLanes<R>;
  static constexpr int kChunk = 4096;               // columns filtered at a time
  static constexpr int kMostToCount = 24 * kWidth;  // counting takes quadratic time
  static constexpr int64_t kFewestBytesAhead = 8 << 10, kMostBytesAhead = 256 << 10;
  static constexpr R kMinusInfinity = -INFINITY;

  // So many candidates show a poor threshold, which is then worth raising.
  static int64_t max_candidates(int64_t k) { return 4 * k + 64; }

  // Puts the k best columns into the spare array, unless another way is needed or faster.
  bool sort_in_registers(int64_t k) {
    if constexpr (sizeof(Key) == 4) {
      if (count_ <= 3 * kWidth || count_ > 16 * kWidth) return false;
      const auto sort = count_ <= 4 * kWidth   ? SortingNetwork<4>::sort
                        : count_ <= 8 * kWidth ? SortingNetwork<8>::sort
                                               : SortingNetwork<16>::sort;
      int32_t order[17 * kWidth];
      if (!sort(keys_.data(), count_, order)) return false;
      for (int64_t place = 0; place < k; ++place) spare_columns_[place] = columns_[order[place]];
    }
    return sizeof(Key) == 4;
  }

  // Leaves at least k candidates, which include the k best. Equal ones are in column order.
  void collect(const T* row, int64_t k) {
    R threshold = find_threshold(row, k);
    count_ = 0;
    for (int64_t first = 0; first < width_; first += kChunk) {
      if (count_ > max_candidates(k)) threshold = keep_best(k);
      if (threshold != threshold) return;  // nothing outranks k NaNs
      add_above(row, first, std::min<int64_t>(kChunk, width_ - first), threshold);
    }
    if (count_ < k) add_ties(row, k, threshold);
  }

  // A value that at least k scores reach. NaNs are left out, which can only lower it.
  R find_threshold(const T* row, int64_t k) {
    const int64_t whole = width_ / kWidth * kWidth;
    const int64_t groups = std::min(whole, round_up(2 * k + k / 2, kWidth));
    if (groups < k) return kMinusInfinity;
    R* maxima = scores_.data();
    for (int64_t i = 0; i < groups; i += kWidth) store(maxima + i, broadcast(kMinusInfinity));
    int64_t first = 0;
    for (; first + 4 * groups <= whole; first += 4 * groups) {
      for (int64_t i = 0; i < groups; i += kWidth) {
        const auto round = [&](int number) { return load(row + first + number * groups + i); };
        const auto best = maximum(maximum(round(0), round(1)), maximum(round(2), round(3)));
        store(maxima + i, maximum(best, load(maxima + i)));
      }
    }
    for (int64_t i = 0; first < whole; first += kWidth, i = i + kWidth < groups ? i + kWidth : 0) {
      store(maxima + i, maximum(load(row + first), load(maxima + i)));
    }
    count_ = groups;
    make_keys();
    return score_of<R>(find_cut(keys_.data(), groups, k, 2 + k / 8));
  }

  void add_above(const T* row, int64_t first, int length, R threshold) {
    const T* chunk = row + first;
    // This pass reads from cache, which leaves memory free to deliver the next row.
    const int64_t bytes = width_ * sizeof(T);
    const int64_t ahead = bytes <= kMostBytesAhead ? std::max(bytes, kFewestBytesAhead) : 0;
    int32_t offsets[kChunk + kLanes<int32_t>];
    int found = 0, offset = 0;
    for (; offset + kWidth <= length; offset += kWidth) {
      prefetch(chunk + offset, ahead);
      const uint32_t above = lanes_above(load(chunk + offset), broadcast(threshold));
      found += list_lanes(offsets + found, above, offset);
    }
    const auto rest = load_first(chunk + offset, length - offset, kMinusInfinity);
    found += list_lanes(offsets + found, lanes_above(rest, broadcast(threshold)), offset);
    for (int64_t i = 0, count = count_; i < found; ++i) add(row, first + offsets[i], count + i);
    count_ += found;
  }

  void add_ties(const T* row, int64_t k, R threshold) {
    for (int64_t first = 0; count_ < k && first < width_; first += kWidth) {
      const auto scores = load_first(row + first, std::min<int64_t>(kWidth, width_ - first), NAN);
      uint32_t tied = lanes_not_below(scores, broadcast(threshold));
      for (tied &= ~lanes_above(scores, broadcast(threshold)); tied && count_ < k;
           tied &= tied - 1) {
        add(row, first + std::countr_zero(tied), count_++);
      }
    }
  }

  void add(const T* row, int64_t column, int64_t place) {
    scores_[place] = widen(row[column]);
    columns_[place] = column;
  }

  void make_keys() {
    for (int64_t i = 0, count = count_; i < count; i += kWidth) {
      const auto used = lane_numbers<R>() < static_cast<Key>(std::min<int64_t>(count - i, kWidth));
      store(&keys_[i], used ? keys_of(load(&scores_[i])) : kNoKey<Key>);
    }
  }

  // Drops all but the k best candidates, and returns a threshold that later columns must exceed.
  R keep_best(int64_t k) {
    make_keys();
    const int64_t count = count_;
    const Key cut = find_cut(keys_.data(), count, k, 0);
    int64_t kept = 0, ties = k - count_above(keys_.data(), count, cut);
    for (int64_t i = 0; i < count; ++i) {
      scores_[kept] = scores_[i];
      columns_[kept] = columns_[i];
      const bool tied = keys_[i] == cut;
      kept += (keys_[i] > cut) | (tied & (ties > 0));
      ties -= tied;
    }
    count_ = k;
    return score_of<R>(cut);
  }

  const int64_t width_, capacity_;
  int64_t count_ = 0;
  Buffer<R> scores_;
  Buffer<Key> keys_, spare_keys_;
  Buffer<int64_t> columns_, spare_columns_;
};

}  // namespace univfast::UNIVFAST_BACKEND
