// Runs a grid's threads as fibers, one block at a time.
//
// A thread runs as far as it can before the next one starts, and a warp likewise. Code that lacks
// a barrier therefore reads too early, or overwrites too soon, in at least one of the two orders.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

namespace emulation {
namespace {

enum class State { ready, waits_for_warp, waits_for_block, done };

constexpr size_t kStackBytes = 64 * 1024;

struct Fiber {
  std::unique_ptr<char[]> stack;
  void* place[5];
  State state;
  int exchanges;
};

std::array<Fiber, 1024> fibers;
Message messages[32][2][32];  // two sets, as a lane may post again before the others have read
Fiber* current;
void* scheduler[5];
void* shared;
const std::function<void()>* running_kernel;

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
  fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, serve_kernels, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

int in_order(int index, int count) { return reversed ? count - 1 - index : index; }

// Returns once the warp has finished or waits at a barrier.
State run_warp(int warp) {
  Fiber* lanes = &fibers[32 * warp];
  while (true) {
    for (int i = 0; i < 32; ++i) {
      const int lane = in_order(i, 32);
      current = lanes + lane;
      if (current->state == State::done) continue;
      threadIdx = dim3(lane, warp % blockDim.y, warp / blockDim.y);
      current->stack ? switch_to(scheduler, current->place) : start(*current);
    }
    if (std::any_of(lanes, lanes + 32, [&](Fiber& lane) { return lane.state != lanes->state; })) {
      std::fprintf(stderr, "emulation: only part of a warp reached a barrier or a collective\n");
      std::abort();
    }
    if (lanes->state != State::waits_for_warp) return lanes->state;
  }
}

void run_block(int warps) {
  for (int i = 0; i < 32 * warps; ++i) fibers[i].state = State::ready, fibers[i].exchanges = 0;
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (int i = 0; i < warps; ++i) waiting |= run_warp(in_order(i, warps)) != State::done;
  }
}

}  // namespace

const Message* exchange(const Message& own) {
  Message* all = messages[(current - fibers.data()) / 32][current->exchanges++ % 2];
  all[lane()] = own;
  pause_as(State::waits_for_warp);
  return all;
}

void wait_for_block() { pause_as(State::waits_for_block); }

void* shared_memory() { return shared; }

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  static std::mutex device;
  const std::lock_guard lock(device);
  std::vector<unsigned char> memory(shared_bytes);  // of the exact size, for AddressSanitizer
  gridDim = grid, blockDim = block, shared = memory.data(), running_kernel = &kernel;
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx = dim3(in_order(i, grid.x), 0, 0);
    std::fill(memory.begin(), memory.end(), 0xff);  // NaN, or -1, to whoever reads it unwritten
    run_block(block.y * block.z);
  }
}

}  // namespace emulation
