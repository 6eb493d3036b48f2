// Reads cells from strided features [B, C, H, W], for one image and one block of channels.
#pragma once

#include "common/memory.h"
#include "regions/cpu_cells.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T, class Pool>
class MapReader {
  using R = Real<T>;
  static constexpr int kWidth = kLanes<R>;
  static constexpr int kBand = 8;  // rows read together: few enough for the prefetcher to follow

 public:
  MapReader(const Array& features, int64_t image, int64_t first_channel)
      : channel_stride_(features.strides[1]),
        row_stride_(features.strides[2]),
        cell_stride_(features.strides[3]),
        channels_(std::min<int64_t>(Cell<R>::kChannels, features.shape[1] - first_channel)),
        origin_(features.data<T>() + image * features.strides[0] +
                first_channel * channel_stride_) {}

  // Gives one total for each column of a rectangle. With a single row, these are its cells.
  void read(Span down, Span across, Cell<R>* totals) const {
    std::fill_n(totals, length(across), Pool::nothing());
    for (int64_t top = down.begin; top < down.end; top += kBand) {
      for (int part = 0; part * kWidth < channels_; ++part) {
        const Band band{origin_ + part * kWidth * channel_stride_ + top * row_stride_ +
                            across.begin * cell_stride_,
                        std::min<int64_t>(kBand, down.end - top), length(across),
                        std::min(channels_ - part * kWidth, kWidth), part};
        if (channel_stride_ == 1) {
          add_along_channels(band, totals);
        } else if (cell_stride_ != 1) {
          add_one_by_one(band, totals);
        } else if (band.rows == 1) {
          add_along_rows<true>(band, totals);
        } else {
          add_along_rows<false>(band, totals);
        }
      }
    }
  }

  // Copies up to a vector's worth of a row's cells, as they are.
  UNIVFAST_INLINE void copy_tile(int64_t y, int64_t x, int columns, Cell<R>* cells) const {
    const T* source = origin_ + y * row_stride_ + x * cell_stride_;
    if (channel_stride_ == 1 && channels_ == Cell<R>::kChannels) {
      for (int i = 0; i < columns; ++i, source += cell_stride_) {
        for (int part = 0; part < Cell<R>::kParts; ++part)
          cells[i].parts[part] = load(source + part * kWidth);
      }
      return;
    }
    if (cell_stride_ != 1 || columns < kWidth || channels_ < Cell<R>::kChannels) {
      return read({y, y + 1}, {x, x + columns}, cells);
    }
    for (int part = 0; part < Cell<R>::kParts; ++part) {
      Vector<R> tile[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i, source += channel_stride_) tile[i] = load(source);
      transpose(tile);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) cells[i].parts[part] = tile[i];
    }
  }

  UNIVFAST_INLINE void prefetch_tile(int64_t y, int64_t x) const {
    const int64_t last = y * row_stride_ + (x + kWidth - 1) * cell_stride_;
    const int64_t step = channel_stride_ == 1 ? -cell_stride_ : channel_stride_;
    for (int i = 0; i < (channel_stride_ == 1 ? kWidth : channels_); ++i) {
      prefetch(origin_, (last + i * step) * sizeof(T));
    }
  }

 private:
  struct Band {
    const T* corner;
    int64_t rows, columns;
    int channels, part;
  };

  UNIVFAST_INLINE Vector<R> add_down(Vector<R> total, const T* top, int64_t rows, int lanes) const {
#pragma GCC unroll 1
    for (int64_t y = 0; y < rows; ++y) {
      total = Pool::add(total, load_first(top + y * row_stride_, lanes));
    }
    return total;
  }

  void add_along_channels(Band band, Cell<R>* totals) const {
    for (int64_t x = 0; x < band.columns; ++x) {
      Vector<R>& total = totals[x].parts[band.part];
      total = add_down(total, band.corner + x * cell_stride_, band.rows, band.channels);
    }
  }

  template <bool single_row>
  void add_along_rows(Band band, Cell<R>* totals) const {
    for (int64_t x = 0; x < band.columns; x += kWidth) {
      const int columns = std::min<int64_t>(kWidth, band.columns - x);
      Vector<R> tile[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        tile[i] = broadcast(Pool::kNothing);
        if (i >= band.channels) continue;
        tile[i] = add_down(tile[i], band.corner + i * channel_stride_ + x,
                           single_row ? 1 : band.rows, columns);
      }
      transpose(tile);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (i >= columns) continue;
        Vector<R>& total = totals[x + i].parts[band.part];
        total = Pool::add(total, tile[i]);
      }
    }
  }

  void add_one_by_one(Band band, Cell<R>* totals) const {
    for (int64_t x = 0; x < band.columns; ++x) {
      for (int64_t y = 0; y < band.rows; ++y) {
        const T* cell = band.corner + y * row_stride_ + x * cell_stride_;
        Vector<R> values{};
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          values[i] = widen(cell[std::min(i, band.channels - 1) * channel_stride_]);
        }
        totals[x].parts[band.part] = Pool::add(totals[x].parts[band.part], values);
      }
    }
  }

  const int64_t channel_stride_, row_stride_, cell_stride_;
  const int channels_;
  const T* const origin_;
};

}  // namespace univfast::UNIVFAST_BACKEND
