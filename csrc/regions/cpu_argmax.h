// Pooling that finds where each maximum lies. The forward poolers run on it unchanged.
#pragma once

#include <limits>
#include <stdexcept>

#include "regions/cpu_cells.h"

namespace univfast::UNIVFAST_BACKEND {

// Indices count cells in row-major order from 1. Index 0 stands for no cell.
template <class R>
struct ArgmaxCell {
  static constexpr int kChannels = Cell<R>::kChannels;
  Cell<R> values;
  Cell<IntegerLike<R>> indices;
};

template <class R>
void check_index_range(int64_t cells) {
  if (cells > std::numeric_limits<IntegerLike<R>>::max()) {
    throw std::invalid_argument("features must have fewer than 2^31 cells in a map");
  }
}

// Of equal maxima, the first wins.
template <class R>
struct ArgmaxPooling {
  static constexpr bool kAverage = false;

  UNIVFAST_INLINE static ArgmaxCell<R> nothing() { return {Cell<R>::filled(kLowest<R>), {}}; }

  UNIVFAST_INLINE static ArgmaxCell<R> add(ArgmaxCell<R> best, const ArgmaxCell<R>& other) {
    for (int i = 0; i < Cell<R>::kParts; ++i) {
      const auto value = best.values.parts[i], rival = other.values.parts[i];
      const auto cell_index = best.indices.parts[i], rival_index = other.indices.parts[i];
      const auto if_tied = rival_index < cell_index ? rival_index : cell_index;
      const auto unless_lower = rival > value ? rival_index : if_tied;
      best.indices.parts[i] = rival < value ? cell_index : unless_lower;
      best.values.parts[i] = maximum(rival, value);
    }
    return best;
  }

  UNIVFAST_INLINE static ArgmaxCell<R> finish(const ArgmaxCell<R>& best, int64_t) { return best; }
};

// As MapReader, for a map that is already in cells.
template <class R>
struct ArgmaxReader {
  const Cell<R>* cells;
  int64_t width;

  void read(Span down, Span across, ArgmaxCell<R>* totals) const {
    for (int64_t x = across.begin; x < across.end; ++x) {
      ArgmaxCell<R> best = ArgmaxPooling<R>::nothing();
      for (int64_t cell = down.begin * width + x; cell < down.end * width; cell += width) {
        for (int i = 0; i < Cell<R>::kParts; ++i) {
          const auto value = best.values.parts[i], rival = cells[cell].parts[i];
          best.indices.parts[i] = rival > value ? IntegerLike<R>(cell + 1) : best.indices.parts[i];
          best.values.parts[i] = maximum(rival, value);
        }
      }
      *totals++ = best;
    }
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
