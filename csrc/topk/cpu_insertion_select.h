// Finds a few best columns in a vector's worth of rows at once, with one row in each lane.
//
// Every column is inserted into each row's sorted list, without a branch. That costs k steps a
// score whatever the data, and nothing for each row, so it beats a ThresholdSelect on short rows.
#pragma once

#include "common/simd_lanes.h"
#include "common/sort_keys.h"

namespace univfast::UNIVFAST_BACKEND {

template <class Key>
class InsertionSelect {
  using Keys = Vector<Key>;

 public:
  static constexpr int kMostPlaces = 16;

  void start(int k) {
    k_ = k;
    std::fill_n(keys_, k, broadcast(kNoKey<Key>));
    std::fill_n(columns_, k, Keys{});
  }

  // Takes the next `count` columns, which begin with the column `first`.
  __attribute__((noinline)) void extend(const Keys* keys, Key first, int count) {
    static constexpr auto kInserts = []<int... i>(std::integer_sequence<int, i...>) {
      return std::array{&InsertionSelect::insert<i + 1>...};
    }(std::make_integer_sequence<int, kMostPlaces>());
    (this->*kInserts[k_ - 1])(keys, first, count);
  }

  // Puts the columns in ascending order, as a ThresholdSelect has them before it ranks them.
  __attribute__((noinline)) void unsort() {
    for (int end = 1, k = k_; end < k; ++end) {
      Keys moving = columns_[end];
      for (int place = 0; place < end; ++place) {
        const Keys held = columns_[place];
        columns_[place] = smaller(held, moving), moving = maximum(held, moving);
      }
      columns_[end] = moving;
    }
  }

  int64_t column(int row, int64_t place) const { return columns_[place][row]; }

 private:
  template <int places>
  UNIVFAST_HOT void insert(const Keys* newcomers, Key first, int count) {
    Keys keys[places], columns[places];
    unroll<places>([&](int i) { keys[i] = keys_[i], columns[i] = columns_[i]; });
    Keys column = broadcast(first);
    for (int i = 0; i < count; ++i, column += 1) {
      const Keys key = newcomers[i];
      // The lowest key beats nothing, not even an empty place, so those are handed to it.
      if (first + i < places) {
        unroll<places>(
            [&](int place) { columns[place] = column <= place ? column : columns[place]; });
      }
      // From the last place up, each takes the newcomer, or else the one that it pushes down.
      unroll<places>([&](int from_last) {
        const int place = places - 1 - from_last;
        columns[place] = key > keys[place] ? column : columns[place];
        keys[place] = maximum(key, keys[place]);
        if (place == 0) return;
        columns[place] = key > keys[place - 1] ? columns[place - 1] : columns[place];
        keys[place] = smaller(keys[place - 1], keys[place]);
      });
    }
    unroll<places>([&](int i) { keys_[i] = keys[i], columns_[i] = columns[i]; });
  }

  int k_;
  Keys keys_[kMostPlaces], columns_[kMostPlaces];
};

}  // namespace univfast::UNIVFAST_BACKEND
