// The unit of work of the region kernels: one cell of a map, for a cache line's worth of channels.
#pragma once

#include "common/simd.h"
#include "regions/geometry.h"

namespace univfast::UNIVFAST_BACKEND {

inline int64_t length(Span span) { return span.end - span.begin; }

template <class R>
struct Cell {
  static constexpr int kChannels = 64 / sizeof(R), kParts = kChannels / kLanes<R>;
  Vector<R> parts[kParts];

  UNIVFAST_INLINE static Cell filled(R value) {
    Cell cell;
    for (auto& part : cell.parts) part = broadcast(value);
    return cell;
  }

  R lane(int64_t channel) const { return reinterpret_cast<const R*>(parts)[channel]; }
};

// How cells combine. A maximum skips NaN in `values`, so a total that began as kNothing holds none.
template <class R, bool average>
struct Pooling {
  static constexpr bool kAverage = average;
  static constexpr R kNothing = average ? 0 : kLowest<R>;

  UNIVFAST_INLINE static Cell<R> nothing() { return Cell<R>::filled(kNothing); }

  UNIVFAST_INLINE static Vector<R> add(Vector<R> total, Vector<R> values) {
    return average ? total + values : maximum(values, total);
  }

  UNIVFAST_INLINE static Cell<R> add(Cell<R> total, const Cell<R>& values) {
    for (int i = 0; i < Cell<R>::kParts; ++i) total.parts[i] = add(total.parts[i], values.parts[i]);
    return total;
  }

  UNIVFAST_INLINE static Cell<R> finish(Cell<R> total, int64_t cells) {
    if (cells == 0) return Cell<R>::filled(0);
    if constexpr (average) {
      for (auto& part : total.parts) part /= R(cells);
    }
    return total;
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
