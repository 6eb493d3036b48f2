// Pools the bins of a group of boxes, one block of channels at a time.
#pragma once

#include "regions/cpu_map_reader.h"
#include "regions/cpu_pooled_writer.h"
#include "regions/cpu_range_max.h"

namespace univfast::UNIVFAST_BACKEND {

template <class Pool>
class RegionPooler {
  using Cells = decltype(Pool::nothing());

 public:
  RegionPooler(const Array&, const Array& pooled)
      : plan_(pooled.shape[2], pooled.shape[3]),
        bins_(round_up(plan_.rows * plan_.columns, Cells::kChannels)) {}

  void prepare(const Boxes& boxes, const BoxGroup& group) {
    plan_.prepare(boxes, group, Pool::kAverage);
    const int64_t cells = plan_.tables ? plan_.tables * plan_.area() : length(plan_.across);
    if (capacity_ < cells) scratch_ = Buffer<Cells>(capacity_ = cells);
  }

  // `map` works like a MapReader, and `pooled` like a PooledWriter.
  void pool(const BoxGroup& group, const auto& map, auto&& pooled) {
    if (plan_.tables) build_tables(map);
    const std::span visits(plan_.visits);
    const size_t ahead = ceil_div<size_t>(8, plan_.rows * plan_.columns);
    int level = 0;
    for (size_t turn = 0; turn < visits.size(); ++turn) {
      if (turn + ahead < visits.size()) pooled.prefetch_for(group.rows[visits[turn + ahead].box]);
      const Visit visit = visits[turn];
      const int64_t first = visit.box * (plan_.rows + plan_.columns);
      for (; level < visit.level; ++level) double_window_height(level);
      if (!plan_.tables) {
        pool_from_map(map, &plan_.spans[first]);
      } else if (!Pool::kAverage && visit.takes_four_look_ups()) {
        pool_from_corners(&plan_.covers[first]);
      } else {
        pool_from_windows(&plan_.covers[first]);
      }
      pooled.write(group.rows[visit.box], bins_.data());
    }
  }

 private:
  // Each table doubles the width of the last one's windows. Those that leave the map are skipped.
  void build_tables(const auto& map) {
    const int64_t width = length(plan_.across), area = plan_.area();
    for (int64_t y = 0; y < length(plan_.down); ++y) {
      Cells* line = scratch_.data() + y * width;
      map.read({plan_.down.begin + y, plan_.down.begin + y + 1}, plan_.across, line);
      for (int level = 1; level < plan_.tables; ++level, line += area) {
        pair_up(line + area, line, 1 << (level - 1), width - (1 << level) + 1);
      }
    }
  }

  void double_window_height(int level) {
    const int64_t width = length(plan_.across), starts = length(plan_.down) - (2 << level) + 1;
    for (int table = 0; table < plan_.tables; ++table) {
      for (int64_t y = 0; y < starts; ++y) {
        Cells* line = scratch_.data() + table * plan_.area() + y * width;
        pair_up(line, line, width << level, width - (1 << table) + 1);
      }
    }
  }

  static void pair_up(Cells* pairs, const Cells* halves, int64_t apart, int64_t count) {
    for (int64_t i = 0; i < count; ++i) pairs[i] = Pool::add(halves[i], halves[i + apart]);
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
  void pool_from_map(const auto& map, const Span* spans) {
    const std::span down(spans, plan_.rows), across(spans + plan_.rows, plan_.columns);
    const Span whole{across.front().begin, across.back().end};
    Cells *of_column = scratch_.data(), *bin = bins_.data();
    for (const Span y : down) {
      map.read(y, whole, of_column);
      for (const Span x : across) {
        Cells total = Pool::nothing();
        for (int64_t i = x.begin; i < x.end; ++i)
          total = Pool::add(total, of_column[i - whole.begin]);
        *bin++ = Pool::finish(total, length(y) * length(x));
      }
    }
  }

  PoolingPlan plan_;
  std::vector<Cells> bins_;
  Buffer<Cells> scratch_{0};
  int64_t capacity_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
