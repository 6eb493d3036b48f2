// svm_descend: threads take whole problems, so results do not depend on their number.
#include "common/threads.h"
#include "kernels.h"
#include "svm/cpu_coordinate_descent.h"
#include "svm/cpu_rows.h"

namespace univfast::UNIVFAST_BACKEND {

void svm_descend(Context& context, const Array& values, const Array& columns, const Array& offsets,
                 bool gram, double bias, const Array& geometry, const Array& costs, double C,
                 bool squared, double tolerance, int64_t max_passes, uint64_t seed,
                 const Array& pending, const Array& scores, const Array& duals,
                 const Array& weights, const Array& shifts, const Array& passes,
                 const Array& gaps) {
  const int64_t rows = costs.columns(), width = weights.columns();
  const SharedParameters shared{rows, geometry.data<RowGeometry>(), bias, C, squared};

  const auto work = [&]<class T>(Tasks& tasks, const T* entries) {
    CoordinateDescent<T> descent(shared);
    // Aligned, and sharing no cache line with another thread's problem.
    const Buffer<T> own(round_up(width, 64));
    for (int64_t task; tasks.next(task);) {
      const int64_t problem = pending.data<int64_t>()[task];
      int64_t& done = passes.data<int64_t>()[problem];
      double& gap = gaps.data<double>()[problem];
      gap = descent.duality_gap(costs.data<T>() + problem * rows, scores.data<T>() + task * rows,
                                duals.data<double>() + problem * rows,
                                shifts.data<double>()[problem]);
      if (!(gap > tolerance) || done >= max_passes) continue;

      T* const stored = weights.data<T>() + problem * width;
      std::copy_n(stored, width, own.data());
      const auto descend = [&](const auto& source) {
        done += descent.descend(source, tolerance, done, max_passes, seed + done);
      };
      if (offsets) {
        descend(SparseRows(entries, columns.data<int64_t>(), offsets.data<int64_t>(), own.data()));
      } else if (gram) {
        descend(GramRows<T>(entries, width, own.data()));
      } else {
        descend(DenseRows(entries, width, own.data()));
      }
      std::copy_n(own.data(), width, stored);
    }
  };
  share_tasks(context.threads, pending.columns(), [&](Tasks& tasks) {
    values.dtype == Dtype::float64 ? work(tasks, values.data<double>())
                                   : work(tasks, values.data<float>());
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
