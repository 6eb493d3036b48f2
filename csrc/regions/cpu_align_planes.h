// RoIAlign on one channel at a time, straight from the map.
//
// Cells are wasted on images and masks, which have few channels, and on sparse samples, which leave
// most of each copied row unread.
#pragma once

#include "regions/cpu_footprints.h"

namespace univfast::UNIVFAST_BACKEND {

// One channel of one map or box, in an array [N, C, H, W].
template <class T>
struct StridedPlane {
  StridedPlane(const Array& array, int64_t map, int64_t channel)
      : origin(array.data<T>() + map * array.strides[0] + channel * array.strides[1]),
        row_stride(array.strides[2]),
        cell_stride(array.strides[3]) {}

  T& operator()(int64_t y, int64_t x) const { return origin[y * row_stride + x * cell_stride]; }

  T* origin;
  int64_t row_stride, cell_stride;
};

// `line` has room for the box's columns, and one more.
template <class T, class R>
void interpolate_plane(const Footprint<R>& box, const StridedPlane<T> map, R* __restrict line,
                       const StridedPlane<T> bins) {
  for (int64_t row = 0; row < box.bins_down(); ++row) {
    std::fill_n(line, box.columns.size() + 1, R(0));
    for (const auto [y, weight] : box.taps_of_row(row)) {
      for (size_t i = 0; i < box.columns.size(); ++i) {
        line[i] += weight * widen(map(y, box.columns[i]));
      }
    }
    for (int64_t column = 0, columns = box.bins_across(); column < columns; ++column) {
      R sum = 0;
      for (const auto [place, weight] : box.taps_of_column(column)) sum += weight * line[place];
      bins(row, column) = narrow<T>(sum);
    }
  }
}

// The way back, into the `sums` of a whole map.
template <class T, class R>
void spread_plane(const Footprint<R>& box, const StridedPlane<T> grads, R* __restrict line,
                  R* __restrict sums, int64_t width) {
  for (int64_t row = 0; row < box.bins_down(); ++row) {
    std::fill_n(line, box.columns.size() + 1, R(0));
    for (int64_t column = 0, columns = box.bins_across(); column < columns; ++column) {
      const R grad = widen(grads(row, column));
      for (const auto [place, weight] : box.taps_of_column(column)) line[place] += weight * grad;
    }
    for (const auto [y, weight] : box.taps_of_row(row)) {
      for (size_t i = 0; i < box.columns.size(); ++i) {
        sums[y * width + box.columns[i]] += weight * line[i];
      }
    }
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
