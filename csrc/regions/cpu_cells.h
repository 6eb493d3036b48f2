// The unit of work of the region kernels: one cell of a map, for a cache line's worth of channels.
#pragma once

#include "common/array.h"
#include "common/memory.h"
#include "common/vectors.h"
#include "regions/geometry.h"

namespace univfast::UNIVFAST_BACKEND {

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

// How cells combine. Only `add` skips NaN in a maximum, so raw cells go through it first.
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

// Up to Cell::kChannels channels of one map in a strided array [maps, channels, height, width].
template <class T>
class ChannelBlock {
  using R = Real<T>;
  static constexpr int kWidth = kLanes<R>;

 public:
  static int64_t count(const Array& array) { return ceil_div(array.shape[1], Cell<R>::kChannels); }

  // `array` may also be [maps, channels].
  ChannelBlock(const Array& array, int64_t block)
      : map_stride_(array.strides[0]),
        channel_stride_(array.strides[1]),
        row_stride_(array.shape.size() > 2 ? array.strides[2] : 0),
        cell_stride_(array.shape.size() > 2 ? array.strides[3] : 0),
        channels_(
            std::min<int64_t>(Cell<R>::kChannels, array.shape[1] - block * Cell<R>::kChannels)),
        origin_(array.data<T>() + block * Cell<R>::kChannels * channel_stride_) {}

  // Reads the cells `span` of one row. Missing channels are 0.
  void read(int64_t map, int64_t row, Span span, Cell<R>* cells) const {
    const int64_t count = span.end - span.begin;
    for (int part = 0; part < Cell<R>::kParts; ++part) {
      const int channels = std::clamp(channels_ - part * kWidth, 0, kWidth);
      const T* source =
          start(map, channels ? part : 0) + row * row_stride_ + span.begin * cell_stride_;
      if (channel_stride_ == 1 || channels == 0) {
        for (int64_t i = 0; i < count; ++i) {
          cells[i].parts[part] = load_first(source + i * cell_stride_, channels);
        }
      } else if (cell_stride_ == 1) {
        for (int64_t first = 0; first < count; first += kWidth) {
          const int length = std::min<int64_t>(kWidth, count - first);
          Vector<R> tile[kWidth];
#pragma GCC unroll 16
          for (int i = 0; i < kWidth; ++i) {
            tile[i] = i < channels ? load_first(source + i * channel_stride_ + first, length)
                                   : Vector<R>{};
          }
          transpose(tile);
#pragma GCC unroll 16
          for (int i = 0; i < kWidth; ++i) {
            if (i < length) cells[first + i].parts[part] = tile[i];
          }
        }
      } else {
        for (int64_t i = 0; i < count; ++i) {
          cells[i].parts[part] = Vector<R>{};
          for (int lane = 0; lane < channels; ++lane) {
            cells[i].parts[part][lane] = widen(source[i * cell_stride_ + lane * channel_stride_]);
          }
        }
      }
    }
  }

  // Writes a whole map of a contiguous or channels-last array, from `cells` padded to whole tiles.
  void write(int64_t map, const Cell<R>* cells, int64_t count) const {
    for (int part = 0; part * kWidth < channels_; ++part) {
      const int channels = std::min(channels_ - part * kWidth, kWidth);
      T* target = start(map, part);
      if (channel_stride_ == 1 || count == 1) {
        const int64_t step = map_stride_ / count;
        for (int64_t i = 0; i < count; ++i) {
          store_first(target + i * step, cells[i].parts[part], channels);
        }
        continue;
      }
      for (int64_t first = 0; first < count; first += kWidth) {
        const int length = std::min<int64_t>(kWidth, count - first);
        Vector<R> tile[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) tile[i] = cells[first + i].parts[part];
        transpose(tile);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          if (i < channels) store_first(target + i * count + first, tile[i], length);
        }
      }
    }
  }

  void prefetch_map(int64_t map, int64_t count) const {
    const int64_t step = channel_stride_ == 1 ? map_stride_ / count : Cell<R>::kChannels;
    for (int64_t i = 0; i < count; ++i) prefetch(start(map, 0), i * step * sizeof(T));
  }

 private:
  T* start(int64_t map, int part) const {
    return origin_ + map * map_stride_ + part * kWidth * channel_stride_;
  }

  const int64_t map_stride_, channel_stride_, row_stride_, cell_stride_;
  const int channels_;
  T* const origin_;
};

}  // namespace univfast::UNIVFAST_BACKEND
