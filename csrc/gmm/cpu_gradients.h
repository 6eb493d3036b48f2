// Takes the gradients of an image's statistics back to a block of descriptors and to the mixture.
//
// A descriptor's part in component k is worth h = grad_n + sum(grad_z1 z + grad_z2 z^2). Its
// log-likelihood feels the pull u = g (h - sum_j g_j h_j), and z has the gradient
// g (grad_z1 + 2 grad_z2 z) - u z. Only the pairs whose posteriors were kept are visited.
#pragma once

#include "gmm/cpu_posteriors.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class Gradients {
 public:
  // The gradients of one image's statistics: [K], [K, D] and [K, D].
  struct Upstream {
    const R *n, *z1, *z2;
  };

  Gradients(const Mixture<R>& mixture, int block)
      : mixture_(mixture),
        dim_(mixture.padded_dim),
        worths_(mixture.size * block + kLanes<R>),
        rows_(block * dim_),
        pulls_(mixture.size),
        sums_(2 * mixture.size * dim_) {
    std::fill_n(pulls_.data(), mixture.size, 0);
    std::fill_n(sums_.data(), 2 * mixture.size * dim_, 0);
  }

  UNIVFAST_HOT void add(const Posteriors<R>& posteriors, int count, Upstream upstream) {
    std::fill_n(mean_worths_, count, 0);
    std::fill_n(rows_.data(), count * dim_, 0);
    const Pairs pairs = posteriors.pairs();
    for (int32_t i = 0; i < pairs.share_count; ++i)
      find_worths(posteriors, pairs.share(i), upstream);
    for (int32_t place = 0; place < pairs.size(); ++place) {
      mean_worths_[pairs.member(place)] += posteriors.values()[place] * worths_[place];
    }
    for (int32_t i = 0; i < pairs.share_count; ++i) pull_back(posteriors, pairs.share(i), upstream);
  }

  // The gradient of a descriptor of the last block, padded like the means.
  const R* of_descriptor(int i) const { return &rows_[i * dim_]; }

  void add(const Gradients& other) {
    for (int64_t k = 0; k < mixture_.size; ++k) pulls_[k] += other.pulls_[k];
    for (int64_t i = 0; i < 2 * mixture_.size * dim_; ++i) sums_[i] += other.sums_[i];
  }

  void write_mixture(R* grad_weights, R* grad_means, R* grad_variances) const {
    const int64_t dim = mixture_.dim;
    for (int64_t k = 0; k < mixture_.size; ++k) {
      grad_weights[k] = mixture_.weights[k] == 0 ? 0 : pulls_[k] / mixture_.weights[k];
      const R *along_z = &sums_[2 * k * dim_], *along_log_z = along_z + dim_;
      for (int64_t d = 0; d < dim; d += kLanes<R>) {
        const V sharpness = load(mixture_.sharpness(k) + d);
        store_within(grad_means + k * dim, d, dim, -load(along_z + d) * sharpness);
        store_within(grad_variances + k * dim, d, dim,
                     (load(along_log_z + d) + pulls_[k]) * sharpness * sharpness * R(-0.5));
      }
    }
  }

 private:
  using V = Vector<R>;

  // One vector of a component's dimensions.
  struct Dimensions {
    V mean, sharpness, grad_z1, grad_z2;

    V standardise(const R* x) const { return (load(x) - mean) * sharpness; }
  };

  Dimensions dimensions(int64_t k, int64_t d, Upstream upstream) const {
    const int64_t dim = mixture_.dim;
    return {load(mixture_.mean(k) + d), load(mixture_.sharpness(k) + d),
            load_within(upstream.z1 + k * dim, d, dim), load_within(upstream.z2 + k * dim, d, dim)};
  }

  void find_worths(const Posteriors<R>& posteriors, const Share share, Upstream upstream) {
    constexpr int batch = kSumsAtOnce<R>;
    const Pairs pairs = posteriors.pairs();
    const int64_t k = share.component;
    for (int32_t first = share.first; first < share.end; first += batch) {
      const R* x[batch];
      unroll<batch>([&](int i) {
        x[i] = posteriors.block.descriptor(pairs.member(std::min(first + i, share.end - 1)));
      });
      V sums[batch] = {};
      for (int64_t d = 0; d < dim_; d += kLanes<R>) {
        const Dimensions own = dimensions(k, d, upstream);
#pragma GCC unroll 16
        for (int i = 0; i < batch; ++i) {
          const V z = own.standardise(x[i] + d);
          sums[i] += (own.grad_z1 + own.grad_z2 * z) * z;
        }
      }
      const V worths = add_up_each(sums) + upstream.n[k];
      memcpy(&worths_[first], &worths, batch * sizeof(R));
    }
  }

  void pull_back(const Posteriors<R>& posteriors, const Share share, Upstream upstream) {
    struct Member {
      int64_t offset;
      R posterior, pull;
    } members[kMaxBlock];
    const Pairs pairs = posteriors.pairs();
    const int64_t k = share.component, dim = dim_;
    int count = 0;
    R total_pull = 0;
    for (int32_t place = share.first; place < share.end; ++place) {
      const int i = pairs.member(place);
      const R posterior = posteriors.values()[place];
      const R pull = posterior * (worths_[place] - mean_worths_[i]);
      members[count++] = {i * dim, posterior, pull};
      total_pull += pull;
    }
    pulls_[k] += total_pull;

    for (int64_t d = 0; d < dim; d += kLanes<R>) {
      const Dimensions own = dimensions(k, d, upstream);
      const V twice_grad_z2 = 2 * own.grad_z2;
      const R* const x = posteriors.block.descriptor(0) + d;
      R *const grad_x = &rows_[d], *const sums = &sums_[2 * k * dim + d];
      V along_z{}, along_log_z{};
      for (const auto [offset, posterior, pull] : std::span(members, count)) {
        const V z = own.standardise(x + offset);
        const V grad_z = posterior * own.grad_z1 + (posterior * twice_grad_z2 - pull) * z;
        store(grad_x + offset, load(grad_x + offset) + grad_z * own.sharpness);
        along_z += grad_z;
        along_log_z += grad_z * z;
      }
      store(sums, load(sums) + along_z);
      store(sums + dim, load(sums + dim) + along_log_z);
    }
  }

  const Mixture<R>& mixture_;
  const int64_t dim_;
  Buffer<R> worths_;  // for each place in the list of posteriors
  Buffer<R> rows_;    // [descriptor][dimension]
  Buffer<R> pulls_;
  Buffer<R> sums_;  // [component][gradient of z, the same times z][dimension]
  R mean_worths_[kMaxBlock];
};

}  // namespace univfast::UNIVFAST_BACKEND
