// The work of one block: a few channels of one image, held as tables of whole maps.
//
// The tables lie in shared memory or, for maps too large for that, in the block's own part of a
// scratch array. All of the image's boxes then share them.
#pragma once

#include "regions/cuda_boxes.cuh"

namespace univfast::UNIVFAST_BACKEND {

// Four channels of one cell. A plane is a map of them.
using Cell = Quad<float>;

// Addressing scratch memory takes more registers.
UNIVFAST_INLINE constexpr int pooling_warps(bool shared) { return shared ? 24 : 16; }

// [images or boxes, channels, height, width], with any strides and element type. The type is a
// run-time matter because only the edges of a kernel meet it.
struct Maps {
  void* data;
  Dtype dtype;
  int channels, height, width;
  int64_t strides[4];

  Maps() = default;

  explicit Maps(const Array& array) : data(array.pointer), dtype(array.dtype) {
    const bool spatial = array.shape.size() == 4;
    channels = checked_size("the number of channels", array.shape[1]);
    checked_size("the size of a map",
                 spatial ? 16 * (array.shape[2] + 1) * (array.shape[3] + 1) : 0);
    height = spatial ? static_cast<int>(array.shape[2]) : 1;
    width = spatial ? static_cast<int>(array.shape[3]) : 1;
    for (size_t i = 0; i < 4; ++i) strides[i] = i < array.strides.size() ? array.strides[i] : 0;
  }

  UNIVFAST_INLINE int cells() const { return height * width; }

  __device__ int64_t offset(int64_t map, int channel, int y, int x) const {
    return map * strides[0] + channel * strides[1] + y * strides[2] + x * strides[3];
  }

  // Four channels from `start` on, of which `count` exist.
  template <class T>
  __device__ Cell load(const T* start, int count) const {
    if (strides[1] == 1) return load_quad(start, 0, count);
    Cell cell;
#pragma unroll
    for (int i = 0; i < 4; ++i) cell[i] = i < count ? widen(start[i * strides[1]]) : 0;
    return cell;
  }

  // Reads or writes the four channels from `channel` on, which start at `offset`.
  __device__ Cell load(int64_t offset, int channel) const {
    Cell cell;
    typed(offset, [&](const auto* start) { cell = load(start, channels - channel); });
    return cell;
  }

  __device__ void store(int64_t offset, int channel, const Cell& cell) const {
    typed(offset, [&]<class T>(T* start) {
      if (strides[1] == 1) return store_quad(start, 0, channels - channel, cell);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (channel + i < channels) start[i * strides[1]] = narrow<T>(cell[i]);
      }
    });
  }

 private:
  template <class Body>
  __device__ void typed(int64_t offset, Body body) const {
    if (dtype == Dtype::float32) return body(static_cast<float*>(data) + offset);
    if (dtype == Dtype::float16) return body(static_cast<Half*>(data) + offset);
    body(static_cast<BFloat16*>(data) + offset);
  }
};

// How the channels, the images and their boxes are dealt out to blocks.
struct Slicing {
  int slice_channels, slices;
  int parts;  // of each image's boxes
  int64_t tasks;
  int64_t table_cells;  // for one block
  Cell* scratch;        // null if the tables lie in shared memory
};

struct Slice {
  int image, channel;
  bool is_bad;     // the group of bad boxes, which has no map
  int begin, end;  // into Boxes::order
};

template <bool kShared>
__device__ __forceinline__ Cell* tables_of(const Slicing& slicing) {
  return kShared ? dynamic_shared<Cell>() : slicing.scratch + job() * slicing.table_cells;
}

template <class Visit>
__device__ __forceinline__ void for_each_slice(const Slicing& slicing, const Boxes& boxes,
                                               Visit visit) {
  for (int64_t task = job(); task < slicing.tasks; task += gridDim.x) {
    const int part = task / slicing.slices % slicing.parts;
    const int image = static_cast<int>(task / slicing.slices / slicing.parts);
    const int start = boxes.starts[image];
    const int64_t count = boxes.starts[image + 1] - start;
    visit(Slice{image, static_cast<int>(task % slicing.slices) * slicing.slice_channels,
                image == boxes.images, start + static_cast<int>(count * part / slicing.parts),
                start + static_cast<int>(count * (part + 1) / slicing.parts)});
    __syncthreads();  // the next slice overwrites the tables
  }
}

// Calls `visit(y, x)` on every cell of a map, spread over the block.
template <class Visit>
__device__ __forceinline__ void for_each_cell(int height, int width, Visit visit) {
  for (int cell = team_thread(); cell < height * width; cell += team_threads()) {
    visit(cell / width, cell % width);
  }
}

inline bool fits_shared(const Gpu& gpu, int64_t table_cells) {
  return table_cells * sizeof(Cell) <= gpu.shared_bytes();
}

// The slices for a kernel, and the launch that goes with them.
struct SlicePlan {
  Slicing slicing;
  Launch launch;

  // `bins` is how many threads one box can keep busy. With `split`, an image's boxes may go to
  // several blocks, each with tables of its own.
  SlicePlan(const Gpu& gpu, const Maps& features, const Boxes& boxes, int bins, int slice_channels,
            int64_t table_cells, bool split) {
    const bool shared = fits_shared(gpu, table_cells), tables = table_cells > 0;
    const int processors = gpu.multiprocessors(), images = std::max(boxes.images, 1);
    const int slices = ceil_div(features.channels, slice_channels);
    const int64_t work = int64_t{boxes.count} * bins / images;
    const int64_t threads = std::max<int64_t>(work, tables ? features.cells() / 2 : 0);
    const int64_t warps =
        std::clamp<int64_t>(ceil_div(threads, kWarp), 2, tables ? pooling_warps(shared) : 8);
    const int64_t wanted_parts =
        (tables ? processors : 16 * processors) / (int64_t{slices} * images);
    const int parts =
        split ? std::max<int64_t>(1, std::min(wanted_parts, work / (warps * kWarp))) : 1;
    const int64_t tasks = int64_t{slices} * parts * (boxes.images + gpu.capturing());
    const int64_t blocks = std::min<int64_t>(tasks, shared ? 1 << 30 : processors);
    slicing = {slice_channels, slices,
               parts,          tasks,
               table_cells,    shared ? nullptr : gpu.context.scratch<Cell>(blocks * table_cells)};
    launch = {blocks, dim3(kWarp, warps), shared ? table_cells * sizeof(Cell) : 0};
  }
};

// Calls `visit(down, across, offset)` on each bin of the slice's boxes, with its offset in
// `pooled`. A thread keeps to one bin and goes through the boxes, so that loop divides nothing.
template <class Visit>
__device__ __forceinline__ void for_each_bin(const Boxes& boxes, const Slice& slice,
                                             const Maps& pooled, Visit visit) {
  const int bins = pooled.cells(), together = max(team_threads() / bins, 1);
  for (int task = team_thread(); task < together * bins; task += team_threads()) {
    const int row = task % bins / pooled.width, column = task % pooled.width;
    const int64_t offset = pooled.offset(0, slice.channel, row, column);
    // A box's number is read two turns ahead and its ranges one, to hide the loads' latency.
    const auto box_at = [&](int i) { return boxes.order[min(i, slice.end - 1)]; };
    int i = slice.begin + task / bins;
    if (i >= slice.end) continue;
    int box = box_at(i), next = box_at(i + together);
    CellRange down = boxes.ranges_of(box)[row], across = boxes.ranges_of(box)[boxes.rows + column];
    for (; i < slice.end; i += together) {
      const CellRange* ranges = boxes.ranges_of(next);
      const CellRange next_down = ranges[row], next_across = ranges[boxes.rows + column];
      const int after_next = box_at(i + 2 * together);
      visit(down, across, offset + box * pooled.strides[0]);
      box = next, next = after_next, down = next_down, across = next_across;
    }
  }
}

// Calls `body.operator()<first, second>()`.
template <class Body>
void with_flags(bool first, bool second, Body&& body) {
  if (first)
    return second ? body.template operator()<true, true>()
                  : body.template operator()<true, false>();
  return second ? body.template operator()<false, true>()
                : body.template operator()<false, false>();
}

}  // namespace univfast::UNIVFAST_BACKEND
