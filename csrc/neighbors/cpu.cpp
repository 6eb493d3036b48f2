// knn and rectify on the CPU: one search, reported in two ways.
#include <span>

#include "kernels.h"
#include "neighbors/cpu_search.h"
#include "neighbors/vote.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// Writes one row of `rectified`. Overwrites the neighbours with their weights and hard labels.
template <class R>
void vote(Neighbor<R>* nearest, const VoteSettings<R>& settings, const Array& labels,
          int64_t classes, const R* scores, R* rectified) {
  const std::span voters(nearest, settings.k);
  const bool hard = labels.dtype == Dtype::int64;
  R total = 0;
  if (!voters.empty()) {
    const R closest = voters.front().distance, farthest = voters.back().distance;
    for (auto& voter : voters) {
      total += voter.distance = settings.weight(voter.distance, closest, farthest);
      if (hard) voter.index = labels.data<int64_t>()[voter.index];
    }
  }
  const R kept = total > 0 ? 1 - settings.alpha : std::numeric_limits<R>::quiet_NaN();
  for (int64_t c = 0; c < classes; ++c) rectified[c] = kept * scores[c];
  for (const auto& [weight, index] : voters) {
    const R share = settings.alpha / total * weight;
    if (hard) {
      rectified[index] += share;
    } else {
      const R* soft = labels.data<R>() + index * classes;
      for (int64_t c = 0; c < classes; ++c) rectified[c] += share * soft[c];
    }
  }
}

}  // namespace

void knn(Context& context, const Array& queries, const Array& bank, const Array& distances,
         const Array& indices) {
  dispatch(queries.dtype, [&]<class T, class R = Real<T>>() {
    const TypedDistanceComputer<T> computer(queries, bank);
    const int64_t k = indices.columns();
    search<R>(computer, k, context.threads, [&](int64_t query, const Neighbor<R>* nearest) {
      for (int64_t i = 0; i < k; ++i) {
        distances.data<R>()[query * k + i] = nearest[i].distance;
        indices.data<int64_t>()[query * k + i] = nearest[i].index;
      }
    });
  });
}

void rectify(Context& context, const Array& scores, const Array& queries, const Array& bank,
             const Array& labels, int64_t k, double alpha, double bandwidth, const Array& settings,
             const Array& rectified) {
  dispatch(queries.dtype, [&]<class T, class R = Real<T>>() {
    const TypedDistanceComputer<T> computer(queries, bank);
    const VoteSettings<R> shared{k, R(alpha), R(bandwidth)};
    const int64_t classes = scores.columns();
    search<R>(computer, k, context.threads, [&](int64_t query, Neighbor<R>* nearest) {
      vote(nearest, shared.of_row(settings.data<R>(), query, computer.bank_size), labels, classes,
           scores.data<R>() + query * classes, rectified.data<R>() + query * classes);
    });
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
