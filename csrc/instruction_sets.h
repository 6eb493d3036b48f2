// Loads the CPU kernels. Each instruction set is a library of its own, which is opened only if this
// CPU can run it. So no inline function or static initialiser of one can end up serving another.
#pragma once

#include <dlfcn.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <string>
#include <thread>

#include "kernels.h"

namespace univfast {

// Those that this CPU can run, slowest first. CMakeLists.txt has their flags.
inline std::vector<const char*> supported_instruction_sets() {
  std::vector<const char*> names{"baseline"};
#if defined(__x86_64__)
  // The built-in checks cover the operating system's support for the registers, but some compilers
  // have none for F16C or AVX-VNNI.
  unsigned unused, features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C &&
        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2"))) {
    return names;
  }
  names.push_back("avx2");
  if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & bit_AVXVNNI) {
    names.push_back("avxvnni");
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    names.push_back("avx512");
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("dotprod");
#elif defined(__aarch64__) && defined(__APPLE__)
  names.push_back("dotprod");  // every Arm Mac has it
#endif
  return names;
}

// The ForkJoin of a process that has no OpenMP.
inline void run_on_new_threads(void (*body)(void*), void* data, unsigned threads, unsigned) {
  struct Team {
    std::vector<std::thread> threads;
    ~Team() {
      for (std::thread& thread : threads) thread.join();
    }
  } team;
  while (--threads) team.threads.emplace_back(body, data);
  body(data);
}

// The OpenMP runtime that a loaded library uses, found in the dynamic linker's own order. Linking
// the compiler's instead could bring a second pool, which would compete with the first.
inline ForkJoin* thread_pool_of(const char* library) {
  for (void* scope : {RTLD_DEFAULT, dlopen(library, RTLD_LAZY | RTLD_NOLOAD)}) {
    if (void* found = dlsym(scope, "GOMP_parallel")) return reinterpret_cast<ForkJoin*>(found);
  }
  return run_on_new_threads;
}

// Opens _C.<name>.so, which lies beside the file that holds this code.
inline const InstructionSet& load_instruction_set(const std::string& name, ForkJoin* fork_join) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(supported_instruction_sets), &self);
  const std::string file = self.dli_fname;
  const std::string path = file.substr(0, file.rfind('/') + 1) + "_C." + name + ".so";
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const start = library ? dlsym(library, "univfast_start") : nullptr;
  if (!start) throw std::runtime_error(dlerror());
  return *reinterpret_cast<StartInstructionSet*>(start)(fork_join);
}

}  // namespace univfast
