// Two ways to the inner products of an episode's items. Both offer
//
//   products(left, right, out)          out[i][j] = left_i . right_j
//   upper_products(rows, out)           the same for j >= i, with `rows` on both sides
//   mixed(weights, left, right, out)    out[c][j] = sum_i weights[c][i] left_i . right_j
#pragma once

#include <span>
#include <vector>

#include "common/memory.h"
#include "common/simd_lanes.h"

namespace univfast::UNIVFAST_BACKEND {

using Rows = std::span<const int64_t>;

// Multiplies feature rows where they lie.
template <class T>
class FeatureProducts {
 public:
  FeatureProducts(const Array& values, int64_t ways)
      : values_(values.data<T>()),
        dim_(values.columns()),
        ways_(ways),
        stride_(round_up(dim_, kLanes<T>)),
        mixtures_(ways * stride_) {}

  void products(Rows left, Rows right, T* out) const {
    multiply([&](int64_t i) { return row(left[i]); }, left.size(), right, false, out);
  }

  void upper_products(Rows rows, T* out) const {
    multiply([&](int64_t i) { return row(rows[i]); }, rows.size(), rows, true, out);
  }

  // Mixing the rows first leaves a product for each class, not for each support item.
  void mixed(const T* weights, Rows left, Rows right, T* out) const {
    std::fill_n(mixtures_.data(), ways_ * stride_, 0);
    for (size_t i = 0; i < left.size(); ++i) {
      const T* source = row(left[i]);
      for (int64_t c = 0; c < ways_; ++c) {
        const T weight = weights[c * left.size() + i];
        if (weight == 0) continue;
        T* const target = &mixtures_[c * stride_];
        for (int64_t d = 0, dim = dim_; d < dim; ++d) target[d] += weight * source[d];
      }
    }
    multiply([&](int64_t c) { return &mixtures_[c * stride_]; }, ways_, right, false, out);
  }

 private:
  static constexpr int kHeight = kRegisters / 6, kWidth = kSumsAtOnce<T>;

  const T* row(int64_t item) const { return values_ + item * dim_; }

  template <class Left>
  void multiply(Left left, int64_t height, Rows right, bool upper, T* out) const {
    const int64_t width = right.size();
    for (int64_t side = 0; side < width; side += kWidth) {
      const T *columns[kWidth], *coming[kWidth], *rows[kHeight];
      unroll<kWidth>([&](int j) {
        columns[j] = row(right[std::min(side + j, width - 1)]);
        coming[j] = row(right[std::min(side + kWidth + j, width - 1)]);
      });
      const int64_t bottom = upper ? std::min(side + kWidth, height) : height;
      for (int64_t top = 0; top < bottom; top += kHeight) {
        unroll<kHeight>([&](int i) { rows[i] = left(std::min(top + i, height - 1)); });
        Vector<T> totals[kHeight];
        multiply_tile(rows, columns, coming, totals);
        for (int64_t i = 0; i < std::min<int64_t>(kHeight, height - top); ++i) {
          store_first(out + (top + i) * width + side, totals[i],
                      std::min<int64_t>(kWidth, width - side));
        }
      }
    }
  }

  // Also starts loading the `coming` columns, which lie anywhere in memory.
  UNIVFAST_INLINE void multiply_tile(const T* const* rows, const T* const* columns,
                                     const T* const* coming, Vector<T>* totals) const {
    Vector<T> sums[kHeight][kWidth] = {};
    const auto step = [&](int64_t d, auto read) __attribute__((always_inline)) {
      Vector<T> left[kHeight];
      unroll<kHeight>([&](int i) __attribute__((always_inline)) { left[i] = read(rows[i]); });
      unroll<kWidth>([&](int j) __attribute__((always_inline)) {
        prefetch(coming[j] + d);
        const Vector<T> right = read(columns[j]);
        unroll<kHeight>([&](int i) { sums[i][j] += left[i] * right; });
      });
    };
    int64_t d = 0;
    for (; d + kLanes<T> <= dim_; d += kLanes<T>) step(d, [&](const T* x) { return load(x + d); });
    if (d < dim_) step(d, [&](const T* x) { return load_first(x + d, dim_ - d); });
    unroll<kHeight>([&](int i)
                        __attribute__((always_inline)) { totals[i] = add_up_each(sums[i]); });
  }

  const T* values_;
  int64_t dim_, ways_, stride_;
  Buffer<T> mixtures_;
};

// Looks the products up, at a cost that does not depend on the number of features.
template <class T>
class GramProducts {
 public:
  GramProducts(const Array& values, int64_t ways)
      : values_(values.data<T>()), count_(values.columns()), ways_(ways) {}

  void products(Rows left, Rows right, T* out) const {
    for (const int64_t item : left) {
      const T* row = values_ + item * count_;
      for (const int64_t other : right) *out++ = row[other];
    }
  }

  void upper_products(Rows rows, T* out) const { products(rows, rows, out); }

  void mixed(const T* weights, Rows left, Rows right, T* out) {
    const size_t width = right.size();
    products_.resize(left.size() * width);
    products(left, right, products_.data());
    std::fill_n(out, ways_ * width, 0);
    for (int64_t c = 0; c < ways_; ++c, out += width) {
      for (size_t i = 0; i < left.size(); ++i) {
        const T weight = *weights++;
        if (weight == 0) continue;
        for (size_t j = 0; j < width; ++j) out[j] += weight * products_[i * width + j];
      }
    }
  }

 private:
  const T* values_;
  int64_t count_, ways_;
  std::vector<T> products_;
};

}  // namespace univfast::UNIVFAST_BACKEND
