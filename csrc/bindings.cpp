// The module univfast._C: one submodule for each backend that this build and this CPU can run.
#include "common/python.h"

namespace univfast {

// clang-format off
namespace baseline { extern const Kernels kernels; extern const CpuKernels cpu_kernels; }
namespace avx2 { extern const Kernels kernels; extern const CpuKernels cpu_kernels; }
namespace avx512 { extern const Kernels kernels; extern const CpuKernels cpu_kernels; }
namespace cuda_kernels { extern const Kernels kernels; std::string obstacle(int device); }
// clang-format on

PYBIND11_MODULE(_C, module) {
  py::dict instruction_sets;  // slowest first
  const auto add = [&](const char* name, const Kernels& kernels, const CpuKernels& cpu_kernels) {
    instruction_sets[name] = bind_cpu_kernels(bind_backend(module, name, kernels), cpu_kernels);
  };
  add("baseline", baseline::kernels, baseline::cpu_kernels);
#ifdef UNIVFAST_WITH_X86
  // These checks cover the operating system's support for the registers as well.
  if (__builtin_cpu_supports("x86-64-v3")) add("avx2", avx2::kernels, avx2::cpu_kernels);
  if (__builtin_cpu_supports("x86-64-v4") && __builtin_cpu_supports("avx512vnni")) {
    add("avx512", avx512::kernels, avx512::cpu_kernels);
  }
#endif
  module.attr("instruction_sets") = instruction_sets;

  module.attr("max_cuda_selection") = kMaxCudaSelection;
#ifdef UNIVFAST_WITH_CUDA
  bind_backend(module, "cuda", cuda_kernels::kernels).def("obstacle", cuda_kernels::obstacle);
#else
  module.attr("cuda") = py::none();
#endif
}

}  // namespace univfast
