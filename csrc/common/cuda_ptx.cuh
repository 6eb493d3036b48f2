// The few things that CUDA C++ has no function for. The tests' emulation replaces this header.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 750
#error "The CUDA kernels need sm_75 or later."
#endif

namespace univfast::UNIVFAST_BACKEND {

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<T*>(memory);
}

// For the warps that share a job (see cuda_warp.cuh). Several of them have a block to themselves.
__device__ __forceinline__ void sync_team() {
  if (static_cast<int>(blockDim.y) > 1) {
    __syncthreads();
  } else {
    __syncwarp();
  }
}

// For normal numbers only, which saves the rescaling that __log2f does.
__device__ __forceinline__ float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Within an ulp or two, without the slow path that sqrtf keeps for exact rounding.
__device__ __forceinline__ float fast_sqrt(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// Two float16 values in one register, the first in the low bits.
__device__ __forceinline__ uint32_t pack_halves(float first, float second) {
  const __half2 pair = __floats2half2_rn(first, second);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ __forceinline__ float2 unpack_halves(uint32_t pair) {
  return __half22float2(*reinterpret_cast<const __half2*>(&pair));
}

__device__ __forceinline__ uint32_t square_halves(uint32_t pair) {
  asm("mul.rn.f16x2 %0, %0, %0;" : "+r"(pair));
  return pair;
}

// Keeps the compiler from computing what depends on `value` early, and holding it in registers.
__device__ __forceinline__ int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Four 8 x 8 matrices of float16 from shared memory. Lane l names row l % 8 of matrix l / 8, and
// gets, of each matrix or of its transpose, columns 2 (l % 4) and the next of row l / 4.
template <bool kTransposed>
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  const uint32_t address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  }
  return m;
}

// sums [16, 8] += a [16, 16] * b [16, 8], in float16 on the tensor cores. With g = lane / 4 and
// t = lane % 4, a lane holds:
//   a     rows g, g + 8, g, g + 8; the first two at columns 2t and 2t + 1, the others 8 further
//   b     column g; b0 at rows 2t and 2t + 1, and b1 8 further
//   sums  columns 2t and 2t + 1 of row g, then of row g + 8
__device__ __forceinline__ void multiply_add(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ < 800
  // Turing's product is half as deep, with the same layout for each half.
  const auto add_half = [&](uint32_t top, uint32_t bottom, uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(top), "r"(bottom), "r"(b));
  };
  add_half(a.x, a.y, b0), add_half(a.z, a.w, b1);
#else
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

}  // namespace univfast::UNIVFAST_BACKEND
