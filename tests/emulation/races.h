// What the race detector must hear from the scheduler.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulation {

constexpr size_t kMostThreads = 1024, kStackBytes = 64 * 1024;

// Thread t runs on stacks[t], so the stack tells who makes an access.
extern char stacks[kMostThreads][kStackBytes];

// A clock that ticks at each of these events, and when each last happened.
struct Times {
  uint32_t now, launch, block, block_barrier, warp_barrier[32];
};
inline Times times;

inline uintptr_t shared_begin, shared_size;

}  // namespace emulation
