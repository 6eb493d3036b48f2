// The CUDA kernels, emulated, as a module that the tests put in place of a CPU backend.
#include <cuda_runtime.h>

#include "common/python.h"

namespace univfast {

namespace cuda_kernels {
extern const Kernels kernels;
}

PYBIND11_MODULE(_emulation, module) {
  bind_backend(module, "kernels", cuda_kernels::kernels);
  module.def("configure", [](bool reversed, bool capturing) {
    emulation::reversed = reversed;
    emulation::capturing = capturing;
  });
}

}  // namespace univfast
