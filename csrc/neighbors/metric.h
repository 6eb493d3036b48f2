// What "near" means. The searches rank by a distance that is the squared Euclidean one, or else
// minus an inner product. For the cosine, each row is first multiplied by its inverse length.
#pragma once

#include <cmath>
#include <limits>

#include "common/scalars.h"

namespace univfast {

enum class Metric { l2, dot, cosine };

// From a row's largest magnitude, and its sum of squares in units of that. A row with no normal
// number has no direction, and gets 0.
template <class R>
UNIVFAST_INLINE R inverse_length(R unit, R squares) {
  return unit < std::numeric_limits<R>::min() ? 0 : 1 / std::sqrt(squares) / unit;
}

}  // namespace univfast
