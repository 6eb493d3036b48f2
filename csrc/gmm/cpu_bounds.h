// Cheap, guaranteed lower bounds on a mixture's costs. In the units of a typical component, with
// the descriptor y, the mean m and the inverse variances a:
//
//     cost = (base + sum a m^2) + sum y^2 - 2 L.R,    L = [a m, 1 - a],    R = [y, y^2 / 2].
//
// L is rounded to L' and R to R', both multiples of integer codes. If R's codes are `step` apart,
//
//     |L.R - L'.R'|  <=  |L - L'| |R| + sum |L'| step / 2.
//
// Rows that are not finite, or so long that a bound could overflow, get NaN bounds, which rule out
// nothing.
#pragma once

#include "gmm/cpu_log_likelihoods.h"

namespace univfast::UNIVFAST_BACKEND {

class MixtureScreen {
 public:
  const int64_t depth;  // words of codes in a row

  // Rough counts of cycles for one descriptor: to compute all its costs, to screen them, and to
  // compute one that passed.
  struct Effort {
    double all, screening, pair;

    explicit Effort(const Mixture<float>& mixture)
        : all(mixture.size * (mixture.dim + 10.0) / kPanelRows),
          screening(
              (mixture.size * (mixture.dim * (kBytes && kShortSums ? 1.3 : 1) / kPerWord + 6) +
               4 * mixture.dim) /
              kPanelRows),
          pair(1.5 * mixture.padded_dim / kPanelRows + 6) {}
  };

  // Whether screening so many descriptors could repay coding the components.
  static bool suits(const Mixture<float>& mixture, int64_t descriptors) {
    const Effort effort(mixture);
    return descriptors >= 64 && effort.screening + 2 * effort.pair < effort.all &&
           fastest_precision(2 * mixture.dim) == kPrecision && 2 * mixture.dim < kMaxScreenDim;
  }

  MixtureScreen(const Mixture<float>& mixture, int threads)
      : depth(ceil_div(2 * mixture.dim, kPerWord)),
        size_(mixture.size),
        dim_(depth * kPerWord / 2),
        rounding_((dim_ + 32) * std::numeric_limits<float>::epsilon()),
        centre_(mixture.padded_dim),
        unit_(mixture.padded_dim),
        codes_(mixture.padded_size / kPanelRows * words_on_left(kPrecision, depth)),
        terms_(mixture.padded_size) {
    for (int64_t d = 0; d < mixture.padded_dim; d += kPanelRows) {
      const auto mean = [&](int64_t k) { return load(mixture.mean(k) + d); };
      const auto inverse_std = [&](int64_t k) { return load(mixture.inverse_std(k) + d); };
      store(&centre_[d], typical_of_rows(0, mixture.size, 27, mean));
      store(&unit_[d], typical_of_rows(0, mixture.size, 27, inverse_std));
    }
    share_tasks(threads, mixture.padded_size / kPanelRows, [&](Tasks& tasks) {
      const Buffer<Floats> columns(2 * mixture.padded_dim);
      for (int64_t panel; tasks.next(panel);) set_components(mixture, panel, columns.data());
    });
  }

  // A vector of a descriptor's y, from its x.
  Floats standardise(Floats x, int64_t d) const {
    return (x - load(&centre_[d])) * load(&unit_[d]);
  }

  // What the bounds need to know of a panel of descriptors, apart from the codes.
  struct Panel {
    Floats step, length;
    Floats squares;  // sum y^2, which the bounds leave out
  };

  // Codes a panel of descriptors, given as columns of y.
  UNIVFAST_HOT Panel encode(const Floats* columns, Words* codes) const {
    Floats most[kPerWord / 2] = {}, squares[kPerWord / 2] = {}, fourths[kPerWord / 2] = {};
    for (const Floats* y = columns; y < columns + dim_; y += kPerWord / 2) {
      unroll<kPerWord / 2>([&](int i) {
        const Floats square = y[i] * y[i];
        most[i] = maximum(square, most[i]);
        squares[i] += square;
        fourths[i] += square * square;
      });
    }
    if constexpr (kBytes) {
      most[0] = maximum(most[0], std::end(most)[-1]);
      squares[0] += std::end(squares)[-1], fourths[0] += std::end(fourths)[-1];
    }
    const Floats length = square_root(squares[0] + fourths[0] / 4);
    const auto value = [&](int64_t word, int i) {
      const Floats y = columns[word * (kPerWord / 2) + i / 2];
      return i % 2 ? y * y * 0.5f : y;
    };
    const Floats range =
        maximum(square_root(most[0]) * (1.f / (kZero - 1)), most[0] * (0.5f / kTopByte));
    const Floats step = kTiny + (kBytes ? maximum(scale_for_short_sums(depth, 0, value), range)
                                        : length * (1 / kShortLength));
    const Floats slope = 1 / step;
    for (int64_t word = 0, end = depth; word < end; ++word) {
      codes[word] = pack_codes<kPrecision>([&](int i) {
        const Floats y = columns[word * (kPerWord / 2) + i / 2];
        return i % 2 ? y * y * (slope / 2) + kRounder<float>
                     : y * slope + (kRounder<float> + kZero);
      });
    }
    return {step, within_range(length), squares[0]};
  }

  // For a tile's panels of descriptors, fills `lower` [panel][component] with bounds that leave out
  // sum y^2. Gives `least`, which in all likelihood is a little above the least such cost.
  UNIVFAST_HOT void bound(DescriptorBlock<float>& block, const Words* codes,
                          const Panel (&panels)[kTilePanels], Floats* lower, int64_t stride,
                          Floats (&least)[kTilePanels]) const {
    // Rounding errors behave like noise, and stay within this share of their bound.
    const float likely = std::min(1.f, 2.3f / std::sqrt(float(dim_)));
    Floats lowest[kTilePanels];
    unroll<kTilePanels>([&](int j) { lowest[j] = broadcast(kInfinity<float>); });
    for (int64_t k = 0; k < size_; k += kTileRows) {
      const Terms* const terms = &terms_[k];
      block.fetch_ahead();
      TileOfDots dots;
      unroll<kTileRows>([&](int i) {
        unroll<kTilePanels>([&](int j) { dots[i][j] = broadcast(terms[i].start); });
      });
      const uint32_t* const rows =
          row_in_panels(codes_.data(), k, words_on_left(kPrecision, depth));
      add_tile<kPrecision>(dots, rows, codes, depth);
      unroll<kTileRows>([&](int i) {
        const Terms own = terms[i];
        unroll<kTilePanels>([&](int j) {
          const Floats estimate = own.bias - to_floats(dots[i][j]) * panels[j].step * own.scale;
          const Floats error = own.error * panels[j].length + own.size * panels[j].step;
          lower[j * stride + k + i] = estimate - error;
          lowest[j] = smaller(estimate + likely * error, lowest[j]);
        });
      });
    }
    unroll<kTilePanels>([&](int j) { least[j] = lowest[j]; });
  }

  // Bounds the relative error of sum y^2, and its effect on the costs.
  float rounding() const { return rounding_; }

 private:
  static constexpr Precision kPrecision = kFastestPrecision;
  static constexpr bool kBytes = kPrecision == Precision::int8;
  static constexpr int kPerWord = kCodesPerWord<kPrecision>;
  static constexpr int kZero = kBytes ? (kTopByte + 1) / 2 : 0;  // the code of y = 0
  static constexpr float kShortLength = 32000;  // so that no dot product of shorts overflows
  static constexpr float kTiny = 1e-18;

  // A component's part in the bounds, with the 2 of 2 L.R.
  struct Terms {
    uint32_t start;  // takes kZero back out of the dot products
    float bias, scale, error, size;
  };

  static Floats within_range(Floats length) {
    return length < 1e15f ? length : std::numeric_limits<float>::quiet_NaN();
  }

  UNIVFAST_HOT void set_components(const Mixture<float>& mixture, int64_t panel, Floats* columns) {
    const int64_t first = panel * kPanelRows;
    transpose_rows(2 * mixture.padded_dim, columns,
                   [&](int i, int64_t d) { return load(mixture.mean(first + i) + d); });
    Floats* const halves[] = {columns, columns + mixture.padded_dim};
    Floats bias = load(mixture.bases() + first), most{}, squares{};
    for (int64_t d = 0; d < dim_; ++d) {
      const Floats m = (halves[0][d] - centre_[d]) * unit_[d];
      const Floats ratio = d < mixture.dim ? halves[1][d] * (1 / unit_[d]) : broadcast(1.f);
      const Floats a = ratio * ratio, linear = halves[0][d] = a * m, square = halves[1][d] = 1 - a;
      bias += linear * m;
      most = maximum(maximum(absolute(linear), absolute(square)), most);
      squares += linear * linear + square * square;
    }
    const Floats length = within_range(square_root(squares));
    const auto value = [&](int64_t word, int i) {
      return halves[i % 2][word * (kPerWord / 2) + i / 2];
    };
    const Floats for_short_sums =
        maximum(scale_for_short_sums(depth, 0, value), scale_for_short_pairs(depth, 0, value));
    const Floats scale =
        kTiny + (kBytes ? maximum(for_short_sums, most / 127) : length / kShortLength);
    const Floats slope = 1 / scale;
    Words* const codes = &codes_[panel * words_on_left(kPrecision, depth)];
    Floats misses{}, sizes{};
    for (int64_t word = 0; word < depth; ++word) {
      codes[word] = pack_codes<kPrecision>([&](int i) {
        const Floats ideal = value(word, i) * slope;
        const Floats shifted = ideal + kRounder<float>, code = shifted - kRounder<float>;
        misses += (ideal - code) * (ideal - code);
        sizes += absolute(code);
        return shifted;
      });
    }
    const Floats error = scale * square_root(misses) * (1 + 2 * rounding_) + rounding_ * length;
    const Words start = kBytes ? set_zero_point(codes, depth, kZero * 0x10001) : Words{};
    for (int i = 0; i < kPanelRows; ++i) {
      terms_[first + i] = {start[i], bias[i] * (1 - rounding_), 2 * scale[i], 2 * error[i],
                           scale[i] * sizes[i] * (1 + 2 * rounding_)};
    }
  }

  const int64_t size_, dim_;  // the latter fills whole words
  const float rounding_;
  Buffer<float> centre_, unit_;
  Buffer<Words> codes_;  // [panel][word]
  Buffer<Terms> terms_;
};

}  // namespace univfast::UNIVFAST_BACKEND
