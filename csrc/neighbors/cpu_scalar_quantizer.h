// Cheap, guaranteed bounds on the squared distances  |a|^2 + |b|^2 - 2 a.b  of all pairs of rows,
// or on minus their inner products.
//
// Each row is rounded to  a' = scale * code + offset  with integer codes. By Cauchy-Schwarz,
//
//     |a.b - a'.b'|  <=  |a - a'| |b| + |a'| |b - b'|  <=  error(a) length(b) + length(a) error(b).
//
// For distances, both sides are taken from a centre c, which makes them short. For inner products
// only b is. With u the direction of c, a loses its part along u instead:
//
//     a.b  =  (a.u) |c|  +  (a.u) u.(b - c)  +  (a - (a.u) u).(b - c).
//
// Rows that are not finite, or so long that a bound could overflow, get NaN bounds. Callers treat
// NaN as "cannot be ruled out".
#pragma once

#include <numeric>

#include "common/integer_gemm.h"

namespace univfast::UNIVFAST_BACKEND {

// What the bounds need to know of a row, or of a panel of them, apart from the codes.
template <class V>
struct RowTerms {
  V scale, offset;
  V sum;            // scale * sum(code) + dim * offset / 2
  V error, length;  // the latter is at least that of the row, and of the rounded row
  V bias, slack;    // the row's own term, such as its squared length, is in [bias, bias + slack]
  V gain;           // on the left, the factor of the right's bias
};

UNIVFAST_INLINE RowTerms<float> lane_of(const RowTerms<Floats>& all, int64_t i) {
  return {all.scale[i],  all.offset[i], all.sum[i],   all.error[i],
          all.length[i], all.bias[i],   all.slack[i], all.gain[i]};
}

// How far above its lower bound a distance may lie.
template <class V>
UNIVFAST_INLINE V uncertainty(const RowTerms<float>& left, const RowTerms<V>& right) {
  return 2 * (left.error * right.length + left.length * right.error) + (left.slack + right.slack);
}

// More than underflow can take from the length of a row.
inline float lost_length(int64_t dim) {
  return 2 * std::sqrt(dim * std::numeric_limits<float>::min());
}

// The centre, as a direction and a length.
struct Axis {
  Buffer<float> direction;
  float length;

  template <class R>
  Axis(const R* centre, int64_t dim) : direction(round_up(dim, 4)) {
    const double squares = std::inner_product(centre, centre + dim, centre, 0.0);
    length = std::min(std::sqrt(squares), 1e30) + lost_length(dim);
    for (int64_t d = 0; d < round_up(dim, 4); ++d) direction[d] = d < dim ? centre[d] / length : 0;
  }
};

// The rounded rows of the queries, on the left, or of the bank, in memory that is not its own.
class QuantizedRows {
 public:
  enum Side { left, right };

  static int64_t bytes(Side side, Precision precision, int64_t rows, int64_t dim) {
    const QuantizedRows sizes(side, precision, dim);
    return panels_for(rows) * (sizes.stride_ * sizeof(Words) + sizeof(RowTerms<Floats>) +
                               kPanelRows * sizes.outlier_count_ * sizeof(Outlier));
  }

  QuantizedRows(Side side, Precision precision, int64_t rows, int64_t dim, std::byte* memory)
      : QuantizedRows(side, precision, dim) {
    codes_ = reinterpret_cast<Words*>(memory);
    terms_ = reinterpret_cast<RowTerms<Floats>*>(codes_ + panels_for(rows) * stride_);
    outliers_ = reinterpret_cast<Outlier*>(terms_ + panels_for(rows));
  }

  // The bank's rows from one that starts a panel on.
  QuantizedRows from(int64_t row) const {
    QuantizedRows rest = *this;
    rest.codes_ += row / kPanelRows * depth_, rest.terms_ += row / kPanelRows;
    return rest;
  }

  // Takes a panel as columns, padded with zeros to a multiple of 4, and may overwrite them.
  void set_panel(int64_t panel, Floats* columns) {
    encode(panel, columns, side_ == left ? 2 : 1);  // the 2 of 2 a.b
  }

  // The same for inner products.
  void set_panel(int64_t panel, Floats* columns, const Axis& axis) {
    const float* const direction = axis.direction.data();
    const Floats along = sum_over_row([&](int64_t d) { return columns[d] * direction[d]; });
    RowTerms<Floats>& terms = terms_[panel];
    if (side_ == right) {
      encode(panel, columns, 1);
      terms.bias = -along, terms.slack = Floats{};
      return;
    }
    const Floats squares = sum_over_row([&](int64_t d) { return columns[d] * columns[d]; });
    for (int64_t d = 0; d < dim_; ++d) columns[d] -= along * direction[d];
    encode(panel, columns, 1);
    // The sums round by this much for each unit of |b - c| + |c|, which is at least |b|.
    Floats rounding = allowance() * (square_root(squares) + lost_length(dim_));
    const bool tame = axis.length < kMaxLength;
    rounding = squares < (tame ? kMaxLength * kMaxLength : 0) ? rounding : NAN;
    terms.error += rounding, terms.gain = along;
    terms.bias = -(along + rounding) * axis.length, terms.slack = 2 * rounding * axis.length;
  }

  const RowTerms<Floats>& panel_terms(int64_t panel) const { return terms_[panel]; }

  RowTerms<float> row_terms(uint64_t row) const {
    return lane_of(terms_[row / kPanelRows], row % kPanelRows);
  }

  // Pairs one tile's rows of this left matrix, from `first_row` on, with the first `count` rows of
  // `other`, rounded up to whole tiles. Calls `take(row of the tile, panel, lower bounds)`.
  template <class Take>
  void bound(int64_t first_row, const QuantizedRows& other, int64_t count, Take take) const {
    if (uses_int8()) return multiply<kFastestPrecision>(first_row, other, count, take);
    multiply<Precision::int16>(first_row, other, count, take);
  }

 private:
  static constexpr float kEpsilon = std::numeric_limits<float>::epsilon();
  static constexpr float kMaxLength = 1e15;
  static constexpr uint32_t kZeroWord = kShortSums ? 0x80808080 : 0;  // of the bank's bytes

  // Keys made of probabilities have a few elements far above the rest. In a query these
  // outliers get a second byte, worth 32 of the first, so that the scale can suit the rest.
  static constexpr int64_t kMaxOutliers = 4;
  static constexpr int kOutlierScale = 32;
  struct Outlier {
    uint32_t step, word;
  };

  QuantizedRows(Side side, Precision precision, int64_t dim)
      : side_(side),
        precision_(precision),
        dim_(round_up(dim, 4)),
        depth_(dim_ / (uses_int8() ? 4 : 2)),
        stride_(side == left ? words_on_left(precision, depth_) : depth_),
        outlier_count_(side == left && uses_int8() ? std::min(dim / 96, kMaxOutliers) : 0) {}

  static int64_t panels_for(int64_t rows) {
    return round_up(ceil_div(rows, kPanelRows), kTilePanels);
  }

  bool uses_int8() const { return precision_ == Precision::int8; }

  // The relative rounding of a sum over a row here, of that which measures a distance, and of a few
  // more steps.
  float allowance() const { return (dim_ / 4 + dim_ / kPanelRows + 48) * (kEpsilon / 2); }

  void encode(int64_t panel, Floats* columns, float factor) {
    if (uses_int8()) return encode<kFastestPrecision>(panel, columns, factor);
    encode<Precision::int16>(panel, columns, factor);
  }

  template <class Term>
  Floats sum_over_row(Term term) const {
    Floats sum{};
    for (int64_t d = 0; d < dim_; d += 4) sum += term(d) + term(d + 1) + term(d + 2) + term(d + 3);
    return sum;
  }

  // The largest element but for the outliers, or 0.
  Floats highest_inlier(const Floats* columns) const {
    Floats top[kMaxOutliers + 1] = {};
    for (int64_t d = 0; d < dim_; ++d) {
      Floats rest = columns[d];
      for (Floats& place : top) rest = smaller(rest, std::exchange(place, maximum(rest, place)));
    }
    return top[outlier_count_];
  }

  // Takes the second bytes out of the elements above `high`, and returns their worth in codes.
  Floats split_outliers(int64_t panel, Floats* columns, Floats high, Floats scale, Floats offset) {
    Outlier* const outliers = &outliers_[panel * kPanelRows * outlier_count_];
    std::fill_n(outliers, kPanelRows * outlier_count_, Outlier{});
    int found[kPanelRows] = {};
    Floats total{};
    for (uint32_t d = 0; d < dim_; ++d) {
      for (uint32_t lanes = lanes_above(columns[d], high); lanes; lanes &= lanes - 1) {
        const int i = std::countr_zero(lanes);
        const float byte = std::rint((columns[d][i] - offset[i]) / (kOutlierScale * scale[i]));
        if (!(byte >= 1 && byte <= 127) || found[i] == outlier_count_) continue;
        outliers[i * outlier_count_ + found[i]++] = {d / 4, uint32_t(byte) << d % 4 * 8};
        columns[d][i] -= kOutlierScale * byte * scale[i];
        total[i] += kOutlierScale * byte;
      }
    }
    return total;
  }

  template <Precision precision>
  UNIVFAST_HOT void encode(int64_t panel, Floats* columns, float factor) {
    constexpr bool bytes = precision == Precision::int8;
    Floats low{}, high{}, squares{};
    for (const Floats* x = columns; x < columns + dim_; x += 4) {
      low = smaller(smaller(smaller(x[0], x[1]), smaller(x[2], x[3])), low);
      high = maximum(maximum(maximum(x[0], x[1]), maximum(x[2], x[3])), high);
      squares += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
    }
    const Floats top = high;
    if (outlier_count_) high = maximum(highest_inlier(columns), low + (top - low) / 15);
    const float underflow = lost_length(dim_);
    const Floats length = square_root(squares) + underflow;

    // Bytes span the row's range. Shorts get the length 32000, so that no dot product overflows.
    Floats scale = (bytes ? (high - low) / kTopByte : length / 32000) + underflow;
    Floats offset = bytes ? low + scale * (side_ == left ? 128.f : 0.f) : Floats{};
    if (bytes && kShortSums) {  // those sums want codes that are small, and so of both signs
      offset = sum_over_row([&](int64_t d) { return smaller(columns[d], high); }) / float(dim_);
      const auto value = [&](int64_t word, int i) {
        return columns[4 * word + i] > high ? 0 : columns[4 * word + i] - offset;
      };
      // An outlier leaves up to kOutlierScale / 2 in its first byte, which adds under 1 to a
      // length.
      scale = maximum(maximum(high - offset, offset - low), (top - offset) / kOutlierScale) / 127;
      scale = maximum(scale_for_short_sums(depth_, outlier_count_, value), scale);
      if (side_ == left) {
        const int excess = outlier_count_ ? kOutlierScale / 2 : 0;
        scale = maximum(scale_for_short_pairs(depth_, excess, value), scale);
      }
      scale += underflow;
    }
    const Floats slope = 1 / scale, intercept = -offset * slope;
    Floats code_sum =
        outlier_count_ ? split_outliers(panel, columns, high, scale, offset) : Floats{};
    Floats misses{};
    Words* const codes = &codes_[panel * stride_];
    for (int64_t step = 0, depth = depth_; step < depth; ++step) {
      Floats word_sum{}, word_misses{};
      codes[step] = pack_codes<precision>([&](int i) {
        const Floats ideal = columns[step * kCodesPerWord<precision> + i] * slope + intercept;
        const Floats shifted = ideal + kRounder<float>, code = shifted - kRounder<float>;
        word_sum += code;
        word_misses += (ideal - code) * (ideal - code);
        return shifted;
      });
      if (bytes && side_ == right) codes[step] ^= kZeroWord;
      code_sum += word_sum;
      misses += word_misses;
    }
    if (bytes && kShortSums && side_ == left) set_zero_point(codes, depth_, kZeroWord);

    // The error also covers float rounding: in the sums above, and in the bounds, whose terms are
    // as large as the product of two rows' extents.
    const float rounding = (dim_ / 2 + 16) * kEpsilon;
    const Floats extent = length + std::sqrt(float(dim_)) * absolute(offset);
    Floats error = scale * square_root(misses) * (1 + rounding) + underflow + rounding * length +
                   8 * kEpsilon * extent * (extent / length);
    error = length < kMaxLength ? error : std::numeric_limits<float>::quiet_NaN();
    terms_[panel] = {.scale = factor * scale,
                     .offset = factor * offset,
                     .sum = factor * (scale * code_sum + float(dim_ / 2) * offset),
                     .error = factor * error,
                     .length = factor * (length + error),
                     .bias = squares * (1 - allowance()),
                     .slack = squares * (2 * allowance()),
                     .gain = broadcast(1.f)};
  }

  template <Precision precision, class Take>
  UNIVFAST_HOT void multiply(int64_t first_row, const QuantizedRows& other, int64_t count,
                             Take take) const {
    const int64_t depth = depth_, outlier_count = precision == Precision::int8 ? outlier_count_ : 0;
    const uint32_t* const rows = row_in_panels(codes_, first_row, stride_);
    const Outlier* const outliers = &outliers_[first_row * outlier_count];
    RowTerms<float> own[kTileRows];
    uint32_t starts[kTileRows] = {};  // take the bank's zero point out of the outliers' products
    for (int i = 0; i < kTileRows; ++i) {
      own[i] = row_terms(first_row + i);
      for (int64_t p = 0; kShortSums && p < outlier_count; ++p) {
        const Words word = broadcast(outliers[i * outlier_count + p].word);
        starts[i] -= add_dots<precision>(Words{}, word, broadcast(kZeroWord))[0];
      }
    }

    for (int64_t panel = 0; panel * kPanelRows < count; panel += kTilePanels) {
      const Words* const theirs = &other.codes_[panel * depth];
      TileOfDots dots;
      for_each_dot([&](int i, int j) { dots[i][j] = broadcast(starts[i]); });
      for (int64_t p = 0; p < outlier_count; ++p) {
        for_each_dot([&](int i, int j) {
          const Outlier outlier = outliers[i * outlier_count + p];
          dots[i][j] = add_dots<precision>(dots[i][j], broadcast(outlier.word),
                                           theirs[j * depth + outlier.step]);
        });
      }
      for_each_dot([&](int i, int j) { dots[i][j] *= kOutlierScale; });
      add_tile<precision>(dots, rows, theirs, depth);
      const RowTerms<Floats> terms[] = {other.terms_[panel], other.terms_[panel + 1]};
      for_each_dot([&](int i, int j) {
        const RowTerms<float>& a = own[i];
        const RowTerms<Floats>& b = terms[j];
        Floats bound = a.bias + a.gain * b.bias - a.error * b.length - a.length * b.error;
        if (precision == Precision::int8) bound = bound - a.sum * b.offset - a.offset * b.sum;
        take(i, panel + j, bound - to_floats(dots[i][j]) * b.scale * a.scale);
      });
    }
  }

  Side side_;
  Precision precision_;
  int64_t dim_, depth_;  // in elements, and in words of codes
  int64_t stride_;       // between panels
  int64_t outlier_count_;
  Words* codes_ = nullptr;  // [panel][word]
  RowTerms<Floats>* terms_ = nullptr;
  Outlier* outliers_ = nullptr;  // [row][outlier]
};

}  // namespace univfast::UNIVFAST_BACKEND
