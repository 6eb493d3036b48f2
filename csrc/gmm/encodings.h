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

// One dimension's entries in the two halves of a code.
template <class V>
struct CodeTerms {
  V mean, variance;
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
};

// Signed square roots have the squared length sum(|code|), so the normalised code is
// sign(code) * sqrt(|code| * normalizer(sum(|code|))).
template <class R>
UNIVFAST_INLINE R normalizer(R magnitude) {
  return magnitude == 0 ? 0 : 1 / magnitude;
}

}  // namespace univfast
