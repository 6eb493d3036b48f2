// hog_histograms: a task is a band of cell rows, whose pixel rows vote across and then down.
#include <numbers>
#include <vector>

#include "common/simd_lanes.h"
#include "common/threads.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int kOrientations = 18, kColors = 3, kWidth = kLanes<float>;
using Floats = Vector<float>;
using Integers = Vector<int32_t>;

// A pixel's vote is split between the cell `first`, which may be -1, and the next one.
struct Vote {
  int64_t first;
  float next_share;

  Vote(int64_t pixel, int64_t cell_size) {
    const double place = (pixel + 0.5) / cell_size - 0.5;
    first = static_cast<int64_t>(std::floor(place));
    next_share = place - first;
  }
};

// The nearest multiple of 20 degrees. A vertical gradient, midway, goes to the smaller.
UNIVFAST_INLINE Integers orientation_of(Floats dx, Floats dy) {
  constexpr float kTangents[] = {0.17632698f, 0.57735027f, 1.19175359f,
                                 2.74747742f};  // 10, 30, ...
  Integers steepness{};
  for (const float tangent : kTangents) steepness -= absolute(dy) > tangent * absolute(dx);
  const Integers upwards = dx < 0 ? 9 - steepness : steepness;
  const Integers downwards = dx <= 0 ? 9 + steepness : steepness > 0 ? 18 - steepness : 0;
  return dy < 0 ? downwards : upwards;
}

class RowVoter {
 public:
  RowVoter(int64_t width, int64_t columns, int64_t cell_size)
      : width_(width),
        stride_(width + kWidth),
        planes_(3 * kColors * stride_),
        sums_((columns + 3) * kOrientations) {
    for (int64_t x = 0; x < width; ++x) votes_.emplace_back(x, cell_size);
  }

  // Keeps the last three rows, with their colours apart.
  void take(const float* pixels, int64_t y) {
    float* __restrict red = plane(y, 0), * __restrict green = plane(y, 1);
    float* __restrict blue = plane(y, 2);
    for (int64_t x = 0, width = width_; x < width; ++x) {
      red[x] = pixels[3 * x], green[x] = pixels[3 * x + 1], blue[x] = pixels[3 * x + 2];
    }
  }

  // Row y's histogram in each column of cells. Its outermost pixels have no gradient.
  const float* vote(int64_t y) {
    std::ranges::fill(sums_, 0);
    float* const sums = sums_.data() + kOrientations;
    for (int64_t x = 1; x < width_ - 1; x += kWidth) {
      Floats energy{}, dx{}, dy{};  // of the colour where the gradient is largest
      for (int color = 0; color < kColors; ++color) {
        const Floats across = load(plane(y, color) + x + 1) - load(plane(y, color) + x - 1);
        const Floats down = load(plane(y + 1, color) + x) - load(plane(y - 1, color) + x);
        const Floats own = across * across + down * down;
        dx = own > energy ? across : dx;
        dy = own > energy ? down : dy;
        energy = maximum(own, energy);
      }
      const Floats magnitudes = square_root(energy);
      const Integers orientations = orientation_of(dx, dy);
      for (int lane = 0; lane < std::min<int64_t>(kWidth, width_ - 1 - x); ++lane) {
        const Vote vote = votes_[x + lane];
        float* bin = sums + vote.first * kOrientations + orientations[lane];
        bin[0] += magnitudes[lane] * (1 - vote.next_share);
        bin[kOrientations] += magnitudes[lane] * vote.next_share;
      }
    }
    return sums;
  }

 private:
  float* plane(int64_t y, int color) { return &planes_[(y % 3 * kColors + color) * stride_]; }

  const int64_t width_, stride_;
  std::vector<float> planes_, sums_;  // `sums_` has room for the votes that miss the grid
  std::vector<Vote> votes_;
};

}  // namespace

void hog_histograms(Context& context, const Array& pixels, int64_t cell_size, const Array& cells) {
  constexpr int64_t kBand = 16;
  const int64_t height = pixels.shape[1], width = pixels.shape[2], rows = cells.shape[1];
  const int64_t bands = ceil_div(rows, kBand), line = cells.shape[2] * kOrientations;
  share_tasks(context.threads, pixels.shape[0] * bands, [&](Tasks& tasks) {
    RowVoter voter(width, cells.shape[2], cell_size);
    for (int64_t task; tasks.next(task);) {
      const float* image = pixels.data<float>() + task / bands * height * width * kColors;
      float* grid = cells.data<float>() + task / bands * rows * line;
      const int64_t top = task % bands * kBand, end = std::min(rows, top + kBand);
      std::fill(grid + top * line, grid + end * line, 0);

      const int64_t first = std::max<int64_t>(0, top * cell_size - cell_size / 2 - 1);
      for (int64_t y = first; y < std::min(height, end * cell_size + cell_size / 2 + 1); ++y) {
        voter.take(image + y * width * kColors, y);
        if (y < first + 2) continue;
        const float* sums = voter.vote(y - 1);
        const Vote vote(y - 1, cell_size);
        for (int64_t row = std::max(top, vote.first); row < std::min(end, vote.first + 2); ++row) {
          const float share = row == vote.first ? 1 - vote.next_share : vote.next_share;
          for (int64_t i = 0; i < line; ++i) grid[row * line + i] += share * sums[i];
        }
      }
    }
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
