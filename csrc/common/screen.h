// Cheap, guaranteed bounds on the costs  bias(a) + bias(b) - 2 a.b  of all pairs of rows from two
// matrices. Squared distances and Gaussian log-likelihoods both have this form, so the kernels rule
// out most pairs here and compute only the rest exactly.
//
// Each row is rounded to  a' = scale * code + offset  with integer codes, whose dot products are
// exact and two or four times as fast as those of floats. By Cauchy-Schwarz,
//
//     |a.b - a'.b'|  <=  |a - a'| |b| + |a'| |b - b'|  <=  error(a) length(b) + length(a) error(b).
//
// Rows that are not finite, or so long that a bound could overflow, get NaN bounds. Callers treat
// NaN as "cannot be ruled out".
#pragma once

#include "common/lanes.h"
#include "common/memory.h"

namespace univfast::UNIVFAST_BACKEND {

enum class Precision { int8, int16 };

#if defined(__AVX512VNNI__)
constexpr Precision kFastestPrecision = Precision::int8;
#else
constexpr Precision kFastestPrecision = Precision::int16;
#endif

// Past this, the allowance for rounding would swamp the bounds.
constexpr int64_t kMaxScreenDim = 1 << 18;

// The fastest precision whose dot products of rows this long fit in 32 bits.
inline Precision fastest_precision(int64_t dim) {
  return dim <= 1 << 16 ? kFastestPrecision : Precision::int16;
}

using Floats = Vector<float>;
using Words = Vector<uint32_t>;

// A panel is one row in each lane. A tile of costs stays in registers: rows of the left matrix
// against panels of the right one.
constexpr int kPanelRows = kLanes<float>;
constexpr int kTileRows = kRegisters / 4, kTilePanels = 2;

// Adds, in each lane, the dot product of the codes packed in `left` and `right`.
template <Precision precision>
UNIVFAST_INLINE Words add_dots(Words sums, Words left, Words right) {
#if defined(__AVX512VNNI__)
  // In assembly, because GCC copies the sums to another register around each of these intrinsics.
  if constexpr (precision == Precision::int8) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
  } else {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
  }
  return sums;
#elif defined(__AVX2__)
  return sums + Words(_mm256_madd_epi16(__m256i(left), __m256i(right)));
#elif defined(__SSE2__)
  return sums + Words(_mm_madd_epi16(__m128i(left), __m128i(right)));
#else
  const auto high = [](Words words) { return Words(Vector<int32_t>(words) >> 16); };
  return sums + high(left) * high(right) + high(left << 16) * high(right << 16);
#endif
}

// What the bounds need to know of a row, or of a panel of them, apart from the codes.
template <class V>
struct RowTerms {
  V scale, offset;
  V sum;            // scale * sum(code) + dim * offset / 2
  V error, length;  // the latter is at least that of the row, and of the rounded row
  V bias, slack;    // the true bias lies in [bias, bias + slack]
};

UNIVFAST_INLINE RowTerms<float> lane_of(const RowTerms<Floats>& all, int64_t i) {
  return {all.scale[i],  all.offset[i], all.sum[i],  all.error[i],
          all.length[i], all.bias[i],   all.slack[i]};
}

// How far above its lower bound a cost may lie.
template <class V>
UNIVFAST_INLINE V uncertainty(const RowTerms<float>& left, const RowTerms<V>& right) {
  return 2 * (left.error * right.length + left.length * right.error) + (left.slack + right.slack);
}

// The rounded rows of one of the two matrices.
class CodedRows {
 public:
  enum Side { left, right };

  CodedRows(Side side, Precision precision, int64_t rows, int64_t dim)
      : side_(side),
        precision_(precision),
        dim_(round_up(dim, 4)),
        depth_(dim_ / (precision == Precision::int8 ? 4 : 2)),
        rounding_((dim_ / 2 + 16) * kEpsilon),
        codes_(ceil_div(rows, kPanelRows) * depth_),
        terms_(ceil_div(rows, kPanelRows)) {}

  // Takes a panel as columns, padded with zeros to a multiple of 4. `bias_of` gets the rows'
  // squared lengths, and gives their biases, which must not be negative.
  template <class Bias>
  void set_panel(int64_t panel, const Floats* columns, Bias bias_of) {
    const Floats bias = bias_of(uses_int8() ? encode<kFastestPrecision>(panel, columns)
                                            : encode<Precision::int16>(panel, columns));
    terms_[panel].bias = bias * (1 - 4 * rounding_);
    terms_[panel].slack = bias * (8 * rounding_);
  }

  const RowTerms<Floats>& panel_terms(int64_t panel) const { return terms_[panel]; }

  RowTerms<float> row_terms(uint64_t row) const {
    return lane_of(terms_[row / kPanelRows], row % kPanelRows);
  }

  // Pairs one tile's rows of this left matrix, from `first_row` on, with the first `count` rows of
  // `other`, rounded up to whole tiles. Calls `take(row of the tile, panel, lower bounds,
  // uncertainties)`.
  template <class Take>
  void bound(int64_t first_row, const CodedRows& other, int64_t count, Take take) const {
    if (uses_int8()) return multiply<kFastestPrecision>(first_row, other, count, take);
    multiply<Precision::int16>(first_row, other, count, take);
  }

 private:
  static constexpr float kEpsilon = std::numeric_limits<float>::epsilon();
  static constexpr float kMaxLength = 1e15;

  bool uses_int8() const { return precision_ == Precision::int8; }

  // Returns the squared lengths.
  template <Precision precision>
  UNIVFAST_HOT Floats encode(int64_t panel, const Floats* columns) {
    constexpr int bits = precision == Precision::int8 ? 8 : 16, per_word = 32 / bits;
    Floats low{}, high{}, squares{};
    for (const Floats* x = columns; x < columns + dim_; x += 4) {
      low = smaller(smaller(smaller(x[0], x[1]), smaller(x[2], x[3])), low);
      high = maximum(maximum(maximum(x[0], x[1]), maximum(x[2], x[3])), high);
      squares += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
    }
    const float underflow = 2 * std::sqrt(dim_ * std::numeric_limits<float>::min());
    const Floats length = square_root(squares) + underflow;

    // Bytes span the row's range, signed on the left and unsigned on the right as the instruction
    // wants. Shorts get the length 32000, so that no dot product overflows.
    const Floats scale = (bits == 8 ? (high - low) / 255 : length / 32000) + underflow;
    const Floats offset = bits == 8 ? low + scale * (side_ == left ? 128.f : 0.f) : Floats{};
    const Floats slope = 1 / scale, intercept = -offset * slope;
    Floats code_sum{}, misses{};
    for (int64_t step = 0, depth = depth_; step < depth; ++step) {
      Words word{};
      Floats word_sum{}, word_misses{};
#pragma GCC unroll 16
      for (int i = 0; i < per_word; ++i) {
        const Floats ideal = columns[step * per_word + i] * slope + intercept;
        const Floats shifted = ideal + kRounder<float>, code = shifted - kRounder<float>;
        word |= (Words(shifted) & ((1u << bits) - 1)) << i * bits;
        word_sum += code;
        word_misses += (ideal - code) * (ideal - code);
      }
      codes_[panel * depth + step] = word;
      code_sum += word_sum;
      misses += word_misses;
    }

    // The error also covers float rounding: in the sums above, and in the bounds, whose terms are
    // as large as the product of two rows' extents.
    const Floats extent = length + std::sqrt(float(dim_)) * absolute(offset);
    Floats error = scale * square_root(misses) * (1 + rounding_) + underflow + rounding_ * length +
                   8 * kEpsilon * extent * (extent / length);
    error = length < kMaxLength ? error : std::numeric_limits<float>::quiet_NaN();
    const float factor = side_ == left ? 2 : 1;  // the 2 of 2 a.b
    RowTerms<Floats>& terms = terms_[panel];
    terms.scale = factor * scale;
    terms.offset = factor * offset;
    terms.sum = factor * (scale * code_sum + float(dim_ / 2) * offset);
    terms.error = factor * error;
    terms.length = factor * (length + error);
    return squares;
  }

  template <Precision precision, class Take>
  UNIVFAST_HOT void multiply(int64_t first_row, const CodedRows& other, int64_t count,
                             Take take) const {
    const int64_t depth = depth_, first_lane = first_row % kPanelRows;
    const Words* own = &codes_[first_row / kPanelRows * depth];
    const uint32_t* rows = reinterpret_cast<const uint32_t*>(own) + first_lane;
    const RowTerms<Floats>& own_terms = terms_[first_row / kPanelRows];

    for (int64_t panel = 0; panel * kPanelRows < count; panel += kTilePanels) {
      const Words* theirs = &other.codes_[panel * depth];
      Words dots[kTileRows][kTilePanels] = {};
      for (int64_t step = 0; step < depth; ++step) {
#pragma GCC unroll 16
        for (int i = 0; i < kTileRows; ++i) {
          const Words word = broadcast(rows[step * kPanelRows + i]);
#pragma GCC unroll 16
          for (int j = 0; j < kTilePanels; ++j) {
            dots[i][j] = add_dots<precision>(dots[i][j], word, theirs[j * depth + step]);
          }
        }
      }
#pragma GCC unroll 16
      for (int j = 0; j < kTilePanels; ++j) {
        const RowTerms<Floats> b = other.terms_[panel + j];
#pragma GCC unroll 16
        for (int i = 0; i < kTileRows; ++i) {
          const RowTerms<float> a = lane_of(own_terms, first_lane + i);
          const Floats dot = __builtin_convertvector(Vector<int32_t>(dots[i][j]), Floats);
          Floats bound = a.bias + b.bias - a.error * b.length - a.length * b.error;
          if (precision == Precision::int8) bound = bound - a.sum * b.offset - a.offset * b.sum;
          take(i, panel + j, bound - dot * b.scale * a.scale, uncertainty(a, b));
        }
      }
    }
  }

  Side side_;
  Precision precision_;
  int64_t dim_, depth_;  // in elements, and in words of codes
  float rounding_;       // bounds the relative error of a sum over a row
  Buffer<Words> codes_;  // [panel][word]
  Buffer<RowTerms<Floats>> terms_;
};

}  // namespace univfast::UNIVFAST_BACKEND
