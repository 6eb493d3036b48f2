// region_pool and background_pool, from tables that all of an image's boxes share.
#include "kernels.h"
#include "regions/cuda_range_max.cuh"

namespace univfast::UNIVFAST_BACKEND {
namespace {

__device__ void fill_with_nan(const Boxes& boxes, const Slice& slice, const Maps& pooled,
                              int planes) {
  for_each_bin(boxes, slice, pooled, [&](CellRange, CellRange, int64_t offset) {
    for (int channel = 0; channel < 4 * planes; channel += 4) {
      pooled.store(offset + channel * pooled.strides[1], slice.channel + channel,
                   uniform_quad(NAN));
    }
  });
}

// For maps too large for tables in shared memory.
template <class Mode, class T>
__device__ __forceinline__ void pool_from_map(const Maps& features, const Slice& slice,
                                              CellRange down, CellRange across,
                                              Cell (&sums)[Mode::kPlanes]) {
  const int channels = features.channels - slice.channel;
#pragma unroll
  for (Cell& sum : sums) sum = uniform_quad(Mode::kStart);
  for (int y = down.begin; y < down.end; ++y) {
    const T* cell = static_cast<const T*>(features.data) +
                    features.offset(slice.image, slice.channel, y, across.begin);
    for (int x = across.begin; x < across.end; ++x, cell += features.strides[3]) {
#pragma unroll
      for (int i = 0; i < Mode::kPlanes; ++i) {
        sums[i] = join<Mode>(sums[i],
                             features.load(cell + 4 * i * features.strides[1], channels - 4 * i));
      }
    }
  }
}

// Writing is most of the work here, so this kernel alone is compiled for each element type.
template <class T, class Mode, bool kTables>
__global__ void __launch_bounds__(pooling_warps(true) * kWarp, 1)
    pool_regions(Maps features, Boxes boxes, Slicing slicing, int level_count, Maps pooled) {
  const Levels<Mode> levels{dynamic_shared<Cell>(), features, level_count};
  const int stride = static_cast<int>(pooled.strides[1]);
  for_each_slice(slicing, boxes, [&](const Slice& slice) {
    if (slice.begin == slice.end) return;
    if (slice.is_bad) return fill_with_nan(boxes, slice, pooled, Mode::kPlanes);
    if constexpr (kTables) levels.build(slice);
    const int channels = pooled.channels - slice.channel;
    for_each_bin(boxes, slice, pooled, [&](CellRange down, CellRange across, int64_t offset) {
      Cell sums[Mode::kPlanes];
      kTables ? levels.pool(down, across, sums)
              : pool_from_map<Mode, T>(features, slice, down, across, sums);
#pragma unroll
      for (int i = 0; i < Mode::kPlanes; ++i)
        sums[i] = finish<Mode>(sums[i], down.size() * across.size());
      T* out = static_cast<T*>(pooled.data) + offset;
      if (stride == 1) {
#pragma unroll
        for (int i = 0; i < Mode::kPlanes; ++i) store_quad(out, 4 * i, channels, sums[i]);
      } else {
#pragma unroll
        for (int i = 0; i < 4 * Mode::kPlanes; ++i, out += stride) {
          if (i < channels) *out = narrow<T>(sums[i / 4][i % 4]);
        }
      }
    });
  });
}

// Four rectangles, each from one corner of the map, tile a box's outside like a pinwheel. Table c
// is the map flipped to start at corner c, pooled over all cells before (y, x) in both directions.
// Nothing is subtracted, so nothing cancels, and what lies inside the box cannot leak out.
template <class Mode, bool kShared>
__global__ void __launch_bounds__(pooling_warps(kShared) * kWarp, 1)
    pool_backgrounds(Maps features, Boxes boxes, Slicing slicing, Maps pooled) {
  Cell* tables = tables_of<kShared>(slicing);
  const int height = features.height, width = features.width;
  const auto at = [&](int corner, int y, int x) -> Cell& {
    return tables[(corner * height + (corner & 2 ? height - 1 - y : y)) * width +
                  (corner & 1 ? width - 1 - x : x)];
  };
  const auto pooled_before = [&](int corner, int rows, int columns) {
    if (rows == 0 || columns == 0) return uniform_quad(Mode::kStart);
    return tables[(corner * height + rows - 1) * width + columns - 1];
  };
  const auto accumulate = [&](int start, int stride, int count) {
    Cell sum = uniform_quad(Mode::kStart);
    for (Cell* cell = tables + start; count-- > 0; cell += stride)
      *cell = sum = join<Mode>(sum, *cell);
  };

  for_each_slice(slicing, boxes, [&](const Slice& slice) {
    if (slice.begin == slice.end) return;
    if (slice.is_bad) return fill_with_nan(boxes, slice, pooled, 1);
    for_each_cell(height, width, [&](int y, int x) {
      const Cell cell =
          features.load(features.offset(slice.image, slice.channel, y, x), slice.channel);
      for (int corner = 0; corner < 4; ++corner) at(corner, y, x) = cell;
    });
    __syncthreads();
    for_each_cell(4, height,
                  [&](int corner, int y) { accumulate((corner * height + y) * width, 1, width); });
    __syncthreads();
    for_each_cell(4, width, [&](int corner, int x) {
      accumulate(corner * height * width + x, width, height);
    });
    __syncthreads();
    for_each_bin(boxes, slice, pooled, [&](CellRange down, CellRange across, int64_t offset) {
      const Cell upper = join<Mode>(pooled_before(0, down.begin, across.end),
                                    pooled_before(1, down.end, width - across.end));
      const Cell lower = join<Mode>(pooled_before(2, height - down.begin, across.begin),
                                    pooled_before(3, height - down.end, width - across.begin));
      const int cells = features.cells() - down.size() * across.size();
      pooled.store(offset, slice.channel, finish<Mode>(join<Mode>(upper, lower), cells));
    });
  });
}

template <bool kAverage>
using PoolingMode = std::conditional_t<kAverage, Average, Maximum>;

}  // namespace

int64_t region_pool(Context& context, const Array& feature_array, const Array& table, double scale,
                    bool average, const Array& pooled_array) {
  const Gpu gpu(context);
  const Maps features(feature_array), pooled(pooled_array);
  const Boxes boxes = prepare_boxes(gpu, feature_array, table, scale, pooled.height, pooled.width);
  const int levels = average ? 1 : levels_for(gpu, features, pooled, 0);
  const int64_t table_cells = int64_t{levels} * kLevelCells * features.cells();
  const bool tables = fits_shared(gpu, table_cells);
  const SlicePlan plan(gpu, features, boxes, pooled.cells(), 4 * Pooling::kPlanes,
                       tables ? table_cells : 0, true);
  if (const int64_t bad = first_bad_box(gpu, boxes); bad >= 0) return bad;
  with_flags(average, tables, [&]<bool kAverage, bool kTables>() {
    dispatch<false>(features.dtype, [&]<class T>() {
      gpu.launch(pool_regions<T, PoolingMode<kAverage>, kTables>, plan.launch, features, boxes,
                 plan.slicing, levels, pooled);
    });
  });
  return -1;
}

int64_t background_pool(Context& context, const Array& feature_array, const Array& table,
                        double scale, bool average, const Array& pooled_array) {
  const Gpu gpu(context);
  const Maps features(feature_array), pooled(pooled_array);
  const Boxes boxes = prepare_boxes(gpu, feature_array, table, scale, 1, 1);
  const SlicePlan plan(gpu, features, boxes, 1, 4, int64_t{4} * features.cells(), false);
  if (const int64_t bad = first_bad_box(gpu, boxes); bad >= 0) return bad;
  with_flags(average, !plan.slicing.scratch, [&]<bool kAverage, bool kShared>() {
    gpu.launch(pool_backgrounds<PoolingMode<kAverage>, kShared>, plan.launch, features, boxes,
               plan.slicing, pooled);
  });
  return -1;
}

}  // namespace univfast::UNIVFAST_BACKEND
