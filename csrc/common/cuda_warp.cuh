// Warp-wide sums and scans, and loads of four elements at a time.
//
// Blocks have the shape (32 lanes, warps that share a job, jobs). Every collective takes the whole
// warp, so all lanes must reach it together.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "common/cuda_ptx.cuh"
#include "common/scalars.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane() { return threadIdx.x; }
__device__ __forceinline__ int team_warp() { return threadIdx.y; }
__device__ __forceinline__ int team_warps() { return blockDim.y; }
__device__ __forceinline__ int team_thread() { return threadIdx.y * kWarp + threadIdx.x; }
__device__ __forceinline__ int team_threads() { return blockDim.y * kWarp; }
__device__ __forceinline__ int block_warp() { return threadIdx.z * blockDim.y + threadIdx.y; }
__device__ __forceinline__ int64_t job() { return int64_t{blockIdx.x} * blockDim.z + threadIdx.z; }

// For a grid that may have fewer teams than there are jobs.
template <class Visit>
__device__ __forceinline__ void for_each_job(int jobs, Visit visit) {
  for (int index = static_cast<int>(job()); index < jobs; index += gridDim.x * blockDim.z)
    visit(index);
}

// Combines the values of each run of `width` lanes. All its lanes get the very same result.
template <int width = kWarp, class T, class Combine>
__device__ __forceinline__ T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = width / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int width = kWarp, class T>
__device__ __forceinline__ T lane_sum(T value) {
  return across_lanes<width>(value, [](T left, T right) { return left + right; });
}

// These two are one instruction each, except on Turing.
__device__ __forceinline__ int warp_count(int own) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return lane_sum(own);
#else
  return __reduce_add_sync(kAllLanes, own);
#endif
}

__device__ __forceinline__ uint32_t warp_max(uint32_t own) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return across_lanes(own, [](uint32_t left, uint32_t right) { return max(left, right); });
#else
  return __reduce_max_sync(kAllLanes, own);
#endif
}

// Eight lanes, kStride apart, each bring eight values; the i-th lane gets all their i-th ones
// combined. Each step hands over the half that the other lane keeps: 7 shuffles in place of 24.
template <int kStride, class Combine>
__device__ __forceinline__ float combine_transposed(float (&values)[8], Combine combine) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane() & half * kStride;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float given = upper ? values[i] : values[i + half];
      values[i] = combine(upper ? values[i + half] : values[i],
                          __shfl_xor_sync(kAllLanes, given, half * kStride));
    }
  }
  return values[0];
}

// Combines one value from each of the team's warps, in a fixed order.
template <class T, class Combine>
__device__ __forceinline__ T across_warps(T value, Combine combine) {
  if (team_warps() == 1) return value;
  __shared__ T values[kWarp];
  __syncthreads();  // an earlier call may still be reading
  if (lane() == 0) values[team_warp()] = value;
  __syncthreads();
  value = values[0];
  for (int warp = 1; warp < team_warps(); ++warp) value = combine(value, values[warp]);
  return value;
}

struct Plus {
  template <class T>
  __device__ T operator()(T left, T right) const {
    return left + right;
  }
};

struct Larger {
  __device__ float operator()(float left, float right) const { return fmaxf(left, right); }
};

template <class T>
__device__ __forceinline__ T team_sum(T value) {
  return across_warps(lane_sum(value), Plus{});
}

// The sum over the earlier lanes of each run of `width`.
template <int width = kWarp>
__device__ __forceinline__ int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < width; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, distance, width);
    if (lane() % width >= distance) sum += earlier;
  }
  return sum - value;
}

// Gives the lanes that want one consecutive slots from `size` on, and moves `size` past them.
__device__ __forceinline__ int claim_slot(bool wanted, int& size) {
  const uint32_t wanting = __ballot_sync(kAllLanes, wanted);
  const int slot = size + __popc(wanting & ((1u << lane()) - 1));
  size += __popc(wanting);
  return slot;
}

template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  T at[4];

  __device__ T& operator[](int index) { return at[index]; }
  __device__ const T& operator[](int index) const { return at[index]; }
};

template <class T>
__device__ __forceinline__ Quad<T> uniform_quad(T value) {
  return {value, value, value, value};
}

template <class T>
__device__ __forceinline__ bool is_quad_aligned(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Quad<T>) == 0;
}

template <class T>
__device__ __forceinline__ Quad<float> quad_at(const T* aligned) {
  const Quad<T> stored = *reinterpret_cast<const Quad<T>*>(aligned);
  return {widen(stored[0]), widen(stored[1]), widen(stored[2]), widen(stored[3])};
}

// Elements first to first + 3 of a row of `size`, with `fill` past its end.
template <class T>
__device__ __forceinline__ Quad<float> load_quad(const T* row, int first, int size,
                                                 float fill = 0) {
  if (first + 4 <= size && is_quad_aligned(row)) return quad_at(row + first);
  Quad<float> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = first + i < size ? widen(row[first + i]) : fill;
  return values;
}

// The same from several rows of one matrix. With no branches between them, the loads are all in
// flight together.
template <int kCount, class T, class RowOf>
__device__ __forceinline__ void load_quads(Quad<float> (&values)[kCount], const T* matrix,
                                           int first, int size, RowOf row_of) {
  const T* rows[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) rows[i] = matrix + int64_t{row_of(i)} * size;
  if (size % 4 == 0 && is_quad_aligned(matrix)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = first < size ? quad_at(rows[i] + first) : Quad<float>{};
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = load_quad(rows[i], first, size);
  }
}

template <class T>
__device__ __forceinline__ void store_quad(T* row, int first, int size, Quad<float> values) {
  Quad<T> stored;
#pragma unroll
  for (int i = 0; i < 4; ++i) stored[i] = narrow<T>(values[i]);
  if (first + 4 <= size && is_quad_aligned(row)) {
    *reinterpret_cast<Quad<T>*>(row + first) = stored;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < size) row[first + i] = stored[i];
    }
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
