// The weights with which a key's nearest neighbours vote.
#pragma once

#include <cmath>

#include "common/scalars.h"

namespace univfast {

template <class R>
struct VoteSettings {
  int64_t k;  // 0 marks settings out of range, whose row comes out NaN
  R alpha, bandwidth;

  // Takes row `row` of the optional [Q, 3] table of settings, whose k may not pass this one.
  UNIVFAST_INLINE VoteSettings of_row(const R* table, int64_t row, int64_t bank_size) const {
    if (table == nullptr) return *this;
    const R* own = table + 3 * row;
    const bool valid = own[0] >= 1 && own[1] >= 0 && own[1] <= 1 && own[2] >= 0;
    const R own_k = own[0] < R(bank_size) ? own[0] : R(bank_size);
    return {valid && own_k <= R(k) ? static_cast<int64_t>(own_k) : 0, own[1], own[2]};
  }

  // A term of softmax(-d / (bandwidth * d[k - 1] + 1e-12)), before division by the terms' sum.
  UNIVFAST_INLINE R weight(R distance, R nearest, R farthest) const {
    return std::exp((nearest - distance) / (bandwidth * farthest + R(1e-12)));
  }
};

}  // namespace univfast
