// The sums of g, g z and g z^2 over descriptors, for every component.
#pragma once

#include "gmm/cpu_posteriors.h"
#include "gmm/cpu_summary.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class Statistics {
 public:
  explicit Statistics(const Mixture<R>& mixture)
      : mixture_(mixture),
        dim_(mixture.padded_dim),
        n_(mixture.size),
        moments_(2 * (mixture.size + 1) * dim_) {
    std::fill_n(&moments_[2 * mixture.size * dim_], 2 * dim_, 0);
    clear();
  }

  R n(int64_t k) const { return n_[k]; }

  // Unused components share one row of zeros, so a small image touches little of a large mixture.
  const R* z1(int64_t k) const { return &moments_[2 * (n_[k] == 0 ? mixture_.size : k) * dim_]; }
  const R* z2(int64_t k) const { return z1(k) + dim_; }

  Summary<R> summary(int64_t descriptors) const {
    return {mixture_.size, mixture_.dim, descriptors,     mixture_.weights,
            n_.data(),     &moments_[0], &moments_[dim_], 2 * dim_};
  }

  void clear() { std::fill_n(n_.data(), mixture_.size, 0); }

  UNIVFAST_HOT void add(const Posteriors<R>& posteriors) {
    for (const auto& [k, members] : posteriors.shares()) {
      R mass = 0;
      for (int64_t d = 0; d < dim_; d += kMaxVectors * kLanes<R>) {
        mass = add_members<kMaxVectors>(posteriors, k, members, d);
      }
      n_[k] += mass;
    }
  }

  // Adds the components from `first` to `end`.
  void add(const Statistics& other, int64_t first, int64_t end) {
    for (int64_t k = first; k < end; ++k) {
      if (other.n_[k] == 0) continue;
      const R *own = z1(k), *theirs = other.z1(k);
      for (int64_t d = 0; d < 2 * dim_; d += kLanes<R>) {
        store(&moments_[2 * k * dim_ + d], load(own + d) + load(theirs + d));
      }
      n_[k] += other.n_[k];
    }
  }

 private:
  using V = Vector<R>;
  static constexpr int kMaxVectors = kRegisters / 4;

  // Adds up at most `vectors` of dimensions, from `first` on, in registers. Returns the sum of the
  // posteriors.
  template <int vectors>
  UNIVFAST_INLINE R add_members(const Posteriors<R>& posteriors, int64_t k, uint64_t members,
                                int64_t first) {
    if constexpr (vectors > 1) {
      if (first + vectors * kLanes<R> > dim_)
        return add_members<vectors - 1>(posteriors, k, members, first);
    }
    V mean[vectors], sums[vectors] = {}, squares[vectors] = {};
#pragma GCC unroll 16
    for (int v = 0; v < vectors; ++v) mean[v] = load(mixture_.mean(k) + first + v * kLanes<R>);
    R mass = 0;
    for (; members; members &= members - 1) {
      const int i = std::countr_zero(members);
      const R* x = posteriors.descriptor(i) + first;
      const R g = posteriors.posterior(k, i);
      mass += g;
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v) {
        const V difference = load(x + v * kLanes<R>) - mean[v];
        const V weighted = g * difference;
        sums[v] += weighted;
        squares[v] += weighted * difference;
      }
    }
    const R *before = z1(k) + first, *sharpnesses = mixture_.sharpness(k) + first;
    R* const after = &moments_[2 * k * dim_ + first];
    const int64_t dim = dim_;
#pragma GCC unroll 16
    for (int v = 0; v < vectors; ++v) {
      const int d = v * kLanes<R>;
      const V sharpness = load(sharpnesses + d);
      store(after + d, load(before + d) + sums[v] * sharpness);
      store(after + dim + d, load(before + dim + d) + squares[v] * sharpness * sharpness);
    }
    return mass;
  }

  const Mixture<R>& mixture_;
  const int64_t dim_;
  Buffer<R> n_;
  Buffer<R> moments_;  // [component][z1, z2][dimension], valid where n is not 0
};

}  // namespace univfast::UNIVFAST_BACKEND
