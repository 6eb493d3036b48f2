// Pools the bins of a group of boxes, one block of channels at a time.
#pragma once

#include "regions/cpu_output.h"
#include "regions/cpu_plan.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T, class Pool>
class InsidePooler {
  using Cells = Cell<Real<T>>;

 public:
  InsidePooler(const Array&, const Array& pooled)
      : plan_(pooled.shape[2], pooled.shape[3]),
        bin_count_(plan_.rows * plan_.columns),
        bins_(round_up(bin_count_, Cells::kChannels)) {}

  void prepare(const Boxes& boxes, const BoxGroup& group) {
    plan_.prepare(boxes, group, Pool::kAverage);
    const int64_t tables = plan_.levels_down * plan_.levels_across;
    const int64_t cells = tables ? tables * plan_.area() : 2 * length(plan_.across);
    if (capacity_ < cells) scratch_ = Buffer<Cells>(capacity_ = cells);
  }

  void pool(const BoxGroup& group, const MapReader<T>& map, const PooledWriter<T>& pooled) {
    if (plan_.levels_down) build_tables(map);
    const size_t ahead = ceil_div<size_t>(8, bin_count_);
    for (size_t turn = 0; turn < plan_.order.size(); ++turn) {
      if (turn + ahead < plan_.order.size()) pooled.expect(group.rows[plan_.order[turn + ahead]]);
      const int box = plan_.order[turn];
      const int64_t first = box * (plan_.rows + plan_.columns);
      if (!plan_.levels_down) {
        pool_from_map(map, &plan_.spans[first]);
      } else if (!Pool::kAverage && plan_.shapes[box] == PoolingPlan::kFourCorners) {
        pool_from_corners(&plan_.covers[first]);
      } else {
        pool_from_windows(&plan_.covers[first]);
      }
      pooled.write(group.rows[box], bins_.data());
    }
  }

 private:
  void build_tables(const MapReader<T>& map) {
    const int64_t width = length(plan_.across), area = plan_.area();
    Cells* table = scratch_.data();
    for (int64_t y = 0; y < length(plan_.down); ++y) {
      Cells* line = table + y * width;
      map.read(plan_.down.begin + y, plan_.across, line);
      for (int64_t x = 0; x < width; ++x) line[x] = Pool::add(Pool::nothing(), line[x]);
    }
    // Each table doubles the windows of an earlier one. Windows that leave the map are never read.
    for (int index = 1; index < plan_.levels_down * plan_.levels_across; ++index) {
      const int level_down = index / plan_.levels_across;
      table += area;
      const Cells* halves = table - (level_down ? plan_.levels_across * area : area);
      const int64_t shift = level_down ? width << (level_down - 1) : 1 << (index - 1);
      for (int64_t i = 0; i < area - shift; ++i) table[i] = Pool::add(halves[i], halves[i + shift]);
    }
  }

  void pool_from_corners(const Cover* covers) {
    const std::span down(covers, plan_.rows), across(covers + plan_.rows, plan_.columns);
    const Cells* tables = scratch_.data();
    Cells* bin = bins_.data();
    for (const Cover y : down) {
      const Cells *top = tables + y.first, *bottom = tables + y.last;
      for (const Cover x : across) {
        *bin++ = Pool::add(Pool::add(top[x.first], top[x.last]),
                           Pool::add(bottom[x.first], bottom[x.last]));
      }
    }
  }

  void pool_from_windows(const Cover* covers) {
    const std::span down(covers, plan_.rows), across(covers + plan_.rows, plan_.columns);
    const Cells* tables = scratch_.data();
    Cells* bin = bins_.data();
    for (const Cover y : down) {
      for (const Cover x : across) {
        const int64_t cells = int64_t{y.length} * x.length;
        Cells total = Pool::nothing();
        for (int32_t offset = y.first; cells > 0 && offset < y.last + y.step; offset += y.step) {
          const Cells* line = tables + std::min(offset, y.last);
          Cells of_line = line[x.last];
          for (int32_t i = x.first; i < x.last; i += x.step) of_line = Pool::add(of_line, line[i]);
          total = Pool::add(total, of_line);
        }
        *bin++ = Pool::finish(total, cells);
      }
    }
  }

  // For boxes too few or too far apart to share work: pools each row of bins down, then across.
  void pool_from_map(const MapReader<T>& map, const Span* spans) {
    const std::span down(spans, plan_.rows), across(spans + plan_.rows, plan_.columns);
    const Span whole{across.front().begin, across.back().end};
    const int64_t width = length(whole);
    Cells *line = scratch_.data(), *of_column = line + width, *bin = bins_.data();
    for (const Span y : down) {
      std::fill_n(of_column, width, Pool::nothing());
      for (int64_t row = y.begin; row < y.end; ++row) {
        map.read(row, whole, line);
        for (int64_t i = 0; i < width; ++i) of_column[i] = Pool::add(of_column[i], line[i]);
      }
      for (const Span x : across) {
        Cells total = Pool::nothing();
        for (int64_t i = x.begin; i < x.end; ++i)
          total = Pool::add(total, of_column[i - whole.begin]);
        *bin++ = Pool::finish(total, length(y) * length(x));
      }
    }
  }

  PoolingPlan plan_;
  const int64_t bin_count_;
  std::vector<Cells> bins_;
  Buffer<Cells> scratch_{0};
  int64_t capacity_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
