// Compiled once per instruction set: gathers the entry points that have no CUDA version.
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

extern const CpuKernels cpu_kernels{UNIVFAST_FOR_EACH_CPU_KERNEL(UNIVFAST_ENTRY)};

}  // namespace univfast::UNIVFAST_BACKEND
