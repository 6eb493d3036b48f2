// row_products. Unlike torch.mm, it computes only half of a Gram matrix, and keeps its speed when
// one side has just a few rows.
#include "common/memory.h"
#include "common/simd_lanes.h"
#include "common/threads.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockDepth = 2048 / kVectorBytes;  // in vectors; two blocks stay in the L2 cache
constexpr int64_t kMinSharedWork = 1 << 22;           // multiplications

// Part of a matrix, in tiles of `tile` rows whose vectors take turns, padded with zeros.
template <class T, int tile>
class Block {
 public:
  void fill(const Array& matrix, int64_t first_row, int64_t rows, int64_t start, int64_t depth) {
    const int64_t dim = matrix.columns();
    for (int64_t i = 0; i < round_up(rows, tile); ++i) {
      const T* row = matrix.data<T>() + (first_row + std::min(i, rows - 1)) * dim;
      Vector<T>* target = of_tile(i - i % tile) + i % tile;
      for (int64_t step = 0; step < depth; ++step) {
        prefetch(row, (2 * dim + start + step * kLanes<T>)*sizeof(T));
        target[step * tile] = load_within(row, start + step * kLanes<T>, dim);
      }
    }
  }

  Vector<T>* of_tile(int64_t first_row) const { return &vectors_[first_row * kBlockDepth]; }

 private:
  Buffer<Vector<T>> vectors_{kBlockRows * kBlockDepth};
};

template <class T>
class BlockProduct {
 public:
  // Multiplies `rows` rows of `left` from `top` on by `columns` rows of `right` from `side` on.
  // With `upper_only`, tiles under the diagonal are left out.
  void compute(const Array& left, int64_t top, int64_t rows, const Array& right, int64_t side,
               int64_t columns, bool upper_only) {
    std::fill_n(sums_.data(), round_up(rows, kHeight) * kBlockRows, 0);
    for (int64_t start = 0; start < left.columns(); start += kBlockDepth * kLanes<T>) {
      const int64_t depth = std::min(kBlockDepth, ceil_div(left.columns() - start, kLanes<T>));
      left_.fill(left, top, rows, start, depth);
      right_.fill(right, side, columns, start, depth);
      for (int64_t i = 0; i < rows; i += kHeight) {
        for (int64_t j = upper_only ? i - i % kWidth : 0; j < columns; j += kWidth) {
          add_tile(i, j, depth);
        }
      }
    }
  }

  T at(int64_t i, int64_t j) const { return sums_[i * kBlockRows + j]; }

 private:
  static constexpr int kHeight = kRegisters / 16 * 3, kWidth = kSumsAtOnce<T>;

  void add_tile(int64_t top, int64_t side, int64_t depth) {
    const Vector<T>*left = left_.of_tile(top), *right = right_.of_tile(side);
    Vector<T> sums[kHeight][kWidth] = {};
    for (int64_t step = 0; step < depth; ++step, left += kHeight, right += kWidth) {
      unroll<kWidth>([&](int j) __attribute__((always_inline)) {
        unroll<kHeight>([&](int i) { sums[i][j] += left[i] * right[j]; });
      });
    }
    unroll<kHeight>([&](int i) __attribute__((always_inline)) {
      using Few = Vector<T, kWidth>;
      const Vector<T> totals = add_up_each(sums[i]);
      T* const target = &sums_[(top + i) * kBlockRows + side];
      store_bits(target, load_bits<Few>(target) + load_bits<Few>(&totals));
    });
  }

  Block<T, kHeight> left_;
  Block<T, kWidth> right_;
  Buffer<T> sums_{kBlockRows * kBlockRows};
};

template <class T>
void multiply(int threads, const Array& left, const Array& right, int64_t first, int64_t end,
              const Array& products) {
  const bool symmetric = left.owner == right.owner;
  const int64_t count = right.rows(), bands = ceil_div(end - first, kBlockRows);
  const int64_t first_column = symmetric ? first : 0;
  T* const out = products.data<T>();
  share_tasks(threads, bands * ceil_div(count - first_column, kBlockRows), [&](Tasks& tasks) {
    BlockProduct<T> block;
    for (int64_t task; tasks.next(task);) {
      const int64_t top = first + task % bands * kBlockRows;
      const int64_t side = first_column + task / bands * kBlockRows;
      if (symmetric && side < top) continue;
      const int64_t rows = std::min(kBlockRows, end - top);
      const int64_t columns = std::min(kBlockRows, count - side);
      const bool diagonal = symmetric && side == top;
      block.compute(left, top, rows, right, side, columns, diagonal);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = diagonal ? i : 0; j < columns; ++j) {
          out[(top + i) * count + side + j] = block.at(i, j);
        }
      }
      for (int64_t j = 0; symmetric && j < columns; ++j) {
        for (int64_t i = 0; i < (diagonal ? std::min(j, rows) : rows); ++i) {
          out[(side + j) * count + top + i] = block.at(i, j);
        }
      }
    }
  });
}

}  // namespace

void row_products(Context& context, const Array& left, const Array& right, int64_t first,
                  int64_t end, const Array& products) {
  const bool small = (end - first) * right.rows() < kMinSharedWork / left.columns();
  const auto kernel = left.dtype == Dtype::float64 ? multiply<double> : multiply<float>;
  kernel(small ? 1 : context.threads, left, right, first, end, products);
}

}  // namespace univfast::UNIVFAST_BACKEND
