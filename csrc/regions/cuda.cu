// region_pool and background_pool, from tables that all of an image's boxes share.
#include "kernels.h"
#include "regions/cuda_slices.cuh"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int kPlanes = 2;  // eight channels fill a memory sector in a channels-last output

// Level l holds, at each cell, the maximum over the square of side 2^l that starts there. A few
// overlapping squares then cover any bin. Level 0 is the map, and all that averages can use.
template <class Mode>
__device__ void build_levels(const Maps& features, const Slice& slice, int levels, Cell* tables) {
  const int cells = features.cells(), width = features.width;
  for_each_cell(features.height, width, [&](int y, int x) {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const int channel = slice.channel + 4 * plane;
      tables[plane * cells + y * width + x] =
          features.load(features.offset(slice.image, channel, y, x), channel);
    }
  });
  __syncthreads();
  for (int half = 1; half < 1 << (levels - 1); half *= 2, tables += kPlanes * cells) {
    for_each_cell(features.height - 2 * half + 1, width - 2 * half + 1, [&](int y, int x) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        Cell* top = tables + plane * cells + y * width + x;
        const Cell* bottom = top + half * width;
        top[kPlanes * cells] =
            join<Mode>(join<Mode>(top[0], top[half]), join<Mode>(bottom[0], bottom[half]));
      }
    });
    __syncthreads();
  }
}

template <class Mode>
__device__ __forceinline__ void pool_bin(const Maps& features, const Cell* tables, int levels,
                                         CellRange down, CellRange across, Cell (&sums)[kPlanes]) {
  const int height = down.end - down.begin, width = across.end - across.begin;
#pragma unroll
  for (Cell& sum : sums) sum = uniform_cell(min(height, width) > 0 ? Mode::kStart : 0);
  if (min(height, width) <= 0) return;

  const int level = min(31 - __clz(min(height, width)), levels - 1), side = 1 << level;
  const Cell* table = tables + level * kPlanes * features.cells();
  // One flat loop: bins of different shapes then wait less for each other than in two.
  for (int y = down.begin, x = across.begin; y < down.end;) {
    const int at = min(y, down.end - side) * features.width + min(x, across.end - side);
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      sums[plane] = join<Mode>(sums[plane], table[plane * features.cells() + at]);
    }
    x += side;
    if (x >= across.end) x = across.begin, y += side;
  }
  if constexpr (std::is_same_v<Mode, Average>) {
#pragma unroll
    for (int i = 0; i < 4 * kPlanes; ++i) sums[i / 4][i % 4] /= height * width;
  }
}

// A thread keeps to one bin and goes through the boxes, so its loop divides nothing.
template <class Mode, bool kShared>
__global__ void __launch_bounds__(kMaxPoolingWarps* kWarp, 1)
    pool_regions(Maps features, Boxes boxes, Slicing slicing, int levels, Maps pooled) {
  Cell* tables = tables_of<kShared>(slicing);
  const int bins = pooled.cells(), together = max(team_threads() / bins, 1);
  for_each_slice(slicing, boxes, [&](const Slice& slice) {
    if (slice.begin == slice.end) return;
    if (!slice.is_bad) build_levels<Mode>(features, slice, levels, tables);
    for (int task = team_thread(); task < together * bins; task += team_threads()) {
      const int row = task % bins / pooled.width, column = task % pooled.width;
      const int64_t offset = pooled.offset(0, slice.channel, row, column);
      for (int i = slice.begin + task / bins; i < slice.end; i += together) {
        const int box = boxes.order[i];
        const CellRange* ranges = boxes.ranges_of(box);
        Cell sums[kPlanes];
        pool_bin<Mode>(features, tables, levels, ranges[row], ranges[boxes.rows + column], sums);
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
          pooled.store(offset + box * pooled.strides[0] + 4 * plane * pooled.strides[1],
                       slice.channel + 4 * plane, slice.is_bad ? uniform_cell(NAN) : sums[plane]);
        }
      }
    }
  });
}

// Four rectangles, each from one corner of the map, tile a box's outside like a pinwheel. Table c
// is the map flipped to start at corner c, pooled over all cells before (y, x) in both directions.
// Nothing is subtracted, so nothing cancels, and what lies inside the box cannot leak out.
template <class Mode, bool kShared>
__global__ void __launch_bounds__(kMaxPoolingWarps* kWarp, 1)
    pool_backgrounds(Maps features, Boxes boxes, Slicing slicing, Maps pooled) {
  Cell* tables = tables_of<kShared>(slicing);
  const int height = features.height, width = features.width;
  const auto at = [&](int corner, int y, int x) -> Cell& {
    return tables[(corner * height + (corner & 2 ? height - 1 - y : y)) * width +
                  (corner & 1 ? width - 1 - x : x)];
  };
  const auto pooled_before = [&](int corner, int rows, int columns) {
    if (rows == 0 || columns == 0) return uniform_cell(Mode::kStart);
    return tables[(corner * height + rows - 1) * width + columns - 1];
  };
  const auto accumulate = [&](int start, int stride, int count) {
    Cell sum = uniform_cell(Mode::kStart);
    for (Cell* cell = tables + start; count-- > 0; cell += stride)
      *cell = sum = join<Mode>(sum, *cell);
  };

  for_each_slice(slicing, boxes, [&](const Slice& slice) {
    if (slice.begin == slice.end) return;
    if (!slice.is_bad) {
      for_each_cell(height, width, [&](int y, int x) {
        const Cell cell =
            features.load(features.offset(slice.image, slice.channel, y, x), slice.channel);
        for (int corner = 0; corner < 4; ++corner) at(corner, y, x) = cell;
      });
      __syncthreads();
      for_each_cell(4, height, [&](int corner, int y) {
        accumulate((corner * height + y) * width, 1, width);
      });
      __syncthreads();
      for_each_cell(4, width, [&](int corner, int x) {
        accumulate(corner * height * width + x, width, height);
      });
      __syncthreads();
    }
    for (int i = slice.begin + team_thread(); i < slice.end; i += team_threads()) {
      const int box = boxes.order[i];
      const auto [top, bottom] = boxes.ranges_of(box)[0];
      const auto [left, right] = boxes.ranges_of(box)[1];
      Cell sum = uniform_cell(NAN);
      if (!slice.is_bad) {
        sum = join<Mode>(
            join<Mode>(pooled_before(0, top, right), pooled_before(1, bottom, width - right)),
            join<Mode>(pooled_before(2, height - top, left),
                       pooled_before(3, height - bottom, width - left)));
        const int cells = height * width - (bottom - top) * (right - left);
        for (float& value : sum.at) value = Mode::finish(value, cells);
      }
      pooled.store(pooled.offset(box, slice.channel, 0, 0), slice.channel, sum);
    }
  });
}

// Calls `body.operator()<Mode, kShared>()`.
template <class Body>
void with_mode(bool average, const Slicing& slicing, Body&& body) {
  const auto with_memory = [&]<class Mode>() {
    if (slicing.scratch) return body.template operator()<Mode, false>();
    body.template operator()<Mode, true>();
  };
  if (average) return with_memory.template operator()<Average>();
  with_memory.template operator()<Maximum>();
}

// As many levels as bins are likely to use and shared memory holds, if it holds any.
int levels_for(const Gpu& gpu, const Maps& features, const Maps& pooled) {
  const int side = std::min(features.height / pooled.height, features.width / pooled.width);
  const size_t level_bytes = size_t{kPlanes} * sizeof(Cell) * std::max(features.cells(), 1);
  const int fitting = static_cast<int>(gpu.shared_bytes() / level_bytes);
  int levels = 1;
  while (1 << levels <= side && levels < (fitting > 0 ? fitting : 4)) ++levels;
  return levels;
}

}  // namespace

int64_t region_pool(Context& context, const Array& feature_array, const Array& table, double scale,
                    bool average, const Array& pooled_array) {
  const Gpu gpu(context);
  const Maps features(feature_array), pooled(pooled_array);
  const Boxes boxes = prepare_boxes(gpu, feature_array, table, scale, pooled.height, pooled.width);
  const int levels = average ? 1 : levels_for(gpu, features, pooled);
  Slicing slicing{};
  slicing.slice_channels = 4 * kPlanes;
  slicing.table_cells = int64_t{levels} * kPlanes * features.cells();
  const Launch launch = plan_slices(gpu, features, boxes, pooled.cells(), true, slicing);
  if (const int64_t bad = first_bad_box(gpu, boxes); bad >= 0) return bad;
  with_mode(average, slicing, [&]<class Mode, bool kShared>() {
    gpu.launch(pool_regions<Mode, kShared>, launch, features, boxes, slicing, levels, pooled);
  });
  return -1;
}

int64_t background_pool(Context& context, const Array& feature_array, const Array& table,
                        double scale, bool average, const Array& pooled_array) {
  const Gpu gpu(context);
  const Maps features(feature_array), pooled(pooled_array);
  const Boxes boxes = prepare_boxes(gpu, feature_array, table, scale, 1, 1);
  Slicing slicing{};
  slicing.slice_channels = 4;
  slicing.table_cells = int64_t{4} * features.cells();
  const Launch launch = plan_slices(gpu, features, boxes, 1, false, slicing);
  if (const int64_t bad = first_bad_box(gpu, boxes); bad >= 0) return bad;
  with_mode(average, slicing, [&]<class Mode, bool kShared>() {
    gpu.launch(pool_backgrounds<Mode, kShared>, launch, features, boxes, slicing, pooled);
  });
  return -1;
}

}  // namespace univfast::UNIVFAST_BACKEND
