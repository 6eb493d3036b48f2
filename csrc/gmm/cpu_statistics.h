// The sums of g, g z and g z^2 over descriptors, for every component.
#pragma once

#include "gmm/cpu_posteriors.h"
#include "gmm/cpu_statistics_view.h"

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

  StatisticsView<R> stats(int64_t descriptors) const {
    return {mixture_.size, mixture_.dim, descriptors,     mixture_.weights,
            n_.data(),     &moments_[0], &moments_[dim_], 2 * dim_};
  }

  void clear() { std::fill_n(n_.data(), mixture_.size, 0); }

  void add(const Posteriors<R>& posteriors) {
    for_each_run<R>(dim_,
                    [&](auto vectors, int64_t first) { add_run<vectors>(posteriors, first); });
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

  // Adds up `vectors` of dimensions, from `first` on, in registers.
  template <int vectors>
  UNIVFAST_HOT void add_run(const Posteriors<R>& posteriors, int64_t first) {
    constexpr int ways = std::max(1, kRegisters / 8 / vectors);  // so that short sums overlap
    const Pairs pairs = posteriors.pairs();
    const R *const rows = posteriors.block.descriptor(0) + first, *const gs = posteriors.values();
    const int64_t dim = dim_;
    for (int32_t i = 0; i < pairs.share_count; ++i) {
      const auto [k, start, end] = pairs.share(i);
      const R* const own = mixture_.mean(k) + first;
      V mean[vectors], sums[ways][vectors] = {}, squares[ways][vectors] = {}, mass[ways] = {};
      unroll<vectors>([&](int v) { mean[v] = load(own + v * kLanes<R>); });
      const auto add_pair = [&](int64_t place, int way) {
        const R* const x = rows + pairs.member(place) * dim;
        const V g = broadcast(gs[place]);
        mass[way] += g;
        unroll<vectors>([&](int v) {
          const V difference = load(x + v * kLanes<R>) - mean[v], weighted = g * difference;
          sums[way][v] += weighted;
          squares[way][v] += weighted * difference;
        });
      };
      int64_t place = start;
      for (; place + ways <= end; place += ways) {
        unroll<ways>([&](int way) { add_pair(place + way, way); });
      }
      for (; place < end; ++place) add_pair(place, 0);
      unroll<ways - 1>([&](int way) {
        mass[0] += mass[way + 1];
        unroll<vectors>(
            [&](int v) { sums[0][v] += sums[way + 1][v], squares[0][v] += squares[way + 1][v]; });
      });
      const R* const before = z1(k) + first;
      R* const after = &moments_[2 * k * dim + first];
      unroll<vectors>([&](int v) {
        const int d = v * kLanes<R>;
        const V inverse_std = load(own + dim + d);
        store(after + d, load(before + d) + sums[0][v] * inverse_std);
        store(after + dim + d, load(before + dim + d) + squares[0][v] * inverse_std * inverse_std);
      });
      // Last of all, because z1() takes a component without mass to be unused.
      if (first + vectors * kLanes<R> == dim) n_[k] += mass[0][0];
    }
  }

  const Mixture<R>& mixture_;
  const int64_t dim_;
  Buffer<R> n_;
  Buffer<R> moments_;  // [component][z1, z2][dimension], valid where n is not 0
};

}  // namespace univfast::UNIVFAST_BACKEND
