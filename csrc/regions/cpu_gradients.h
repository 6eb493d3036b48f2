// Adds the gradients of a group's bins to those of a map's cells, for a block of channels.
//
// Nothing is ever subtracted, so a cell that no bin drew on keeps a gradient of exactly 0.
#pragma once

#include "common/memory.h"
#include "regions/cpu_argmax.h"
#include "regions/cpu_boxes.h"
#include "regions/cpu_map_reader.h"

namespace univfast::UNIVFAST_BACKEND {

// Reads whole maps, of any element type and strides, from an array [N, C] or [N, C, H, W].
// Cells are summed into zeros, which keeps NaN; for maxima, NaN turns into the lowest value
// instead.
template <class R, bool summed = true>
class WholeMaps {
 public:
  explicit WholeMaps(const Array& maps) : maps_(maps), cells_(0) {
    maps_.shape.resize(4, 1), maps_.strides.resize(4, 1);
    height = maps_.shape[2], width = maps_.shape[3];
    cells_ = Buffer<Cell<R>>(height * width);
    if (maps_.strides[2] == width * maps_.strides[3]) {  // one long row fills the vectors better
      maps_.shape[2] = 1, maps_.shape[3] = height * width;
    }
  }

  // The cells in row-major order, valid until the next call.
  __attribute__((noinline)) const Cell<R>* read(int64_t map, int64_t first_channel) const {
    dispatch(maps_.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Real<T>, R>) {
        const MapReader<T, Pooling<R, summed>> reader(maps_, map, first_channel);
        for (int64_t y = 0, run = maps_.shape[3]; y < maps_.shape[2]; ++y) {
          if (!summed || run < kLanes<R>) {
            reader.read({y, y + 1}, {0, run}, &cells_[y * run]);
            continue;
          }
          for (int64_t end = 0; end < run;) {  // the last tile overlaps the one before
            end = std::min(end + kLanes<R>, run);
            reader.copy_tile(y, end - kLanes<R>, kLanes<R>, &cells_[y * run + end - kLanes<R>]);
          }
        }
      }
    });
    return cells_.data();
  }

  // Starts loading what read() will need, which lies too far from the last for the hardware to see.
  void prefetch_for(int64_t map, int64_t first_channel) const {
    const int64_t bytes = dispatch(maps_.dtype, []<class T>() { return sizeof(T); });
    const int64_t start = map * maps_.strides[0] + first_channel * maps_.strides[1];
    const int64_t step = maps_.strides[1] == 1 ? maps_.strides[3] : Cell<R>::kChannels;
    for (int64_t i = 0; i < height * width; ++i)
      prefetch(maps_.pointer, (start + i * step) * bytes);
  }

  int64_t height, width;

 private:
  Array maps_;
  Buffer<Cell<R>> cells_;
};

// Sends each bin's gradient to the cell that held its maximum. Cells are counted from 1.
template <class R, template <class> class Pooler>
class MaxPoolBackward {
 public:
  MaxPoolBackward(const Array& features, const Array& grad_pooled)
      : pooler_(features, grad_pooled), features_(features), upstream_(grad_pooled) {}

  void prepare(const Boxes& boxes, const BoxGroup& group) { pooler_.prepare(boxes, group); }

  void accumulate(const BoxGroup& group, int64_t first_channel, Cell<R>* sums) {
    const ArgmaxReader<R> map{features_.read(group.image, first_channel), features_.width};
    pooler_.pool(group, map, GradientScatter{upstream_, first_channel, sums - 1});
  }

 private:
  // Stands in for the PooledWriter.
  struct GradientScatter {
    const WholeMaps<R>& upstream;
    int64_t first_channel;
    Cell<R>* by_index;

    void prefetch_for(int64_t box) const { upstream.prefetch_for(box, first_channel); }

    void write(int64_t box, const ArgmaxCell<R>* maxima) const {
      constexpr int64_t kChannels = Cell<R>::kChannels;
      const Cell<R>* grads = upstream.read(box, first_channel);
      R* const sums = reinterpret_cast<R*>(by_index);
      for (int64_t bin = 0, bins = upstream.height * upstream.width; bin < bins; ++bin) {
        const auto* indices = reinterpret_cast<const IntegerLike<R>*>(&maxima[bin].indices);
        const R* grad = reinterpret_cast<const R*>(&grads[bin]);
#pragma GCC unroll 16
        for (int i = 0; i < kChannels; ++i) sums[indices[i] * kChannels + i] += grad[i];
      }
    }
  };

  Pooler<ArgmaxPooling<R>> pooler_;
  WholeMaps<R> features_, upstream_;
};

// Shares each bin's gradient between its cells: along a row of bins first, then down.
template <class R>
class RegionAvgBackward {
  using Sum = Pooling<R, true>;

 public:
  RegionAvgBackward(const Array& features, const Array& grad_pooled)
      : upstream_(grad_pooled),
        spans_(upstream_.height + upstream_.width),
        line_(features.shape[3]) {}

  void prepare(const Boxes& boxes, const BoxGroup&) { boxes_ = &boxes; }

  void accumulate(const BoxGroup& group, int64_t first_channel, Cell<R>* sums) {
    const auto down = std::span(spans_).first(upstream_.height);
    const auto across = std::span(spans_).last(upstream_.width);
    for (const int64_t box : group.rows) {
      boxes_->find_bins(box, down.size(), across.size(), spans_.data());
      const Span whole{across.front().begin, across.back().end};
      const Cell<R>* grad = upstream_.read(box, first_channel);
      for (const Span rows : down) {
        std::fill_n(line_.data() + whole.begin, length(whole), Sum::nothing());
        for (const Span columns : across) {
          const Cell<R> share = Sum::finish(*grad++, length(rows) * length(columns));
          for (int64_t x = columns.begin; x < columns.end; ++x)
            line_[x] = Sum::add(line_[x], share);
        }
        for (int64_t y = rows.begin; y < rows.end; ++y) {
          Cell<R>* row = sums + y * line_.size();
          for (int64_t x = whole.begin; x < whole.end; ++x) row[x] = Sum::add(row[x], line_[x]);
        }
      }
    }
  }

 private:
  WholeMaps<R> upstream_;
  const Boxes* boxes_ = nullptr;
  std::vector<Span> spans_;
  std::vector<Cell<R>> line_;
};

// In each row, a box marks where the cells before it end and where those after it begin.
template <class R>
class BackgroundAvgBackward {
  using Sum = Pooling<R, true>;

 public:
  BackgroundAvgBackward(const Array& features, const Array& grad_pooled)
      : height_(features.shape[2]), width_(features.shape[3]), upstream_(grad_pooled) {}

  void prepare(const Boxes& boxes, const BoxGroup& group) {
    boxes_.resize(group.rows.size());
    for (size_t i = 0; i < boxes_.size(); ++i)
      boxes.find_bins(group.rows[i], 1, 1, boxes_[i].spans);
  }

  void accumulate(const BoxGroup& group, int64_t first_channel, Cell<R>* sums) {
    for (size_t i = 0; i < boxes_.size(); ++i) {
      const auto [down, across] = boxes_[i].spans;
      boxes_[i].share = Sum::finish(*upstream_.read(group.rows[i], first_channel),
                                    height_ * width_ - length(down) * length(across));
    }
    for (int64_t y = 0; y < height_; ++y, sums += width_) {
      ending_.assign(width_ + 1, Sum::nothing());
      beginning_.assign(width_ + 1, Sum::nothing());
      for (const Box& box : boxes_) {
        const auto [down, across] = box.spans;
        const int64_t crosses = (down.begin <= y) & (y < down.end);
        Cell<R>&before = ending_[crosses * across.begin], &after = beginning_[crosses * across.end];
        before = Sum::add(before, box.share), after = Sum::add(after, box.share);
      }
      Cell<R> from_left = Sum::nothing(), from_right = Sum::nothing();
      for (int64_t x = 0, mirrored = width_ - 1; x < width_; ++x, --mirrored) {
        from_left = Sum::add(from_left, beginning_[x]);
        from_right = Sum::add(from_right, ending_[mirrored + 1]);
        sums[x] = Sum::add(sums[x], from_left);
        sums[mirrored] = Sum::add(sums[mirrored], from_right);
      }
    }
  }

 private:
  struct Box {
    Cell<R> share;
    Span spans[2];  // down, across
  };

  const int64_t height_, width_;
  WholeMaps<R> upstream_;
  std::vector<Box> boxes_;
  std::vector<Cell<R>> ending_, beginning_;
};

}  // namespace univfast::UNIVFAST_BACKEND
