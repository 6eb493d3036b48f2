// Dual coordinate descent (Hsieh et al., 2008) on one binary problem:
//
//   primal   |w|^2 / 2 + sum_i C_i max(0, 1 - y_i w.x_i)^p
//   dual     sum_i a_i - |sum_i a_i y_i x_i|^2 / 2 - sum_i ridge_i a_i^2 / 2,    0 <= a_i <= cap_i
//
// with ridge 0 and cap C_i for the hinge, and ridge 1 / (2 C_i) and no cap for its square.
//
// Real features share a large common part, and the constant feature adds to it. That one direction
// u makes up most of |x_i|^2, and so shortens every step. The coordinate of w
// along u is therefore found by the proximal method of multipliers: it follows only a share of each
// step, its `coupling`, and catches up a little after each sweep. So
//
//   w = sum_i a_i y_i x_i - shift u
//
// where the shift goes to 0, and adds shift^2 / 2 to the duality gap meanwhile.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "common/scalars.h"

namespace univfast::UNIVFAST_BACKEND {

struct RowGeometry {
  double along, squared_distance;  // from the axis u
};

// What the problems of one batch have in common.
struct SharedParameters {
  int64_t rows;
  const RowGeometry* geometry;
  double bias, C;
  bool squared;
};

template <class T>
class CoordinateDescent {
 public:
  explicit CoordinateDescent(const SharedParameters& shared) : shared_(shared) {
    working_.reserve(shared.rows);
  }

  // Takes up a problem, and returns its duality gap as a share of the dual objective.
  double duality_gap(const T* costs, const T* scores, double* duals, double& shift) {
    duals_ = duals;
    shift_ = &shift;
    intercept_ = 0;
    for (int64_t i = 0; i < shared_.rows; ++i) intercept_ += shared_.bias * duals[i];

    working_.clear();
    objective_ = 0;
    Errors errors;
    double along = 0, across = 0;
    for (int64_t i = 0; i < shared_.rows; ++i) {
      if (costs[i] == 0) continue;
      const RowGeometry& geometry = shared_.geometry[i];
      const double cost = shared_.C * std::abs(costs[i]);
      Variable& v = working_.emplace_back(Variable{.row = i,
                                                   .label = std::copysign(1.0, costs[i]),
                                                   .cost = cost,
                                                   .ridge = shared_.squared ? 0.5 / cost : 0,
                                                   .along = geometry.along,
                                                   .value = std::abs(duals[i])});
      v.gradient = gradient(v, scores[i], intercept_, shift);
      errors.add(*this, v);
      objective_ += v.value * (1 - (v.label * (scores[i] + intercept_) + v.ridge * v.value) / 2);
      along += geometry.along * geometry.along;
      across += geometry.squared_distance + 0.5 / cost;
    }
    members_ = working_.size();
    flatness_ = across / along;
    typical_along_ = std::sqrt(along / members_);
    gap_ = errors.gap + shift * shift / 2;
    slack_ = errors.slack();
    return gap_ == 0 ? 0 : gap_ / std::max(objective_, 0.0);
  }

  // Sweeps over the rows that may still move. Returns the work done, in passes over all rows.
  template <class Rows>
  int64_t descend(const Rows& rows, double tolerance, int64_t done, int64_t max_passes,
                  uint64_t seed) {
    // A weak coupling can circle under the hinge, so a slow problem gets a firmer one.
    const double stiffness = std::min(1.0, kStiffness * (1 + done / kPassesToStiffen));
    coupling_ = std::max(kMinCoupling, std::min(1.0, stiffness * flatness_));
    const int64_t allowed =
        std::min(max_passes - done, std::max(kPassesPerRound, kVisitsPerRound / (members_ + 1)));
    std::erase_if(working_, [&](const Variable& v) { return is_settled(v); });
    for (Variable& v : working_) {
      const double curvature =
          shared_.geometry[v.row].squared_distance + coupling_ * v.along * v.along + v.ridge;
      v.step = 1 / std::max(curvature, std::numeric_limits<double>::min());
    }
    // A sweep counts for some visits however short it is, which bounds the number of sweeps.
    const int64_t budget = allowed * members_;
    int64_t visits = 0;
    const double first_slack = slack_;
    for (double drift = 0;;) {
      visits += std::max<int64_t>(working_.size(), members_ / 100 + 1);
      drift += typical_along_ * coupling_ * *shift_;
      *shift_ *= 1 - coupling_;
      shuffle(seed);
      if (sweep(rows) <= std::max(kSafety * tolerance * objective_, kGapReduction * gap_)) break;
      // Catching up moves every score, so the dropped rows cannot be trusted to stay settled.
      if (std::abs(drift) > first_slack || visits + int64_t(working_.size()) > budget) break;
    }
    return std::min(allowed, ceil_div(visits, members_));
  }

 private:
  static constexpr double kStiffness = 0.1;      // curvature left along u, against that across it
  static constexpr double kMinCoupling = 1e-5;   // below this, rounding would decide the curvature
  static constexpr double kSafety = 0.5;         // a sweep only estimates the gap
  static constexpr double kGapReduction = 1e-4;  // by then, rows that were dropped need a look
  static constexpr int64_t kPassesPerRound = 10, kPassesToStiffen = 100;
  static constexpr int64_t kVisitsPerRound = 1000;  // fewer would not be worth a call

  struct Variable {
    int64_t row;
    double label, cost, ridge, along, value;
    double step = 0, gradient = 0;
  };

  // How far some variables are from their optimum.
  struct Errors {
    double gap = 0, squares = 0;
    int64_t count = 0;

    UNIVFAST_INLINE void add(const CoordinateDescent& descent, const Variable& v) {
      const double margin_short = v.ridge * v.value - v.gradient;
      const double loss = std::max(margin_short, 0.0);
      // Written as sums of terms that are never negative, so that nothing cancels.
      if (descent.shared_.squared) {
        const double error = loss - v.ridge * v.value;
        gap += v.cost * error * error + v.value * (loss - margin_short);
      } else {
        gap += (v.cost - v.value) * loss + v.value * (loss - margin_short);
      }
      const bool moves = descent.outward_gradient(v) <= 0;
      squares += moves ? v.gradient * v.gradient : 0;
      count += moves;
    }

    // The usual error of a gradient.
    double slack() const { return std::sqrt(squares / std::max<int64_t>(count, 1)); }
  };

  double cap(const Variable& v) const {
    return shared_.squared ? std::numeric_limits<double>::infinity() : v.cost;
  }

  static double gradient(const Variable& v, double score, double intercept, double shift) {
    return v.label * (score + intercept - shift * v.along) + (v.ridge * v.value - 1);
  }

  // How firmly a variable presses against a bound that it is on.
  double outward_gradient(const Variable& v) const {
    return v.gradient * (int(v.value == 0) - int(v.value == cap(v)));
  }

  bool is_settled(const Variable& v) const { return outward_gradient(v) > slack_; }

  // Updates each variable once and drops the settled ones. Returns an estimate of the gap.
  template <class Rows>
  double sweep(const Rows& rows) {
    double intercept = intercept_, shift = *shift_, gain = 0;
    Errors errors;
    size_t kept = 0;
    for (size_t at = 0, count = working_.size(); at < count; ++at) {
      Variable v = working_[at];
      const double score = rows.score(v.row, working_[std::min(at + 1, count - 1)].row);
      v.gradient = gradient(v, score, intercept, shift);
      errors.add(*this, v);
      if (is_settled(v)) continue;
      const double value = std::clamp(v.value - v.gradient * v.step, 0.0, cap(v));
      if (value != v.value && std::abs(v.gradient) >= Rows::kNegligible * slack_) {
        const double change = v.label * (value - v.value);
        rows.add(v.row, change);
        intercept += shared_.bias * change;
        shift += (1 - coupling_) * v.along * change;
        gain -= v.gradient * (value - v.value) / 2;
        duals_[v.row] = v.label * value;
        v.value = value;
      }
      working_[kept++] = v;
    }
    working_.resize(kept);
    intercept_ = intercept;
    *shift_ = shift;
    objective_ += gain;
    slack_ = errors.slack();
    return errors.gap + shift * shift / 2;
  }

  // std::shuffle would give each standard library its own results.
  void shuffle(uint64_t& state) {
    for (size_t count = working_.size(); count > 1; --count) {
      state = state * 6364136223846793005 + 1442695040888963407;
      std::swap(working_[count - 1], working_[static_cast<__uint128_t>(state) * count >> 64]);
    }
  }

  const SharedParameters& shared_;
  std::vector<Variable> working_;
  double *duals_ = nullptr, *shift_ = nullptr;
  int64_t members_ = 0;
  double typical_along_ = 0, flatness_ = 0;  // mean curvature across u, over that along it
  double intercept_ = 0, coupling_ = 1, objective_ = 0, gap_ = 0, slack_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
