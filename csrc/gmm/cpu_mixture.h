// A mixture, checked and laid out for the CPU kernels.
//
// A descriptor's cost under a component is -2 ln(weight * density), up to a constant that all
// share:
//
//     cost = base_k + sum_d ((x_d - mean_kd) * sharpness_kd)^2,      sharpness = 1 / deviation.
#pragma once

#include <numbers>
#include <optional>

#include "common/screen.h"
#include "common/threads.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class Mixture {
 public:
  const int64_t size, dim;
  const int64_t padded_size, padded_dim;  // padding has no weight and no sharpness
  const R* const weights;

  // Throws on bad values, leaving it to the caller to say which.
  Mixture(const Array& weights, const Array& means, const Array& variances, int threads)
      : size(means.rows()),
        dim(means.columns()),
        padded_size(round_up(size, kPanelRows)),
        padded_dim(round_up(dim, kLanes<R>)),
        weights(weights.data<R>()),
        parameters_(2 * padded_size * padded_dim),
        bases_(padded_size) {
    const Buffer<double> bases(size);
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
  const R* sharpness(int64_t k) const { return mean(k) + padded_dim; }
  const R* bases() const { return bases_.data(); }

 private:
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

  Buffer<R> parameters_;  // [component][mean, sharpness][dimension]
  Buffer<R> bases_;
};

// The costs in the form that common/screen.h bounds. In the units of a typical component, with the
// descriptor y, the mean m and the inverse variances a, and for any number b:
//
//     cost = (base + sum a m^2) + sum y^2 - 2 [a m, b (1 - a) / 2] . [y, y^2 / b].
class MixtureScreen {
 public:
  const int64_t width;  // of the rows in brackets
  const Precision precision;
  const double affordable_pairs;

  // How many pairs a descriptor may keep before computing all its costs would have been quicker.
  // The terms are rough counts of cycles.
  static double break_even(const Mixture<float>& mixture) {
    const double vectors = mixture.padded_dim / kPanelRows;
    const double product = vectors / (kFastestPrecision == Precision::int8 ? 4 : 2);
    const double all = mixture.size * double(mixture.dim) / kPanelRows;
    const double screening = mixture.size * (product + 7.0 / kPanelRows) + 10 * vectors;
    return (all - screening) / (1.5 * vectors + 10);
  }

  // Whether screening so many descriptors could repay coding the components.
  static bool suits(const Mixture<float>& mixture, int64_t descriptors) {
    return descriptors >= 128 && break_even(mixture) > 1.5 && 2 * mixture.dim < kMaxScreenDim;
  }

  MixtureScreen(const Mixture<float>& mixture, int threads)
      : width(2 * mixture.padded_dim),
        precision(fastest_precision(width)),
        affordable_pairs(break_even(mixture)),
        centre_(mixture.padded_dim),
        unit_(mixture.padded_dim),
        components_(CodedRows::left, precision, mixture.size, width) {
    const int64_t dim = mixture.padded_dim;
    for (int64_t d = 0; d < dim; d += kPanelRows) {
      const auto mean = [&](int64_t k) { return load(mixture.mean(k) + d); };
      const auto sharpness = [&](int64_t k) { return load(mixture.sharpness(k) + d); };
      store(&centre_[d], typical_of_rows(0, mixture.size, 27, mean));
      store(&unit_[d], typical_of_rows(0, mixture.size, 27, sharpness));
    }
    share_tasks(threads, mixture.padded_size / kPanelRows, [&](Tasks& tasks) {
      const Buffer<Floats> columns(width);
      for (int64_t panel; tasks.next(panel);) set_components(mixture, panel, columns.data());
    });
  }

  const CodedRows& components() const { return components_; }

  // Codes a panel of descriptors, given as columns. `features` is scratch for `width` vectors.
  UNIVFAST_HOT void set_descriptors(CodedRows& codes, int64_t panel, const Floats* columns,
                                    Floats* features) const {
    const int64_t dim = width / 2;
    Floats squares[4] = {};
    for (int64_t first = 0; first < dim; first += 4) {
#pragma GCC unroll 16
      for (int i = 0; i < 4; ++i) {
        const int64_t d = first + i;
        const Floats y = (columns[d] - centre_[d]) * unit_[d];
        features[d] = y;
        features[dim + d] = y * y * (1 / kBalance);
        squares[i] += y * y;
      }
    }
    const Floats bias = squares[0] + squares[1] + squares[2] + squares[3];
    codes.set_panel(panel, features, [&](Floats) { return bias; });
  }

 private:
  static constexpr float kBalance = 4;  // b, which gives both halves of a row a similar range

  void set_components(const Mixture<float>& mixture, int64_t panel, Floats* columns) {
    const int64_t first = panel * kPanelRows, dim = mixture.padded_dim;
    transpose_rows(width, columns,
                   [&](int i, int64_t d) { return load(mixture.mean(first + i) + d); });
    Floats bias = load(mixture.bases() + first);
    for (int64_t d = 0; d < dim; ++d) {
      const Floats m = (columns[d] - centre_[d]) * unit_[d];
      const Floats ratio = d < mixture.dim ? columns[dim + d] * (1 / unit_[d]) : broadcast(1.f);
      const Floats a = ratio * ratio;
      columns[d] = a * m;
      columns[dim + d] = (1 - a) * (kBalance / 2);
      bias += a * m * m;
    }
    components_.set_panel(panel, columns, [&](Floats) { return bias; });
  }

  Buffer<float> centre_, unit_;
  CodedRows components_;
};

}  // namespace univfast::UNIVFAST_BACKEND
