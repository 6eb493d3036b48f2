// A mixture's costs in the form that common/screen.h bounds. In the units of a typical component,
// with the descriptor y, the mean m and the inverse variances a, and for any number b:
//
//     cost = (base + sum a m^2) + sum y^2 - 2 [a m, b (1 - a) / 2] . [y, y^2 / b].
#pragma once

#include "gmm/cpu_mixture.h"

namespace univfast::UNIVFAST_BACKEND {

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
