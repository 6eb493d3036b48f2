// Shares rows of scores among threads.
#pragma once

#include "common/threads.h"
#include "topk/cpu_threshold_select.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int64_t kScoresPerTask = 1 << 17;

// Calls `body(selector, row)` for each row.
template <class Key, class Body>
void for_each_row(int threads, int64_t rows, int64_t width, int64_t largest_k, Body body) {
  const int64_t step = ceil_div(kScoresPerTask, width + 32 * largest_k);
  share_tasks(threads, ceil_div(rows, step), [&](Tasks& tasks) {
    ThresholdSelect<Key> selector(width, largest_k);
    for (int64_t task; tasks.next(task);) {
      const int64_t end = std::min(rows, (task + 1) * step);
      for (int64_t row = task * step; row < end; ++row) body(selector, row);
    }
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
