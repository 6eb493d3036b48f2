// topk. A row is the scores along the chosen axis: side by side if that is the last, and otherwise
// interleaved with those of the neighbouring rows.
#include <vector>

#include "kernels.h"
#include "topk/cpu_batch_select.h"
#include "topk/cpu_insertion_select.h"
#include "topk/cpu_rows.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// Writes the first `rows` lanes of some squares of keys as rows.
template <class Key>
UNIVFAST_HOT void store_transposed(const Vector<Key> (*squares)[kLanes<Key>], int64_t rows,
                                   Key* target, int64_t stride) {
  for (int64_t top = 0; top < rows; top += kLanes<Key>, ++squares) {
    Vector<Key> square[kLanes<Key>];
    unroll<kLanes<Key>>([&](int i) { square[i] = (*squares)[i]; });
    transpose(square);
    unroll<kLanes<Key>>([&](int i) {
      if (top + i < rows) store(target + (top + i) * stride, square[i]);
    });
  }
}

template <class Order>
class Selection {
  using T = Order::Stored;
  using Key = Order::Key;
  using Keys = Vector<Key>;
  static constexpr int64_t kWidth = kLanes<Key>;

 public:
  Selection(Order order, const Array& scores, int axis, bool sorted, const Array& values,
            const Array& indices)
      : order_(order),
        sorted_(sorted),
        outer_(size_of_axes(scores, 0, axis)),
        width_(scores.shape[axis]),
        inner_(size_of_axes(scores, axis + 1, scores.shape.size())),
        k_(values.shape[axis]),
        scores_(scores.data<T>()),
        values_(prepare_output<T>(values)),
        indices_(prepare_output<int64_t>(indices)) {}

  // The limits are where each way is the faster, by measurement.
  void run(int threads) const {
    const bool columns_fit = width_ <= std::numeric_limits<Key>::max();
    const bool insertable = columns_fit && k_ <= InsertionSelect<Key>::kMostPlaces;
    if (inner_ > 1) {
      const bool few = k_ <= 6 || width_ * k_ <= 240 * kWidth;
      return insertable && few ? insert_interleaved(threads) : filter_interleaved(threads);
    }
    if (k_ == 1 && columns_fit && width_ >= 4 * kWidth) return find_best(threads);
    if (outer_ < kWidth) return filter_rows(threads);
    const bool batches = sizeof(Key) == 4 && BatchSelect::suits(width_, k_);
    const bool few = width_ * (k_ + 1) <= (batches ? 80 : 180) * kWidth;
    if (insertable && few) return insert_rows(threads);
    if constexpr (sizeof(Key) == 4) {
      if (batches) return filter_batches(threads);
    }
    filter_rows(threads);
  }

 private:
  // Interleaved rows go by in strips this many vectors wide, so that reads are not too scattered.
  static constexpr int64_t kStripVectors = 4, kStrip = kStripVectors * kWidth;

  // Writes the result of the row that starts at scores[outer, 0, inner].
  template <class ColumnAt>
  void write(int64_t outer, int64_t inner, int64_t stride, ColumnAt column_at) const {
    const T* const row = scores_ + outer * width_ * stride + inner;
    T* const values = values_ + outer * k_ * stride + inner;
    int64_t* const indices = indices_ + outer * k_ * stride + inner;
    for (int64_t place = 0, k = k_; place < k; ++place) {
      const int64_t column = indices[place * stride] = column_at(place);
      values[place * stride] = row[column * stride];
    }
  }

  void write(int64_t outer, int64_t inner, int64_t stride, ThresholdSelect<Key>& selector) const {
    const int64_t* const best = sorted_ ? selector.sorted() : selector.unsorted();
    if (stride > 1 || k_ < 128) {
      return write(outer, inner, stride, [best](int64_t place) { return best[place]; });
    }
    // A long run of indices is faster copied whole.
    std::copy_n(best, k_, indices_ + outer * k_);
    std::transform(best, best + k_, values_ + outer * k_,
                   [row = scores_ + outer * width_](int64_t column) { return row[column]; });
  }

  void filter_row(ThresholdSelect<Key>& selector, int64_t row) const {
    selector.start(order_, scores_ + row * width_, width_, k_);
    write(row, 0, 1, selector);
  }

  void filter_rows(int threads) const {
    for_each_row<Key>(threads, outer_, width_, k_,
                      [&](auto& selector, int64_t row) { filter_row(selector, row); });
  }

  void filter_batches(int threads) const {
    const int64_t step = round_up(ceil_div(kScoresPerTask, width_ + 8 * k_), kWidth);
    share_tasks(threads, ceil_div(outer_, step), [&](Tasks& tasks) {
      BatchSelect batch(width_, k_);
      ThresholdSelect<Key> selector(width_, k_);
      for (int64_t task; tasks.next(task);) {
        const int64_t end = std::min(outer_, (task + 1) * step);
        int64_t top = task * step;
        // Where a batch serves few of its rows, the next would most likely fare no better.
        for (bool helps = true; helps && top + kWidth <= end; top += kWidth) {
          const uint32_t unserved = batch.select(order_, scores_ + top * width_);
          helps = std::popcount(unserved) <= kWidth / 2;
          if (!sorted_) batch.unsort();
          for (int i = 0; i < kWidth; ++i) {
            fetch_result(top + i + kWidth);
            if (unserved >> i & 1) {
              filter_row(selector, top + i);
            } else {
              write(top + i, 0, 1, [&](int64_t place) { return batch.column(i, place); });
            }
          }
        }
        for (; top < end; ++top) filter_row(selector, top);
      }
    });
  }

  UNIVFAST_INLINE void fetch_result(int64_t row) const {
    for (int64_t place = row * k_; place < (row + 1) * k_; place += 8) {
      prefetch(indices_, place * sizeof(int64_t)), prefetch(values_, place * sizeof(T));
    }
  }

  void find_best(int threads) const {
    for_each_row<Key>(threads, outer_, width_, 1, [&](auto& selector, int64_t row) {
      const int64_t column = best_column(scores_ + row * width_);
      column < 0 ? filter_row(selector, row) : write(row, 0, 1, [=](int64_t) { return column; });
    });
  }

  // One pass, in which each lane remembers its best key and the four vectors that held it. Gives -1
  // if the row may hold NaN.
  UNIVFAST_HOT int64_t best_column(const T* row) const {
    const Order order = order_;
    Keys best = broadcast(kNoKey<Key>), starts{};
    typename Order::Lanes sums{};
    const auto visit = [&](int64_t first) {
      typename Order::Lanes some[4];
      unroll<4>([&](int i) {
        if (i * kVectorBytes % 64 == 0) prefetch(row + first + i * kWidth, kFewestBytesAhead);
        some[i] = order.read(row + first + i * kWidth);
      });
      if constexpr (std::is_floating_point_v<typename Order::Score>) {
        sums += (some[0] + some[1]) + (some[2] + some[3]);
      }
      const Keys keys =
          order.keys(order.better(order.better(some[0], some[1]), order.better(some[2], some[3])));
      starts = keys > best ? Key(first) : starts;
      best = maximum(keys, best);
    };
    const int64_t last = width_ - 4 * kWidth;
    visit(0);
    for (int64_t first = 3 * kWidth + before_aligned(row); first < last; first += 4 * kWidth) {
      visit(first);
    }
    visit(last);
    if (lanes_above(sums, sums)) return -1;

    const Key highest = max_of_lanes(best);
    const int64_t first = -max_of_lanes(best == highest ? -starts : kNoKey<Key>);
    uint64_t others = 0;
    unroll<4>([&](int i) {
      const Keys keys = order.keys(order.read(row + first + i * kWidth));
      others |= uint64_t{lanes_above(broadcast(highest), keys)} << i * kWidth;
    });
    const int place = std::countr_one(others);
    return place < 4 * kWidth ? first + place : -1;  // none matches if subnormals are flushed
  }

  void insert_rows(int threads) const {
    constexpr int64_t kChunk = 256;
    const int64_t step = round_up(ceil_div(kScoresPerTask, width_ + 8 * k_), kWidth);
    parallel_for(threads, ceil_div(outer_, step), [&](int64_t task) {
      InsertionSelect<Key> selector;
      Keys chunk[kChunk];
      for (int64_t top = task * step; top < std::min(outer_, (task + 1) * step); top += kWidth) {
        const int rows = std::min(kWidth, outer_ - top);
        selector.start(k_);
        for (int64_t first = 0; first < width_; first += kChunk) {
          const int count = std::min(kChunk, width_ - first);
          read_into_lanes(scores_ + top * width_, rows, first, count, chunk);
          selector.extend(chunk, first, count);
        }
        if (!sorted_) selector.unsort();
        for (int i = 0; i < rows; ++i) {
          write(top + i, 0, 1, [&](int64_t place) { return selector.column(i, place); });
        }
      }
    });
  }

  UNIVFAST_HOT void read_into_lanes(const T* scores, int rows, int first, int count,
                                    Keys* chunk) const {
    const Order order = order_;
    const int width = width_;
    transpose_rows(count, chunk, [&](int row, int64_t column) {
      const T* own = scores + std::min(row, rows - 1) * width + first;
      prefetch(scores, (kWidth * (width + first + column) + row * kWidth) * sizeof(T));
      return read_keys(order, own + column, count - column);
    });
  }

  // A strip's keys in kWidth columns, with one row in each lane.
  using Block = Keys[kStripVectors][kWidth];

  struct Strip {
    int64_t outer, inner, rows;
  };

  // Calls `worker(for_each_strip)` on each thread, which can so set up its own memory first.
  template <class Worker>
  void share_strips(int threads, int64_t rows, Worker worker) const {
    const int64_t strips = ceil_div(inner_, rows), count = outer_ * strips;
    const int64_t step = ceil_div(kScoresPerTask, std::min(rows, inner_) * (width_ + 8 * k_));
    share_tasks(threads, ceil_div(count, step), [&](Tasks& tasks) {
      worker([&](auto body) {
        for (int64_t task; tasks.next(task);) {
          for (int64_t i = task * step; i < std::min(count, (task + 1) * step); ++i) {
            const int64_t inner = i % strips * rows;
            body(Strip{i / strips, inner, std::min(rows, inner_ - inner)});
          }
        }
      });
    });
  }

  UNIVFAST_HOT void read_block(Strip strip, int64_t first, int count, Block& block) const {
    const Order order = order_;
    const int64_t stride = inner_;
    const T* scores = scores_ + (strip.outer * width_ + first) * stride + strip.inner;
    // What follows is more of this strip or, if the rows are short, the next one.
    const int64_t ahead = (width_ > 8 * kWidth ? 2 * kWidth * stride : 2 * kStrip) * sizeof(T);
    for (int column = 0; column < count; ++column, scores += stride) {
      for (int64_t row = 0; row < strip.rows; row += kWidth) {
        prefetch(scores + row, ahead);
        block[row / kWidth][column] = read_keys(order, scores + row, strip.rows - row);
      }
    }
  }

  void insert_interleaved(int threads) const {
    share_strips(threads, kStrip, [&](auto for_each_strip) {
      InsertionSelect<Key> selectors[kStripVectors];
      Block block;
      for_each_strip([&](Strip strip) {
        const int vectors = ceil_div(strip.rows, kWidth);
        for (int i = 0; i < vectors; ++i) selectors[i].start(k_);
        for (int64_t first = 0; first < width_; first += kWidth) {
          const int count = std::min(kWidth, width_ - first);
          read_block(strip, first, count, block);
          for (int i = 0; i < vectors; ++i) selectors[i].extend(block[i], first, count);
        }
        for (int i = 0; i < vectors && !sorted_; ++i) selectors[i].unsort();
        for (int64_t row = 0; row < strip.rows; ++row) {
          write(strip.outer, strip.inner + row, inner_,
                [&](int64_t place) { return selectors[row / kWidth].column(row % kWidth, place); });
        }
      });
    });
  }

  // A strip's keys are transposed a tile at a time, which stays in the cache.
  void filter_interleaved(int threads) const {
    const int64_t length = std::min(width_, round_up(std::max<int64_t>(1024, 8 * k_), kWidth));
    const int64_t stride = (ceil_div(length, kWidth) | 1) * kWidth;  // so that rows share no set
    const int64_t rows = std::min(inner_, length <= 4096 ? kStrip : kWidth);
    share_strips(threads, rows, [&](auto for_each_strip) {
      const Buffer<Key> tile(rows * stride);
      std::vector<ThresholdSelect<Key>> selectors;  // rows that fit in a tile share one
      for (int64_t i = 0; i < (length < width_ ? rows : 1); ++i) selectors.emplace_back(width_, k_);
      Block block = {};
      for_each_strip([&](Strip strip) {
        for (int64_t first = 0; first < width_; first += length) {
          const int64_t count = std::min(length, width_ - first);
          for (int64_t column = 0; column < count; column += kWidth) {
            read_block(strip, first + column, std::min(kWidth, count - column), block);
            store_transposed(block, strip.rows, &tile[column], stride);
          }
          for (int64_t row = 0; row < strip.rows; ++row) {
            ThresholdSelect<Key>& selector = selectors[length < width_ ? row : 0];
            if (first == 0) selector.start(IntegerOrder<Key>(), &tile[row * stride], count, k_);
            if (first > 0) selector.extend(IntegerOrder<Key>(), &tile[row * stride], first, count);
            if (first + count == width_) write(strip.outer, strip.inner + row, inner_, selector);
          }
        }
      });
    });
  }

  const Order order_;
  const bool sorted_;
  const int64_t outer_, width_, inner_, k_;
  const T* const scores_;
  T* const values_;
  int64_t* const indices_;
};

}  // namespace

void topk(Context& context, const Array& scores, int axis, bool largest, bool sorted,
          const Array& values, const Array& indices) {
  dispatch_order(scores.dtype, largest, [&](auto order) {
    Selection(order, scores, axis, sorted, values, indices).run(context.threads);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
