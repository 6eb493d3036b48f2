// The module univfast._C: one submodule for each backend that this build and this CPU can run.
#include "common/python.h"
#include "instruction_sets.h"

namespace univfast {

namespace cuda_kernels {
extern const Kernels kernels;
std::string obstacle(int device);
}  // namespace cuda_kernels

PYBIND11_MODULE(_C, module) {
  const py::bytes torch_library =
      py::module_::import("os").attr("fsencode")(Torch::named("_C").attr("__file__"));
  ForkJoin* const pool = thread_pool_of(std::string(torch_library).c_str());
  py::dict instruction_sets;
  for (const char* name : supported_instruction_sets()) {
    const auto& [kernels, cpu_kernels] = load_instruction_set(name, pool);
    instruction_sets[name] = bind_cpu_kernels(bind_backend(module, name, kernels), cpu_kernels);
  }
  module.attr("instruction_sets") = instruction_sets;

  module.attr("max_cuda_selection") = kMaxCudaSelection;
#ifdef UNIVFAST_WITH_CUDA
  bind_backend(module, "cuda", cuda_kernels::kernels).def("obstacle", cuda_kernels::obstacle);
#else
  module.attr("cuda") = py::none();
#endif
}

}  // namespace univfast
