// Takes the gradients of an image's statistics back to a block of descriptors and to the mixture.
//
// A descriptor's posterior g_k has the gradient h = grad_n + sum(grad_z1 z + grad_z2 z^2). Its
// log-likelihood has the gradient u = g (h - sum_j g_j h_j), and z has the gradient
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
        grad_posteriors_(mixture.size * block + kLanes<R>),
        rows_(block * dim_),
        grad_logit_sums_(mixture.size),
        sums_(2 * mixture.size * dim_) {
    std::fill_n(grad_logit_sums_.data(), mixture.size, 0);
    std::fill_n(sums_.data(), 2 * mixture.size * dim_, 0);
  }

  UNIVFAST_HOT void add(const Posteriors<R>& posteriors, int count, Upstream upstream) {
    std::fill_n(mean_grad_posteriors_, count, 0);
    std::fill_n(rows_.data(), count * dim_, 0);
    const Pairs pairs = posteriors.pairs();
    for (int32_t i = 0; i < pairs.share_count; ++i)
      find_grad_posteriors(posteriors, pairs.share(i), upstream);
    for (int32_t place = 0; place < pairs.size(); ++place) {
      mean_grad_posteriors_[pairs.member(place)] +=
          posteriors.values()[place] * grad_posteriors_[place];
    }
    for (int32_t i = 0; i < pairs.share_count; ++i)
      backpropagate(posteriors, pairs.share(i), upstream);
  }

  // The gradient of a descriptor of the last block, padded like the means.
  const R* of_descriptor(int i) const { return &rows_[i * dim_]; }

  void add(const Gradients& other) {
    for (int64_t k = 0; k < mixture_.size; ++k) grad_logit_sums_[k] += other.grad_logit_sums_[k];
    for (int64_t i = 0; i < 2 * mixture_.size * dim_; ++i) sums_[i] += other.sums_[i];
  }

  void write_mixture(R* grad_weights, R* grad_means, R* grad_variances) const {
    const int64_t dim = mixture_.dim;
    for (int64_t k = 0; k < mixture_.size; ++k) {
      grad_weights[k] = mixture_.weights[k] == 0 ? 0 : grad_logit_sums_[k] / mixture_.weights[k];
      const R *along_z = &sums_[2 * k * dim_], *along_log_z = along_z + dim_;
      for (int64_t d = 0; d < dim; d += kLanes<R>) {
        const V inverse_std = load(mixture_.inverse_std(k) + d);
        store_within(grad_means + k * dim, d, dim, -load(along_z + d) * inverse_std);
        store_within(
            grad_variances + k * dim, d, dim,
            (load(along_log_z + d) + grad_logit_sums_[k]) * inverse_std * inverse_std * R(-0.5));
      }
    }
  }

 private:
  using V = Vector<R>;

  // One vector of a component's dimensions.
  struct Dimensions {
    V mean, inverse_std, grad_z1, grad_z2;

    V standardise(const R* x) const { return (load(x) - mean) * inverse_std; }
  };

  Dimensions dimensions(int64_t k, int64_t d, Upstream upstream) const {
    const int64_t dim = mixture_.dim;
    return {load(mixture_.mean(k) + d), load(mixture_.inverse_std(k) + d),
            load_within(upstream.z1 + k * dim, d, dim), load_within(upstream.z2 + k * dim, d, dim)};
  }

  void find_grad_posteriors(const Posteriors<R>& posteriors, const ComponentRange share,
                            Upstream upstream) {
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
      const V grad_posteriors = add_up_each(sums) + upstream.n[k];
      memcpy(&grad_posteriors_[first], &grad_posteriors, batch * sizeof(R));
    }
  }

  void backpropagate(const Posteriors<R>& posteriors, const ComponentRange share,
                     Upstream upstream) {
    struct Member {
      int64_t offset;
      R posterior, grad_logit;
    } members[kMaxBlock];
    const Pairs pairs = posteriors.pairs();
    const int64_t k = share.component, dim = dim_;
    int count = 0;
    R total_grad_logit = 0;
    for (int32_t place = share.first; place < share.end; ++place) {
      const int i = pairs.member(place);
      const R posterior = posteriors.values()[place];
      const R grad_logit = posterior * (grad_posteriors_[place] - mean_grad_posteriors_[i]);
      members[count++] = {i * dim, posterior, grad_logit};
      total_grad_logit += grad_logit;
    }
    grad_logit_sums_[k] += total_grad_logit;

    for (int64_t d = 0; d < dim; d += kLanes<R>) {
      const Dimensions own = dimensions(k, d, upstream);
      const V twice_grad_z2 = 2 * own.grad_z2;
      const R* const x = posteriors.block.descriptor(0) + d;
      R *const grad_x = &rows_[d], *const sums = &sums_[2 * k * dim + d];
      V along_z{}, along_log_z{};
      for (const auto [offset, posterior, grad_logit] : std::span(members, count)) {
        const V z = own.standardise(x + offset);
        const V grad_z = posterior * own.grad_z1 + (posterior * twice_grad_z2 - grad_logit) * z;
        store(grad_x + offset, load(grad_x + offset) + grad_z * own.inverse_std);
        along_z += grad_z;
        along_log_z += grad_z * z;
      }
      store(sums, load(sums) + along_z);
      store(sums + dim, load(sums + dim) + along_log_z);
    }
  }

  const Mixture<R>& mixture_;
  const int64_t dim_;
  Buffer<R> grad_posteriors_;  // for each place in the list of posteriors
  Buffer<R> rows_;             // [descriptor][dimension]
  Buffer<R> grad_logit_sums_;
  Buffer<R> sums_;  // [component][gradient of z, the same times z][dimension]
  R mean_grad_posteriors_[kMaxBlock];
};

}  // namespace univfast::UNIVFAST_BACKEND
