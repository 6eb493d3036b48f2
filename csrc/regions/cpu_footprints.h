// Which cells a box's bins read, and with what weights. It is worked out once for all channels.
//
// A bilinear weight is one factor down times one across, and so is a bin's sum of them. A footprint
// therefore lists the two axes apart, and each cell only once for a bin.
#pragma once

#include <deque>
#include <memory_resource>

#include "common/memory.h"
#include "common/threads.h"
#include "regions/cpu_boxes.h"
#include "regions/cpu_cells.h"
#include "regions/sampling.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
struct Tap {
  int32_t index;
  R weight;
};

template <class R>
struct Footprint {
  int64_t row;        // of the table of boxes, and of the output
  Span down, across;  // all that it reads; both are empty if that is nothing

  std::span<const int32_t> columns;   // of the map, each once
  std::span<const int32_t> starts;    // of each row of bins in `row_taps`, then the end
  std::span<const Tap<R>> row_taps;   // their indices are rows of the map
  std::span<const Tap<R>> line_taps;  // theirs are places in `columns`, or its size for padding
  int taps_per_bin;                   // of `line_taps`

  int64_t bins_down() const { return starts.size() - 1; }
  int64_t bins_across() const { return line_taps.size() / taps_per_bin; }

  std::span<const Tap<R>> taps_of_column(int64_t bin) const {
    return line_taps.subspan(bin * taps_per_bin, taps_per_bin);
  }

  std::span<const Tap<R>> taps_of_row(int64_t bin) const {
    return row_taps.subspan(starts[bin], starts[bin + 1] - starts[bin]);
  }
};

// Some boxes of one image on one level, ordered by their top rows.
template <class R>
struct Footprints {
  int64_t image, level;
  std::vector<Footprint<R>> boxes;
  int64_t tallest = 1, most_columns = 0;

  void sort() {
    std::ranges::sort(boxes, {},
                      [](const auto& box) { return std::pair(box.down.begin, box.row); });
    for (const Footprint<R>& box : boxes) {
      tallest = std::max(tallest, length(box.down));
      most_columns = std::max<int64_t>(most_columns, box.columns.size());
    }
  }
};

// Works out footprints, and owns their lists.
template <class R>
class FootprintTracer {
 public:
  FootprintTracer(const Boxes& boxes, const Array& pooled)
      : boxes_(boxes), rows_(pooled.shape[2]), columns_(pooled.shape[3]) {}

  Footprint<R> trace(int64_t row, int64_t height, int64_t width, const Sampling& sampling) {
    boxes_.visit(row, [&]<class B>(const B* box) {
      down_.list(SampledAxis<B>(box[2], box[4], rows_, height, sampling), rows_);
      across_.list(SampledAxis<B>(box[1], box[3], columns_, width, sampling), columns_);
    });
    if (down_.taps.empty() || across_.taps.empty()) down_.clear(rows_), across_.clear(columns_);

    cells_.clear();
    for (const Tap<R>& tap : across_.taps) {
      if (cells_.empty() || cells_.back() < tap.index) {
        cells_.push_back(tap.index);
      } else if (const auto place = find(tap.index); *place != tap.index) {
        cells_.insert(place, tap.index);  // only in a reversed box
      }
    }
    int per_bin = 1;
    for (int64_t bin = 0; bin < columns_; ++bin) {
      per_bin = std::max(per_bin, across_.starts[bin + 1] - across_.starts[bin]);
    }
    padded_.assign(columns_ * per_bin, {static_cast<int32_t>(cells_.size()), 0});
    for (int64_t bin = 0; bin < columns_; ++bin) {
      const int first = across_.starts[bin], count = across_.starts[bin + 1] - first;
      const int32_t place = count ? find(across_.taps[first].index) - cells_.begin() : 0;
      for (int32_t i = 0, at = place; i < count; ++i) {
        while (cells_[at] != across_.taps[first + i].index) ++at;
        padded_[bin * per_bin + i] = {at, across_.taps[first + i].weight};
      }
    }
    return {row,
            down_.cells,
            across_.cells,
            keep(cells_),
            keep(down_.starts),
            keep(down_.taps),
            keep(padded_),
            per_bin};
  }

 private:
  // The taps of one axis, bin after bin. Those of a bin are distinct and ascend.
  struct AxisTaps {
    std::vector<Tap<R>> taps;
    std::vector<int32_t> starts;
    Span cells;

    void clear(int64_t bins) { taps.clear(), starts.assign(bins + 1, 0), cells = {}; }

    template <class B>
    void list(const SampledAxis<B>& axis, int64_t bins) {
      clear(bins);
      for (int64_t bin = 0; bin < bins; ++bin) {
        for (auto [number, end] = axis.samples_of(bin); number < end; ++number) {
          const Sample<B> sample = axis.sample(bin, number);
          add(starts[bin], sample.low, sample.low_weight);
          add(starts[bin], sample.high, sample.high_weight);
        }
        if (taps.size() > INT32_MAX) throw std::invalid_argument("a box has too many samples");
        starts[bin + 1] = taps.size();
      }
      if (taps.empty()) return;
      const auto [first, last] = std::ranges::minmax(taps, {}, &Tap<R>::index);
      cells = {first.index, last.index + 1};
    }

    // Samples ascend, so a cell that the bin already has is one of its last two.
    UNIVFAST_INLINE void add(size_t start, int32_t cell, R weight) {
      if (taps.size() == start || taps.back().index < cell) return taps.push_back({cell, weight});
      taps.end()[taps.back().index == cell ? -1 : -2].weight += weight;
    }
  };

  auto find(int32_t cell) {  // from the end, where it mostly is
    auto place = cells_.end();
    while (place != cells_.begin() && place[-1] >= cell) --place;
    return place;
  }

  template <class Item>
  std::span<const Item> keep(const std::vector<Item>& items) {
    Item* kept = std::pmr::polymorphic_allocator<Item>(&memory_).allocate(items.size());
    std::ranges::copy(items, kept);
    return {kept, items.size()};
  }

  const Boxes& boxes_;
  const int64_t rows_, columns_;
  AxisTaps down_, across_;
  std::vector<int32_t> cells_;
  std::vector<Tap<R>> padded_;
  std::pmr::monotonic_buffer_resource memory_;
};

// The footprints of a call's boxes, in groups of at most `most_boxes`, ordered by image.
template <class R>
class AlignPlan {
 public:
  // A level, and how it is sampled. On a map without cells, all boxes read nothing.
  struct Level {
    int64_t height, width;
    Sampling sampling;
  };

  // `place(row)` is a box's index into `levels`, or negative to leave the box out.
  AlignPlan(int threads, const Boxes& boxes, const std::vector<Level>& levels, const auto& place,
            const Array& pooled, size_t most_boxes) {
    std::vector<std::pair<Footprint<R>*, int64_t>> todo;
    for (const BoxGroup& image : boxes.groups(pooled.shape[0])) {
      if (image.image < 0) continue;  // bad boxes
      for (int64_t level = 0; level < std::ssize(levels); ++level) {
        std::vector<std::pair<double, int64_t>> by_top;
        for (const int64_t row : image.rows) {
          if (place(row) != level) continue;
          by_top.emplace_back(boxes.visit(row, [](auto* box) -> double { return box[2]; }), row);
        }
        std::ranges::sort(by_top);
        for (size_t first = 0; first < by_top.size(); first += most_boxes) {
          const size_t count = std::min(most_boxes, by_top.size() - first);
          groups.push_back({image.image, level, std::vector<Footprint<R>>(count)});
          for (size_t i = 0; i < count; ++i) {
            groups.back().boxes[i].row = by_top[first + i].second;
            todo.emplace_back(&groups.back().boxes[i], level);
          }
        }
      }
    }
    const int64_t count = todo.size(), parts = std::min<int64_t>(threads, ceil_div(count, 64));
    for (int64_t part = 0; part < parts; ++part) tracers_.emplace_back(boxes, pooled);
    parallel_for(threads, parts, [&](int64_t part) {
      for (int64_t i = part * count / parts; i < (part + 1) * count / parts; ++i) {
        const auto [box, level] = todo[i];
        const auto& [height, width, sampling] = levels[level];
        *box = tracers_[part].trace(box->row, height, width, sampling);
      }
    });
    for (Footprints<R>& group : groups) group.sort();
  }

  std::vector<Footprints<R>> groups;

 private:
  std::deque<FootprintTracer<R>> tracers_;
};

// Calls `body.operator()<count, is_first>(first)` on runs of taps, short enough for the registers.
template <class Body>
UNIVFAST_INLINE void in_runs(int taps, Body&& body) {
  const int odd = (taps - 1) % 4 + 1;
  if (odd == 4) body.template operator()<4, true>(0);
  if (odd == 3) body.template operator()<3, true>(0);
  if (odd == 2) body.template operator()<2, true>(0);
  if (odd == 1) body.template operator()<1, true>(0);
  for (int first = odd; first < taps; first += 4) body.template operator()<4, false>(first);
}

// The latest rows of a map, as cells. Boxes come from the top down, so the tallest box's worth of
// rows is enough, and those mostly stay in the cache.
template <class R>
class RowRing {
 public:
  void resize(int64_t rows, int64_t width) {
    rows_ = rows, stride_ = width | 1;  // odd, so that a column spreads over the cache's sets
    if (capacity_ < rows * stride_) cells_ = Buffer<Cell<R>>(capacity_ = rows * stride_);
  }

  void clear() { std::fill_n(cells_.data(), rows_ * stride_, Cell<R>{}); }

  Cell<R>* row(int64_t y) const { return &cells_[y % rows_ * stride_]; }

  // The same without a division, for the rows of a box that starts at `top`.
  auto rows_from(int64_t top) const {
    return [cells = cells_.data(), shift = top % rows_ - top, rows = rows_,
            stride = stride_](int64_t y) {
      return cells + (y + shift < rows ? y + shift : y + shift - rows) * stride;
    };
  }

 private:
  int64_t rows_ = 0, stride_ = 0, capacity_ = 0;
  Buffer<Cell<R>> cells_{0};
};

}  // namespace univfast::UNIVFAST_BACKEND
