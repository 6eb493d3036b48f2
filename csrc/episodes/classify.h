// The entry point that univfast/evaluation/classifiers/few_shot.py drives.
#pragma once

#include "common/array.h"

namespace univfast {

// Fits a classifier to each of E support sets, and labels that episode's queries. No row is copied.
//
// The items     T `values` [N, D], centred; or their inner products [N, N] if `gram`.
//               float64 `geometry` [N, 2]: each row's squared length, and the share of an item in
//               the SVM's kernel, which is the centred product plus both items' shares.
// The episodes  int64 `support` [E, S] and `queries` [E, Q] name rows; int64 `labels` [E, S] hold
//               every number below `ways`.
// The method    0 for prototypes, 1 for `k` neighbours, 2 for SVMs with the cost `C`.
// The result    int64 `predictions` [E, Q]; -1 throughout an episode whose SVMs were not solved.
//
// Arrays are contiguous.
using ClassifyEpisodes = void(Context&, const Array& values, bool gram, const Array& geometry,
                              const Array& support, const Array& labels, const Array& queries,
                              int64_t ways, int classifier, int64_t k, double C,
                              const Array& predictions);

}  // namespace univfast
