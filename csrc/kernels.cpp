// Compiled once per backend: gathers that backend's entry points into one table.
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

extern const Kernels kernels{UNIVFAST_FOR_EACH_KERNEL(UNIVFAST_ENTRY)};

}  // namespace univfast::UNIVFAST_BACKEND
