// Range-maximum tables over a slice of a map.
//
// Level l holds, at each cell, the maximum over the square of side 2^l that starts there. A few
// overlapping squares then cover any bin. Level 0 is the map, and all that averages can use.
#pragma once

#include "regions/cuda_slices.cuh"
#include "topk/ranking.h"

namespace univfast::UNIVFAST_BACKEND {

// In every mode, a level takes this much for each cell of the map.
constexpr int kLevelCells = 2;

struct Pooling {
  using Value = float;
  static constexpr int kPlanes = 2;  // eight channels fill a sector of a channels-last output
  __device__ static float of(float value, int) { return value; }
};

struct Maximum : Pooling {
  static constexpr float kStart = kLowest<float>;
  __device__ static float join(float sum, float value) { return fmaxf(sum, value); }
};

struct Average : Pooling {
  static constexpr float kStart = 0;
  __device__ static float join(float sum, float value) { return sum + value; }
};

// The maximum with its cell, the first of any that tie; kStart if no cell counts.
struct Argmax {
  using Value = unsigned long long;
  static constexpr int kPlanes = 1;
  static constexpr Value kStart = 0;
  __device__ static Value of(float value, int cell) {
    return value > kLowest<float> ? Value{rank_key(value)} << 32 | static_cast<uint32_t>(~cell) : 0;
  }
  __device__ static Value join(Value best, Value other) { return max(best, other); }
  __device__ static int cell_of(Value best) { return ~static_cast<int>(best); }
};

template <class Mode, class T>
__device__ __forceinline__ Quad<T> join(Quad<T> sum, const Quad<T> value) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] = Mode::join(sum[i], value[i]);
  return sum;
}

template <class Mode>
__device__ __forceinline__ Cell finish(Cell sum, int cells) {
  if (cells == 0) return {};
  if constexpr (std::is_same_v<Mode, Average>) {
    for (float& value : sum.at) value = __fdividef(value, cells);
  }
  return sum;
}

template <class Mode>
struct Levels {
  using Entry = Quad<typename Mode::Value>;
  static constexpr int kPlanes = Mode::kPlanes;
  static_assert(kPlanes * sizeof(Entry) == kLevelCells * sizeof(Cell));

  Cell* memory;
  const Maps& features;
  int count;

  __device__ Entry* level(int index) const {
    return reinterpret_cast<Entry*>(memory) + index * kPlanes * features.cells();
  }

  __device__ void build(const Slice& slice) const {
    const int cells = features.cells(), width = features.width;
    for_each_cell(features.height, width, [&](int y, int x) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const int channel = slice.channel + 4 * plane, at = y * width + x;
        const Cell cell = features.load(features.offset(slice.image, channel, y, x), channel);
        level(0)[plane * cells + at] = {Mode::of(cell[0], at), Mode::of(cell[1], at),
                                        Mode::of(cell[2], at), Mode::of(cell[3], at)};
      }
    });
    __syncthreads();
    for (int below = 0, half = 1; below + 1 < count; ++below, half *= 2) {
      for_each_cell(features.height - 2 * half + 1, width - 2 * half + 1, [&](int y, int x) {
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
          Entry* top = level(below) + plane * cells + y * width + x;
          const Entry* bottom = top + half * width;
          top[kPlanes * cells] =
              join<Mode>(join<Mode>(top[0], top[half]), join<Mode>(bottom[0], bottom[half]));
        }
      });
      __syncthreads();
    }
  }

  __device__ void pool(CellRange down, CellRange across, Entry (&sums)[kPlanes]) const {
#pragma unroll
    for (Entry& sum : sums) sum = uniform_quad(Mode::kStart);
    const int narrowest = min(down.size(), across.size());
    if (narrowest == 0) return;
    const int index = min(31 - __clz(narrowest), count - 1), side = 1 << index;
    // One flat loop, in bytes: bins of different shapes wait less for each other than in two.
    constexpr int kSize = sizeof(Entry);
    const uint32_t pitch = features.width * kSize, plane_bytes = features.cells() * kSize;
    const uint32_t x_step = side * kSize, y_step = side * pitch, first_x = across.begin * kSize;
    const uint32_t last_x = across.end * kSize - x_step, last_y = down.end * pitch - y_step;
    const char* table = reinterpret_cast<const char*>(level(index));
    for (uint32_t y = down.begin * pitch, x = first_x;;) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const char* entry = table + plane * plane_bytes + y + x;
        sums[plane] = join<Mode>(sums[plane], *reinterpret_cast<const Entry*>(entry));
      }
      const bool row_done = x == last_x;
      if (row_done && y == last_y) break;
      y = min(y + (row_done ? y_step : 0), last_y);
      x = row_done ? first_x : min(x + x_step, last_x);
    }
  }
};

// As many levels as the bins are likely to use and shared memory holds, beside `reserved` tables of
// the same size; at least one.
inline int levels_for(const Gpu& gpu, const Maps& features, const Maps& pooled, int reserved) {
  const int side = std::min(features.height / pooled.height, features.width / pooled.width);
  const size_t level_bytes = kLevelCells * sizeof(Cell) * std::max(features.cells(), 1);
  const int fitting = static_cast<int>(gpu.shared_bytes() / level_bytes) - reserved;
  int levels = 1;
  while (1 << levels <= side && levels < fitting) ++levels;
  return levels;
}

}  // namespace univfast::UNIVFAST_BACKEND
