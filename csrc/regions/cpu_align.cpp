// roi_align: a task is some blocks of channels, for one group of boxes.
//
// Each row of bins is summed down into a line, with one cell for each column that the box reads.
// The bins are then summed along that line.
#include "common/simd_lanes.h"
#include "kernels.h"
#include "regions/cpu_align_planes.h"
#include "regions/cpu_map_reader.h"
#include "regions/cpu_pooled_writer.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int kSlab = 4;  // blocks of channels that are read together from channels-last maps

// Gives `bins` [blocks, padded bins] from cells whose channels lie side by side, at
// `row_at(y) + x * step`. `line` has room for the box's columns, and one more.
template <int blocks, class R>
UNIVFAST_HOT void interpolate(const Footprint<R>& box, const auto row_at, const auto step,
                              Vector<R>* __restrict line, Cell<R>* __restrict bins,
                              int64_t padded_bins) {
  constexpr int kParts = Cell<R>::kParts, kDepth = blocks * kParts;
  const int64_t rows = box.bins_down(), columns = box.bins_across();
  const auto part_of = [&](int64_t bin, int part) -> Vector<R>& {
    return bins[part / kParts * padded_bins + bin].parts[part % kParts];
  };
  std::fill_n(line + box.columns.size() * kDepth, kDepth, Vector<R>{});
  for (int64_t row = 0; row < rows; ++row, bins += columns) {
    const std::span down = box.taps_of_row(row);
    if (down.empty()) {
      for (int block = 0; block < blocks; ++block) {
        std::fill_n(bins + block * padded_bins, columns, Cell<R>{});
      }
      continue;
    }
    in_runs(down.size(), [&]<int count, bool is_first>(int first) {
      decltype(row_at(0)) sources[count];
      R weights[count];
      unroll<count>([&](int i) {
        sources[i] = row_at(down[first + i].index), weights[i] = down[first + i].weight;
      });
      Vector<R>* sums = line;
      for (const int64_t x : box.columns) {
        unroll<kDepth>([&](int part) {
          const int64_t offset = x * step + part * kLanes<R>;
          Vector<R> sum = is_first ? -Vector<R>{} : sums[part];
          unroll<count>([&](int i) { sum += weights[i] * load(sources[i] + offset); });
          sums[part] = sum;
        });
        sums += kDepth;
      }
    });
    in_runs(box.taps_per_bin, [&]<int count, bool is_first>(int first) {
      const Tap<R>* taps = &box.line_taps[first];
      for (int64_t bin = 0; bin < columns; ++bin, taps += box.taps_per_bin) {
        unroll<kDepth>([&](int part) {
          Vector<R> sum = is_first ? -Vector<R>{} : part_of(bin, part);
          unroll<count>(
              [&](int i) { sum += taps[i].weight * line[int64_t{taps[i].index} * kDepth + part]; });
          part_of(bin, part) = sum;
        });
      }
    });
  }
}

// The pieces of a map's rows that a group of boxes reads, from the top down.
template <class R>
struct Tiles {
  static constexpr int64_t kWidth = kLanes<R>;
  struct Tile {
    int32_t y, x;
  };

  std::vector<Tile> list;
  Span across{INT64_MAX, 0};
  int64_t cells_read = 0;  // counting every time

  Tiles() = default;

  explicit Tiles(const Footprints<R>& group) {
    Span down{INT64_MAX, 0};
    for (const Footprint<R>& box : group.boxes) {
      if (box.columns.empty()) continue;
      down = {std::min(down.begin, box.down.begin), std::max(down.end, box.down.end)};
      across = {std::min(across.begin, box.across.begin), std::max(across.end, box.across.end)};
      cells_read += box.columns.size() * box.row_taps.size();
    }
    if (cells_read == 0) down = across = {};
    const int64_t per_row = ceil_div(length(across), kWidth);
    std::vector<char> wanted(length(down) * per_row);
    for (const Footprint<R>& box : group.boxes) {
      const int64_t first = (box.across.begin - across.begin) / kWidth;
      const int64_t end = ceil_div(box.across.end - across.begin, kWidth);
      for (const Tap<R>& tap : box.row_taps) {
        std::fill_n(&wanted[(tap.index - down.begin) * per_row + first], end - first, true);
      }
    }
    for (int64_t y = 0; y < length(down); ++y) {
      for (int64_t i = 0; i < per_row; ++i) {
        if (wanted[y * per_row + i]) list.emplace_back(down.begin + y, across.begin + i * kWidth);
      }
    }
  }
};

template <class T, class R = Real<T>>
class Aligner {
  static constexpr int64_t kChannels = Cell<R>::kChannels;

 public:
  Aligner(const Array& pooled, int64_t most_columns)
      : pooled_(pooled),
        writer_(pooled),
        padded_bins_(round_up(pooled.shape[2] * pooled.shape[3], kChannels)),
        bins_(kSlab * padded_bins_),
        line_((most_columns + 1) * kSlab * Cell<R>::kParts) {}

  void pool(const Array& maps, const Footprints<R>& group, const Tiles<R>& tiles, Span blocks) {
    const bool in_place = maps.strides[1] == 1 && !is_crowded(tiles);
    if ((!in_place || maps.shape[1] < kSlab * kChannels) &&
        planes_are_faster(maps.shape[1], group, tiles)) {
      return pool_by_planes(maps, group, blocks);
    }
    for (int64_t block = blocks.begin; block < blocks.end;) {
      if (in_place && block + kSlab <= std::min(blocks.end, maps.shape[1] / kChannels)) {
        pool_in_place(maps, group, block, blocks);
        block += kSlab;
      } else {
        choose(block, blocks);
        pool_from_copy(maps, group, tiles, block++);
      }
    }
  }

 private:
  // Whether boxes overlap so much that a compact copy of the cells pays for itself.
  static bool is_crowded(const Tiles<R>& tiles) {
    return tiles.cells_read > 8 * Tiles<R>::kWidth * std::ssize(tiles.list);
  }

  // By rough costs in cycles. A ring that is too large for the cache costs fresh memory.
  static bool planes_are_faster(int64_t channels, const Footprints<R>& group,
                                const Tiles<R>& tiles) {
    const bool is_cached = group.tallest * length(tiles.across) * sizeof(Cell<R>) < 8 << 20;
    const double bins =
        double(group.boxes.size()) * group.boxes[0].bins_down() * group.boxes[0].bins_across();
    const double by_cells =
        (is_cached ? 5 : 25) * Tiles<R>::kWidth * tiles.list.size() + tiles.cells_read + 10 * bins;
    return std::min(channels, kChannels) * (2 * tiles.cells_read + 6 * bins) < by_cells;
  }

  void pool_by_planes(const Array& maps, const Footprints<R>& group, Span blocks) {
    const int64_t end = std::min(blocks.end * kChannels, maps.shape[1]);
    for (int64_t channel = blocks.begin * kChannels; channel < end; ++channel) {
      for (const Footprint<R>& box : group.boxes) {
        interpolate_plane<T>(box, {maps, group.image, channel}, reinterpret_cast<R*>(line_.data()),
                             {pooled_, box.row, channel});
      }
    }
  }

  void choose(int64_t block, Span blocks) {
    writer_.choose_channels(block * kChannels, block > blocks.begin, block + 1 < blocks.end);
  }

  void pool_in_place(const Array& maps, const Footprints<R>& group, int64_t first, Span blocks) {
    const T* origin = maps.data<T>() + group.image * maps.strides[0] + first * kChannels;
    const auto row_at = [origin, stride = maps.strides[2]](int64_t y) {
      return origin + y * stride;
    };
    for (const Footprint<R>& box : group.boxes) {
      interpolate<kSlab>(box, row_at, maps.strides[3], line_.data(), bins_.data(), padded_bins_);
      for (int i = 0; i < kSlab; ++i) {
        choose(first + i, blocks);
        writer_.write(box.row, &bins_[i * padded_bins_]);
      }
    }
  }

  void pool_from_copy(const Array& maps, const Footprints<R>& group, const Tiles<R>& tiles,
                      int64_t block) {
    constexpr int64_t kAhead = 8;
    const MapReader<T, Pooling<R, true>> map(maps, group.image, block * kChannels);
    const int64_t left = tiles.across.begin, right = tiles.across.end;
    ring_.resize(group.tallest, right - left);
    auto tile = tiles.list.begin();
    for (const Footprint<R>& box : group.boxes) {
      writer_.prefetch_for(box.row);
      for (; tile != tiles.list.end() && tile->y < box.down.end; ++tile) {
        if (tiles.list.end() - tile > kAhead) map.prefetch_tile(tile[kAhead].y, tile[kAhead].x);
        map.copy_tile(tile->y, tile->x, std::min(Tiles<R>::kWidth, right - tile->x),
                      ring_.row(tile->y) + (tile->x - left));
      }
      const auto row_at = [left, rows = ring_.rows_from(box.down.begin)](int64_t y) {
        return reinterpret_cast<const R*>(rows(y) - left);
      };
      interpolate<1>(box, row_at, std::integral_constant<int64_t, kChannels>(), line_.data(),
                     bins_.data(), padded_bins_);
      writer_.write(box.row, bins_.data());
    }
  }

  const Array& pooled_;
  PooledWriter<T> writer_;
  const int64_t padded_bins_;
  std::vector<Cell<R>> bins_;
  const Buffer<Vector<R>> line_;
  RowRing<R> ring_;
};

template <class T, class R = Real<T>>
void run_tasks(int threads, const std::vector<Array>& pyramid, const AlignPlan<R>& plan,
               const Array& pooled) {
  const auto& groups = plan.groups;
  std::vector<Tiles<R>> tiles(groups.size());
  parallel_for(threads, groups.size(), [&](int64_t i) { tiles[i] = Tiles<R>(groups[i]); });
  const int64_t most_columns =
      std::ranges::max_element(groups, {}, &Footprints<R>::most_columns)->most_columns;
  map_pages(threads, pooled.pointer, pooled.shape[0] * pooled.strides[0] * sizeof(T));

  const int64_t blocks = ceil_div(pooled.shape[1], Cell<R>::kChannels);
  const int64_t runs = ceil_div(blocks, kSlab);
  share_tasks(threads, groups.size() * runs, [&](Tasks& tasks) {
    Aligner<T> aligner(pooled, most_columns);
    for (int64_t task; tasks.next(task);) {
      const int64_t group = task / runs, first = task % runs * kSlab;
      // Strays have a level of their own, and read nothing.
      const Array& maps = pyramid[groups[group].level % pyramid.size()];
      aligner.pool(maps, groups[group], tiles[group], {first, std::min(first + kSlab, blocks)});
    }
  });
}

}  // namespace

int64_t roi_align(Context& context, const Array& table, const Array& levels,
                  const std::vector<Array>& pyramid, const std::vector<double>& scales,
                  int64_t sampling_ratio, bool aligned, const Array& pooled) {
  const Boxes boxes(table, scales[0], pyramid[0]);
  if (boxes.first_bad_row() >= 0) return boxes.first_bad_row();
  const auto place = [&](int64_t row) -> int64_t {
    return std::min<uint64_t>(level_of_box(levels.data<int64_t>(), row), pyramid.size());
  };
  dispatch(pooled.dtype, [&]<class T, class R = Real<T>>() {
    std::vector<typename AlignPlan<R>::Level> maps(pyramid.size() + 1);
    for (size_t i = 0; i < pyramid.size(); ++i) {
      maps[i] = {pyramid[i].shape[2], pyramid[i].shape[3], {scales[i], sampling_ratio, aligned}};
    }
    // Larger groups share more work; smaller ones feed every thread.
    const int64_t runs = ceil_div(pooled.shape[1], kSlab * Cell<R>::kChannels);
    const int64_t share =
        ceil_div(pooled.shape[0], ceil_div<int64_t>(2 * context.threads - 1, runs));
    const AlignPlan<R> plan(context.threads, boxes, maps, place, pooled,
                            std::max<int64_t>(share, 16));
    run_tasks<T>(context.threads, pyramid, plan, pooled);
  });
  return -1;
}

}  // namespace univfast::UNIVFAST_BACKEND
