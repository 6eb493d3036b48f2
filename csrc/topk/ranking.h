// The order of scores, and the rule that picks each row's K.
#pragma once

#include <cmath>
#include <limits>

#include "common/array.h"

namespace univfast {

template <class R>
using RankKey = std::conditional_t<std::is_same_v<R, double>, uint64_t, uint32_t>;

// An unsigned integer that orders scores as torch.sort does: NaN highest, and the two zeros equal.
template <class R>
UNIVFAST_INLINE RankKey<R> rank_key(R score) {
  constexpr RankKey<R> kSign = RankKey<R>{1} << (8 * sizeof(R) - 1);
  if (score != score) return ~RankKey<R>{0};
  const auto bits = bit_cast<RankKey<R>>(score + R{0});  // -0 + 0 is +0
  return bits & kSign ? ~bits : bits | kSign;
}

template <class R>
UNIVFAST_INLINE R score_of_key(RankKey<R> key) {
  constexpr RankKey<R> kSign = RankKey<R>{1} << (8 * sizeof(R) - 1);
  return bit_cast<R>(key & kSign ? key ^ kSign : ~key);
}

// The product of the sizes from the axis `first` to just before `end`.
inline int64_t size_of_axes(const Array& array, size_t first, size_t end) {
  int64_t size = 1;
  for (size_t axis = first; axis < end; ++axis) size *= array.shape[axis];
  return size;
}

inline bool is_integer(Dtype dtype) { return dtype >= Dtype::int8; }

// Calls `body(bits)` with the signed type of these integers' size. Once those bits are flipped in
// each, the best is the highest.
template <class Body>
void dispatch_integers(Dtype dtype, bool largest, Body&& body) {
  const auto call = [&]<class T>(T) {
    const T sign = dtype >= Dtype::uint8 ? std::numeric_limits<T>::min() : 0;
    body(static_cast<T>(largest ? sign : ~sign));
  };
  if (dtype == Dtype::int8 || dtype == Dtype::uint8) return call(int8_t{});
  if (dtype == Dtype::int16 || dtype == Dtype::uint16) return call(int16_t{});
  if (dtype == Dtype::int32 || dtype == Dtype::uint32) return call(int32_t{});
  call(int64_t{});
}

// K = clamp(floor(alpha * max(s) * exp(H) + 0.5), k_min, k_max) for s = max(scores, 0). With
// S = sum(s), the entropy is H = ln S - sum(s ln s) / S, so one pass gathers all that K needs.
struct SparsityRule {
  double alpha;
  int64_t k_min, k_max;

  template <class R>
  UNIVFAST_INLINE int64_t count(R largest, R sum, R sum_s_log2_s) const {
    if (!(largest > 0) || alpha == 0) return k_min;
    const R wanted = R(alpha) * largest * (sum * std::exp2(-sum_s_log2_s / sum)) + R(0.5);
    const bool overflowed = !(sum_s_log2_s < R(INFINITY));  // only scores near the type's limit
    if (overflowed || !(wanted < R(k_max))) return k_max;
    return wanted < R(k_min) ? k_min : static_cast<int64_t>(wanted);
  }
};

}  // namespace univfast
