// Pools what lies outside each box of a group, in one sweep down a block of channels.
//
// Nothing is ever subtracted from a total, so what lies inside a box cannot disturb its background.
#pragma once

#include "regions/cpu_boxes.h"
#include "regions/cpu_map_reader.h"
#include "regions/cpu_pooled_writer.h"

namespace univfast::UNIVFAST_BACKEND {

template <class Pool>
class BackgroundPooler {
  using Cells = decltype(Pool::nothing());

 public:
  BackgroundPooler(const Array& features, const Array&)
      : height_(features.shape[2]), width_(features.shape[3]), line_(width_) {}

  void prepare(const Boxes& boxes, const BoxGroup& group) {
    boxes_.resize(group.rows.size());
    totals_.resize(group.rows.size());
    for (size_t i = 0; i < boxes_.size(); ++i) {
      Span spans[2];
      boxes.find_bins(group.rows[i], 1, 1, spans);
      boxes_[i] = {spans[0], spans[1]};
    }
  }

  void pool(const BoxGroup& group, const auto& map, auto&& pooled) {
    Pool::kAverage ? add_rows(map) : add_bands(map);
    for (size_t i = 0; i < boxes_.size(); ++i) {
      const int64_t cells = height_ * width_ - length(boxes_[i].down) * length(boxes_[i].across);
      totals_[i] = Pool::finish(totals_[i], cells);
      if (i + kAhead < boxes_.size()) pooled.prefetch_for(group.rows[i + kAhead]);
      pooled.write(group.rows[i], &totals_[i]);
    }
  }

 private:
  static constexpr size_t kAhead = 8;  // boxes between expecting a write and making it

  struct Box {
    Span down, across;
  };

  // Running totals of a line from both ends, which give what lies outside any span of it.
  struct PrefixSuffixScan {
    std::vector<Cells> before, after;

    void scan(const std::vector<Cells>& line) {
      const size_t size = line.size();
      before.resize(size + 1), after.resize(size + 1);
      before[0] = after[size] = Pool::nothing();
      for (size_t i = 0; i < size; ++i) {
        before[i + 1] = Pool::add(before[i], line[i]);
        after[size - i - 1] = Pool::add(after[size - i], line[size - i - 1]);
      }
    }

    Cells outside(Span span) const { return Pool::add(before[span.begin], after[span.end]); }
  };

  // For maxima: the whole rows above and below a box, and the whole columns beside it, may overlap.
  void add_bands(const auto& map) {
    of_row_.resize(height_);
    of_column_.assign(width_, Pool::nothing());
    for (int64_t y = 0; y < height_; ++y) {
      map.read({y, y + 1}, {0, width_}, line_.data());
      Cells total = Pool::nothing();
      for (int64_t x = 0; x < width_; ++x) {
        total = Pool::add(total, line_[x]);
        of_column_[x] = Pool::add(of_column_[x], line_[x]);
      }
      of_row_[y] = total;
    }
    down_.scan(of_row_);
    across_.scan(of_column_);
    for (size_t i = 0; i < boxes_.size(); ++i) {
      totals_[i] = Pool::add(down_.outside(boxes_[i].down), across_.outside(boxes_[i].across));
    }
  }

  // For sums: each row gives each box the cells that the box leaves free.
  void add_rows(const auto& map) {
    std::ranges::fill(totals_, Pool::nothing());
    for (int64_t y = 0; y < height_; ++y) {
      map.read({y, y + 1}, {0, width_}, line_.data());
      across_.scan(line_);
      for (size_t i = 0; i < boxes_.size(); ++i) {
        const auto [down, across] = boxes_[i];
        const int64_t crosses = (down.begin <= y) & (y < down.end);
        totals_[i] =
            Pool::add(totals_[i], across_.outside({crosses * across.begin, crosses * across.end}));
      }
    }
  }

  const int64_t height_, width_;
  std::vector<Box> boxes_;
  std::vector<Cells> line_, of_row_, of_column_, totals_;
  PrefixSuffixScan down_, across_;
};

}  // namespace univfast::UNIVFAST_BACKEND
