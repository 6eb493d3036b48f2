// The unit of work of the region kernels: one cell of a map, for a cache line's worth of channels.
#pragma once

#include "common/array.h"
#include "common/vectors.h"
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
};

// How cells combine. A maximum skips NaN in `cell`; a `total` that began as nothing() holds none.
template <class R, bool average>
struct Pooling {
  static constexpr bool kAverage = average;

  UNIVFAST_INLINE static Cell<R> nothing() { return Cell<R>::filled(average ? 0 : kLowest<R>); }

  UNIVFAST_INLINE static Cell<R> add(Cell<R> total, const Cell<R>& cell) {
    for (int i = 0; i < Cell<R>::kParts; ++i) {
      auto& part = total.parts[i];
      part = average ? part + cell.parts[i] : maximum(cell.parts[i], part);
    }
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

// Reads cells from strided features [B, C, H, W].
template <class T>
class MapReader {
  using R = Real<T>;
  static constexpr int kWidth = kLanes<R>;

 public:
  MapReader(const Array& features, int64_t image, int64_t first_channel)
      : channel_stride_(features.strides[1]),
        row_stride_(features.strides[2]),
        cell_stride_(features.strides[3]),
        channels_(std::min<int64_t>(Cell<R>::kChannels, features.shape[1] - first_channel)),
        origin_(features.data<T>() + image * features.strides[0] +
                first_channel * channel_stride_) {}

  // The cells `span` of one row. Channels past the last are 0.
  void read(int64_t row, Span span, Cell<R>* cells) const {
    const int64_t count = length(span);
    if (channels_ < Cell<R>::kChannels) std::fill_n(cells, count, Cell<R>::filled(0));
    for (int part = 0; part * kWidth < channels_; ++part) {
      const int channels = std::min(channels_ - part * kWidth, kWidth);
      const T* source =
          origin_ + part * kWidth * channel_stride_ + row * row_stride_ + span.begin * cell_stride_;
      if (channel_stride_ == 1) {
        for (int64_t i = 0; i < count; ++i) {
          cells[i].parts[part] = load_first(source + i * cell_stride_, channels);
        }
      } else if (cell_stride_ == 1) {
        for (int64_t i = 0; i < count; i += kWidth) {
          read_tile(source + i, channels, std::min<int64_t>(kWidth, count - i), cells + i, part);
        }
      } else {
        for (int lane = 0; lane < channels; ++lane, source += channel_stride_) {
          for (int64_t i = 0; i < count; ++i) {
            cells[i].parts[part][lane] = widen(source[i * cell_stride_]);
          }
        }
      }
    }
  }

 private:
  UNIVFAST_INLINE void read_tile(const T* source, int channels, int count, Cell<R>* cells,
                                 int part) const {
    Vector<R> tile[kWidth];
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) {
      tile[i] = i < channels ? load_first(source + i * channel_stride_, count) : Vector<R>{};
    }
    transpose(tile);
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) cells[i].parts[part] = tile[i];
    }
  }

  const int64_t channel_stride_, row_stride_, cell_stride_;
  const int channels_;
  const T* const origin_;
};

}  // namespace univfast::UNIVFAST_BACKEND
