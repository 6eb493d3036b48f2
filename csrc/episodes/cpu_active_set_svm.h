// Solves small one-vs-rest SVMs with the squared hinge exactly, one class in each vector lane.
//
// With A the kernel plus 1 / (2 C) on its diagonal, and labels y of +1 and -1, the signed duals b
// satisfy, for each item, either (A b)_i = y_i and y_i b_i >= 0, or b_i = 0 and y_i (A b)_i >= 1.
// Block principal pivoting guesses which items are of the first, active kind, solves for those, and
// moves every item that breaks its inequality to the other kind.
#pragma once

#include "common/memory.h"
#include "common/simd_lanes.h"

namespace univfast::UNIVFAST_BACKEND {

class ActiveSetSvm {
 public:
  using Doubles = Vector<double>;

  explicit ActiveSetSvm(int64_t size)
      : size_(size), system_(size * (size + 1)), signs_(size), duals_(size), active_(size) {}

  // Solves for the classes from `first` on, given A [size, size]. False if it could not.
  bool solve(const double* matrix, double ridge, const int64_t* labels, int64_t first,
             int64_t ways) {
    auto classes = lane_numbers<double>() + first;
    classes = classes < ways ? classes : first;
    for (int64_t i = 0; i < size_; ++i) {
      signs_[i] = classes == labels[i] ? broadcast(1.0) : broadcast(-1.0);
      active_[i] = broadcast(1.0);
    }
    for (int round = 0; round < kMaxRounds; ++round) {
      if (!solve_active(matrix, ridge)) return false;
      if (!exchange(matrix, round >= kBoldRounds)) return true;
    }
    return false;
  }

  double dual(int64_t item, int lane) const { return duals_[item][lane]; }

 private:
  static constexpr int kBoldRounds = 6, kMaxRounds = 60;  // exchanges can cycle
  static constexpr double kTolerance = 1e-7;  // of a margin, so that rounding moves no item

  // Gaussian elimination on the upper triangle. An idle item gets the equation b_i = 0.
  bool solve_active(const double* matrix, double ridge) {
    const int64_t n = size_;
    const auto equation = [&](int64_t i) { return &system_[i * (n + 1)]; };
    for (int64_t i = 0; i < n; ++i) {
      Doubles* const row = equation(i);
      const Doubles active = active_[i];
      row[i] = broadcast(matrix[i * n + i]);
      for (int64_t j = i + 1; j < n; ++j) row[j] = active * active_[j] * matrix[i * n + j];
      row[n] = active * signs_[i];
    }
    for (int64_t k = 0; k < n; ++k) {
      Doubles* const pivot = equation(k);
      // No pivot is below the ridge, unless rounding has swamped it.
      if (lanes_not_below(broadcast(ridge / 2), pivot[k])) return false;
      const Doubles inverse = pivot[k] = 1 / pivot[k];
      for (int64_t i = k + 1; i < n; ++i) {
        Doubles* const row = equation(i);
        const Doubles factor = pivot[i] * inverse;
        for (int64_t j = i; j <= n; ++j) row[j] -= factor * pivot[j];
      }
    }
    for (int64_t i = n - 1; i >= 0; --i) {
      const Doubles* row = equation(i);
      Doubles rest = row[n];
      for (int64_t j = n - 1; j > i; --j) rest -= row[j] * duals_[j];
      duals_[i] = rest * row[i];
    }
    return true;
  }

  // Returns whether any item changed its kind. If `wary`, only the worst idle item may join.
  bool exchange(const double* matrix, bool wary) {
    Doubles* const slacks = system_.data();
    Doubles worst{}, changes{};
    for (int64_t i = 0; i < size_; ++i) {
      Doubles score{};
      for (int64_t j = 0; j < size_; ++j) score += matrix[i * size_ + j] * duals_[j];
      slacks[i] = active_[i] > 0 ? signs_[i] * duals_[i] : signs_[i] * score - 1 + kTolerance;
      if (wary) worst = active_[i] > 0 ? worst : smaller(slacks[i], worst);
    }
    for (int64_t i = 0; i < size_; ++i) {
      const auto moves = (slacks[i] < 0) & ((active_[i] > 0) | (slacks[i] <= worst));
      changes = moves ? broadcast(1.0) : changes;
      active_[i] = moves ? 1 - active_[i] : active_[i];
    }
    return max_of_lanes(changes) > 0;
  }

  int64_t size_;
  Buffer<Doubles> system_, signs_, duals_, active_;  // active_ holds 1 and 0
};

}  // namespace univfast::UNIVFAST_BACKEND
