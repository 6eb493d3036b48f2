// Three ways to hold the rows. Each gives the product of a row with one problem's weights, and adds
// a multiple of a row to them.
#pragma once

#include "common/memory.h"
#include "common/simd.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T>
class DenseRows {
 public:
  // An update is not worth its cost if its gradient is under this share of the usual one.
  static constexpr double kNegligible = 0;

  DenseRows(const T* values, int64_t width, T* weights)
      : values_(values), width_(width), weights_(weights) {}

  // Rows come in random order, so the hardware cannot foresee the `next` one.
  UNIVFAST_INLINE T score(int64_t i, int64_t next) const {
    constexpr int kChains = 4;
    const T *row = values_ + i * width_, *next_row = values_ + next * width_;
    Vector<T> sums[kChains] = {};
    int64_t d = 0;
    for (; d + kChains * kLanes<T> <= width_; d += kChains * kLanes<T>) {
      for (int line = 0; line < kChains * kVectorBytes; line += 64) prefetch(next_row + d, line);
      for (int chain = 0; chain < kChains; ++chain) {
        const int64_t at = d + chain * kLanes<T>;
        sums[chain] += load(row + at) * load(weights_ + at);
      }
    }
    for (; d < width_; d += kLanes<T>) {
      const int count = std::min<int64_t>(kLanes<T>, width_ - d);
      prefetch(next_row + d);
      sums[0] += load_first(row + d, count) * load_first(weights_ + d, count);
    }
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  UNIVFAST_INLINE void add(int64_t i, T multiple) const {
    const T* __restrict row = values_ + i * width_;
    T* __restrict weights = weights_;
    const int64_t width = width_;
    int64_t d = 0;
#pragma GCC unroll 4
    for (; d + kLanes<T> <= width; d += kLanes<T>) {
      store(weights + d, load(weights + d) + multiple * load(row + d));
    }
    for (; d < width; ++d) weights[d] += multiple * row[d];
  }

 protected:
  const T* const values_;
  const int64_t width_;
  T* const weights_;
};

// Adding rows of the Gram matrix makes the "weights" the scores themselves, so a visit is free.
template <class T>
class GramRows : public DenseRows<T> {
 public:
  static constexpr double kNegligible = 0.5;

  using DenseRows<T>::DenseRows;

  T score(int64_t i, int64_t) const { return this->weights_[i]; }
};

template <class T>
class SparseRows {
 public:
  static constexpr double kNegligible = 0;

  SparseRows(const T* values, const int64_t* columns, const int64_t* offsets, T* weights)
      : values_(values), columns_(columns), offsets_(offsets), weights_(weights) {}

  T score(int64_t i, int64_t next) const {
    prefetch(values_ + offsets_[next]);
    prefetch(columns_ + offsets_[next]);
    T even = 0, odd = 0;
    int64_t at = offsets_[i];
    const int64_t end = offsets_[i + 1];
    for (; at + 1 < end; at += 2) {
      even += term(at);
      odd += term(at + 1);
    }
    return even + odd + (at < end ? term(at) : 0);
  }

  void add(int64_t i, T multiple) const {
    for (int64_t at = offsets_[i], end = offsets_[i + 1]; at < end; ++at) {
      weights_[columns_[at]] += multiple * values_[at];
    }
  }

 private:
  T term(int64_t at) const { return values_[at] * weights_[columns_[at]]; }

  const T* const values_;
  const int64_t *const columns_, *const offsets_;
  T* const weights_;
};

}  // namespace univfast::UNIVFAST_BACKEND
