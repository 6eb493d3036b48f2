// The factors that scale rows to unit length.
#pragma once

#include "common/memory.h"
#include "common/simd_lanes.h"
#include "common/threads.h"
#include "neighbors/metric.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T, class R = Real<T>>
R sum_of_squares(const T* row, int64_t dim, R factor) {
  Vector<R> sums[2] = {};
  for (int64_t d = 0; d < dim; d += kLanes<R>) {
    prefetch(row + d, 4096);
    const Vector<R> scaled = load_within(row, d, dim) * factor;
    sums[0] = std::exchange(sums[1], sums[0] + scaled * scaled);
  }
  return sum_of_lanes(sums[0] + sums[1]);
}

template <class T, class R = Real<T>>
R inverse_length_of(const T* row, int64_t dim) {
  const R squares = sum_of_squares(row, dim, R(1));
  if (!(squares < R(1e-24) || squares == kInfinity<R>)) return inverse_length(R(1), squares);
  R unit = 0;
  for (int64_t d = 0; d < dim; ++d) unit = std::max(unit, std::abs(widen(row[d])));
  return inverse_length(unit, sum_of_squares(row, dim, 1 / unit));
}

template <class T>
void find_inverse_lengths(int threads, const Array& rows, Real<T>* factors) {
  const int64_t count = rows.rows(), dim = rows.columns(), step = ceil_div<int64_t>(1 << 17, dim);
  parallel_for(threads, ceil_div(count, step), [&](int64_t task) {
    for (int64_t row = task * step; row < std::min(count, (task + 1) * step); ++row) {
      factors[row] = inverse_length_of(rows.data<T>() + row * dim, dim);
    }
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
