// A mixture, checked and laid out for the CPU kernels.
//
// A descriptor's cost under a component is -2 ln(weight * density), up to a constant that all
// share:
//
//     cost = base_k + sum_d ((x_d - mean_kd) * inverse_std_kd)^2
#pragma once

#include <numbers>
#include <string>

#include "common/integer_gemm.h"
#include "common/threads.h"
#include "gmm/encodings.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int64_t kMaxComponents = 1 << 23;

template <class R>
class Mixture {
 public:
  const int64_t size, dim;
  const int64_t padded_size, padded_dim;  // padding has no weight and no inverse_std
  const R* const weights;

  // Throws on bad values, leaving it to the caller to say which.
  Mixture(const Array& weights, const Array& means, const Array& variances, int threads)
      : size(checked_size(means.rows())),
        dim(means.columns()),
        padded_size(round_up(size, kPanelRows)),
        padded_dim(round_up(dim, kLanes<R>)),
        weights(weights.data<R>()),
        variances_(variances.data<R>()),
        parameters_(2 * padded_size * padded_dim),
        bases_(padded_size),
        exact_bases_(size) {
    const Buffer<double>& bases = exact_bases_;
    parallel_for(threads, padded_size / kPanelRows, [&](int64_t panel) {
      for (int64_t k = panel * kPanelRows; k < std::min(size, (panel + 1) * kPanelRows); ++k) {
        const R weight = this->weights[k];
        require(weight >= 0 && weight < kInfinity<R>);
        bases[k] = set_component(k, means.data<R>() + k * dim, variances.data<R>() + k * dim) -
                   2 * std::log(double{weight});
      }
    });
    std::fill(&parameters_[2 * size * padded_dim], &parameters_[2 * padded_size * padded_dim], 0);
    // Only differences count, and in float32 they survive only once the common part is gone.
    const double least = *std::min_element(&bases[0], &bases[size]);
    require(least < kInfinity<double>);
    for (int64_t k = 0; k < padded_size; ++k)
      bases_[k] = k < size ? bases[k] - least : kInfinity<R>;
  }

  const R* mean(int64_t k) const { return &parameters_[2 * k * padded_dim]; }
  const R* inverse_std(int64_t k) const { return mean(k) + padded_dim; }
  const R* bases() const { return bases_.data(); }

  // In float64, and up to another constant than the other costs.
  double exact_cost(const R* x, int64_t k) const {
    return exact_bases_[k] + exact_square(x, mean(k), variances_ + k * dim, dim);
  }

 private:
  static int64_t checked_size(int64_t size) {
    if (size <= kMaxComponents) return size;
    throw std::invalid_argument("weights must have at most 2^23 components on the CPU, got " +
                                std::to_string(size));
  }

  static void require(bool valid) {
    if (!valid) throw std::invalid_argument("the mixture has a value out of range");
  }

  // Returns the sum of the variances' logarithms, from one product whose exponent is kept apart.
  double set_component(int64_t k, const R* means, const R* variances) {
    using Limits = std::numeric_limits<R>;
    using Integers = Vector<IntegerLike<R>>;
    constexpr int fraction_bits = Limits::digits - 1;
    Integers exponents{}, valid = exponents == 0;
    const auto take_exponent = [&](Vector<R> value) {
      const Integers one = Integers(broadcast<R>(1));
      exponents += (Integers(value) >> fraction_bits) - (one >> fraction_bits);
      return Vector<R>((Integers(value) & ((IntegerLike<R>{1} << fraction_bits) - 1)) | one);
    };
    Vector<R> product = broadcast<R>(1);
    R* const own = &parameters_[2 * k * padded_dim];
    for (int64_t d = 0; d < dim; d += kLanes<R>) {
      const auto present = lane_numbers<R>() < IntegerLike<R>(dim - d);
      const Vector<R> mean = load_within(means, d, dim);
      const Vector<R> variance = present ? load_within(variances, d, dim) : 1;
      valid = absolute(mean) < kInfinity<R> ? valid : 0;
      valid = variance < kInfinity<R> ? valid : 0;
      valid = variance >= Limits::min() ? valid : 0;
      product = take_exponent(product * take_exponent(variance));
      store(own + d, mean);
      store(own + padded_dim + d, present ? 1 / square_root(variance) : 0);
    }
    require(sum_of_lanes(valid) == -kLanes<R>);
    const double fraction = fold(product, [](auto left, auto right) { return left * right; });
    return std::log(fraction) + sum_of_lanes(exponents) * std::numbers::ln2;
  }

  const R* const variances_;
  Buffer<R> parameters_;  // [component][mean, inverse_std][dimension]
  Buffer<R> bases_;
  Buffer<double> exact_bases_;
};

}  // namespace univfast::UNIVFAST_BACKEND
