// Gradients of region_pool and background_pool.
//
// A block owns its slice of the gradient and sums it in 64-bit fixed point. Integer sums do not
// depend on their order, so the result is the same in every run, and they do not cancel, so an
// average can spread over a rectangle by marking its four corners.
#include "kernels.h"
#include "regions/cuda_range_max.cuh"

namespace univfast::UNIVFAST_BACKEND {
namespace {

class FixedPointMap {
 public:
  // Each channel's unit is as fine as it can be for all its upstream gradients to add up safely.
  __device__ FixedPointMap(Cell* memory, const Maps& features, const Boxes& boxes,
                           const Slice& slice, const Maps& upstream)
      : sums_(reinterpret_cast<int64_t*>(memory)),
        height_(features.height),
        width_(features.width) {
    for (int i = team_thread(); i < 4 * features.cells(); i += team_threads()) sums_[i] = 0;
    uint32_t largest[4] = {};  // as bits, which put NaN highest
    for_each_bin(boxes, slice, upstream, [&](CellRange, CellRange, int64_t offset) {
      const Cell grad = upstream.load(offset, slice.channel);
#pragma unroll
      for (int i = 0; i < 4; ++i) largest[i] = max(largest[i], bit_cast<uint32_t>(fabsf(grad[i])));
    });
    const int count_bits = 64 - __clz(slice.end - slice.begin) - __clz(upstream.cells());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bits =
          across_warps(warp_max(largest[i]), [](uint32_t a, uint32_t b) { return max(a, b); });
      const int exponent = static_cast<int>(bits >> 23) - 126;
      scale_exponents_[i] = bits < 0x7f800000 ? 1023 + 60 - count_bits - exponent : 0;
    }
  }

  __device__ int64_t to_fixed(int channel, double value) const {
    return scale(channel) > 0 ? llrint(value * scale(channel)) : 0;
  }

  // A channel with a gradient that is not finite comes out all NaN, which loss scaling looks for.
  __device__ float to_float(int channel, int y, int x) const {
    return scale(channel) > 0 ? static_cast<float>(*at(channel, y * width_ + x) / scale(channel))
                              : NAN;
  }

  // In two halves with a carry: shared memory has no native 64-bit atomic sum.
  __device__ void add(int channel, int cell, int64_t amount) const {
    uint32_t* halves = reinterpret_cast<uint32_t*>(at(channel, cell));
    const uint32_t low = static_cast<uint32_t>(amount);
    const bool carry = atomicAdd(halves, low) > ~low;
    atomicAdd(halves + 1, static_cast<uint32_t>(amount >> 32) + carry);
  }

  // Takes effect in integrate().
  __device__ void mark_rectangle(int channel, CellRange down, CellRange across,
                                 int64_t amount) const {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int y = corner & 2 ? down.end : down.begin, x = corner & 1 ? across.end : across.begin;
      if (y < height_ && x < width_)
        add(channel, y * width_ + x, corner % 3 == 0 ? amount : -amount);
    }
  }

  __device__ void integrate() const {
    for_each_cell(4, height_, [&](int channel, int y) {
      int64_t* row = at(channel, y * width_);
      for (int x = 1; x < width_; ++x) row[x] += row[x - 1];
    });
    __syncthreads();
    for_each_cell(4, width_, [&](int channel, int x) {
      int64_t* column = at(channel, x);
      for (int y = 1; y < height_; ++y) column[y * width_] += column[(y - 1) * width_];
    });
    __syncthreads();
  }

 private:
  __device__ double scale(int channel) const {
    return bit_cast<double>(int64_t{afresh(scale_exponents_[channel])} << 52);
  }

  __device__ int64_t* at(int channel, int cell) const {
    return sums_ + channel * height_ * width_ + cell;
  }

  int64_t* sums_;
  int height_, width_;
  int scale_exponents_[4];  // as float64 stores them; 0 for a channel that is not finite
};

using ArgmaxQuad = Quad<Argmax::Value>;

// The best cell outside a box is the best of some whole row or column that misses the box.
struct LineMaxima {
  ArgmaxQuad* lines;  // the rows, then the columns
  int height, width;

  __device__ void build(const Levels<Argmax>& levels) const {
    for (int line = team_thread(); line < height + width; line += team_threads()) {
      const int x = line - height;
      ArgmaxQuad best[1];
      levels.pool(x < 0 ? CellRange{line, line + 1} : CellRange{0, height},
                  x < 0 ? CellRange{0, width} : CellRange{x, x + 1}, best);
      lines[line] = best[0];
    }
    __syncthreads();
  }

  __device__ ArgmaxQuad outside(CellRange down, CellRange across) const {
    ArgmaxQuad best{};
    for (int line = 0; line < height + width; ++line) {
      const auto [begin, end] = line < height ? down : across;
      const int position = line < height ? line : line - height;
      if (position < begin || position >= end) best = join<Argmax>(best, lines[line]);
    }
    return best;
  }
};

// The tables are the sums, then the levels, then the lines.
template <bool kAverage, bool kShared>
__global__ void __launch_bounds__(pooling_warps(kShared) * kWarp, 1)
    backpropagate_pool(Maps features, Boxes boxes, Slicing slicing, int level_count, bool outside,
                       Maps upstream, Maps gradient) {
  Cell* memory = tables_of<kShared>(slicing);
  const Levels<Argmax> levels{memory + kLevelCells * features.cells(), features, level_count};
  const LineMaxima lines{levels.level(level_count), features.height, features.width};
  for_each_slice(slicing, boxes, [&](const Slice& slice) {
    if (slice.is_bad) return;
    const FixedPointMap sums(memory, features, boxes, slice, upstream);
    if constexpr (!kAverage) {
      levels.build(slice);
      if (outside) lines.build(levels);
    }
    for_each_bin(boxes, slice, upstream, [&](CellRange down, CellRange across, int64_t offset) {
      const Cell grad = upstream.load(offset, slice.channel);
      if constexpr (kAverage) {
        const int inside = down.size() * across.size();
        const int cells = outside ? features.cells() - inside : inside;
        if (cells == 0) return;
        const double share = 1.0 / cells;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int64_t amount = sums.to_fixed(i, grad[i] * share);
          if (outside) sums.add(i, 0, amount);
          sums.mark_rectangle(i, down, across, outside ? -amount : amount);
        }
      } else {
        ArgmaxQuad best[1];
        outside ? void(best[0] = lines.outside(down, across)) : levels.pool(down, across, best);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (best[0][i] == Argmax::kStart) continue;
          sums.add(i, Argmax::cell_of(best[0][i]), sums.to_fixed(i, grad[i]));
        }
      }
    });
    __syncthreads();
    if constexpr (kAverage) sums.integrate();
    for_each_cell(features.height, features.width, [&](int y, int x) {
      Cell cell;
#pragma unroll
      for (int i = 0; i < 4; ++i) cell[i] = sums.to_float(i, y, x);
      gradient.store(gradient.offset(slice.image, slice.channel, y, x), slice.channel, cell);
    });
  });
}

void backpropagate(Context& context, const Array& feature_array, const Array& table, double scale,
                   bool average, bool outside, const Array& grad_pooled,
                   const Array& grad_features) {
  const Gpu gpu(context);
  const Maps features(feature_array), upstream(grad_pooled);
  const Boxes boxes =
      prepare_boxes(gpu, feature_array, table, scale, upstream.height, upstream.width);
  const int levels = average ? 0 : outside ? 1 : levels_for(gpu, features, upstream, 1);
  const int lines = outside && !average ? features.height + features.width : 0;
  const int64_t table_cells = kLevelCells * (int64_t{levels + 1} * features.cells() + lines);
  const SlicePlan plan(gpu, features, boxes, upstream.cells(), 4, table_cells, false);
  with_flags(average, !plan.slicing.scratch, [&]<bool kAverage, bool kShared>() {
    gpu.launch(backpropagate_pool<kAverage, kShared>, plan.launch, features, boxes, plan.slicing,
               levels, outside, upstream, Maps(grad_features));
  });
}

}  // namespace

void region_pool_backward(Context& context, const Array& features, const Array& boxes, double scale,
                          bool average, const Array& grad_pooled, const Array& grad_features) {
  backpropagate(context, features, boxes, scale, average, false, grad_pooled, grad_features);
}

void background_pool_backward(Context& context, const Array& features, const Array& boxes,
                              double scale, bool average, const Array& grad_pooled,
                              const Array& grad_features) {
  backpropagate(context, features, boxes, scale, average, true, grad_pooled, grad_features);
}

}  // namespace univfast::UNIVFAST_BACKEND
