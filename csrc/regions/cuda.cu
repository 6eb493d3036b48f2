// region_pool and background_pool, from tables that all of an image's boxes share.
#include "kernels.h"
#include "regions/cuda_levels.cuh"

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

// Writing is most of the work here, so this kernel alone is compiled for each element type.
template <class T, class Mode, bool kShared>
__global__ void __launch_bounds__(kMaxPoolingWarps* kWarp, 1)
    pool_regions(Maps features, Boxes boxes, Slicing slicing, int level_count, Maps pooled) {
  const Levels<Mode> levels{tables_of<kShared>(slicing), features, level_count};
  const int stride = static_cast<int>(pooled.strides[1]);
  for_each_slice(slicing, boxes, [&](const Slice& slice) {
    if (slice.begin == slice.end) return;
    if (slice.is_bad) return fill_with_nan(boxes, slice, pooled, Mode::kPlanes);
    levels.build(slice);
    const int channels = pooled.channels - slice.channel;
    for_each_bin(boxes, slice, pooled, [&](CellRange down, CellRange across, int64_t offset) {
      Cell sums[Mode::kPlanes];
      levels.pool(down, across, sums);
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
__global__ void __launch_bounds__(kMaxPoolingWarps* kWarp, 1)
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
  Slicing slicing{};
  slicing.slice_channels = 4 * Maximum::kPlanes;
  slicing.table_cells = int64_t{levels} * Maximum::kPlanes * features.cells();
  const Launch launch = plan_slices(gpu, features, boxes, pooled.cells(), true, slicing);
  if (const int64_t bad = first_bad_box(gpu, boxes); bad >= 0) return bad;
  with_flags(average, !slicing.scratch, [&]<bool kAverage, bool kShared>() {
    dispatch<false>(features.dtype, [&]<class T>() {
      gpu.launch(pool_regions<T, PoolingMode<kAverage>, kShared>, launch, features, boxes, slicing,
                 levels, pooled);
    });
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
  with_flags(average, !slicing.scratch, [&]<bool kAverage, bool kShared>() {
    gpu.launch(pool_backgrounds<PoolingMode<kAverage>, kShared>, launch, features, boxes, slicing,
               pooled);
  });
  return -1;
}

}  // namespace univfast::UNIVFAST_BACKEND
