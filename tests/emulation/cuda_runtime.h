// Enough of CUDA to run the kernels' own source, launches included, on a CPU.
//
// Each thread of a block is a fiber that runs until it must wait for others (see fibers.cpp).
// Memory is the host's, and races.cpp sees every access. This says nothing about speed.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "emulation.h"

// The compiler does not instrument a structure that a call takes from memory, or returns into it.
#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

// One of CUDA's built-in vectors, each of whose elements is read by a call.
template <dim3 (*kRead)()>
struct BuiltIn {
  template <unsigned dim3::* kAxis>
  struct Element {
    operator unsigned() const { return kRead().*kAxis; }
  };
  static constexpr Element<&dim3::x> x{};
  static constexpr Element<&dim3::y> y{};
  static constexpr Element<&dim3::z> z{};
};

inline constexpr BuiltIn<emulation::thread_index> threadIdx;
inline constexpr BuiltIn<emulation::block_index> blockIdx;
inline constexpr BuiltIn<emulation::block_shape> blockDim;
inline constexpr BuiltIn<emulation::grid_shape> gridDim;

// Device functions. The kernels always name all lanes, so the masks are ignored.

using std::max;
using std::min;
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
#define __expf expf
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline uint32_t atomicAdd(uint32_t* sum, uint32_t amount) {
  return emulation::add_atomically(sum, amount);
}
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }

inline void __syncthreads(std::source_location site = std::source_location::current()) {
  emulation::barrier(true, site);
}
inline void __syncwarp(std::source_location site = std::source_location::current()) {
  emulation::barrier(false, site);
}

template <class T>
T __shfl_sync(uint32_t, T value, int source, int width = 32) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const int lane = (threadIdx.x & -width) + (source & (width - 1));
  return std::bit_cast<T>(static_cast<Bits>(emulation::shuffle(std::bit_cast<Bits>(value), lane)));
}
template <class T>
T __shfl_xor_sync(uint32_t lanes, T value, int mask) {
  return __shfl_sync(lanes, value, threadIdx.x ^ mask);
}
template <class T>
T __shfl_up_sync(uint32_t lanes, T value, int distance, int width = 32) {
  const int lane = threadIdx.x;
  return __shfl_sync(lanes, value, lane % width < distance ? lane : lane - distance);
}
inline uint32_t __ballot_sync(uint32_t, bool vote) {
  return emulation::sum_over_warp(uint32_t{vote} << threadIdx.x);
}
inline int __reduce_add_sync(uint32_t, int value) { return emulation::sum_over_warp(value); }
inline uint32_t __reduce_max_sync(uint32_t, uint32_t own) { return emulation::max_over_warp(own); }

// The runtime, for one device whose work is done by the time a call returns.

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

template <class T, class Value>
cudaError_t succeed_with(T* result, Value value) {
  *result = value;
  return cudaSuccess;
}

inline thread_local std::string last_error;

inline cudaError_t outcome(const std::string& error) {
  return (last_error = error).empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }
inline cudaError_t cudaGetDevice(int* device) { return succeed_with(device, -1); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return succeed_with(status, static_cast<cudaStreamCaptureStatus>(emulation::capturing));
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  const bool count = name == cudaDevAttrMultiProcessorCount;
  return succeed_with(value, count ? emulation::kMultiprocessors : emulation::shared_bytes);
}
inline cudaError_t cudaMemsetAsync(void* target, int byte, size_t bytes, cudaStream_t) {
  std::memset(target, byte, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  std::memcpy(target, source, bytes);
  return cudaSuccess;
}

inline thread_local size_t shared_limit = 48 * 1024;  // for the next launch only

struct cudaFuncAttributes {};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int bytes) {
  if (bytes > emulation::shared_bytes) return outcome("invalid argument");
  return succeed_with(&shared_limit, bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const dim3 block = config->blockDim;
  const unsigned warps = block.y * block.z;
  const bool fits = config->dynamicSmemBytes <= shared_limit;
  shared_limit = 48 * 1024;
  if (config->gridDim.x == 0 || block.x != 32 || warps == 0 || warps > 32 || !fits) {
    return outcome("invalid configuration argument");
  }
  return outcome(emulation::run_grid(config->gridDim, block, config->dynamicSmemBytes,
                                     [&] { kernel(arguments...); }));
}
