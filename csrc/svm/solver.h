// The entry points of the linear SVM solver, which univfast/estimators/_svm_solver.py drives.
#pragma once

#include "common/array.h"

namespace univfast {

// One round on a batch of P binary problems over the same N rows: measures the duality gap of each
// `pending` problem, and descends on those where it exceeds `tolerance` times the objective. A
// round takes about as long as ten passes over the rows at most. Arrays are contiguous.
//
// The rows      T `values` [N, D]; or their inner products [N, N] if `gram`; or CSR, with int64
//               `columns` and `offsets`. `bias` is the square of the constant feature.
//               float64 `geometry` [N, 2]: each row's coordinate along the mean row, and its
//               squared distance from that axis, both with the constant feature.
// The problems  T `costs` [P, N]: the label (+1 or -1) times the row's weight, which multiplies C.
//               A cost of 0 leaves the row out.
// The round     int64 `pending` [Q]; T `scores` [Q, N], the products of their weights and the rows.
// The state     float64 `duals` [P, N], signed like the labels; T `weights` [P, D], their product
//               with `values`; float64 `shifts` [P], see svm/cpu_coordinate_descent.h;
//               int64 `passes` [P].
// The result    float64 `gaps` [P], relative, as measured before the descent. A problem is left as
//               it was if its gap is within the tolerance or it has had `max_passes`.
using SvmDescend = void(Context&, const Array& values, const Array& columns, const Array& offsets,
                        bool gram, double bias, const Array& geometry, const Array& costs, double C,
                        bool squared, double tolerance, int64_t max_passes, uint64_t seed,
                        const Array& pending, const Array& scores, const Array& duals,
                        const Array& weights, const Array& shifts, const Array& passes,
                        const Array& gaps);

// Newton's method on P problems with the squared hinge, in contiguous float64. `rows` [N, D] hold
// the constant feature, and `costs` [P, N] include C. It improves the finite `planes` [P, D],
// counts in int64 `steps` [P] up to `max_steps` [P], and gives the relative duality `gaps` [P].
using SvmNewton = void(Context&, const Array& rows, const Array& costs, double tolerance,
                       const Array& max_steps, const Array& planes, const Array& gaps,
                       const Array& steps);

// Contiguous T `left` [M, D] and `right` [N, D], where D >= 1 -> rows `first` to `end` of
// T `products` [M, N]. If both are the same array, it fills those rows from the diagonal on, and
// their mirror image.
using RowProducts = void(Context&, const Array& left, const Array& right, int64_t first,
                         int64_t end, const Array& products);

}  // namespace univfast
