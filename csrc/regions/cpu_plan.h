// Decides how a group of boxes is pooled. The plan serves every block of channels.
//
// Table (i, j) holds at each cell the maximum over the window of 2^i by 2^j cells that starts
// there. Windows may overlap, so a bin up to twice their size each way takes four look-ups, and a
// larger one a few more. Table (0, 0) is the map itself, and the only one that averages can use.
#pragma once

#include <bit>

#include "regions/cpu_boxes.h"

namespace univfast::UNIVFAST_BACKEND {

// The windows that cover a bin along one axis, as offsets in the tables: those from `first` in
// steps of `step` that lie before `last`, and `last`. Adding one of each axis gives a look-up.
struct Cover {
  int32_t first, last, step, length;
};

struct PoolingPlan {
  static constexpr int64_t kMostTableCells = 1 << 19;  // 32 MB a thread

  const int64_t rows, columns;
  std::vector<Span> spans;  // rows + columns for each box

  Span down, across;                // the part of the map that the boxes touch
  int levels_down, levels_across;   // 0 if each box reads the map by itself
  std::vector<Cover> covers;        // one for each span
  std::vector<bool> four_look_ups;  // whether they do for each bin of a box

  PoolingPlan(int64_t rows, int64_t columns) : rows(rows), columns(columns) {}

  int64_t area() const { return length(down) * length(across); }
  int64_t table_cells() const { return levels_down * levels_across * area(); }

  void prepare(const Boxes& boxes, const BoxGroup& group, bool average) {
    spans.resize(group.rows.size() * (rows + columns));
    down = across = {INT64_MAX, 0};
    Span* own = spans.data();
    for (const int64_t row : group.rows) {
      boxes.find_bins(row, rows, columns, own);
      down = {std::min(down.begin, own[0].begin), std::max(down.end, own[rows - 1].end)};
      across = {std::min(across.begin, own[rows].begin),
                std::max(across.end, own[rows + columns - 1].end)};
      own += rows + columns;
    }
    choose_levels(average ? 1 : kMostLevels);
    if (levels_down > 0) cover_bins();
  }

 private:
  static constexpr int kMostLevels = 6;

  // The first level at which two windows cover `cells`.
  static int level_for(int64_t cells) {
    return cells <= 2 ? 0 : std::bit_width(static_cast<uint64_t>(cells - 1)) - 1;
  }

  // Weighs the cost of building tables against the look-ups that they save.
  void choose_levels(int most_levels) {
    constexpr double kRead = 4, kBuild = 2, kLoop = 12;  // the cost of each, in look-ups
    double look_ups[kMostLevels] = {}, least = 0;
    int needed_down = 0, needed_across = 0;
    for (const Span* own = spans.data(); own != spans.data() + spans.size();
         own += rows + columns) {
      const int64_t height = length(own[rows / 2]), width = length(own[rows + columns / 2]);
      needed_down = std::max(needed_down, level_for(height));
      needed_across = std::max(needed_across, level_for(width));
      least += kLoop + kRead * height * width;
      for (int level = 0; level < most_levels; ++level) {
        const int64_t tall = ((height - 1) >> level) + 1, wide = ((width - 1) >> level) + 1;
        look_ups[level] += tall <= 2 && wide <= 2 ? 4 : kLoop + double(tall) * wide;
      }
    }
    levels_down = levels_across = 0;
    for (int level = 0; level < most_levels; ++level) {
      const int tall = std::min(level, needed_down + 1) + 1;
      const int wide = std::min(level, needed_across + 1) + 1;
      const double cells = double(tall * wide) * area();
      const double cost = (kRead * area() + kBuild * cells) / (rows * columns) + look_ups[level];
      if (cells > 0 && cells <= kMostTableCells && cost < least) {
        least = cost, levels_down = tall, levels_across = wide;
      }
    }
  }

  void cover_bins() {
    covers.resize(spans.size());
    four_look_ups.clear();
    for (size_t first = 0; first < spans.size(); first += rows + columns) {
      bool two_each = true;
      for (int64_t i = 0; i < rows + columns; ++i) {
        const Span span = spans[first + i];
        const bool vertical = i < rows;
        const int level =
            std::min(level_for(length(span)), (vertical ? levels_down : levels_across) - 1);
        const int64_t cell = vertical ? length(across) : 1;
        const int64_t table = vertical ? levels_across * area() : area();
        const int64_t start =
            level * table + (span.begin - (vertical ? down : across).begin) * cell;
        covers[first + i] = {int32_t(start), int32_t(start + (length(span) - (1 << level)) * cell),
                             int32_t(cell << level), int32_t(length(span))};
        two_each &= length(span) > 0 && length(span) <= 2 << level;
      }
      four_look_ups.push_back(two_each);
    }
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
