// roi_align and its gradient. Both gather: a thread owns a few channels of one bin on the way
// forward, and of one cell on the way back. With no atomic sums, every run gives the same result.
#include "kernels.h"
#include "regions/cuda_slices.cuh"
#include "regions/sampling.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int kAlignWarps = 8;
constexpr int kBinQuads = 2, kCellQuads = 8;  // of channels, which share a thread's geometry
constexpr int kPatchRows = 2, kPatchColumns = kWarp / kPatchRows;

// As many levels as one launch takes, from `first` on.
struct Pyramid {
  static constexpr int kLevels = 6;
  Maps maps[kLevels];
  double scales[kLevels];
  int64_t first, levels;
};

// Adds `weight` times some channels from `start` on, of which `count` exist.
template <int kQuads, class T>
__device__ __forceinline__ void add_weighted(Cell (&sums)[kQuads], float weight, const Maps& maps,
                                             const T* start, int count) {
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const Cell cell = maps.load(start + 4 * i * maps.strides[1], count - 4 * i);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[i][j] += weight * cell[j];
  }
}

template <int kQuads>
__device__ __forceinline__ void store_quads(const Maps& maps, int64_t offset, int channel,
                                            const Cell (&sums)[kQuads]) {
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    maps.store(offset + 4 * i * maps.strides[1], channel + 4 * i, sums[i]);
  }
}

template <class T, class B>
__device__ __forceinline__ void sample_bin(const Maps& maps, const T* origin, int channels,
                                           const SampledAxis<B>& down, int row,
                                           const SampledAxis<B>& across, int column,
                                           Cell (&sums)[kBinQuads]) {
  const Span ys = down.samples_of(row), xs = across.samples_of(column);
  for (int i = ys.begin; i < ys.end; ++i) {
    const Sample<B> y = down.sample(row, i);
    const T *top = origin + y.low * maps.strides[2], *bottom = origin + y.high * maps.strides[2];
    for (int j = xs.begin; j < xs.end; ++j) {
      const Sample<B> x = across.sample(column, j);
      const int64_t left = x.low * maps.strides[3], right = x.high * maps.strides[3];
      add_weighted(sums, y.low_weight * x.low_weight, maps, top + left, channels);
      add_weighted(sums, y.low_weight * x.high_weight, maps, top + right, channels);
      add_weighted(sums, y.high_weight * x.low_weight, maps, bottom + left, channels);
      add_weighted(sums, y.high_weight * x.high_weight, maps, bottom + right, channels);
    }
  }
}

// Each box has `parts` blocks. Neighbouring threads write neighbouring elements, in either layout.
template <class T, class B>
__global__ void __launch_bounds__(kAlignWarps* kWarp, 1)
    align_boxes(const B* __restrict__ table, const int64_t* __restrict__ levels, Boxes boxes,
                Pyramid pyramid, Sampling sampling, int parts, Maps pooled) {
  const int box = blockIdx.x / parts, task = blockIdx.x % parts * team_threads() + team_thread();
  const int bins = pooled.cells(), slices = ceil_div(pooled.channels, 4 * kBinQuads);
  if (task >= bins * slices) return;
  const bool by_channel = pooled.strides[1] == 1;
  const int bin = by_channel ? task / slices : task % bins;
  const int channel = 4 * kBinQuads * (by_channel ? task % slices : task / bins);
  const int row = bin / pooled.width, column = bin % pooled.width, image = boxes.groups[box];
  const int64_t level = level_of_box(levels, box);

  Cell sums[kBinQuads];
#pragma unroll
  for (Cell& sum : sums) sum = uniform_quad(image == boxes.images ? NAN : 0.f);
  if (image < boxes.images && level >= 0 && level < pyramid.levels) {
    if (level < pyramid.first || level >= pyramid.first + Pyramid::kLevels) return;
    Maps maps = pyramid.maps[0];
    sampling.scale = pyramid.scales[0];
#pragma unroll
    for (int i = 1; i < Pyramid::kLevels; ++i) {  // an index would copy them all to local memory
      if (level - pyramid.first == i) maps = pyramid.maps[i], sampling.scale = pyramid.scales[i];
    }
    const B* corners = table + int64_t{5} * box;
    const SampledAxis<B> down(corners[2], corners[4], pooled.height, maps.height, sampling);
    const SampledAxis<B> across(corners[1], corners[3], pooled.width, maps.width, sampling);
    const T* origin = static_cast<const T*>(maps.data) + maps.offset(image, channel, 0, 0);
    sample_bin(maps, origin, maps.channels - channel, down, row, across, column, sums);
  }
  store_quads(pooled, pooled.offset(box, channel, row, column), channel, sums);
}

// For each box, first down and then across: its axis, the cells that each bin reads, and those that
// any does. A box of another level reads none.
template <class B>
struct Footprints {
  SampledAxis<B>* axes;  // [count, 2]
  CellRange* extents;    // [count, 2]
  CellRange* ranges;     // [count, rows + columns]
  int rows, columns;

  __device__ CellRange* ranges_of(int64_t box, bool across) const {
    return ranges + box * (rows + columns) + (across ? rows : 0);
  }

  // What a cell's value counts for in a bin, along one axis.
  __device__ static float weight(const SampledAxis<B>& axis, int bin, int cell) {
    B sum = 0;
    const Span samples = axis.samples_of(bin);
    for (int i = samples.begin; i < samples.end; ++i) {
      const Sample<B> sample = axis.sample(bin, i);
      sum += (sample.low == cell ? sample.low_weight : 0) +
             (sample.high == cell ? sample.high_weight : 0);
    }
    return sum;
  }
};

__device__ __forceinline__ bool overlaps(CellRange range, int first, int count = 1) {
  return range.begin < first + count && first < range.end;
}

template <class B>
__global__ void trace_footprints(const B* __restrict__ table, const int64_t* __restrict__ levels,
                                 int64_t level, Boxes boxes, Sampling sampling, int height,
                                 int width, Footprints<B> footprints) {
  const int64_t task = job() * kWarp + lane(), box = task / 2;
  if (box >= boxes.count) return;
  const bool across = task % 2;
  CellRange extent{INT_MAX, 0};
  if (boxes.groups[box] < boxes.images && level_of_box(levels, box) == level) {
    const B* corners = table + 5 * box + (across ? 1 : 2);
    const int bins = across ? footprints.columns : footprints.rows;
    const SampledAxis<B> axis(corners[0], corners[2], bins, across ? width : height, sampling);
    for (int bin = 0; bin < bins; ++bin) {
      CellRange range{INT_MAX, 0};
      if (const Span samples = axis.samples_of(bin); samples.begin < samples.end) {
        range = {axis.sample(bin, samples.begin).low, axis.sample(bin, samples.end - 1).high + 1};
      }
      footprints.ranges_of(box, across)[bin] = range;
      extent = {min(extent.begin, range.begin), max(extent.end, range.end)};
    }
    footprints.axes[task] = axis;
  }
  footprints.extents[task] = extent;
}

template <class T, class B>
__device__ __forceinline__ void gather_box(const Footprints<B>& footprints, int64_t box, int y,
                                           int x, const Maps& upstream, int channel,
                                           Cell (&sums)[kCellQuads]) {
  const SampledAxis<B> down = footprints.axes[2 * box], across = footprints.axes[2 * box + 1];
  const CellRange *rows = footprints.ranges_of(box, false), *columns = rows + footprints.rows;
  // Each lane finds its own bins first, so that lanes with different bins then work in step.
  const auto bins_at = [](const CellRange* ranges, int count, int cell) {
    CellRange bins{count, 0};
    for (int bin = 0; bin < count; ++bin) {
      if (overlaps(ranges[bin], cell)) bins = {min(bins.begin, bin), bin + 1};
    }
    return bins;
  };
  const CellRange own_rows = bins_at(rows, footprints.rows, y);
  const CellRange own_columns = bins_at(columns, footprints.columns, x);
  for (int column = own_columns.begin; column < own_columns.end; ++column) {
    const float share = footprints.weight(across, column, x);
    for (int row = own_rows.begin; row < own_rows.end; ++row) {
      const float weight = share * footprints.weight(down, row, y);
      if (weight == 0) continue;
      const T* grads = static_cast<const T*>(upstream.data);
      add_weighted(sums, weight, upstream, grads + upstream.offset(box, channel, row, column),
                   upstream.channels - channel);
    }
  }
}

// A warp owns a patch of cells. It tests 32 of the image's boxes at a time against the patch, and
// takes those that touch it in their order.
template <class T, class B>
__global__ void gather_gradients(Boxes boxes, Footprints<B> footprints, Maps upstream,
                                 Maps gradient) {
  const int across = ceil_div(gradient.width, kPatchColumns);
  const int patches = across * ceil_div(gradient.height, kPatchRows);
  const int slices = ceil_div(gradient.channels, 4 * kCellQuads);
  if (job() / patches / slices >= boxes.images) return;
  const int patch = job() % patches, image = job() / patches / slices;
  const int channel = job() / patches % slices * 4 * kCellQuads;
  const int top = patch / across * kPatchRows, left = patch % across * kPatchColumns;
  const int y = top + lane() / kPatchColumns, x = left + lane() % kPatchColumns;

  Cell sums[kCellQuads] = {};
  for (int first = boxes.starts[image], end = boxes.starts[image + 1]; first < end;
       first += kWarp) {
    const int own = boxes.order[min(first + lane(), end - 1)];
    const CellRange* extents = footprints.extents + int64_t{2} * own;
    const bool touches = first + lane() < end && overlaps(extents[0], top, kPatchRows) &&
                         overlaps(extents[1], left, kPatchColumns);
    for (uint32_t todo = __ballot_sync(kAllLanes, touches); todo; todo &= todo - 1) {
      const int box = __shfl_sync(kAllLanes, own, __ffs(todo) - 1);
      gather_box<T>(footprints, box, y, x, upstream, channel, sums);
    }
  }
  if (y < gradient.height && x < gradient.width) {
    store_quads(gradient, gradient.offset(image, channel, y, x), channel, sums);
  }
}

// Calls `body.operator()<T, B>()` with the types of the maps and of the boxes.
template <class Body>
void with_types(Dtype maps, Dtype boxes, Body&& body) {
  dispatch<false>(maps, [&]<class T>() {
    boxes == Dtype::float64 ? body.template operator()<T, double>()
                            : body.template operator()<T, float>();
  });
}

}  // namespace

int64_t roi_align(Context& context, const Array& table, const Array& levels,
                  const std::vector<Array>& maps, const std::vector<double>& scales,
                  int64_t sampling_ratio, bool aligned, const Array& pooled_array) {
  const Gpu gpu(context);
  const Maps pooled(pooled_array);
  const Boxes boxes = prepare_boxes(gpu, maps[0], table, scales[0], 1, 1);
  const int tasks =
      checked_size("the size of one box's result",
                   int64_t{pooled.cells()} * ceil_div(pooled.channels, 4 * kBinQuads));
  const int parts = ceil_div(tasks, kAlignWarps * kWarp), warps = ceil_div(tasks, parts * kWarp);
  if (const int64_t bad = first_bad_box(gpu, boxes); bad >= 0) return bad;
  Pyramid pyramid{};
  pyramid.levels = maps.size();
  for (; pyramid.first < pyramid.levels; pyramid.first += Pyramid::kLevels) {
    for (int i = 0; i < Pyramid::kLevels && pyramid.first + i < pyramid.levels; ++i) {
      pyramid.maps[i] = Maps(maps[pyramid.first + i]);
      pyramid.scales[i] = scales[pyramid.first + i];
    }
    with_types(pooled.dtype, table.dtype, [&]<class T, class B>() {
      gpu.launch(align_boxes<T, B>, {int64_t{boxes.count} * parts, dim3(kWarp, warps)},
                 table.data<B>(), levels.data<int64_t>(), boxes, pyramid,
                 Sampling{0, sampling_ratio, aligned}, parts, pooled);
    });
  }
  return -1;
}

void roi_align_backward(Context& context, const Array& table, const Array& levels, int64_t level,
                        double scale, int64_t sampling_ratio, bool aligned,
                        const Array& grad_pooled, const Array& grad_features) {
  const Gpu gpu(context);
  const Maps upstream(grad_pooled), gradient(grad_features);
  const Boxes boxes = prepare_boxes(gpu, grad_features, table, scale, 1, 1);
  const int64_t axes = int64_t{2} * boxes.count;
  const int64_t patches = int64_t{ceil_div(gradient.height, kPatchRows)} *
                          ceil_div(gradient.width, kPatchColumns) * boxes.images;
  with_types(gradient.dtype, table.dtype, [&]<class T, class B>() {
    const Footprints<B> footprints{
        context.scratch<SampledAxis<B>>(axes), context.scratch<CellRange>(axes),
        context.scratch<CellRange>(int64_t{boxes.count} * (upstream.height + upstream.width)),
        upstream.height, upstream.width};
    gpu.launch(trace_footprints<B>, warp_per_job(ceil_div(axes, kWarp)), table.data<B>(),
               levels.data<int64_t>(), level, boxes, Sampling{scale, sampling_ratio, aligned},
               gradient.height, gradient.width, footprints);
    gpu.launch(gather_gradients<T, B>,
               warp_per_job(patches * ceil_div(gradient.channels, 4 * kCellQuads)), boxes,
               footprints, upstream, gradient);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
