// Pooling that finds where each maximum lies. The forward poolers run on it unchanged.
#pragma once

#include <limits>
#include <stdexcept>

#include "regions/cpu_cells.h"

namespace univfast::UNIVFAST_BACKEND {

// Places count cells in row-major order from 1. Place 0 stands for no cell.
template <class R>
struct PlacedCell {
  static constexpr int kChannels = Cell<R>::kChannels;
  Cell<R> values;
  Cell<IntegerLike<R>> places;
};

template <class R>
void check_places(int64_t cells) {
  if (cells > std::numeric_limits<IntegerLike<R>>::max()) {
    throw std::invalid_argument("features must have fewer than 2^31 cells in a map");
  }
}

// Of equal maxima, the first wins.
template <class R>
struct PlacePooling {
  static constexpr bool kAverage = false;

  UNIVFAST_INLINE static PlacedCell<R> nothing() { return {Cell<R>::filled(kLowest<R>), {}}; }

  UNIVFAST_INLINE static PlacedCell<R> add(PlacedCell<R> best, const PlacedCell<R>& other) {
    for (int i = 0; i < Cell<R>::kParts; ++i) {
      const auto value = best.values.parts[i], rival = other.values.parts[i];
      const auto place = best.places.parts[i], rival_place = other.places.parts[i];
      const auto if_tied = rival_place < place ? rival_place : place;
      const auto unless_lower = rival > value ? rival_place : if_tied;
      best.places.parts[i] = rival < value ? place : unless_lower;
      best.values.parts[i] = maximum(rival, value);
    }
    return best;
  }

  UNIVFAST_INLINE static PlacedCell<R> finish(const PlacedCell<R>& best, int64_t) { return best; }
};

// As MapReader, for a map that is already in cells.
template <class R>
struct PlaceReader {
  const Cell<R>* cells;
  int64_t width;

  void read(Span down, Span across, PlacedCell<R>* totals) const {
    for (int64_t x = across.begin; x < across.end; ++x) {
      PlacedCell<R> best = PlacePooling<R>::nothing();
      for (int64_t cell = down.begin * width + x; cell < down.end * width; cell += width) {
        for (int i = 0; i < Cell<R>::kParts; ++i) {
          const auto value = best.values.parts[i], rival = cells[cell].parts[i];
          best.places.parts[i] = rival > value ? IntegerLike<R>(cell + 1) : best.places.parts[i];
          best.values.parts[i] = maximum(rival, value);
        }
      }
      *totals++ = best;
    }
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
