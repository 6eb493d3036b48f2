// The CUDA kernels, emulated, as a module that the tests put in place of a CPU backend.
#include "common/python.h"
#include "emulation.h"

namespace univfast {

namespace cuda_kernels {
extern const Kernels kernels;
}

PYBIND11_MODULE(_emulation, module) {
  bind_backend(module, "kernels", cuda_kernels::kernels);
  module.def("configure", [](int shared_bytes, bool reversed) {
    emulation::shared_bytes = shared_bytes;
    emulation::reversed = reversed;
    emulation::capturing = false;
  });
  module.def("begin_capture", [] { emulation::capturing = true; });
  module.def("skip_barrier", [](const emulation::Site& site) { emulation::skipped = site; });
  module.def("take_reached_barriers", emulation::take_reached_barriers);
}

}  // namespace univfast
