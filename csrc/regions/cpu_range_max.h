// Decides how a group of boxes is pooled. The plan serves every block of channels.
//
// The table of level (i, j) holds at each cell the maximum over the window of 2^i by 2^j cells that
// starts there. Windows may overlap, so a bin up to twice their size each way takes four look-ups,
// and a larger one a few more. Level (0, 0) is the map itself, the only one that averages can use.
//
// Boxes are taken in order of i. Then only the tables of one i exist at a time, and stay in cache.
#pragma once

#include <bit>

#include "regions/cpu_boxes.h"
#include "regions/cpu_cells.h"

namespace univfast::UNIVFAST_BACKEND {

// The windows that cover a bin along one axis, as offsets in the tables: those from `first` in
// steps of `step` that lie before `last`, and `last`. Adding one of each axis gives a look-up.
struct Cover {
  int32_t first, last, step, length;
};

struct Visit {
  int box;            // within the group
  uint8_t level;      // downwards
  uint8_t most_down;  // windows for one bin
  uint8_t most_across;

  bool takes_four_look_ups() const { return most_down <= 2 && most_across <= 2; }
};

struct PoolingPlan {
  const int64_t rows, columns;
  std::vector<Span> spans;    // rows + columns for each box
  std::vector<Cover> covers;  // one for each span
  std::vector<Visit> visits;  // one for each box
  Span down, across;          // the part of the map that the boxes touch
  int tables;                 // one for each level across; 0 if each box reads the map by itself

  PoolingPlan(int64_t rows, int64_t columns) : rows(rows), columns(columns) {}

  int64_t area() const { return length(down) * length(across); }

  void prepare(const Boxes& boxes, const BoxGroup& group, bool average) {
    spans.resize(group.rows.size() * (rows + columns));
    down = across = {INT64_MAX, 0};
    visits.clear();
    for (const int64_t row : group.rows) {
      Span* own = &spans[visits.size() * (rows + columns)];
      boxes.find_bins(row, rows, columns, own);
      down = {std::min(down.begin, own[0].begin), std::max(down.end, own[rows - 1].end)};
      across = {std::min(across.begin, own[rows].begin),
                std::max(across.end, own[rows + columns - 1].end)};
      visits.push_back({static_cast<int>(visits.size()), 0, 0, 0});
    }
    const int levels_down = choose_levels(average ? 1 : kMostLevels);
    if (tables == 0) return;
    covers.resize(spans.size());
    for (Visit& visit : visits) cover_bins(visit, levels_down);
    // Boxes with as many windows follow each other, which makes their loops predictable.
    sort_visits(&Visit::most_across);
    sort_visits(&Visit::most_down);
    sort_visits(&Visit::level);
  }

 private:
  static constexpr int kMostLevels = 7;
  static constexpr int64_t kMostTableCells = 1 << 19;  // 32 MB a thread

  static int floor_log2(int64_t cells) {
    return std::bit_width(static_cast<uint64_t>(cells | 1)) - 1;
  }

  // The first level at which two windows cover `cells`.
  static int level_for(int64_t cells) { return cells ? floor_log2(cells - 1) : 0; }

  static int64_t windows(int64_t cells, int level) { return ((cells - 1) >> level) + 1; }

  // Weighs building tables against the look-ups saved. Sets `tables`, and returns the levels down.
  int choose_levels(int most_levels) {
    constexpr int kRead = 4, kBuild = 1, kLoop = 4;  // the cost of each, in look-ups
    int64_t look_ups[kMostLevels] = {}, tallest = 0, widest = 0, without_tables = 0;
    for (size_t first = 0; first < spans.size(); first += rows + columns) {
      const int64_t height = length(spans[first + rows / 2]);
      const int64_t width = length(spans[first + rows + columns / 2]);
      tallest = std::max(tallest, height + 1), widest = std::max(widest, width + 1);
      without_tables += kLoop + (kRead + height) * width;
      for (int level = 0; level < most_levels; ++level) {
        const int64_t tall = windows(height, level), wide = windows(width, level);
        look_ups[level] += std::max(tall, wide) <= 2 ? 4 : kLoop + tall * wide;
      }
    }
    int levels_down = tables = 0;
    int64_t least = without_tables;
    for (int level = 0; level < most_levels; ++level) {
      const int tall = std::min(level, level_for(tallest)) + 1;
      const int wide = std::min(level, level_for(widest)) + 1;
      if (area() == 0 || area() > kMostTableCells / wide) break;
      const int64_t cost =
          (kRead + kBuild * tall * wide) * area() / (rows * columns) + look_ups[level];
      if (cost < least) least = cost, levels_down = tall, tables = wide;
    }
    return levels_down;
  }

  void cover_bins(Visit& visit, int levels_down) {
    const int64_t first = visit.box * (rows + columns);
    int level = levels_down - 1;  // the same for all the box's bins, so it must fit the shortest
    for (const Span span : std::span(&spans[first], rows)) {
      if (length(span) > 0) level = std::min(level, floor_log2(length(span)));
    }
    visit.level = level;
    for (int64_t i = first; i < first + rows; ++i) {
      const int start = (spans[i].begin - down.begin) * length(across);
      visit.most_down = std::max(visit.most_down, cover(i, start, length(across), level));
    }
    for (int64_t i = first + rows; i < first + rows + columns; ++i) {
      const int table = std::min(level_for(length(spans[i])), tables - 1);
      const int start = table * area() + spans[i].begin - across.begin;
      visit.most_across = std::max(visit.most_across, cover(i, start, 1, table));
    }
  }

  // Returns the number of windows, up to 255, which also stands for an empty bin.
  uint8_t cover(int64_t index, int start, int cell_step, int level) {
    const int cells = length(spans[index]);
    covers[index] = {start, start + (cells - (1 << level)) * cell_step, cell_step << level, cells};
    return cells ? std::min<int64_t>(windows(cells, level), 255) : 255;
  }

  void sort_visits(uint8_t Visit::* key) {
    int places[256] = {};
    for (const Visit& visit : visits) ++places[visit.*key];
    std::exclusive_scan(places, places + 256, places, 0);
    for (const Visit& visit : std::vector(visits)) visits[places[visit.*key]++] = visit;
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
