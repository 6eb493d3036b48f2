// scatter_rows, which takes the gradient of selected scores back to their columns.
#include "common/memory.h"
#include "common/threads.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

void scatter_rows(Context& context, const Array& values, const Array& indices, const Array& counts,
                  const Array& dense) {
  constexpr int64_t kScoresPerTask = 1 << 17;
  const int64_t rows = dense.rows(), width = dense.columns(), k = values.columns();
  const int64_t step = ceil_div(kScoresPerTask, width);
  dispatch(dense.dtype, [&]<class T>() {
    prepare_output<T>(dense);
    parallel_for(context.threads, ceil_div(rows, step), [&](int64_t task) {
      for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) {
        T* const own = dense.data<T>() + row * width;
        memset(own, 0, width * sizeof(T));
        const int64_t count = counts ? std::clamp<int64_t>(counts.data<int64_t>()[row], 0, k) : k;
        for (int64_t i = row * k; i < row * k + count; ++i) {
          const int64_t column = indices.data<int64_t>()[i];
          if (column >= 0 && column < width) own[column] = values.data<T>()[i];
        }
      }
    });
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
