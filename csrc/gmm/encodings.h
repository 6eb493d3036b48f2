// Fisher vectors and super-coding, from the statistics of one component.
//
// With posteriors g and z = (x - mean) / sqrt(variance), the statistics are n = sum(g),
// z1 = sum(g z) and z2 = sum(g z^2). V is a scalar or a vector of dimensions.
#pragma once

#include <cmath>

#include "common/scalars.h"

namespace univfast {

constexpr double kMinPosterior = 1e-6;  // smaller posteriors may be dropped
constexpr double kMinWeight = 1e-6;     // lighter components encode to zeros

// Far from every component, as when a feature that was constant in training changes, the costs
// share a large part whose float32 rounding would decide the posteriors. A descriptor is far if its
// least cost is over `start`. If several components then contend for it, float64 settles their
// costs.
struct FarCosts {
  float start, rounding;

  UNIVFAST_INLINE explicit FarCosts(int64_t dim)
      : start(256 + 4 * dim), rounding((dim + 32) * 0x1p-22f) {}

  // How much more than the least a float32 cost may be, if its true posterior counts.
  template <class V>
  UNIVFAST_INLINE V margin(V least) const {
    return least * rounding + 28;  // -2 ln(kMinPosterior), rounded up
  }
};

// sum(z^2) in float64.
template <class T, class R>
UNIVFAST_INLINE double exact_square(const T* x, const R* means, const R* variances, int64_t dim) {
  double sum = 0;
#if !defined(__CUDACC__) && !defined(__clang__)
#pragma omp simd reduction(+ : sum)
#endif
  for (int64_t d = 0; d < dim; ++d) {
#if !defined(__CUDACC__) && defined(__clang__)
#pragma clang fp reassociate(on)
#endif
    const double difference = double{widen(x[d])} - means[d];
    sum += difference * difference / variances[d];
  }
  return sum;
}

// One dimension's entries in the two halves of a code.
template <class V>
struct CodeTerms {
  V mean, variance;
};

// One dimension's share of the gradients of a component's statistics, and of the log of its weight.
template <class V>
struct StatisticTerms {
  V n, z1, z2, log_weight;
};

template <class R>
struct FisherEncoding {
  R n, mean_scale, variance_scale;

  UNIVFAST_INLINE FisherEncoding(R weight, R n, int64_t descriptors)
      : n(n),
        mean_scale(weight < R(kMinWeight) || descriptors == 0
                       ? 0
                       : 1 / (R(descriptors) * std::sqrt(weight))),
        variance_scale(mean_scale * R(M_SQRT1_2)) {}

  template <class V>
  UNIVFAST_INLINE CodeTerms<V> operator()(V z1, V z2) const {
    return {z1 * mean_scale, (z2 - n) * variance_scale};
  }

  template <class V>
  UNIVFAST_INLINE StatisticTerms<V> backward(V z1, V z2, CodeTerms<V> grad) const {
    const V grad_z1 = grad.mean * mean_scale, grad_z2 = grad.variance * variance_scale;
    return {-grad_z2, grad_z1, grad_z2, (grad_z1 * z1 + grad_z2 * (z2 - n)) * R(-0.5)};
  }
};

template <class R>
struct SuperEncoding {
  R n, inverse_mass, mean_scale, variance_scale;

  UNIVFAST_INLINE SuperEncoding(R weight, R n, R relevance)
      : n(n),
        inverse_mass(n + relevance == 0 ? 0 : 1 / (n + relevance)),
        mean_scale(weight < R(kMinWeight) ? 0 : std::sqrt(weight)),
        variance_scale(mean_scale * R(M_SQRT1_2)) {}

  // r - 1 is taken as (z2 - n) / (n + relevance) - d^2, which is exactly 0 for an unused component.
  template <class V>
  UNIVFAST_INLINE CodeTerms<V> operator()(V z1, V z2) const {
    const V shift = z1 * inverse_mass;
    return {shift * mean_scale, ((z2 - n) * inverse_mass - shift * shift) * variance_scale};
  }

  template <class V>
  UNIVFAST_INLINE StatisticTerms<V> backward(V z1, V z2, CodeTerms<V> grad) const {
    const CodeTerms<V> code = (*this)(z1, z2);
    const V grad_z2 = grad.variance * (variance_scale * inverse_mass);
    const V grad_z1 = (grad.mean * mean_scale - grad_z2 * z1 * R(2)) * inverse_mass;
    return {-grad_z2 - (grad_z1 * z1 + grad_z2 * (z2 - n)) * inverse_mass, grad_z1, grad_z2,
            (grad.mean * code.mean + grad.variance * code.variance) * R(0.5)};
  }
};

// Signed square roots have the squared length sum(|code|), so the normalised code is
// sign(code) * sqrt(|code| * normalizer(sum(|code|))).
template <class R>
UNIVFAST_INLINE R normalizer(R magnitude) {
  return magnitude == 0 ? 0 : 1 / magnitude;
}

// Takes a gradient back through the normalisation. With roots = sign(code) sqrt(|code|), it needs
// the sums over the whole code of |code| and of gradient * roots.
template <class R>
struct NormalizationBackward {
  R direct, shared;

  UNIVFAST_INLINE NormalizationBackward(R magnitude, R alignment)
      : direct(std::sqrt(normalizer(magnitude)) / 2),
        shared(alignment * normalizer(magnitude) * direct) {}

  // For a code that is not zero, given 1 / sqrt(|code|); a zero has the gradient 0.
  template <class V>
  UNIVFAST_INLINE V operator()(V code, V inverse_root, V grad) const {
    return grad * inverse_root * direct - (code > 0 ? shared - V{} : -shared - V{});
  }
};

}  // namespace univfast
