// Finds the k best columns of a row in two vectorised passes.
//
// The first deals the scores into a few times k groups and keeps each group's best. At least k
// scores reach the k-th best of those, and seldom many more, so it serves as a threshold. The
// second lists the columns above the threshold, and only these candidates are ever ranked.
#pragma once

#include "common/memory.h"
#include "topk/cpu_bitonic_sort.h"
#include "topk/cpu_order.h"

namespace univfast::UNIVFAST_BACKEND {

// Memory runs at its full speed only if it is asked for this far in advance.
constexpr int64_t kFewestBytesAhead = 16 << 10;

// Deals scores into `groups` lanes, and gives the key of the best number in each. It reads only
// whole vectors, and of those about one in `stride`.
template <class Order>
UNIVFAST_INLINE void find_group_maxima(Order order, const typename Order::Stored* row,
                                       int64_t length, int64_t stride, int64_t groups,
                                       typename Order::Key* best) {
  using Lanes = Order::Lanes;
  constexpr int kWidth = kLanes<typename Order::Key>;
  const int64_t whole = length / kWidth * kWidth;
  const auto improve = [&](int64_t i, Lanes scores) {
    store_bits(best + i, order.better(scores, load_bits<Lanes>(best + i)));
  };
  for (int64_t i = 0; i < groups; i += kWidth) store_bits(best + i, broadcast(Order::kWorstNumber));
  int64_t first = 0;
  for (; first + 4 * groups <= whole; first += 4 * groups * stride) {
    for (int64_t i = 0; i < groups; i += kWidth) {
      const auto round = [&](int number) { return order.read(row + first + number * groups + i); };
      improve(i, order.better(order.better(round(0), round(1)), order.better(round(2), round(3))));
    }
  }
  for (int64_t i = 0; first < whole; first += kWidth, i = i + kWidth < groups ? i + kWidth : 0) {
    improve(i, order.read(row + first));
  }
  for (int64_t i = 0; i < groups; i += kWidth) {
    store(best + i, order.keys(load_bits<Lanes>(best + i)));
  }
}

template <class Key>
class ThresholdSelect {
 public:
  ThresholdSelect(int64_t width, int64_t largest_k)
      : capacity_(round_up(std::min(width, max_candidates(largest_k) + kRun) + kWidth, kWidth)),
        keys_(capacity_),
        spare_keys_(capacity_),
        columns_(capacity_),
        spare_columns_(capacity_) {}

  // Takes a new row, or its first k scores or more.
  template <class Order>
  __attribute__((noinline)) void start(Order order, const Order::Stored* row, int64_t length,
                                       int64_t k) {
    k_ = k, count_ = 0;
    if (length >= 3 * k + kWidth) {
      threshold_ = find_threshold(order, row, length);
      extend(order, row, 0, length);
      if (count_ < k) add_ties(order, row, length);
      if (count_ >= k) return;  // not so where NaNs passed for the worst number
    }
    count_ = 0, threshold_ = Order::kWorstKey;
    for_each_run(length, [&](int64_t first, int run) { add_all(order, row + first, first, run); });
  }

  // Takes more of the row: the scores from the column `first` on.
  template <class Order>
  void extend(Order order, const Order::Stored* scores, int64_t first, int64_t length) {
    // This pass reads from cache, which leaves memory free to deliver the next row.
    const int64_t bytes = length * sizeof(*scores);
    const int64_t ahead = bytes <= kMostBytesAhead ? std::max(bytes, kFewestBytesAhead) : 0;
    for_each_run(length, [&](int64_t offset, int run) {
      if (k_ * kWidth > first + length) {
        add_above<true>(order, scores + offset, first + offset, run, ahead);
      } else {
        add_above<false>(order, scores + offset, first + offset, run, ahead);
      }
    });
  }

  // The k best columns, in ascending order.
  const int64_t* unsorted() {
    if (count_ > k_) keep_best();
    return columns_.data();
  }

  // The k best columns, best first.
  __attribute__((noinline)) const int64_t* sorted() {
    if (count_ > k_ + k_ / 2 + 2 * kWidth) keep_best();
    pad_keys();
    if (sort_in_registers()) return spare_columns_.data();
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
  static constexpr int kWidth = kLanes<Key>;
  static constexpr int kRun = 4096;                 // columns filtered at a time
  static constexpr int kMostToCount = 24 * kWidth;  // counting takes quadratic time
  static constexpr int64_t kMostBytesAhead = 256 << 10;

  // So many candidates show a poor threshold, which is then worth raising.
  static int64_t max_candidates(int64_t k) { return 4 * k + 64; }

  template <class Body>
  void for_each_run(int64_t length, Body body) {
    for (int64_t first = 0; first < length; first += kRun) {
      if (count_ > max_candidates(k_)) keep_best();
      body(first, std::min<int64_t>(kRun, length - first));
    }
  }

  // Puts the k best columns into the spare array, unless another way is needed or faster.
  bool sort_in_registers() {
    if constexpr (sizeof(Key) == 4) {
      if (count_ <= 3 * kWidth || count_ > 16 * kWidth) return false;
      const auto sort = count_ <= 4 * kWidth   ? SortingNetwork<4>::sort
                        : count_ <= 8 * kWidth ? SortingNetwork<8>::sort
                                               : SortingNetwork<16>::sort;
      int32_t order[17 * kWidth];
      if (!sort(keys_.data(), count_, order)) return false;
      for (int64_t i = 0, k = k_; i < k; ++i) spare_columns_[i] = columns_[order[i]];
    }
    return sizeof(Key) == 4;
  }

  // A key that at least k scores reach, if NaN counts as the worst number.
  template <class Order>
  Key find_threshold(Order order, const Order::Stored* row, int64_t length) {
    const int64_t groups = round_up(2 * k_ + k_ / 2, kWidth);
    // On a long row, a few more candidates are cheaper than reading all of it twice.
    const int64_t stride = std::clamp<int64_t>(length / (100 * (k_ + 8)), 1, 4);
    const int64_t skipped = before_aligned(row);
    find_group_maxima(order, row + skipped, length - skipped, stride, groups, keys_.data());
    return cut_groups(groups, Order::kWorstKey);
  }

  // A few ties are cheaper to let in with the rest than to look for afterwards.
  __attribute__((noinline)) Key cut_groups(int64_t groups, Key worst) const {
    const Key cut = find_cut(keys_.data(), groups, k_, 2 + k_ / 8);
    if (cut == worst || count_above(keys_.data(), groups, cut) >= k_) return cut;
    return count_above(keys_.data(), groups, cut - 1) <= k_ + k_ / 2 + 2 ? cut - 1 : cut;
  }

  // Where candidates are `dense`, picking their scores from each vector beats reading them again.
  template <bool dense, class Order>
  void add_above(Order order, const Order::Stored* run, int64_t first, int length, int64_t ahead) {
    const auto bound = order.bound(threshold_);
    int32_t offsets[kRun + kLanes<int32_t>];
    typename Order::Score scores[kRun + kWidth];
    int found = 0, offset = 0;
    const auto filter = [&](Order::Lanes lanes, uint32_t present) {
      const uint32_t above = order.beyond(lanes, bound) & present;
      if constexpr (dense) store_picked(scores + found, lanes, above);
      return above;
    };
    if constexpr (dense) {
      for (; offset + kWidth <= length; offset += kWidth) {
        prefetch(run + offset, ahead);
        found += list_lanes(offsets + found, filter(order.read(run + offset), ~0u), offset);
      }
    } else {
      constexpr int kStep = kLanes<int32_t>;  // as many as can be listed at once
      int32_t masks[kRun / kStep], marked[kRun / kStep + kStep];
      int64_t steps = 0;
      for (; offset + kStep <= length; offset += kStep) {
        uint32_t above = 0;
        unroll<kStep / kWidth>([&](int i) {
          prefetch(run + offset + i * kWidth, ahead);
          above |= filter(order.read(run + offset + i * kWidth), ~0u) << i * kWidth;
        });
        masks[steps++] = above;
      }
      for (int i = 0, count = list_marked(marked, masks, steps); i < count; ++i) {
        found += list_lanes(offsets + found, masks[marked[i]], marked[i] * kStep);
      }
    }
    for (; offset < length; offset += kWidth) {
      const int rest = std::min(kWidth, length - offset);
      const uint32_t above = filter(order.read_first(run + offset, rest), first_lanes<Key>(rest));
      found += list_lanes(offsets + found, above, offset);
    }
    for (int i = 0; !dense && i < found; ++i) scores[i] = order.score(run[offsets[i]]);
    Key* const keys = &keys_[count_];
    int64_t* const columns = &columns_[count_];
    for (int i = 0; i < found; i += kWidth) {
      for (int lane = 0; lane < kWidth; ++lane) columns[i + lane] = first + offsets[i + lane];
      store(keys + i, order.keys(load(scores + i)));
    }
    count_ += found;
  }

  template <class Order>
  void add_all(Order order, const Order::Stored* run, int64_t first, int length) {
    Key* const keys = &keys_[count_];
    for (int i = 0; i < length; i += kWidth) {
      prefetch(run + i, kFewestBytesAhead);
      store(keys + i, read_keys(order, run + i, length - i));
    }
    std::iota(&columns_[count_], &columns_[count_ + length], first);
    count_ += length;
  }

  // Makes up k with the first scores that equal the threshold.
  template <class Order>
  void add_ties(Order order, const Order::Stored* row, int64_t length) {
    const int64_t wanted = k_ - count_;
    int64_t found = 0;
    for (int64_t first = 0; found < wanted && first < length; first += kWidth) {
      uint32_t tied = lanes_at(read_keys(order, row + first, length - first), threshold_);
      for (tied &= first_lanes<Key>(length - first); tied; tied &= tied - 1) {
        spare_columns_[found++] = first + std::countr_zero(tied);
      }
    }
    merge_ties(std::min(found, wanted));
  }

  // From the back, so that the candidates stay in the order of their columns.
  __attribute__((noinline)) void merge_ties(int64_t ties) {
    int64_t others = count_;
    for (count_ += ties; ties > 0;) {
      const bool other = others > 0 && columns_[others - 1] > spare_columns_[ties - 1];
      keys_[others + ties - 1] = other ? keys_[others - 1] : threshold_;
      columns_[others + ties - 1] = other ? columns_[others - 1] : spare_columns_[ties - 1];
      others -= other, ties -= !other;
    }
  }

  static uint32_t lanes_at(Vector<Key> keys, Key key) {
    const uint32_t others = lanes_above(keys, broadcast(key)) | lanes_above(broadcast(key), keys);
    return others ^ first_lanes<Key>(kWidth);
  }

  void pad_keys() { store(&keys_[count_], broadcast(kNoKey<Key>)); }

  // Drops all but the k best candidates, and raises the threshold to match.
  __attribute__((noinline)) void keep_best() {
    pad_keys();
    Key* const keys = keys_.data();
    int64_t* const columns = columns_.data();
    const int64_t count = count_;
    const Key cut = find_cut(keys, count, k_, 0);
    int64_t kept = 0, ties = k_ - count_above(keys, count, cut);
    for (int64_t i = 0; i < count; i += kWidth) {
      const Vector<Key> some = load(keys + i);
      uint32_t picked = lanes_above(some, broadcast(cut));
      for (uint32_t tied = ties ? lanes_at(some, cut) : 0; tied && ties; tied &= tied - 1, --ties) {
        picked |= tied & -tied;
      }
      store_picked(keys + kept, some, picked);
      for (int lane = 0; lane < kWidth; lane += kLanes<int64_t>) {
        const uint32_t part = picked >> lane & first_lanes<int64_t>(kWidth);
        store_picked(columns + kept, load(columns + i + lane), part);
        kept += std::popcount(part);
      }
    }
    count_ = k_, threshold_ = cut;
  }

  const int64_t capacity_;
  int64_t k_ = 0, count_ = 0;
  Key threshold_ = 0;              // k candidates reach it, so a later score must exceed it
  Buffer<Key> keys_, spare_keys_;  // of the candidates, in the order of their columns
  Buffer<int64_t> columns_, spare_columns_;
};

}  // namespace univfast::UNIVFAST_BACKEND
