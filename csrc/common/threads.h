// Parallel loops on the OpenMP pool, which the CPU kernels share with torch.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>

#include "common/array.h"

namespace univfast::UNIVFAST_BACKEND {

inline ForkJoin* fork_join;  // set when the library is loaded

// Hands out the numbers 0 to count - 1, each to one thread.
class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count) {}

  bool next(int64_t& task) {
    task = taken_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

 private:
  const int64_t count_;
  std::atomic<int64_t> taken_ = 0;
};

// Runs `worker(Tasks&)` on up to `threads` threads, so that each can set up its own scratch memory
// before it takes tasks. One thread never touches OpenMP, whose pool is dead in a forked child.
template <class Worker>
void share_tasks(int threads, int64_t count, Worker&& worker) {
  Tasks tasks(count);
  if (threads <= 1 || count <= 1) return worker(tasks);
  std::exception_ptr failure;
  std::atomic<bool> failed = false;
  auto run = [&] {
    try {
      worker(tasks);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  fork_join([](void* data) { (*static_cast<decltype(run)*>(data))(); }, &run,
            std::min<int64_t>(threads, count), 0);
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_for(int threads, int64_t count, Body&& body) {
  share_tasks(threads, count, [&](Tasks& tasks) {
    for (int64_t task; tasks.next(task);) body(task);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
