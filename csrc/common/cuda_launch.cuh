// The host's side of CUDA: the caller's device and stream, and checked launches.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <climits>
#include <string>

#include "common/array.h"

namespace univfast::UNIVFAST_BACKEND {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not inherit it
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// For sizes that kernels count in 32 bits, with room to step past the end. Offsets stay 64-bit.
inline int checked_size(const char* what, int64_t size) {
  constexpr int kLimit = INT_MAX - (1 << 16);
  if (size <= kLimit) return static_cast<int>(size);
  throw std::invalid_argument(std::string(what) + " is " + std::to_string(size) +
                              ", expected at most " + std::to_string(kLimit) + " on CUDA");
}

struct Launch {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

// Makes a device current for as long as it lives.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  CurrentDevice(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

class Gpu : CurrentDevice {
 public:
  explicit Gpu(Context& context) : CurrentDevice(context.device), context(context) {}

  Context& context;

  int multiprocessors() const { return attribute(cudaDevAttrMultiProcessorCount); }

  // The size of a scratch table that keeps the device busy: 2 MB for each multiprocessor.
  int64_t table_elements() const { return int64_t{multiprocessors()} << 19; }

  // The most that a launch may ask for, leaving room for a kernel's own static variables.
  size_t shared_bytes() const { return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - 1024; }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Launch shape, const Arguments&... arguments) const {
    // Always the same limit, so that two host threads cannot lower each other's.
    if (shape.shared_bytes > 47 * 1024) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(shared_bytes())));
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(checked_size("the number of blocks", shape.blocks));
    config.blockDim = shape.threads;
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = stream();
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  void fill(void* target, int byte, size_t bytes) const {
    check(cudaMemsetAsync(target, byte, bytes, stream()));
  }

  bool capturing() const {
    cudaStreamCaptureStatus status;
    check(cudaStreamIsCapturing(stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  // Waits for the stream.
  template <class T>
  T read(const T* source) const {
    T value;
    check(cudaMemcpyAsync(&value, source, sizeof value, cudaMemcpyDeviceToHost, stream()));
    check(cudaStreamSynchronize(stream()));
    return value;
  }

 private:
  cudaStream_t stream() const { return static_cast<cudaStream_t>(context.stream); }

  int attribute(cudaDeviceAttr name) const {
    int value;
    check(cudaDeviceGetAttribute(&value, name, context.device));
    return value;
  }
};

// A team of `warps` for each job, with `warp_bytes` of shared memory for each warp. Lone warps
// share a block, if it has room for them.
inline Launch team_per_job(int64_t jobs, int warps, size_t warp_bytes = 0, int room = INT_MAX) {
  const int teams = warps == 1 ? std::min(4, room) : 1;
  return {ceil_div(jobs, teams), dim3(32, warps, teams), warps * teams * warp_bytes};
}

inline Launch warp_per_job(int64_t jobs) { return team_per_job(jobs, 1); }

// For a kernel that loops over its jobs: few enough blocks that leaving at once costs little.
inline Launch capped(const Gpu& gpu, Launch launch) {
  launch.blocks = std::min<int64_t>(launch.blocks, 32 * gpu.multiprocessors());
  return launch;
}

// How many warps should share each of `jobs` jobs to fill the device: a power of two up to `most`.
inline int warps_per_job(const Gpu& gpu, int64_t jobs, int64_t most) {
  const int64_t wanted = 24 * gpu.multiprocessors();
  int warps = 1;
  while (jobs * warps < wanted && 2 * warps <= most) warps *= 2;
  return warps;
}

}  // namespace univfast::UNIVFAST_BACKEND
