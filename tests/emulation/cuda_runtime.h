// Enough of CUDA to run the kernels' own source, launches included, on a CPU.
//
// Each thread of a block is a fiber that runs until it must wait for others (see fibers.cpp).
// Memory is the host's, so AddressSanitizer sees every access. This says nothing about speed.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr int kMultiprocessors = 2, kSharedBytes = 64 * 1024;

// What one lane hands to the others in a warp-wide operation.
struct Message {
  unsigned char bytes[24];
};

inline int lane() { return threadIdx.x; }

// Set by tests.
inline bool reversed = false;   // runs blocks, warps and lanes last to first
inline bool capturing = false;  // takes the paths that a CUDA graph takes

const Message* exchange(const Message& own);  // waits for the warp; returns all 32
void wait_for_block();
void* shared_memory();
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// Returns a function from a lane to its value.
template <class T>
auto share(const T& value) {
  static_assert(sizeof(T) <= sizeof(Message));
  Message own;
  std::memcpy(own.bytes, &value, sizeof value);
  return [all = exchange(own)](int lane) {
    T theirs;
    std::memcpy(&theirs, all[lane].bytes, sizeof theirs);
    return theirs;
  };
}

template <class T, class Combine>
T reduce(T value, Combine combine) {
  const auto of = share(value);
  T result = of(0);
  for (int lane = 1; lane < 32; ++lane) result = combine(result, of(lane));
  return result;
}

}  // namespace emulation

// Device functions. The kernels always name all lanes, so the masks are ignored.

using std::max;
using std::min;
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
#define __expf expf
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline uint32_t atomicAdd(uint32_t* sum, uint32_t amount) { return (*sum += amount) - amount; }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }

inline void __syncthreads() { emulation::wait_for_block(); }
inline void __syncwarp() { emulation::share(0); }

template <class T>
T __shfl_sync(uint32_t, T value, int source, int width = 32) {
  return emulation::share(value)((emulation::lane() & -width) + (source & (width - 1)));
}
template <class T>
T __shfl_xor_sync(uint32_t, T value, int mask) {
  return emulation::share(value)(emulation::lane() ^ mask);
}
template <class T>
T __shfl_up_sync(uint32_t, T value, int distance, int width = 32) {
  const int lane = emulation::lane();
  return emulation::share(value)(lane % width < distance ? lane : lane - distance);
}
inline uint32_t __ballot_sync(uint32_t, bool vote) {
  return emulation::reduce(uint32_t{vote} << emulation::lane(), std::bit_or{});
}
inline int __reduce_add_sync(uint32_t, int value) { return emulation::reduce(value, std::plus{}); }
inline uint32_t __reduce_max_sync(uint32_t, uint32_t value) {
  return emulation::reduce(value, [](uint32_t left, uint32_t right) { return max(left, right); });
}

// The runtime, for one device whose work is done by the time a call returns.

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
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

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaGetDevice(int* device) { return succeed_with(device, -1); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return succeed_with(status, static_cast<cudaStreamCaptureStatus>(emulation::capturing));
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  const bool count = name == cudaDevAttrMultiProcessorCount;
  return succeed_with(value, count ? emulation::kMultiprocessors : emulation::kSharedBytes);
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
  if (bytes > emulation::kSharedBytes) return cudaErrorInvalidConfiguration;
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
    return cudaErrorInvalidConfiguration;
  }
  emulation::run_grid(config->gridDim, block, config->dynamicSmemBytes,
                      [&] { kernel(arguments...); });
  return cudaSuccess;
}
