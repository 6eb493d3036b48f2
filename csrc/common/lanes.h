// Moving rows of a matrix into the lanes of vectors, and the maths done on them there.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "common/vectors.h"

// Marks an inner loop: all that it calls is inlined, so its arrays of vectors stay in registers.
#define UNIVFAST_HOT __attribute__((flatten, noinline))

namespace univfast::UNIVFAST_BACKEND {

template <class R>
constexpr R kInfinity = std::numeric_limits<R>::infinity();

// Calls `body` with each constant from 0 to count - 1, so that arrays it indexes stay in registers.
template <int count, class Body>
UNIVFAST_INLINE void unroll(Body&& body) {
  [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, i>()), ...);
  }(std::make_integer_sequence<int, count>());
}

// The smaller in each lane; `current` where either is NaN.
template <class V>
UNIVFAST_INLINE V smaller(V candidate, V current) {
  return candidate < current ? candidate : current;
}

template <class V>
UNIVFAST_INLINE V square_root(V vector) {
  for (int lane = 0; lane < kLanes<Element<V>>; ++lane) vector[lane] = std::sqrt(vector[lane]);
  return vector;
}

// `size` must not be negative.
template <class V>
UNIVFAST_INLINE V with_sign_of(V source, V size) {
  using Words = Vector<IntegerLike<Element<V>>>;
  return bit_cast<V>((bit_cast<Words>(source) & bit_cast<Words>(-V{})) | bit_cast<Words>(size));
}

template <class V>
UNIVFAST_INLINE V absolute(V vector) {
  using Words = Vector<IntegerLike<Element<V>>>;
  return bit_cast<V>(bit_cast<Words>(vector) & ~bit_cast<Words>(-V{}));
}

// Adding this rounds a small number to an integer, which the sum's low bits then hold.
template <class R>
constexpr R kRounder = R(1.5) / std::numeric_limits<R>::epsilon();

// Makes lane i of columns[d] the element d of row i, where `read(i, d)` gives that row's vector
// from element d on. Writes `dim` columns, rounded up to whole vectors.
template <class V, class Read>
UNIVFAST_INLINE void transpose_rows(int64_t dim, V* columns, Read read) {
  constexpr int lanes = kLanes<Element<V>>;
  for (int64_t d = 0; d < dim; d += lanes) {
    V square[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) square[i] = read(i, d);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) columns[d + i] = square[i];
  }
}

// The vector of a row from element d on, with zeros past the row's end.
template <class T>
UNIVFAST_INLINE Vector<Real<T>> load_within(const T* row, int64_t d, int64_t dim) {
  return d + kLanes<Real<T>> <= dim ? load(row + d) : load_first(row + d, dim - d);
}

template <class T>
UNIVFAST_INLINE void store_within(T* row, int64_t d, int64_t dim, Vector<Real<T>> vector) {
  d + kLanes<Real<T>> <= dim ? store(row + d, vector) : store_first(row + d, vector, dim - d);
}

// How many sums `add_up_each` finishes at once.
template <class R>
constexpr int kSumsAtOnce = std::min(4, kLanes<R>);

// Lane i of the result is the sum of the lanes of sums[i], added in the same order for every i.
template <int run = 1, class V, int count>
UNIVFAST_INLINE V add_up_each(V (&sums)[count]) {
  if constexpr (run == kLanes<Element<V>>) {
    return sums[0];
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < count; i += 2 * run) {
      V other = sums[run < count ? i + run : i];
      swap_runs<run>(sums[i], other);
      sums[i] += other;
    }
    return add_up_each<2 * run>(sums);
  }
}

// A median of medians of `samples` (a power of 3) rows spread evenly from `first` to `end`, lane by
// lane. Unlike a mean, it ignores outliers.
template <class Read>
auto typical_of_rows(int64_t first, int64_t end, int samples, const Read& read)
    -> decltype(read(first)) {
  if (samples == 1 || end - first < 3) return read(first);
  const int64_t third = (end - first) / 3;
  const auto a = typical_of_rows(first, first + third, samples / 3, read);
  const auto b = typical_of_rows(first + third, end - third, samples / 3, read);
  const auto c = typical_of_rows(end - third, end, samples / 3, read);
  return maximum(smaller(a, b), smaller(maximum(a, b), c));
}

}  // namespace univfast::UNIVFAST_BACKEND
