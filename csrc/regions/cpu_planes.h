// Finds maxima in one channel at a time, along its rows.
//
// Cells first copy a whole map, with channels in the lanes. That is wasted on a map with few
// channels, or with few bins to share the copy.
#pragma once

#include "common/array.h"
#include "common/simd_lanes.h"
#include "regions/cpu_cells.h"

namespace univfast::UNIVFAST_BACKEND {

// Whether planes are faster than cells for these bins of each map, by measured costs in cycles.
// If the cells are `lazy`, only those in the bins are copied.
template <class R>
bool planes_are_faster(const Array& features, double bins, double cells_in_bins,
                       bool lazy = false) {
  const int64_t channels = features.shape[1];
  const double cells = lazy ? cells_in_bins : double(features.shape[2]) * features.shape[3];
  const double per_cell = features.strides[3] == 1 ? 2.0 / kLanes<R> : 2;
  const double scanning =
      25 * bins + per_cell * cells_in_bins + 4 * std::sqrt(bins * cells_in_bins);
  return channels * scanning < ceil_div(channels, Cell<R>::kChannels) * (40 * bins + 20 * cells);
}

// One channel of one image of strided features [B, C, H, W].
template <class T>
class Plane {
  using R = Real<T>;

 public:
  struct Maximum {
    R value = kLowest<R>;
    int64_t y = -1, x = -1;  // of the first cell that holds it, if any counts
  };

  Plane(const Array& features, int64_t image, int64_t channel)
      : origin_(features.data<T>() + image * features.strides[0] + channel * features.strides[1]),
        row_stride_(features.strides[2]),
        cell_stride_(features.strides[3]) {}

  UNIVFAST_INLINE Maximum maximum_in(Span down, Span across) const {
    if (cell_stride_ == 1 && down.end <= INT32_MAX) return by_vectors(down, across);
    Maximum best;
    for (int64_t y = down.begin; y < down.end; ++y) {
      for (int64_t x = across.begin; x < across.end; ++x) {
        const R value = widen(origin_[y * row_stride_ + x * cell_stride_]);
        if (value > best.value) best = {value, y, x};
      }
    }
    return best;
  }

 private:
  UNIVFAST_INLINE Vector<R> load_until(int64_t y, int64_t x, int64_t end) const {
    const T* cells = origin_ + y * row_stride_ + x;
    return x + kLanes<R> <= end ? load(cells) : load_first(cells, end - x, kLowest<R>);
  }

  // Each lane notes the first row that holds its maximum. Then only the winning row is searched.
  UNIVFAST_INLINE Maximum by_vectors(Span down, Span across) const {
    Vector<R> best = broadcast(kLowest<R>);
    Vector<IntegerLike<R>> negated_rows{};
    for (int64_t y = down.begin; y < down.end; ++y) {
      const Vector<R> before = best;
      for (int64_t x = across.begin; x < across.end; x += kLanes<R>) {
        best = maximum(load_until(y, x, across.end), best);
      }
      negated_rows = best > before ? IntegerLike<R>(-y) : negated_rows;
    }
    const R value = max_of_lanes(best);
    if (value == kLowest<R>) return {};
    const int64_t y = -max_of_lanes(best == value ? negated_rows : INT32_MIN);
    for (int64_t x = across.begin; x < across.end; x += kLanes<R>) {
      const Vector<R> values = maximum(load_until(y, x, across.end), broadcast(kLowest<R>));
      if (const uint32_t hits = lanes_not_below(values, broadcast(value))) {
        return {value, y, x + std::countr_zero(hits)};
      }
    }
    return {};  // only if another thread changed the map meanwhile
  }

  const T* const origin_;
  const int64_t row_stride_, cell_stride_;
};

}  // namespace univfast::UNIVFAST_BACKEND
