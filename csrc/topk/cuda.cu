// topk and content_sparsity. Floats take one pass over the scores.
#include "kernels.h"
#include "topk/cuda_rows.cuh"
#include "topk/cuda_warp_select.cuh"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// Ranking keeps neither the sign of a zero nor the bits of a NaN, so those are read again.
template <class T>
__device__ T original_score(Candidate candidate, const T* row) {
  return fabsf(candidate.score) > 0 ? narrow<T>(candidate.score) : row[candidate.index];
}

// Each row is cut into `parts` of `part_columns`, the last one longer, and each gives its k best.
template <class T>
struct Selection {
  const T* scores;
  const int64_t* origins;  // optional: the index to report for each score
  int64_t rows;
  int columns, parts, part_columns, k;
  int64_t stride, result_stride;
  bool largest;
  T* values;
  int64_t* indices;
};

// A plain selection is of the largest, without strides, and needs fewer registers.
template <class T, int kMaxima, bool kPlain>
__global__ void __launch_bounds__(kMaxSelectingWarps* kWarp, !kPlain         ? 2
                                                             : kMaxima == 16 ? 3
                                                                             : 4)
    select_rows(Selection<T> task) {
  if (job() >= task.rows * task.parts) return;
  const int64_t stride = kPlain ? 1 : task.stride, result_stride = kPlain ? 1 : task.result_stride;
  const int64_t row = task.parts == 1 ? job() : static_cast<int>(job()) / task.parts;
  const int part = static_cast<int>(job() - row * task.parts), first = part * task.part_columns;
  const int columns = part + 1 < task.parts ? task.part_columns : task.columns - first;
  const T* scores = task.scores + row_start(row, task.columns, stride) + first * stride;
  WarpSelect<kMaxima> selector(task.k);
  const auto offer = [&](Tile& tile) {
    if (!kPlain && !task.largest) tile.reverse(columns);
    selector.offer(tile);
  };
  for_each_tile(scores, columns, offer, stride);
  const Candidate* best = selector.finish(task.k);
  for (int i = team_thread(); i < task.k; i += team_threads()) {
    const int64_t index = best[i].index + task.part_columns * int64_t{part};
    const int64_t target = row_start(job(), task.k, result_stride) + i * result_stride;
    task.values[target] = kPlain ? original_score(best[i], scores) : scores[best[i].index * stride];
    task.indices[target] = task.origins ? task.origins[job() * task.columns + index] : index;
  }
}

// A few very long rows would leave most of the device idle, so their parts go first. The winners
// stay in the order of their parts, which keeps the rule for ties.
template <class T>
void select(const Gpu& gpu, Selection<T> task) {
  const auto launch = [&](const Selection<T>& step) {
    const bool plain = step.largest && step.stride == 1 && step.result_stride == 1;
    with_maxima_for(step.k, [&]<int kMaxima>() {
      gpu.launch(plain ? select_rows<T, kMaxima, true> : select_rows<T, kMaxima, false>,
                 selection_launch(gpu, step.rows * step.parts, step.part_columns, step.k), step);
    });
  };
  constexpr int kLeastPart = 32 * Tile::kSize;
  const int64_t parts =
      std::min<int64_t>(task.columns / kLeastPart, 2 * gpu.multiprocessors() / task.rows);
  if (parts >= 3) {
    Selection<T> first = task;
    first.parts = static_cast<int>(parts);
    first.part_columns = task.columns / first.parts / Tile::kSize * Tile::kSize;
    task.columns = task.part_columns = first.parts * task.k;
    task.stride = first.result_stride = 1;
    task.scores = first.values = gpu.context.scratch<T>(task.rows * task.columns);
    task.origins = first.indices = gpu.context.scratch<int64_t>(task.rows * task.columns);
    launch(first);
  }
  launch(task);
}

// Tiles are summed in float32 and the rest in float64, so K does not depend on the team's size.
struct EntropySums {
  double s = 0, s_log2_s = 0;

  __device__ void add(const Tile& tile) {
    float tile_s = 0, tile_s_log2_s = 0;
#pragma unroll
    for (int i = 0; i < 4 * Tile::kQuads; ++i) {
      const float score = tile.quads[i / 4][i % 4];
      const float positive = score < 0 ? 0 : score;  // keeps NaN
      tile_s += positive;
      tile_s_log2_s += positive * fast_log2(positive + 1e-37f);
    }
    s += tile_s;
    s_log2_s += tile_s_log2_s;
  }
};

template <class T, int kMaxima>
__global__ void __launch_bounds__(kMaxSelectingWarps* kWarp, kMaxima == 16 ? 3 : 4)
    sparsify_rows(const T* __restrict__ scores, int64_t rows, int columns, SparsityRule rule,
                  T* __restrict__ dense, int64_t* __restrict__ counts,
                  int64_t* __restrict__ indices) {
  if (job() >= rows) return;
  const T* row = scores + job() * columns;
  T* kept = dense ? dense + job() * columns : nullptr;
  const int k_max = static_cast<int>(rule.k_max);
  WarpSelect<kMaxima> selector(k_max);
  EntropySums sums;
  for_each_tile(row, columns, [&](const Tile& tile) {
    if (kept) {
#pragma unroll
      for (int q = 0; q < Tile::kQuads; ++q) store_quad(kept, tile.column(q), columns, {});
    }
    sums.add(tile);
    selector.offer(tile);
  });

  const float largest = selector.largest();
  const float sum = team_sum(sums.s), sum_s_log2_s = team_sum(sums.s_log2_s);
  const bool valid = sum == sum && largest < INFINITY;
  const int count = valid ? static_cast<int>(rule.count(largest, sum, sum_s_log2_s)) : 0;
  const Candidate* best = selector.finish(count);  // its barrier also puts the zeros first

  if (kept && valid) {
    for (int i = team_thread(); i < count; i += team_threads()) {
      kept[best[i].index] = original_score(best[i], row);
    }
  } else if (kept) {
    for (int i = team_thread(); i < columns; i += team_threads()) kept[i] = narrow<T>(NAN);
  }
  if (!counts) return;
  if (team_thread() == 0) counts[job()] = valid ? count : -1;
  for (int i = team_thread(); i < k_max; i += team_threads()) {
    indices[job() * k_max + i] = i < count ? best[i].index : 0;
  }
}

template <class T>
__global__ void scatter_into_rows(const T* __restrict__ values, const int64_t* __restrict__ indices,
                                  const int64_t* __restrict__ counts, int64_t rows, int columns,
                                  int k, T* __restrict__ dense) {
  if (job() >= rows) return;
  T* row = dense + job() * columns;
  for (int first = 4 * team_thread(); first < columns; first += 4 * team_threads()) {
    store_quad(row, first, columns, {});
  }
  sync_team();
  for (int i = team_thread(); i < k && (!counts || i < counts[job()]); i += team_threads()) {
    const int64_t index = indices[job() * k + i];
    if (index >= 0 && index < columns) row[index] = values[job() * k + i];
  }
}

}  // namespace

// The result is sorted even where that is not asked for.
void topk(Context& context, const Array& scores, int axis, bool largest, bool, const Array& values,
          const Array& indices) {
  const Gpu gpu(context);
  const int columns = checked_size("the length of a row", scores.shape[axis]);
  const int k = static_cast<int>(values.shape[axis]);
  const int64_t stride = size_of_axes(scores, axis + 1, scores.shape.size());
  const int64_t rows = size_of_axes(scores, 0, axis) * stride;
  const bool by_passes = stride >= 8 && int64_t{columns} * k <= 1024;
  const Launch thread_per_row = warp_per_job(ceil_div(rows, kWarp));
  const auto keyed = [&]<class T>(const T* input, uint64_t flipped_bits) {
    return KeyedRows<T>{input, rows,         stride,           columns,
                        k,     flipped_bits, values.data<T>(), indices.data<int64_t>()};
  };
  if (is_integer(scores.dtype)) {
    return dispatch_integers(scores.dtype, largest, [&]<class T>(T bits) {
      const auto task = keyed(scores.data<T>(), static_cast<uint64_t>(bits) ^ uint64_t{1} << 63);
      if (by_passes) return gpu.launch(select_by_passes<T>, thread_per_row, task);
      gpu.launch(select_by_radix<T>,
                 team_per_job(rows, std::clamp(columns / 512, 2, kMaxRadixWarps)), task);
    });
  }
  dispatch<false>(scores.dtype, [&]<class T>() {
    if (by_passes) {
      const auto task = keyed(scores.data<T>(), largest ? 0 : ~uint64_t{0});
      return gpu.launch(select_by_passes<T>, thread_per_row, task);
    }
    const Selection<T> task{.scores = scores.data<T>(),
                            .origins = nullptr,
                            .rows = rows,
                            .columns = columns,
                            .parts = 1,
                            .part_columns = columns,
                            .k = k,
                            .stride = stride,
                            .result_stride = stride,
                            .largest = largest,
                            .values = values.data<T>(),
                            .indices = indices.data<int64_t>()};
    select(gpu, task);
  });
}

void content_sparsity(Context& context, const Array& scores, double alpha, int64_t k_min,
                      int64_t k_max, const Array& dense, const Array& counts,
                      const Array& indices) {
  const Gpu gpu(context);
  const int columns = checked_size("the length of a row", scores.columns());
  const int k = static_cast<int>(k_max);
  dispatch<false>(scores.dtype, [&]<class T>() {
    with_maxima_for(k, [&]<int kMaxima>() {
      gpu.launch(sparsify_rows<T, kMaxima>, selection_launch(gpu, scores.rows(), columns, k),
                 scores.data<T>(), scores.rows(), columns, SparsityRule{alpha, k_min, k_max},
                 dense.data<T>(), counts.data<int64_t>(), indices.data<int64_t>());
    });
  });
}

void scatter_rows(Context& context, const Array& values, const Array& indices, const Array& counts,
                  const Array& dense) {
  const Gpu gpu(context);
  const int columns = checked_size("the length of a row", dense.columns());
  const int k = checked_size("k", values.columns());
  const Launch launch = team_per_job(dense.rows(), std::clamp(columns / 1024, 1, 8));
  dispatch<false>(dense.dtype, [&]<class T>() {
    gpu.launch(scatter_into_rows<T>, launch, values.data<T>(), indices.data<int64_t>(),
               counts.data<int64_t>(), dense.rows(), columns, k, dense.data<T>());
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
