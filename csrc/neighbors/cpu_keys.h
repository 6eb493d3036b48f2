// All that the search does with the keys' elements, so that the rest is the same for every type.
#pragma once

#include "common/array.h"
#include "common/screen.h"
#include "neighbors/cpu_selection.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class Keys {
 public:
  const int64_t query_count, bank_size, dim;

  Keys(const Array& queries, const Array& bank)
      : query_count(queries.rows()), bank_size(bank.rows()), dim(bank.columns()) {}

  // Sets neighbours' distances from their indices. This is the definition of the distance: its
  // order of summation depends on nothing but `dim`.
  virtual void measure(int64_t query, Neighbor<R>* neighbors, int64_t count) const = 0;

  // The same distances, as floats, to the bank rows from `first` on. May write a vector too many.
  virtual void measure_run(int64_t query, int64_t first, int64_t count, float* distances) const = 0;

  // A panel of queries (the left side) or of bank rows as columns, relative to the bank's centre.
  virtual void read_panel(CodedRows::Side side, int64_t first, Floats* columns) const = 0;

 protected:
  ~Keys() = default;
};

template <class T, class R = Real<T>>
class KeysOfType final : public Keys<R> {
 public:
  using Keys<R>::query_count, Keys<R>::bank_size, Keys<R>::dim;

  KeysOfType(const Array& queries, const Array& bank)
      : Keys<R>(queries, bank),
        queries_(queries.data<T>()),
        bank_(bank.data<T>()),
        centre_(round_up(dim, kPanelRows)) {
    for (int64_t d = 0; d < dim; d += kLanes<R>) {
      const auto read = [&](int64_t row) { return load_within(bank_ + row * dim, d, dim); };
      const Vector<R> typical = typical_of_rows(0, bank_size, 81, read);
      store(&centre_[d], absolute(typical) < kInfinity<R> ? typical : 0);
    }
  }

  UNIVFAST_HOT void measure(int64_t query, Neighbor<R>* neighbors, int64_t count) const override {
    const auto row_of = [&](int64_t i) { return neighbors[std::min(i, count - 1)].index; };
    for (int64_t first = 0; first < count; first += kBatch) {
      const Vector<R> sums = measure_batch(query, first, row_of);
#pragma GCC unroll 16
      for (int i = 0; i < kBatch; ++i) neighbors[std::min(first + i, count - 1)].distance = sums[i];
    }
  }

  UNIVFAST_HOT void measure_run(int64_t query, int64_t first, int64_t count,
                                float* distances) const override {
    const auto row_of = [&](int64_t i) { return std::min(first + i, bank_size - 1); };
    for (int64_t i = 0; i < count; i += kBatch) {
      const Vector<R> sums = measure_batch(query, i, row_of);
      store_bits(distances + i, __builtin_convertvector(sums, Vector<float, kLanes<R>>));
    }
  }

  UNIVFAST_HOT void read_panel(CodedRows::Side side, int64_t first,
                               Floats* columns) const override {
    const bool left = side == CodedRows::left;
    const T* rows[kPanelRows];
    for (int i = 0; i < kPanelRows; ++i) {
      const int64_t row = std::min(first + i, (left ? query_count : bank_size) - 1);
      rows[i] = (left ? queries_ : bank_) + row * dim;
    }
    const int64_t width = dim;
    transpose_rows(width, columns, [&](int i, int64_t d) {
      if constexpr (std::is_same_v<R, float>) {
        prefetch(rows[i] + d, kPanelRows * width * sizeof(T));
        return load_within(rows[i], d, width) - load(&centre_[d]);
      } else {
        return narrow_differences(rows[i] + d, &centre_[d], width - d);
      }
    });
  }

 private:
  static constexpr int kBatch = kSumsAtOnce<R>;

  static Floats narrow_differences(const R* row, const R* centre, int64_t available) {
    using Wide = Vector<R, kPanelRows>;
    if (available >= kPanelRows) {
      return __builtin_convertvector(load_bits<Wide>(row) - load_bits<Wide>(centre), Floats);
    }
    Floats differences{};
    for (int i = 0; i < available; ++i) differences[i] = row[i] - centre[i];
    return differences;
  }

  // The distances to rows row_of(first), row_of(first + 1) ..., while fetching the next batch.
  template <class RowOf>
  UNIVFAST_INLINE Vector<R> measure_batch(int64_t query, int64_t first, RowOf row_of) const {
    const T *own = queries_ + query * dim, *rows[kBatch], *next[kBatch];
#pragma GCC unroll 16
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = bank_ + row_of(first + i) * dim;
      next[i] = bank_ + row_of(first + i + 2 * kBatch) * dim;
    }
    Vector<R> sums[kBatch] = {};
    const auto add_squares = [&](int64_t d, auto read) {
      const Vector<R> key = read(own + d);
#pragma GCC unroll 16
      for (int i = 0; i < kBatch; ++i) {
        prefetch(next[i] + d);
        const Vector<R> difference = key - read(rows[i] + d);
        sums[i] += difference * difference;
      }
    };
    int64_t d = 0;
    for (; d + kLanes<R> <= dim; d += kLanes<R>) add_squares(d, [](auto at) { return load(at); });
    if (d == 0) {
      add_squares(0, [&](auto at) { return load_first(at, dim); });
    } else if (d < dim) {  // the last vector overlaps the one before
      const auto fresh = lane_numbers<R>() >= int(d + kLanes<R> - dim);
      add_squares(dim - kLanes<R>, [&](auto at) { return fresh ? load(at) : 0; });
    }
    return add_up_each(sums);
  }

  const T *queries_, *bank_;
  Buffer<R> centre_;
};

}  // namespace univfast::UNIVFAST_BACKEND
