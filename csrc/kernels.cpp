// Gathers the entry points of CUDA, or of its emulation, into one table.
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

extern const Kernels kernels{UNIVFAST_FOR_EACH_KERNEL(UNIVFAST_ENTRY)};

}  // namespace univfast::UNIVFAST_BACKEND
