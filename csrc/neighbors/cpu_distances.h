// Exact distances. Only this reads the keys' elements, so the rest is the same for every type.
#pragma once

#include "common/array.h"
#include "common/integer_gemm.h"
#include "neighbors/cpu_selection.h"

namespace univfast::UNIVFAST_BACKEND {

using Queries = std::span<const int64_t>;  // by their row numbers

template <class T, bool scaled>
struct ScaledRow {
  const T* start;
  Real<T> factor;

  template <class V>
  V scale(V elements) const {
    return scaled ? elements * factor : elements;
  }

  Vector<Real<T>> at(int64_t d, auto read) const { return scale(read(start + d)); }
  Vector<Real<T>> within(int64_t d, int64_t dim) const { return scale(load_within(start, d, dim)); }
};

template <class R>
class DistanceComputer {
 public:
  static constexpr int kQueriesAtOnce = kRegisters / 8, kRowsAtOnce = 4;

  const int64_t query_count, bank_size, dim;
  const bool takes_products;  // whether a distance is minus an inner product

  DistanceComputer(const Array& queries, const Array& bank, bool takes_products)
      : query_count(queries.rows()),
        bank_size(bank.rows()),
        dim(bank.columns()),
        takes_products(takes_products) {}

  // Sets neighbours' distances from their indices.
  virtual void measure(int64_t query, std::span<Neighbor<R>> neighbors) const = 0;

  // Fills the columns from `first` to `end` of a table of distances, rounded up to 16 and to whole
  // tiles of queries.
  virtual void measure_all(Queries queries, int64_t first, int64_t end, R* table,
                           int64_t stride) const = 0;

  // A point amid the bank, padded to whole panels.
  virtual Buffer<R> centre() const = 0;

  // A panel of rows as columns, relative to the centre if there is one. The last row fills any
  // spare lanes.
  virtual void read_queries(Queries queries, const R* centre, Floats* columns) const = 0;
  virtual void read_bank(int64_t first, const R* centre, Floats* columns) const = 0;

 protected:
  ~DistanceComputer() = default;
};

// With `products`, each row is multiplied by its own factor, if there are any, as it is read.
template <class T, bool products, class R = Real<T>>
class TypedDistanceComputer final : public DistanceComputer<R> {
 public:
  using DistanceComputer<R>::bank_size, DistanceComputer<R>::dim,
      DistanceComputer<R>::kQueriesAtOnce, DistanceComputer<R>::kRowsAtOnce;

  TypedDistanceComputer(const Array& queries, const Array& bank, const R* query_factors = nullptr,
                        const R* bank_factors = nullptr)
      : DistanceComputer<R>(queries, bank, products),
        queries_(queries.data<T>()),
        bank_(bank.data<T>()),
        query_factors_(query_factors),
        bank_factors_(bank_factors) {}

  UNIVFAST_HOT void measure(int64_t query, std::span<Neighbor<R>> neighbors) const override {
    const auto neighbor = [&](size_t i) { return &neighbors[std::min(i, neighbors.size() - 1)]; };
    const Row own[] = {query_row(query)};
    for (size_t first = 0; first < neighbors.size(); first += kRowsAtOnce) {
      Row rows[kRowsAtOnce];
      const T* ahead[kRowsAtOnce];
      unroll<kRowsAtOnce>([&](int j) {
        rows[j] = bank_row(neighbor(first + j)->index);
        ahead[j] = bank_ + neighbor(first + j + 2 * kRowsAtOnce)->index * dim;
      });
      const auto distances = measure_tile(own, rows, dim, ahead);
      unroll<kRowsAtOnce>([&](int j) { neighbor(first + j)->distance = distances[j]; });
    }
  }

  void measure_all(Queries queries, int64_t first, int64_t end, R* table,
                   int64_t stride) const override {
    if (queries.size() == 1) {
      measure_in_place<1>(queries, first, end, table, stride);
    } else if (queries.size() <= 2 * kQueriesAtOnce) {
      measure_in_place<kQueriesAtOnce>(queries, first, end, table, stride);
    } else {
      measure_copies(queries, first, end, table, stride);
    }
  }

  Buffer<R> centre() const override {
    Buffer<R> centre(round_up(dim, kPanelRows));
    for (int64_t d = 0; d < dim; d += kLanes<R>) {
      const auto read = [&](int64_t row) { return bank_row(row).within(d, dim); };
      const Vector<R> typical = typical_of_rows(0, bank_size, 81, read);
      store(&centre[d], absolute(typical) < kInfinity<R> ? typical : 0);
    }
    return centre;
  }

  void read_queries(Queries queries, const R* centre, Floats* columns) const override {
    Row rows[kPanelRows];
    for (size_t i = 0; i < kPanelRows; ++i) rows[i] = query_row(queries, i);
    read_panel(rows, centre, columns);
  }

  void read_bank(int64_t first, const R* centre, Floats* columns) const override {
    Row rows[kPanelRows];
    for (int i = 0; i < kPanelRows; ++i) rows[i] = bank_row(first + i);
    read_panel(rows, centre, columns);
  }

 private:
  using V = Vector<R>;
  using Row = ScaledRow<T, products>;
  static constexpr int kCopiedRows = 8;

  Row row_of(const T* rows, const R* factors, int64_t row) const {
    return {rows + row * dim, products && factors ? factors[row] : 1};
  }

  Row bank_row(int64_t row) const {
    return row_of(bank_, bank_factors_, std::min(row, bank_size - 1));
  }
  Row query_row(int64_t row) const { return row_of(queries_, query_factors_, row); }
  Row query_row(Queries queries, size_t i) const {
    return query_row(queries[std::min(i, queries.size() - 1)]);
  }

  UNIVFAST_HOT void read_panel(const Row* rows, const R* centre, Floats* columns) const {
    const int64_t width = dim;
    transpose_rows(width, columns, [&](int i, int64_t d) {
      const bool centred = !products || centre;
      if constexpr (std::is_same_v<R, float>) {
        prefetch(rows[i].start + d, kPanelRows * width * sizeof(T));
        return rows[i].within(d, width) - (centred ? load(centre + d) : Floats{});
      } else {
        const auto wide = rows[i].scale(load_wide(rows[i].start + d, width - d));
        return __builtin_convertvector(centred ? wide - load_wide(centre + d, width - d) : wide,
                                       Floats);
      }
    });
  }

  static Vector<R, kPanelRows> load_wide(const R* source, int64_t available) {
    if (available >= kPanelRows) return load_bits<Vector<R, kPanelRows>>(source);
    Vector<R, kPanelRows> wide{};
    for (int i = 0; i < available; ++i) wide[i] = source[i];
    return wide;
  }

  // In both of these, a few bank rows meet all the queries, while later rows are fetched.
  template <int height>
  UNIVFAST_HOT void measure_in_place(Queries queries, int64_t first, int64_t end, R* table,
                                     int64_t stride) const {
    const int64_t lead = std::max<int64_t>(2 * kRowsAtOnce, 2048 / dim);
    for (int64_t row = first; row < end; row += kRowsAtOnce) {
      Row rows[kRowsAtOnce];
      const T* const ahead[] = {bank_row(row + lead).start};
      unroll<kRowsAtOnce>([&](int j) { rows[j] = bank_row(row + j); });
      for (size_t top = 0; top < (height == 1 ? 1 : queries.size()); top += height) {
        Row own[height];
        unroll<height>([&](int i) { own[i] = query_row(queries, top + i); });
        const auto distances = measure_tile<kRowsAtOnce>(own, rows, dim, ahead);
        store_tile(distances, table + top * stride + row, stride);
      }
    }
  }

  // Loads that straddle cache lines, or widen, would halve the speed. Many queries repay copies.
  UNIVFAST_HOT void measure_copies(Queries queries, int64_t first, int64_t end, R* table,
                                   int64_t stride) const {
    const int64_t count = round_up<int64_t>(queries.size(), kQueriesAtOnce);
    const int64_t width = round_up(dim, kLanes<R>);
    const Buffer<R> copies((count + kCopiedRows) * width);
    const auto copy = [&](Row row, int64_t place) {
      R* target = &copies[place * width];
      for_each_vector(dim, [&](int64_t d, auto read) {
        store(target, row.at(d, read));
        target += kLanes<R>;
      });
    };
    for (int64_t i = 0; i < count; ++i) copy(query_row(queries, i), i);
    for (int64_t start = first; start < end; start += kCopiedRows) {
      for (int j = 0; j < kCopiedRows; ++j) copy(bank_row(start + j), count + j);
      for (int64_t top = 0, later = start + kCopiedRows; top < count; top += kQueriesAtOnce) {
        ScaledRow<R, false> own[kQueriesAtOnce], rows[kRowsAtOnce];
        unroll<kQueriesAtOnce>([&](int i) { own[i].start = &copies[(top + i) * width]; });
        for (int left = 0; left < kCopiedRows; left += kRowsAtOnce) {
          unroll<kRowsAtOnce>([&](int j) { rows[j].start = &copies[(count + left + j) * width]; });
          const T* const ahead[] = {bank_row(std::min(later++, start + 3 * kCopiedRows)).start};
          store_tile(measure_tile(own, rows, width, ahead), table + top * stride + start + left,
                     stride);
        }
      }
    }
  }

  template <size_t size>
  static void store_tile(const std::array<R, size>& distances, R* corner, int64_t stride) {
    unroll<size / kRowsAtOnce>([&](int i) {
      memcpy(corner + i * stride, &distances[i * kRowsAtOnce], kRowsAtOnce * sizeof(R));
    });
  }

  // Calls `body(d, read)` for each vector of a row, where `read(row + d)` gives that vector.
  template <class Body>
  UNIVFAST_INLINE static void for_each_vector(int64_t length, Body body) {
    int64_t d = 0;
    for (; d + kLanes<R> <= length; d += kLanes<R>) body(d, [](auto at) { return load(at); });
    if (d == 0) {
      body(0, [&](auto at) { return load_first(at, length); });
    } else if (d < length) {  // the last vector overlaps the one before
      const auto fresh = lane_numbers<R>() >= int(d + kLanes<R> - length);
      body(length - kLanes<R>, [&](auto at) { return fresh ? load(at) : 0; });
    }
  }

  // The definition of the distance: its order of summation depends on nothing but `dim`. It also
  // fetches `pace` rows from each of the places `ahead`.
  template <int pace = 1, class E, int height, int fetched>
  UNIVFAST_INLINE static std::array<R, height * kRowsAtOnce> measure_tile(
      const E (&queries)[height], const E (&rows)[kRowsAtOnce], int64_t length,
      const T* const (&ahead)[fetched]) {
    constexpr int size = height * kRowsAtOnce, run = std::min(size, kLanes<R>);
    V sums[size / run][run] = {};
    for_each_vector(length, [&](int64_t d, auto read) {
#pragma GCC unroll 16
      for (int i = 0; i < fetched * pace; ++i) {
        prefetch(ahead[i / pace], (d * pace + i % pace * kLanes<R>)*sizeof(T));
      }
      V own[height];
      unroll<height>([&](int i) { own[i] = queries[i].at(d, read); });
      unroll<kRowsAtOnce>([&](int j) {
        const V theirs = rows[j].at(d, read);
        unroll<height>([&](int i) {
          const int cell = i * kRowsAtOnce + j;
          if constexpr (products) {
            sums[cell / run][cell % run] -= own[i] * theirs;
          } else {
            sums[cell / run][cell % run] += (own[i] - theirs) * (own[i] - theirs);
          }
        });
      });
    });
    std::array<R, size> distances;
    unroll<size / run>([&](int i) {
      const V totals = add_up_each(sums[i]);
      memcpy(&distances[i * run], &totals, run * sizeof(R));
    });
    return distances;
  }

  const T *queries_, *bank_;
  const R *query_factors_, *bank_factors_;
};

}  // namespace univfast::UNIVFAST_BACKEND
