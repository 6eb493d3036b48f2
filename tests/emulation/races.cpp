// Checks each of the kernels' memory accesses: for bounds, and for a race with an earlier one.
//
// The kernels are compiled with -fsanitize=thread, but call the hooks below in place of that
// sanitizer. Two threads race if they touch the same byte with no barrier of both between, unless
// both read or both add atomically. So a race is found whether or not it changes the result.
#include "races.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <cstring>

#include "emulation.h"

extern "C" char __ehdr_start[], _end[];  // this module's image, which holds __shared__ variables

namespace emulation {
namespace {

enum Kind : uint8_t { kRead, kWrite, kAtomic, kFlag };

struct Access {
  uint32_t time, code;  // `code` is an offset into the image
  uint16_t thread;
  uint8_t bytes;  // a mask
  Kind kind;
};

// The latest accesses to four bytes. Words that share an entry evict each other, which can hide a
// race but never invent one.
struct Word {
  uint32_t tag;
  Access write, others[2];
};

constexpr size_t kWords = 1 << 16;
Word shared_words[kWords], global_words[kWords];

uintptr_t offset_in(const void* region, uintptr_t address) {
  return address - reinterpret_cast<uintptr_t>(region);
}

// Every block gets the same addresses for its shared memory.
[[gnu::always_inline]] inline bool are_unordered(const Access& earlier, int thread, bool shared) {
  if (earlier.time < times.block) return !shared && earlier.time >= times.launch;
  if (earlier.thread == thread || earlier.time < times.block_barrier) return false;
  return earlier.thread / 32 != thread / 32 || earlier.time >= times.warp_barrier[thread / 32];
}

// Slow, as it reads the debugging information.
std::string describe(const Access& access) {
  const char* const verbs[] = {"reads", "writes", "adds", "sets a byte"};
  char frames[4096] = {};
  __sanitizer_symbolize_pc(__ehdr_start + access.code, "%s:%l", frames, sizeof frames - 2);
  std::string text = "\n  thread " + std::to_string(access.thread) + " " + verbs[access.kind];
  for (const char* frame = frames; *frame; frame += std::strlen(frame) + 1) {
    if (const char* name = std::strstr(frame, "csrc/")) text += std::string(" in ") + name;
  }
  return text;
}

[[noreturn, gnu::cold]] void report(const Access& earlier, const Access& later) {
  const std::string headline = earlier.time < times.block ? "race between blocks" : "race";
  fail(skipped.first.empty() ? headline + describe(earlier) + describe(later) : headline);
}

[[gnu::always_inline]] inline void record(uintptr_t place, const Access& access, bool shared) {
  Word& word = (shared ? shared_words : global_words)[place % kWords];
  if (const uint32_t tag = place / kWords; word.tag != tag) word = {tag, {}, {}};
  const auto check = [&](const Access& earlier) {
    if ((earlier.kind != access.kind || access.kind == kWrite) && earlier.bytes & access.bytes &&
        are_unordered(earlier, access.thread, shared)) {
      report(earlier, access);
    }
  };
  check(word.write), check(word.others[0]), check(word.others[1]);
  if (access.kind == kWrite || access.kind == kFlag) {
    word.write = access;
  } else {
    // The first stays while it could still race, so a thread's own read never hides another's.
    word.others[are_unordered(word.others[0], access.thread, shared)] = access;
  }
}

[[gnu::always_inline]] inline void touch(void* start, size_t size, Kind kind) {
  uintptr_t address = reinterpret_cast<uintptr_t>(start);
  if (offset_in(stacks, address) < sizeof stacks) return;
  const size_t thread = offset_in(stacks, reinterpret_cast<uintptr_t>(&address)) / kStackBytes;
  if (thread >= kMostThreads) return;  // the host
  char* const caller = static_cast<char*>(__builtin_return_address(0));
  char* const last = static_cast<char*>(start) + size - 1;
  if (size > 16 ? __asan_region_is_poisoned(start, size) != nullptr
                : __asan_address_is_poisoned(last)) {
    __asan_report_error(caller, __builtin_frame_address(0), &address, last, kind != kRead, 1);
  }

  // Many threads may raise one flag.
  if (size == 1 && kind == kWrite) kind = kFlag;
  const bool shared = address - shared_begin < shared_size ||
                      offset_in(__ehdr_start, address) < uintptr_t(_end - __ehdr_start);
  Access access{times.now, uint32_t(caller - __ehdr_start), uint16_t(thread), 0, kind};
  for (const uintptr_t end = address + size; address < end; address = (address | 3) + 1) {
    access.bytes = ((1 << std::min<size_t>(end - address, 4)) - 1) << address % 4 & 15;
    record(address / 4, access, shared);
  }
}

}  // namespace

uint32_t add_atomically(uint32_t* sum, uint32_t amount) {
  touch(sum, sizeof *sum, kAtomic);
  return (*sum += amount) - amount;
}

#define HOOKS(size)                                                      \
  void __tsan_read##size(void* address) { touch(address, size, kRead); } \
  void __tsan_write##size(void* address) { touch(address, size, kWrite); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* address, size_t size) {
  touch(address, size, kRead);
}
void __tsan_write_range(void* address, size_t size) { touch(address, size, kWrite); }
void __tsan_vptr_update(void**, void*) {}
void __tsan_init() {}
}

}  // namespace emulation
