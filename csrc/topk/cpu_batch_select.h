// A ThresholdSelect for a vector's worth of rows at once, where keys have 32 bits.
//
// On rows of moderate length, the two passes cost less than choosing the threshold and ranking the
// candidates, which are chains of shuffles and branches. Here both are sorts with one row in each
// lane. A candidate's position rides in the lowest bits of its key, as in a SortingNetwork.
#pragma once

#include "topk/cpu_lane_sort.h"
#include "topk/cpu_threshold_select.h"

namespace univfast::UNIVFAST_BACKEND {

class BatchSelect {
  using Keys = Vector<int32_t>;
  using Words = Vector<uint32_t>;

 public:
  static constexpr int kRows = kLanes<int32_t>;

  // Whether the rows fill the groups, and a batch and its lists stay in the cache.
  static bool suits(int64_t width, int64_t k) {
    return groups_for(width, k) >= k && k <= 256 && width <= 2048 + 24 * k;
  }

  BatchSelect(int width, int k)
      : width_(width),
        k_(k),
        groups_(groups_for(width, k)),
        capacity_(round_up(std::min(width, 2 * k + 24), LaneSort::kBlock)),
        position_bits_(std::bit_width(capacity_ - 1u)),
        last_position_((1 << position_bits_) - 1),
        maxima_(kRows * groups_),
        columns_(kRows * capacity_ + width + kRows),
        keys_(capacity_) {
    std::fill_n(columns_.data(), kRows * capacity_, 0);
  }

  // Takes kRows consecutive rows. Returns the mask of those that it could not serve, as where many
  // scores tie.
  template <class Order>
  uint32_t select(Order order, const Order::Stored* scores) {
    find_maxima(order, scores);
    const Keys bounds = find_bounds();
    const Keys counts = list_columns(order, scores, bounds);
    const Keys unserved = (counts < k_) | (counts > capacity_);
    const int longest = max_of_lanes(counts & ~unserved);
    read_candidates(order, scores, longest);
    return lanes_above(Keys{}, unserved | rank(bounds, counts, longest));
  }

  // Puts the columns in ascending order.
  void unsort() {
    for (int place = 0; place < k_; ++place) keys_[place] &= last_position_;
    sort(k_);
  }

  int64_t column(int row, int64_t place) const {
    return columns_[row * capacity_ + (~keys_[place][row] & last_position_)];
  }

 private:
  static int64_t groups_for(int64_t width, int64_t k) {
    constexpr int kStep = LaneSort::kBlock;
    return std::min(round_up(2 * k, kStep), (width - kRows + 1) / kStep * kStep);
  }

  template <class Order>
  UNIVFAST_HOT void find_maxima(Order order, const Order::Stored* scores) {
    // Every row gives the same length, so that the loops' branches are predicted.
    const int64_t width = width_, length = width - (kRows - 1);
    for (int row = 0; row < kRows; ++row, scores += width) {
      find_group_maxima(order, scores + before_aligned(scores), length, 1, groups_,
                        &maxima_[row * groups_]);
    }
  }

  // For each row, a key just under the k-th best of its groups' maxima.
  UNIVFAST_HOT Keys find_bounds() {
    const int groups = groups_;
    transpose_rows(groups, keys_.data(), [maxima = maxima_.data(), groups](int row, int64_t group) {
      return load(maxima + row * groups + group);
    });
    sort(groups);
    return maximum(keys_[k_ - 1], broadcast(kNoKey<int32_t> + 1)) - 1;
  }

  // Lists the columns beyond the bounds, while the next batch is fetched, and returns their counts.
  // A list that is too long runs into the next, which is yet to be written.
  template <class Order>
  UNIVFAST_HOT Keys list_columns(Order order, const Order::Stored* scores, Keys bounds) {
    const int32_t width = width_, last = width - kRows;
    const int64_t ahead = std::max<int64_t>(kRows * width * sizeof(*scores), kFewestBytesAhead);
    const Keys lanes = lane_numbers<float>();
    Keys counts{};
    for (int row = 0; row < kRows; ++row, scores += width) {
      const auto bound = order.bound(bounds[row]);
      int32_t* const columns = &columns_[row * capacity_];
      int64_t count = 0, first = before_aligned(scores);
      const auto list = [&](int64_t start, Keys numbers, uint32_t wanted) {
        prefetch(scores + start, ahead);
        const uint32_t mask = order.beyond(order.read(scores + start), bound) & wanted;
        store_picked(columns + count, numbers, mask);
        count += std::popcount(mask);
      };
      // The first and the last vector overlap the others.
      list(0, lanes, (1u << first) - 1);
      Keys numbers = lanes + int32_t(first);
#pragma GCC unroll 2
      for (; first <= last; first += kRows, numbers += kRows) list(first, numbers, ~0u);
      list(last, lanes + last, ~0u << (first - last));
      store(columns + count, Keys{});  // over the lanes that were not picked
      counts = lanes == row ? int32_t(count) : counts;
    }
    return counts;
  }

  // Past its end, a list holds columns that are stale, but within the row.
  template <class Order>
  UNIVFAST_HOT void read_candidates(Order order, const Order::Stored* scores, int count) {
    const int64_t width = width_, capacity = capacity_;
    Keys* const keys = keys_.data();
    for (int row = 0; row < kRows; ++row, scores += width) {
      const int32_t* const columns = &columns_[row * capacity];
      int32_t* const lane = reinterpret_cast<int32_t*>(keys) + row;
#pragma GCC unroll 4
      for (int64_t place = 0; place < count; ++place) {
        store_bits(lane + place * kRows, order.score(scores[columns[place]]));
      }
    }
    for (int place = 0; place < count; ++place) {
      keys[place] = order.keys(bit_cast<typename Order::Lanes>(keys[place]));
    }
  }

  // Sorts the candidates. Returns the rows whose order the lost bits could have changed.
  UNIVFAST_HOT Keys rank(Keys bounds, Keys counts, int longest) {
    Keys* const keys = keys_.data();
    const int bits = position_bits_, last = last_position_;
    Words span{}, differences{}, lost{};
    for (int place = 0; place < longest; ++place) {
      const Keys key = place < counts ? keys[place] : keys[0];
      span |= Words(key) - Words(bounds), differences |= Words(key ^ keys[0]);
    }
    for (int bit = 31 - bits; bit < 32; ++bit) lost -= Words(span >> bit != 0);
    for (int place = 0; place < longest; ++place) {
      const Words offsets = Words(keys[place]) - Words(bounds);
      keys[place] = place < counts ? Keys(offsets >> lost << bits) | (last - place) : -1;
    }
    sort(longest);
    Keys ties{};
    for (int place = 1; place < std::min(k_ + 1, longest); ++place) {
      ties |= (keys[place - 1] ^ keys[place]) >> bits == 0;
    }
    return ties & (differences >> lost << lost != differences);
  }

  void sort(int count) {
    const int padded = round_up(count, LaneSort::kBlock);
    std::fill(&keys_[count], &keys_[padded], broadcast(-1));
    LaneSort::sort(keys_.data(), padded);
  }

  const int width_, k_, groups_, capacity_, position_bits_, last_position_;
  Buffer<int32_t> maxima_, columns_;  // [row][group], and [row][position]
  Buffer<Keys> keys_;                 // of the groups, and then of the candidates
};

}  // namespace univfast::UNIVFAST_BACKEND
