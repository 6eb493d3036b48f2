// Takes the place of a PooledWriter: multiplies pooled cells by the weights, and keeps only sums.
//
// Classes are too few to fill vectors, so each lane holds a box. A pooler gives the boxes in the
// same order for every block of channels, so their sums stay in that order until the end.
#pragma once

#include "common/memory.h"
#include "common/simd_lanes.h"
#include "regions/cpu_cells.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class FusedLinear {
  static constexpr int kWidth = kLanes<R>, kChannels = Cell<R>::kChannels, kParts = Cell<R>::kParts;
  static constexpr int kClassesAtOnce = 4;

 public:
  // This grid's columns of `weight` [classes, ...] start at `first_column`.
  FusedLinear(const Array& weight, int64_t first_column, int64_t bins, int64_t boxes,
              bool with_squares)
      : weight_(weight.data<R>() + first_column),
        class_stride_(weight.columns()),
        classes_(weight.rows()),
        bins_(bins),
        with_squares_(with_squares),
        packed_(bins * classes_ * kChannels),
        staged_(kWidth * bins),
        sums_(ceil_div<int64_t>(boxes, kWidth) * (classes_ + 1)),
        rows_(boxes) {}

  // Lays out the channels' weights in the order of their use: [bin, part, class, lane].
  void choose_channels(int64_t first, int count) {
    chosen_ = count, turn_ = 0;
    for (int64_t c = 0; c < classes_; ++c) {
      for (int part = 0; part < kParts; ++part) {
        const int channels = std::clamp(count - part * kWidth, 0, kWidth);
        const int64_t source = c * class_stride_ + (first + std::min(part * kWidth, count)) * bins_;
        pack(weight_ + source, channels, &packed_[(part * classes_ + c) * kWidth]);
      }
    }
  }

  void prefetch_for(int64_t) const {}

  UNIVFAST_INLINE void write(int64_t row, const Cell<R>* cells) {
    Cell<R>* staged = &staged_[turn_ % kWidth * bins_];
    for (int64_t bin = 0, bins = bins_; bin < bins; ++bin) staged[bin] = cells[bin];
    rows_[turn_++] = row;
    if (turn_ % kWidth == 0 || turn_ == rows_.size()) multiply((turn_ - 1) / kWidth);
  }

  // Adds to `table` [rows, classes + 1] each box's products, and then its sum of squares.
  void add_to(R* table) const {
    const int64_t width = classes_ + 1;
    for (size_t turn = 0; turn < rows_.size(); ++turn) {
      for (int64_t c = 0; c < width; ++c) {
        table[rows_[turn] * width + c] += sums_[turn / kWidth * width + c][turn % kWidth];
      }
    }
  }

 private:
  // Turns one class's [channels, bins] into a vector for each bin, with zeros for absent channels.
  void pack(const R* source, int channels, R* target) const {
    if (bins_ == 1) return store(target, load_first(source, channels));
    for (int64_t first = 0; first < bins_; first += kWidth) {
      const int bins = std::min<int64_t>(kWidth, bins_ - first);
      Vector<R> tile[kWidth] = {};
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (i < channels) tile[i] = load_first(source + i * bins_ + first, bins);
      }
      transpose(tile);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (i < bins) store(target + (first + i) * classes_ * kChannels, tile[i]);
      }
    }
  }

  UNIVFAST_HOT void multiply(int64_t batch) {
    const int64_t classes = classes_, bins = bins_;
    Vector<R>* sums = &sums_[batch * (classes + 1)];
    const R* weights = packed_.data();
    for (int64_t bin = 0; bin < bins; ++bin) {
      for (int part = 0; part < kParts; ++part, weights += classes * kWidth) {
        Vector<R> tile[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) tile[i] = staged_[i * bins + bin].parts[part];
        if (chosen_ < kChannels) {
          const auto real = lane_numbers<R>() < chosen_ - part * kWidth;
#pragma GCC unroll 16
          for (int i = 0; i < kWidth; ++i) tile[i] = real ? tile[i] : 0;
        }
        transpose(tile);
        int64_t c = 0;
        for (; c + kClassesAtOnce <= classes; c += kClassesAtOnce) {
          add_products<kClassesAtOnce>(tile, weights + c * kWidth, sums + c);
        }
        for (; c < classes; ++c) add_products<1>(tile, weights + c * kWidth, sums + c);
        if (with_squares_) add_squares(tile, sums[classes]);
      }
    }
  }

  // Short sums that start from zero wait for no earlier one, and round less.
  template <int count>
  UNIVFAST_INLINE static void add_products(const Vector<R> (&tile)[kWidth], const R* weights,
                                           Vector<R>* sums) {
    Vector<R> products[count] = {};
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) {
#pragma GCC unroll 4
      for (int c = 0; c < count; ++c) products[c] += tile[i] * weights[c * kWidth + i];
    }
#pragma GCC unroll 4
    for (int c = 0; c < count; ++c) sums[c] += products[c];
  }

  UNIVFAST_INLINE static void add_squares(const Vector<R> (&tile)[kWidth], Vector<R>& sum) {
    Vector<R> squares{};
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) squares += tile[i] * tile[i];
    sum += squares;
  }

  const R* const weight_;
  const int64_t class_stride_, classes_, bins_;
  const bool with_squares_;
  const Buffer<R> packed_;
  std::vector<Cell<R>> staged_;  // the bins of the boxes that wait to fill the lanes
  std::vector<Vector<R>> sums_;
  std::vector<int64_t> rows_;
  size_t turn_ = 0;
  int chosen_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
