// knn and rectify on the CPU: one search, reported in two ways.
#include <span>

#include "kernels.h"
#include "neighbors/cpu_lengths.h"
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

// The parts of a prepared bank: the factors of its rows, then their codes.
template <class R>
struct PreparedBank {
  int64_t size, dim;
  std::byte* memory;

  int64_t factor_bytes() const { return round_up<int64_t>(size * sizeof(R), 64); }
  int64_t bytes() const {
    return factor_bytes() +
           QuantizedRows::bytes(QuantizedRows::right, first_precision(dim), size, dim);
  }
  R* factors() const { return reinterpret_cast<R*>(memory); }
  QuantizedRows codes() const {
    return {QuantizedRows::right, first_precision(dim), size, dim, memory + factor_bytes()};
  }
};

// Calls `body(computer)`. Only the cosine reads the factors.
template <class T, class Body>
void with_computer(Metric metric, const Array& queries, const Array& bank,
                   const Real<T>* query_factors, const Real<T>* bank_factors, Body body) {
  if (metric == Metric::l2) return body(TypedDistanceComputer<T, false>(queries, bank));
  if (metric == Metric::dot) query_factors = bank_factors = nullptr;
  body(TypedDistanceComputer<T, true>(queries, bank, query_factors, bank_factors));
}

}  // namespace

void knn(Context& context, const Array& queries, const Array& bank, int metric,
         const Array& prepared, const Array& distances, const Array& indices) {
  dispatch(queries.dtype, [&]<class T, class R = Real<T>>() {
    const PreparedBank<R> parts{bank.rows(), bank.columns(), prepared.data<std::byte>()};
    const auto codes = prepared ? std::optional(parts.codes()) : std::nullopt;
    const bool cosine = Metric(metric) == Metric::cosine;
    const Buffer<R> factors(cosine ? queries.rows() + (prepared ? 0 : bank.rows()) : 0);
    R* const bank_factors = prepared ? parts.factors()
                            : cosine ? &factors[queries.rows()]
                                     : nullptr;
    if (cosine) find_inverse_lengths<T>(context.threads, queries, factors.data());
    if (cosine && !prepared) find_inverse_lengths<T>(context.threads, bank, bank_factors);

    const int64_t k = indices.columns();
    const Report<R> report = [&](int64_t query, const Neighbor<R>* nearest) {
      for (int64_t i = 0; i < k; ++i) {
        const R distance = nearest[i].distance;
        distances.data<R>()[query * k + i] = Metric(metric) == Metric::l2 ? distance : 0 - distance;
        indices.data<int64_t>()[query * k + i] = nearest[i].index;
      }
    };
    with_computer<T>(Metric(metric), queries, bank, factors.data(), bank_factors,
                     [&](const DistanceComputer<R>& computer) {
                       search(computer, codes ? &*codes : nullptr, k, context.threads, report);
                     });
  });
}

int64_t prepare_bank(Context& context, const Array& bank, int metric, const Array& prepared) {
  return dispatch(bank.dtype, [&]<class T, class R = Real<T>>() {
    const PreparedBank<R> parts{bank.rows(), bank.columns(), prepare_output<std::byte>(prepared)};
    if (!prepared) return parts.bytes();
    if (Metric(metric) == Metric::cosine)
      find_inverse_lengths<T>(context.threads, bank, parts.factors());
    QuantizedRows codes = parts.codes();
    with_computer<T>(Metric(metric), bank, bank, nullptr, parts.factors(),
                     [&](const DistanceComputer<R>& computer) {
                       Encoder<R>(computer, context.threads).encode_bank(0, parts.size, codes);
                     });
    return parts.bytes();
  });
}

void rectify(Context& context, const Array& scores, const Array& queries, const Array& bank,
             const Array& labels, int64_t k, double alpha, double bandwidth, const Array& settings,
             const Array& rectified) {
  dispatch(queries.dtype, [&]<class T, class R = Real<T>>() {
    const TypedDistanceComputer<T, false> computer(queries, bank);
    const VoteSettings<R> shared{k, R(alpha), R(bandwidth)};
    const int64_t classes = scores.columns();
    search<R>(computer, nullptr, k, context.threads, [&](int64_t query, Neighbor<R>* nearest) {
      vote(nearest, shared.of_row(settings.data<R>(), query, computer.bank_size), labels, classes,
           scores.data<R>() + query * classes, rectified.data<R>() + query * classes);
    });
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
