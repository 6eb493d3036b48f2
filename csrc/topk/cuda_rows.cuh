// Where topk's rows lie, and its kernels that rank integer keys: those for integers, and for many
// short rows that are interleaved.
#pragma once

#include "common/cuda_warp.cuh"
#include "kernels.h"
#include "topk/ranking.h"

namespace univfast::UNIVFAST_BACKEND {

// Where a row of `length` starts, if each `stride` rows are interleaved.
__device__ __forceinline__ int64_t row_start(int64_t row, int length, int64_t stride) {
  return stride == 1 ? row * length : row / stride * length * stride + row % stride;
}

template <class T>
struct KeyedRows {
  const T* scores;
  int64_t rows, stride;
  int columns, k;
  uint64_t flipped_bits;  // which make the best key the highest
  T* values;
  int64_t* indices;

  __device__ const T* row(int64_t row) const { return scores + row_start(row, columns, stride); }

  __device__ uint64_t key(const T* row, int column) const {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<uint64_t>(row[column * stride]) ^ flipped_bits;
    } else {
      return rank_key(widen(row[column * stride])) ^ flipped_bits;
    }
  }

  __device__ void write(int64_t number, int place, int column) const {
    const int64_t target = row_start(number, k, stride) + place * stride;
    values[target] = row(number)[column * stride], indices[target] = column;
  }
};

// A thread for each row, so that a warp reads neighbouring scores. Each pass finds one place.
template <class T>
__global__ void select_by_passes(KeyedRows<T> task) {
  const int64_t number = job() * kWarp + lane();
  if (number >= task.rows) return;
  const T* row = task.row(number);
  uint64_t previous_key = ~uint64_t{0};
  for (int place = 0, previous = -1; place < task.k; ++place) {
    uint64_t best_key = 0;
    int best = -1;
#pragma unroll 4
    for (int column = 0; column < task.columns; ++column) {
      const uint64_t key = task.key(row, column);
      const bool open = key < previous_key || (key == previous_key && column > previous);
      if (open && (best < 0 || key > best_key)) best_key = key, best = column;
    }
    task.write(number, place, best);
    previous_key = best_key, previous = best;
  }
}

constexpr int kMaxRadixWarps = 16;

// A block for each row. Histograms find the k-th best key a byte at a time, from the first byte in
// which the keys' distances from the least differ.
template <class T>
__global__ void __launch_bounds__(kMaxRadixWarps* kWarp) select_by_radix(KeyedRows<T> task) {
  __shared__ uint32_t counts[256], taken;
  __shared__ uint64_t best_keys[kMaxCudaSelection];
  __shared__ int best_columns[kMaxCudaSelection];
  const T* row = task.row(job());
  const auto for_each_key = [&](auto visit) {
#pragma unroll 4
    for (int column = team_thread(); column < task.columns; column += team_threads()) {
      visit(task.key(row, column), column);
    }
  };
  const auto larger = [](uint64_t left, uint64_t right) { return left > right ? left : right; };
  uint64_t most = 0, inverted_least = 0;
  for_each_key([&](uint64_t key, int) {
    most = larger(key, most), inverted_least = larger(~key, inverted_least);
  });
  const uint64_t least = ~across_warps(across_lanes(inverted_least, larger), larger);
  const uint64_t range = across_warps(across_lanes(most, larger), larger) - least;

  int shift = 0;
  while (range >> shift > 255) shift += 8;
  uint64_t prefix = 0;       // the k-th best's bits from `shift` up
  uint32_t wanted = task.k;  // of the keys that have that prefix
  bool all_wanted = false;
  for (;; shift -= 8) {
    for (int i = team_thread(); i < 256; i += team_threads()) counts[i] = 0;
    if (team_thread() == 0) taken = 0;
    __syncthreads();
    for_each_key([&](uint64_t key, int) {
      const uint64_t bits = (key - least) >> shift;
      if (bits >> 8 == prefix) atomicAdd(&counts[bits & 255], 1u);
    });
    __syncthreads();
    int byte = 255;
    while (counts[byte] < wanted) wanted -= counts[byte--];
    prefix = prefix << 8 | byte, all_wanted = counts[byte] == wanted;
    if (all_wanted || shift == 0) break;
    __syncthreads();
  }

  for_each_key([&](uint64_t key, int column) {
    const uint64_t bits = (key - least) >> shift;
    if (bits < prefix || (bits == prefix && !all_wanted)) return;
    const uint32_t slot = atomicAdd(&taken, 1u);
    best_keys[slot] = key, best_columns[slot] = column;
  });
  // One warp takes the first of the ties.
  int size = all_wanted || team_warp() > 0 ? task.k : task.k - wanted;
  for (int column = lane(); size < task.k; column += kWarp) {
    const bool tied = column < task.columns && task.key(row, column) == least + prefix;
    const int slot = claim_slot(tied, size);
    if (tied && slot < task.k) best_keys[slot] = least + prefix, best_columns[slot] = column;
  }
  __syncthreads();
  for (int i = team_thread(); i < task.k; i += team_threads()) {
    const uint64_t key = best_keys[i];
    const int column = best_columns[i];
    int place = 0;
    for (int j = 0; j < task.k; ++j) {
      place += best_keys[j] > key || (best_keys[j] == key && best_columns[j] < column);
    }
    task.write(job(), place, column);
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
