// Decides how a group of boxes is pooled. The plan serves every block of channels.
//
// Table (i, j) holds at each cell the maximum over the window of 2^i by 2^j cells that starts
// there. Windows may overlap, so a bin up to twice their size each way takes four look-ups, and a
// larger one a few more. Table (0, 0) is the map itself, and the only one that averages can use.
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

struct PoolingPlan {
  static constexpr int kFourCorners = 0;

  const int64_t rows, columns;
  std::vector<Span> spans;         // rows + columns for each box
  Span down, across;               // the part of the map that the boxes touch
  int levels_down, levels_across;  // 0 if each box reads the map by itself
  std::vector<Cover> covers;       // one for each span
  std::vector<uint8_t> shapes;     // for each box: kFourCorners, or how many windows a bin takes
  std::vector<int> order;          // of the boxes: by shape, which makes their loops predictable

  PoolingPlan(int64_t rows, int64_t columns) : rows(rows), columns(columns) {}

  int64_t area() const { return length(down) * length(across); }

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
    shapes.assign(group.rows.size(), kFourCorners);
    if (levels_down > 0) cover_bins();
    order_by_shape();
  }

 private:
  static constexpr int kMostLevels = 7;
  static constexpr int64_t kMostTableCells = 1 << 19;  // 32 MB a thread

  // The first level at which two windows cover `cells`.
  static int level_for(int64_t cells) {
    return std::bit_width(static_cast<uint64_t>(std::max<int64_t>(cells - 1, 1))) - 1;
  }

  static int64_t windows(int64_t cells, int level) { return ((cells - 1) >> level) + 1; }

  // Weighs the cost of building tables against the look-ups that they save.
  void choose_levels(int most_levels) {
    constexpr int kRead = 4, kBuild = 2, kLoop = 8;  // the cost of each, in look-ups
    int64_t look_ups[kMostLevels] = {}, tallest = 0, widest = 0, without_tables = 0;
    for (size_t first = 0; first < spans.size(); first += rows + columns) {
      const int64_t height = length(spans[first + rows / 2]);
      const int64_t width = length(spans[first + rows + columns / 2]);
      tallest = std::max(tallest, height + 1), widest = std::max(widest, width + 1);
      without_tables += kLoop + kRead * height * width;
      for (int level = 0; level < most_levels; ++level) {
        const int64_t tall = windows(height, level), wide = windows(width, level);
        look_ups[level] += std::max(tall, wide) <= 2 ? 4 : kLoop + tall * wide;
      }
    }
    levels_down = levels_across = 0;
    int64_t least = without_tables;
    for (int level = 0; level < most_levels; ++level) {
      const int tall = std::min(level, level_for(tallest)) + 1;
      const int wide = std::min(level, level_for(widest)) + 1;
      if (area() == 0 || area() > kMostTableCells / (tall * wide)) break;
      const int64_t cost =
          (kRead + kBuild * tall * wide) * area() / (rows * columns) + look_ups[level];
      if (cost < least) least = cost, levels_down = tall, levels_across = wide;
    }
  }

  void cover_bins() {
    covers.resize(spans.size());
    for (size_t box = 0; box < shapes.size(); ++box) {
      const int64_t first = box * (rows + columns);
      const int tall =
          cover_axis(first, rows, down.begin, levels_down, length(across), levels_across * area());
      const int wide = cover_axis(first + rows, columns, across.begin, levels_across, 1, area());
      if (std::max(tall, wide) > 2) shapes[box] = tall * 16 + wide;
    }
  }

  // Returns the most windows that a bin takes, up to 15, which also stands for an empty bin.
  int cover_axis(int64_t first, int64_t bins, int64_t origin, int levels, int cell_step,
                 int level_step) {
    int most = 0;
    for (int64_t i = first; i < first + bins; ++i) {
      const int cells = length(spans[i]), level = std::min(level_for(cells), levels - 1);
      const int start = level * level_step + (spans[i].begin - origin) * cell_step;
      covers[i] = {start, start + (cells - (1 << level)) * cell_step, cell_step << level, cells};
      most = std::max<int>(most, cells ? windows(cells, level) : 15);
    }
    return std::min(most, 15);
  }

  void order_by_shape() {
    int places[256] = {};
    for (const uint8_t shape : shapes) ++places[shape];
    std::exclusive_scan(places, places + 256, places, 0);
    order.resize(shapes.size());
    for (size_t box = 0; box < shapes.size(); ++box) order[places[shapes[box]]++] = box;
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
