// Finds a few best columns in a vector's worth of rows at once, with one row in each lane.
//
// Every column is inserted into each row's sorted list, without a branch. That costs k steps a
// score whatever the data, and nothing for each row, so it beats a ThresholdSelect on short rows.
#pragma once

#include "common/memory.h"
#include "common/simd_lanes.h"
#include "common/sort_keys.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T>
class InsertionSelect {
  using R = Real<T>;
  using Key = IntegerLike<R>;
  using Keys = Vector<Key>;
  static constexpr int kMostPlaces = 16, kChunk = 256;

 public:
  static constexpr int kRows = kLanes<R>;

  // Whether this way is the faster, by measurement.
  static bool is_faster(int64_t rows, int64_t width, int64_t k) {
    return rows >= kRows && k <= kMostPlaces && width * (k + 1) <= 180 * kRows;
  }

  // Takes up to kRows rows that follow each other.
  InsertionSelect(const T* scores, int rows, int width, int k) {
    static constexpr auto kInserts = []<int... i>(std::integer_sequence<int, i...>) {
      return std::array{&InsertionSelect::insert<i + 1>...};
    }(std::make_integer_sequence<int, kMostPlaces>());
    std::fill_n(keys_, k, broadcast(kNoKey<Key>));
    std::fill_n(columns_, k, Keys{});
    for (int first = 0; first < width; first += kChunk) {
      const int count = std::min(kChunk, width - first);
      read(scores, rows, width, first, count);
      (this->*kInserts[k - 1])(first, count);
    }
  }

  int64_t column(int row, int64_t place) const { return columns_[place][row]; }

 private:
  UNIVFAST_HOT void read(const T* scores, int rows, int width, int first, int count) {
    transpose_rows(count, chunk_, [&](int row, int64_t column) {
      const T* own = scores + std::min(row, rows - 1) * width + first;
      prefetch(scores, (kRows * (width + first + column) + row * kRows) * sizeof(T));
      return load_within(own, column, count);
    });
  }

  template <int places>
  UNIVFAST_HOT void insert(int first, int count) {
    Keys keys[places], columns[places];
    unroll<places>([&](int i) { keys[i] = keys_[i], columns[i] = columns_[i]; });
    Keys column = broadcast<Key>(first);
    for (int i = 0; i < count; ++i, column += 1) {
      const Keys key = keys_of(chunk_[i]);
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

  Vector<R> chunk_[kChunk];
  Keys keys_[kMostPlaces], columns_[kMostPlaces];
};

}  // namespace univfast::UNIVFAST_BACKEND
