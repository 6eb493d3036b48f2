// Runs a grid's threads as fibers, one block at a time.
//
// A thread runs as far as it can before the next one starts, and a warp likewise.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "emulation.h"
#include "races.h"

namespace emulation {

alignas(64) char stacks[kMostThreads][kStackBytes];

namespace {

constexpr unsigned kLoopingBlocks = 3;

enum class State { ready, exchanges, waits_for_warp, waits_for_block, done, failed };

struct Fiber {
  void* place[5];
  bool started;
  State state;
  int exchanges;
};

std::array<Fiber, kMostThreads> fibers;
// Two sets, as a lane may post again before the others have read.
alignas(64) char messages[2][32 * kMostMessageBytes];
Fiber* current;
void* scheduler[5];

const std::function<void()>* running_kernel;
dim3 grid, block;
unsigned running_block, warp_y, warp_z;
bool grid_was_read;
// Threads still wait at a skipped barrier, or stale values could crash a kernel before the race is
// found. But it orders nothing for the race detector.
bool block_barrier_counts, warp_barrier_counts;
std::string failure;
std::set<std::pair<const char*, unsigned>> reached;

// swapcontext makes a system call, so it only starts a fiber; these builtins do the switching.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_to(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void pause_as(State state) {
  current->state = state;
  switch_to(current->place, scheduler);
}

void serve_kernels() {
  while (true) {
    (*running_kernel)();
    pause_as(State::done);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  const size_t thread = &fiber - fibers.data();
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  // Stacks that all began at a multiple of their size would fight over a few cache lines.
  context.uc_stack = {stacks[thread], 0, kStackBytes - thread % 32 * 384};
  makecontext(&context, serve_kernels, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

unsigned in_order(unsigned index, unsigned count) { return reversed ? count - 1 - index : index; }

// Returns once the warp has finished or failed, or waits for the block.
State run_warp(int warp) {
  Fiber* lanes = &fibers[32 * warp];
  warp_y = warp % block.y, warp_z = warp / block.y;
  while (lanes->state != State::done) {
    for (int i = 0; i < 32; ++i) {
      current = lanes + in_order(i, 32);
      current->started ? switch_to(scheduler, current->place) : start(*current);
      if (current->state == State::failed) return State::failed;
    }
    if (std::any_of(lanes, lanes + 32, [&](Fiber& lane) { return lane.state != lanes->state; })) {
      failure = "only part of a warp reached a barrier or a collective";
      return State::failed;
    }
    if (lanes->state == State::waits_for_block) break;
    if (lanes->state == State::waits_for_warp && warp_barrier_counts)
      times.warp_barrier[warp] = ++times.now;
  }
  return lanes->state;
}

bool run_block(unsigned index) {
  const int warps = block.y * block.z;
  running_block = index, times.block = ++times.now;
  std::fill_n(reinterpret_cast<char*>(shared_begin), shared_size, -1);  // NaN, if read unwritten
  for (int i = 0; i < 32 * warps; ++i) fibers[i].state = State::ready, fibers[i].exchanges = 0;
  for (bool waiting = true; std::exchange(waiting, false);) {
    if (block_barrier_counts) times.block_barrier = ++times.now;
    for (int i = 0; i < warps; ++i) {
      const State state = run_warp(in_order(i, warps));
      if (state == State::failed) return false;
      waiting |= state == State::waits_for_block;
    }
  }
  return true;
}

// A kernel that asks for the grid's size loops over its jobs. It is told of only a few blocks, and
// gets no more, so that each takes several jobs.
bool run_blocks(unsigned count) {
  grid.x = std::min(count, kLoopingBlocks), grid_was_read = false;
  for (unsigned i = 0; i < grid.x; ++i) {
    if (!run_block(in_order(i, grid.x))) return false;
  }
  for (unsigned i = 0; !grid_was_read && i < count - grid.x; ++i) {
    if (!run_block(grid.x + in_order(i, count - grid.x))) return false;
  }
  return true;
}

}  // namespace

dim3 thread_index() { return dim3((current - fibers.data()) % 32, warp_y, warp_z); }
dim3 block_index() { return dim3(running_block, 0, 0); }
dim3 block_shape() { return block; }
void* shared_memory() { return reinterpret_cast<void*>(shared_begin); }

dim3 grid_shape() {
  grid_was_read = true;
  return grid;
}

const void* exchange(const void* own, size_t bytes) {
  char* all = messages[current->exchanges++ % 2];
  std::memcpy(all + thread_index().x * bytes, own, bytes);
  pause_as(State::exchanges);
  return all;
}

void barrier(bool whole_block, std::source_location site) {
  if (thread_index().x == 0) {
    reached.insert({site.file_name(), site.line()});
    (whole_block ? block_barrier_counts : warp_barrier_counts) =
        site.line() != skipped.second || site.file_name() != skipped.first;
  }
  pause_as(whole_block ? State::waits_for_block : State::waits_for_warp);
}

std::set<Site> take_reached_barriers() {
  const auto sites = std::exchange(reached, {});
  return {sites.begin(), sites.end()};
}

void fail(const std::string& reason) {
  failure = reason;
  pause_as(State::failed);
  __builtin_unreachable();
}

std::string run_grid(dim3 blocks, dim3 threads, size_t bytes, const std::function<void()>& kernel) {
  static std::mutex device;
  const std::lock_guard lock(device);
  std::vector<char> memory(bytes);  // of the exact size, for AddressSanitizer
  shared_begin = reinterpret_cast<uintptr_t>(memory.data()), shared_size = bytes;
  block = threads, running_kernel = &kernel, times.launch = ++times.now;
  if (run_blocks(blocks.x)) return "";
  for (Fiber& fiber : fibers) fiber.started = false;
  return failure;
}

}  // namespace emulation
