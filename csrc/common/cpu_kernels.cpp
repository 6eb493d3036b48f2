// Compiled once per instruction set: the entry point of its library.
#include "common/threads.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

extern "C" __attribute__((visibility("default"))) StartInstructionSet univfast_start;

const InstructionSet* univfast_start(ForkJoin* pool) {
  static constexpr InstructionSet kKernels{{UNIVFAST_FOR_EACH_KERNEL(UNIVFAST_ENTRY)},
                                           {UNIVFAST_FOR_EACH_CPU_KERNEL(UNIVFAST_ENTRY)}};
  fork_join = pool;
  return &kKernels;
}

}  // namespace univfast::UNIVFAST_BACKEND
