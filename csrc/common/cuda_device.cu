// Asks the driver whether a card can run this build's kernels.
#include "common/cuda_launch.cuh"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// Compiled for the same architectures as the real ones.
__global__ void probe() {}

}  // namespace

// Why it cannot, or nothing.
std::string obstacle(int device) {
  try {
    const CurrentDevice current(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
