// Checks the boxes, works out their bins' cells, and groups them by image.
#pragma once

#include "common/cuda_launch.cuh"
#include "common/cuda_warp.cuh"
#include "regions/geometry.h"

namespace univfast::UNIVFAST_BACKEND {

struct alignas(8) CellRange {
  int begin, end;

  __device__ int size() const { return end - begin; }
};

// Bad boxes form a group of their own, after those of the images.
struct Boxes {
  int count, images, rows, columns;
  CellRange* ranges;  // [count, rows + columns]
  int* groups;        // [count]
  int* order;         // [count], the boxes by group, each group in its original order
  int* starts;        // [images + 2] into `order`
  int* first_bad;     // -1 if there is none

  __device__ const CellRange* ranges_of(int box) const {
    return ranges + int64_t{box} * (rows + columns);
  }
};

template <class B>
__global__ void locate_bins(const B* __restrict__ table, double scale, int height, int width,
                            Boxes boxes) {
  const int64_t task = job() * kWarp + lane(), box = task / (boxes.rows + boxes.columns);
  const int bin = task % (boxes.rows + boxes.columns);
  if (box >= boxes.count) return;
  const B* row = table + 5 * box;
  const int image = static_cast<int>(image_of_box(row, boxes.images));
  if (bin == 0) boxes.groups[box] = image < 0 ? boxes.images : image;
  Span span{};
  if (image >= 0) {
    span = bin < boxes.rows
               ? BoxAxis<B>(row[2], row[4], scale, boxes.rows).bin(bin, height)
               : BoxAxis<B>(row[1], row[3], scale, boxes.columns).bin(bin - boxes.rows, width);
  }
  boxes.ranges[task] = {static_cast<int>(span.begin), static_cast<int>(span.end)};
}

// One block for each group. Each warp counts, then places, a stretch of the boxes.
static __global__ void __launch_bounds__(kWarp* kWarp) group_boxes(Boxes boxes) {
  const int group = static_cast<int>(job()), stretch = ceil_div(boxes.count, team_warps());
  const int begin = team_warp() * stretch, end = min(begin + stretch, boxes.count);
  int earlier = 0, own = 0;
  for (int box = begin + lane(); box < end; box += kWarp) {
    earlier += boxes.groups[box] < group;
    own += boxes.groups[box] == group;
  }
  __shared__ int counts[kWarp];
  own = lane_sum(own);
  if (lane() == 0) counts[team_warp()] = own;
  const int start = team_sum(earlier);  // its barriers also publish the counts
  int next = start + lane_sum(lane() < team_warp() ? counts[lane()] : 0);

  if (team_thread() == 0) {
    boxes.starts[group] = start;
    if (group == boxes.images) boxes.starts[group + 1] = boxes.count;
    if (group == boxes.images && start == boxes.count) *boxes.first_bad = -1;
  }
  for (int box = begin + lane(); own > 0 && box - lane() < end; box += kWarp) {
    const bool member = box < end && boxes.groups[box] == group;
    const int slot = claim_slot(member, next);
    if (member) boxes.order[slot] = box;
    if (member && slot == start && group == boxes.images) *boxes.first_bad = box;
  }
}

inline Boxes prepare_boxes(const Gpu& gpu, const Array& features, const Array& table, double scale,
                           int64_t rows, int64_t columns) {
  Boxes boxes;
  boxes.count = checked_size("the number of boxes", table.rows());
  boxes.images = checked_size("the number of images", features.shape[0]);
  checked_size("the number of bins", rows * columns + 1);
  boxes.rows = static_cast<int>(rows), boxes.columns = static_cast<int>(columns);
  const int64_t ranges = boxes.count * (rows + columns);
  int* memory = gpu.context.scratch<int>(2 * (ranges + boxes.count) + boxes.images + 3);
  boxes.ranges = reinterpret_cast<CellRange*>(memory);
  boxes.groups = memory + 2 * ranges;
  boxes.order = boxes.groups + boxes.count;
  boxes.starts = boxes.order + boxes.count;
  boxes.first_bad = boxes.starts + boxes.images + 2;

  const int height = checked_size("the maps' height", features.shape[2]);
  const int width = checked_size("the maps' width", features.shape[3]);
  const Launch launch = warp_per_job(ceil_div(ranges, kWarp));
  if (table.dtype == Dtype::float64) {
    gpu.launch(locate_bins<double>, launch, table.data<double>(), scale, height, width, boxes);
  } else {
    gpu.launch(locate_bins<float>, launch, table.data<float>(), scale, height, width, boxes);
  }
  const int warps = std::clamp(boxes.count / 128, 1, kWarp);
  gpu.launch(group_boxes, {boxes.images + 1, dim3(kWarp, warps)}, boxes);
  return boxes;
}

// A captured graph cannot wait, so there bad boxes go on, and come out NaN.
inline int64_t first_bad_box(const Gpu& gpu, const Boxes& boxes) {
  return gpu.capturing() ? -1 : gpu.read(boxes.first_bad);
}

}  // namespace univfast::UNIVFAST_BACKEND
