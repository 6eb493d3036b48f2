// From an image to rows of per-pixel orientation histograms.
#pragma once

#include <numbers>
#include <numeric>

#include "sift/cpu_rows.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kOrientations = 8;
// As in VLFeat. Otherwise rounding noise in a flat area would be scaled up to a unit descriptor.
constexpr float kMinGradient = 1e-4f;

inline double gaussian(double offset, double deviation) {
  return offset == 0 ? 1 : std::exp(-0.5 * std::pow(offset / deviation, 2));
}

// Cut at three deviations, as in VLFeat.
inline std::vector<float> blur_taps(double deviation) {
  const auto reach = static_cast<int64_t>(std::ceil(3 * deviation));
  std::vector<float> taps;
  for (int64_t i = -reach; i <= reach; ++i) taps.push_back(gaussian(i, deviation));
  const double total = std::accumulate(taps.begin(), taps.end(), 0.0);
  for (float& tap : taps) tap /= total;
  return taps;
}

// atan2(y, x) in eighths of a turn, from 0 to 8. The series is Abramowitz and Stegun's 4.4.47,
// good to 1e-5 radians.
UNIVFAST_INLINE Vector<float> eighths_of_turn(Vector<float> y, Vector<float> x) {
  const auto across = absolute(x), down = absolute(y);
  const auto tiny = broadcast(std::numeric_limits<float>::min());
  const auto r = smaller(across, down) / maximum(maximum(across, down), tiny), s = r * r;
  auto angle = (((0.0208351f * s - 0.0851330f) * s + 0.1801410f) * s - 0.3302995f) * s + 0.9998660f;
  angle *= r * (4 / std::numbers::pi_v<float>);
  angle = down > across ? 2 - angle : angle;
  angle = x < 0 ? 4 - angle : angle;
  return y < 0 ? 8 - angle : angle;
}

// The blurred image's gradients, row by row. The image is at least 2 x 2, and its border repeats.
class Gradients {
 public:
  Gradients(const float* image, int64_t height, int64_t width, double blur)
      : image_(image),
        height_(height),
        width_(width),
        taps_(blur_taps(blur)),
        reach_(taps_.size() / 2),
        sources_(taps_.size()),
        pixels_(taps_.size(), width),
        blurred_(3, width),
        line_(zeroed_floats(width + 2 * (reach_ + 1) + kBlock)) {}

  // Writes [width, kOrientations]: each magnitude, shared between its two nearest orientations.
  UNIVFAST_HOT void histograms(int64_t y, float* target) {
    const int64_t top = std::max<int64_t>(y - 1, 0), bottom = std::min(y + 1, height_ - 1);
    const float *above = blurred(top), *here = blurred(y), *below = blurred(bottom);
    // Extending the row linearly makes the central difference one-sided at its ends.
    float* const row = line_.data() + 1;
    std::copy_n(here, width_, row);
    row[-1] = 2 * row[0] - row[1];
    row[width_] = 2 * row[width_ - 1] - row[width_ - 2];

    std::fill_n(target, width_ * kOrientations, 0.0f);
    const float per_row = 1.0f / (bottom - top);
    for (int64_t x = 0; x < width_; x += kLanes<float>) {
      const auto dx = 0.5f * (load(row + x + 1) - load(row + x - 1));
      const auto dy = per_row * (load(below + x) - load(above + x));
      const auto length = square_root(dx * dx + dy * dy), angle = eighths_of_turn(dy, dx);
      const auto magnitude = length < kMinGradient ? 0 : length;
      const auto lower = __builtin_convertvector(angle, Vector<int32_t>);
      const auto upper_share = magnitude * (angle - __builtin_convertvector(lower, Vector<float>));
      const auto lower_share = magnitude - upper_share;
      const int count = std::min<int64_t>(kLanes<float>, width_ - x);
      for (int lane = 0; lane < count; ++lane) {
        float* const pixel = target + (x + lane) * kOrientations;
        pixel[lower[lane] & (kOrientations - 1)] = lower_share[lane];
        pixel[(lower[lane] + 1) & (kOrientations - 1)] = upper_share[lane];
      }
    }
  }

 private:
  // A copy, because the caller's last row has no room for a block past its end.
  const float* pixels(int64_t y) {
    return pixels_.get(y, [&](float* row) {
      std::copy_n(image_ + y * width_, width_, row);
      std::fill(row + width_, row + round_up(width_, kBlock), 0.0f);
    });
  }

  const float* blurred(int64_t y) {
    return blurred_.get(y, [&](float* row) {
      float* const line = line_.data();
      for (int64_t i = 0; i <= 2 * reach_; ++i) {
        sources_[i] = pixels(std::clamp<int64_t>(y + i - reach_, 0, height_ - 1));
      }
      combine_rows(taps_, sources_.data(), width_, line + reach_);
      std::fill_n(line, reach_, line[reach_]);
      std::fill_n(line + reach_ + width_, reach_, line[reach_ + width_ - 1]);
      std::iota(sources_.begin(), sources_.end(), line);
      combine_rows(taps_, sources_.data(), width_, row);
    });
  }

  const float* const image_;
  const int64_t height_, width_;
  const std::vector<float> taps_;
  const int64_t reach_;
  std::vector<const float*> sources_;
  RowCache pixels_, blurred_;
  const Buffer<float> line_;
};

}  // namespace univfast::UNIVFAST_BACKEND
