// svm_newton: the finite Newton method, for rows so short that NumPy's calls would take longer than
// its arithmetic. univfast/estimators/_svm_newton.py is its twin, and explains it.
#include <cmath>
#include <vector>

#include "common/simd_lanes.h"
#include "common/threads.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

double dot(const double* left, const double* right, int64_t count) {
  Vector<double> sums{};
  for (int64_t d = 0; d < count; d += kLanes<double>) {
    sums += load_within(left, d, count) * load_within(right, d, count);
  }
  return sum_of_lanes(sums);
}

void add_multiple(double* target, double multiple, const double* source, int64_t count) {
  for (int64_t d = 0; d < count; ++d) target[d] += multiple * source[d];
}

// One binary problem. `costs` are the labels times each row's C.
class Newton {
 public:
  Newton(const Array& rows, const double* costs, double* plane)
      : rows_(rows.data<double>()),
        costs_(costs),
        plane_(plane),
        count_(rows.rows()),
        width_(rows.columns()),
        shortfalls_(count_),
        rates_(count_),
        gradient_(width_),
        direction_(width_),
        hessian_(width_ * width_),
        factor_(width_ * width_),
        in_hessian_(count_) {}

  // Returns the relative duality gap, and counts the steps.
  double solve(double tolerance, int64_t max_steps, int64_t& steps) {
    for (double previous = kInfinity<double>;; ++steps) {
      const double objective = measure();
      const double excess = dot(gradient_.data(), gradient_.data(), width_) / 2;
      const double gap = excess < objective ? excess / (objective - excess) : kInfinity<double>;
      if (!(gap > tolerance && steps < max_steps && objective < previous)) return gap;
      previous = objective;
      update_hessian();
      find_direction();
      add_multiple(plane_, best_length(), direction_.data(), width_);
    }
  }

 private:
  static constexpr int kLineSearchSteps = 20;
  static constexpr double kLengthTolerance = 1e-9;

  const double* row(int64_t i) const { return rows_ + i * width_; }
  double label(int64_t i) const { return std::copysign(1.0, costs_[i]); }
  double weight(int64_t i) const { return 2 * std::abs(costs_[i]); }
  bool is_inside(int64_t i) const { return costs_[i] != 0 && shortfalls_[i] > 0; }

  // Sets the shortfalls from the margin and the gradient, and returns the objective.
  double measure() {
    gradient_.assign(plane_, plane_ + width_);
    double doubled = dot(plane_, plane_, width_);
    for (int64_t i = 0; i < count_; ++i) {
      shortfalls_[i] = 1 - label(i) * dot(row(i), plane_, width_);
      if (!is_inside(i)) continue;
      const double pull = weight(i) * shortfalls_[i];
      doubled += pull * shortfalls_[i];
      add_multiple(gradient_.data(), -label(i) * pull, row(i), width_);
    }
    return doubled / 2;
  }

  // Only its lower triangle.
  void update_hessian() {
    int64_t surplus = 0;  // of the rows that have crossed the margin over those inside it
    for (int64_t i = 0; i < count_; ++i) surplus += (is_inside(i) != in_hessian_[i]) - is_inside(i);
    if (surplus >= 0) hessian_.assign(hessian_.size(), 0), in_hessian_.assign(count_, false);
    for (int64_t i = 0; i < count_; ++i) {
      if (is_inside(i) == in_hessian_[i]) continue;
      in_hessian_[i] = is_inside(i);
      const double share = is_inside(i) ? weight(i) : -weight(i);
      for (int64_t d = 0; d < width_; ++d) {
        add_multiple(&hessian_[d * width_], share * row(i)[d], row(i), d + 1);
      }
    }
  }

  // By a Cholesky factor. No pivot is under the penalty, unless rounding has swallowed that.
  void find_direction() {
    for (int64_t d = 0; d < width_; ++d) {
      const double* curvatures = &hessian_[d * width_];
      double* own = &factor_[d * width_];
      for (int64_t e = 0; e < d; ++e) {
        const double* other = &factor_[e * width_];
        own[e] = (curvatures[e] - dot(own, other, e)) / other[e];
      }
      const double penalty = 1 + 1e-14 * std::abs(curvatures[d]);
      own[d] = std::sqrt(penalty + std::max(curvatures[d] - dot(own, own, d), 0.0));
      direction_[d] = (-gradient_[d] - dot(own, direction_.data(), d)) / own[d];
    }
    for (int64_t d = width_ - 1; d >= 0; --d) {
      direction_[d] /= factor_[d * width_ + d];
      add_multiple(direction_.data(), -direction_[d], &factor_[d * width_], d);
    }
  }

  double best_length() {
    const double* direction = direction_.data();
    for (int64_t i = 0; i < count_; ++i) rates_[i] = label(i) * dot(row(i), direction, width_);
    double length = 1, low = 0, high = kInfinity<double>;
    for (int step = 0; step < kLineSearchSteps; ++step) {
      double drive = -dot(plane_, direction, width_), curvature = dot(direction, direction, width_);
      for (int64_t i = 0; i < count_; ++i) {
        const double share = shortfalls_[i] > length * rates_[i] ? weight(i) * rates_[i] : 0;
        drive += share * shortfalls_[i];
        curvature += share * rates_[i];
      }
      const double zero = drive / (curvature + std::numeric_limits<double>::min());
      if (!(std::abs(zero - length) > kLengthTolerance * length)) return zero;
      (zero > length ? low : high) = length;
      length = low < zero && zero < high ? zero : (low + high) / 2;
    }
    return low;
  }

  const double *const rows_, *const costs_;
  double* const plane_;
  const int64_t count_, width_;
  std::vector<double> shortfalls_, rates_, gradient_, direction_, hessian_, factor_;
  std::vector<bool> in_hessian_;
};

}  // namespace

void svm_newton(Context& context, const Array& rows, const Array& costs, double tolerance,
                const Array& max_steps, const Array& planes, const Array& gaps,
                const Array& steps) {
  parallel_for(context.threads, costs.rows(), [&](int64_t problem) {
    Newton newton(rows, costs.data<double>() + problem * rows.rows(),
                  planes.data<double>() + problem * rows.columns());
    gaps.data<double>()[problem] =
        newton.solve(tolerance, max_steps.data<int64_t>()[problem], steps.data<int64_t>()[problem]);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
