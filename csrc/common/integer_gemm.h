// Dot products of rows that are rounded to small integers. They are exact, and up to four times as
// fast as those of floats. With a bound on what the rounding changed, they let the kernels rule out
// most pairs of rows, and compute only the rest exactly.
#pragma once

#include "common/memory.h"
#include "common/simd_lanes.h"

// What goes before an instruction of VNNI, if there are any. They have two encodings.
#if defined(__AVX512VNNI__)
#define UNIVFAST_VNNI ""
#elif defined(__AVXVNNI__)
#define UNIVFAST_VNNI "%{vex%} "
#endif

namespace univfast::UNIVFAST_BACKEND {

enum class Precision { int8, int16 };

#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
constexpr Precision kFastestPrecision = Precision::int8;
#else
constexpr Precision kFastestPrecision = Precision::int16;
#endif

// Bytes are signed on the left and unsigned on the right. Without VNNI their products are summed in
// 16 bits, a run of words at a time, with one sum for each half of a word.
#if defined(__AVX2__) && !defined(UNIVFAST_VNNI)
constexpr bool kShortSums = true;
#else
constexpr bool kShortSums = false;
#endif
constexpr int kWordsInRun = 16;

// Arm takes both sides as signed, which leaves 7 bits for the right.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int kTopByte = 127;
#else
constexpr int kTopByte = 255;
#endif

// Past this, the allowance for rounding would swamp the bounds.
constexpr int64_t kMaxScreenDim = 1 << 18;

// The fastest precision whose dot products of rows this long fit in 32 bits.
inline Precision fastest_precision(int64_t dim) {
  return dim <= 65'000 ? kFastestPrecision : Precision::int16;
}

using Floats = Vector<float>;
using Words = Vector<uint32_t>;

// A panel is one row in each lane. A tile of costs stays in registers: rows of the left matrix
// against panels of the right one.
constexpr int kPanelRows = kLanes<float>;
constexpr int kTileRows = std::min(kRegisters / 4, kPanelRows), kTilePanels = 2;

// Adds, in each lane, the dot product of the codes packed in `left` and `right`.
template <Precision precision>
UNIVFAST_INLINE Words add_dots(Words sums, Words left, Words right) {
#if defined(UNIVFAST_VNNI)
  // In assembly, because GCC copies the sums to another register around each of these intrinsics.
  if constexpr (precision == Precision::int8) {
    asm(UNIVFAST_VNNI "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
  } else {
    asm(UNIVFAST_VNNI "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
  }
  return sums;
#elif defined(__AVX2__)
  if constexpr (precision == Precision::int8) {
    left = Words(_mm256_maddubs_epi16(__m256i(right), __m256i(left)));
    right = Words(_mm256_set1_epi16(1));
  }
  return sums + Words(_mm256_madd_epi16(__m256i(left), __m256i(right)));
#elif defined(__SSE2__)
  return sums + Words(_mm_madd_epi16(__m128i(left), __m128i(right)));
#elif defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD)
  if constexpr (precision == Precision::int8) {
    return Words(vdotq_s32(int32x4_t(sums), int8x16_t(left), int8x16_t(right)));
  }
#endif
  const auto a = int16x8_t(left), b = int16x8_t(right);
  return sums +
         Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#else
  const auto high = [](Words words) { return Words(Vector<int32_t>(words) >> 16); };
  return sums + high(left) * high(right) + high(left << 16) * high(right << 16);
#endif
}

// The same for bytes, into two short sums in each lane. These may wrap around on the way.
UNIVFAST_INLINE Words add_short_dots(Words sums, [[maybe_unused]] Words left,
                                     [[maybe_unused]] Words right) {
#if defined(__AVX2__) && !defined(UNIVFAST_VNNI)
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(right), __m256i(left));
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(pairs));  // or GCC reorders the sums, and spills them
#endif
  return sums;
}

template <Precision precision>
constexpr int kCodesPerWord = precision == Precision::int8 ? 4 : 2;

// Packs the codes `shifted(0)`, `shifted(1)` ..., each of which has had kRounder added.
template <Precision precision, class Shifted>
UNIVFAST_INLINE Words pack_codes(Shifted shifted) {
  constexpr int bits = 32 / kCodesPerWord<precision>;
  Words word{};
#pragma GCC unroll 16
  for (int i = 0; i < kCodesPerWord<precision>; ++i) {
    word |= (Words(shifted(i)) & ((1u << bits) - 1)) << i * bits;
  }
  return word;
}

// By Cauchy-Schwarz, a short sum fits if the codes that meet in it have a length of at most 181 on
// each side, where those on the right are taken from their zero point. This is the least scale that
// ensures it. `value(word, i)` gives what a byte stands for. Besides rounding, the codes' length
// may be off by `excess`.
template <class Value>
UNIVFAST_INLINE Floats scale_for_short_sums(int64_t depth, int excess, Value value) {
  static_assert(kWordsInRun <= 16, "rounding adds less than 3 to a length");
  Floats most{};
  for (int64_t first = 0; kShortSums && first < depth; first += kWordsInRun) {
    Floats squares[4] = {};
    for (int64_t word = first; word < std::min(depth, first + kWordsInRun); ++word) {
      unroll<4>([&](int i) { squares[i] += value(word, i) * value(word, i); });
    }
    most = maximum(maximum(squares[0] + squares[1], squares[2] + squares[3]), most);
  }
  return square_root(most) / float(181 - 3 - excess);
}

// On the left, the two products of half a word must not saturate either. Here `excess` is in the
// sum of their codes.
template <class Value>
UNIVFAST_INLINE Floats scale_for_short_pairs(int64_t depth, int excess, Value value) {
  Floats most{};
  for (int64_t word = 0; kShortSums && word < depth; ++word) {
    for (int half = 0; half < 4; half += 2) {
      const Floats a = value(word, half), b = value(word, half + 1);
      most = maximum(maximum(maximum(absolute(a), absolute(b)), absolute(a + b)), most);
    }
  }
  return most / float(INT16_MAX / kTopByte - 1 - excess);
}

// A row on the left has its codes, and then the short sums that start each run.
inline int64_t words_on_left(Precision precision, int64_t depth) {
  return depth + (kShortSums && precision == Precision::int8 ? ceil_div(depth, kWordsInRun) : 0);
}

// Completes a panel of bytes on the left, for a right whose bytes stand for 0 at those of `zero`.
// Returns what to start the dot products from, so that they count from there.
UNIVFAST_INLINE Words set_zero_point(Words* left, int64_t depth, uint32_t zero) {
  Words start{};
  for (int64_t first = 0; first < depth; first += kWordsInRun) {
    Words run{};
    for (int64_t word = first; word < std::min(depth, first + kWordsInRun); ++word) {
      run = kShortSums ? add_short_dots(run, left[word], broadcast(zero))
                       : add_dots<kFastestPrecision>(run, left[word], broadcast(zero));
    }
    if (kShortSums) left[depth + first / kWordsInRun] = Words(-Vector<uint16_t>(run));
    if (!kShortSums) start -= run;
  }
  return start;
}

using TileOfDots = Words[kTileRows][kTilePanels];

// Calls `body(row, panel)` for each vector of a tile.
template <class Body>
UNIVFAST_INLINE void for_each_dot(Body body) {
  unroll<kTilePanels>([&](int j) { unroll<kTileRows>([&](int i) { body(i, j); }); });
}

// Both sides are stored as [panel][word], with `depth` words of codes to a row. `left` points at
// the first word of the tile's first row.
template <Precision precision>
UNIVFAST_INLINE void add_tile(TileOfDots& dots, const uint32_t* left, const Words* right,
                              int64_t depth) {
  const auto add_word = [=](TileOfDots& sums, int64_t word, auto add) {
    unroll<kTileRows>([&](int i) {
      const Words own = broadcast(left[word * kPanelRows + i]);
      unroll<kTilePanels>(
          [&](int j) { sums[i][j] = add(sums[i][j], own, right[j * depth + word]); });
    });
  };
  int64_t step = 0;
  if constexpr (kShortSums && precision == Precision::int8) {
    for (const uint32_t* starts = left + depth * kPanelRows; step < depth; starts += kPanelRows) {
      TileOfDots shorts;
      for_each_dot([&](int i, int j) { shorts[i][j] = broadcast(starts[i]); });
      const int64_t end = std::min(depth, step + kWordsInRun);
#pragma GCC unroll 4
      for (; step < end; ++step) add_word(shorts, step, add_short_dots);
      for_each_dot([&](int i, int j) {
        dots[i][j] = add_dots<Precision::int16>(dots[i][j], shorts[i][j], broadcast(0x10001u));
      });
    }
  }
#if defined(__aarch64__)
  static_assert(kTileRows == kPanelRows, "one load brings a word of each row of the tile");
  if constexpr (precision == Precision::int16) {
    // The two codes of a word are summed apart, and joined at the end.
    int32x4_t lows[kTileRows][kTilePanels] = {}, highs[kTileRows][kTilePanels] = {};
    for (; step < depth; ++step) {
      unroll<kTileRows>([&](int i) {
        const auto own = int16x8_t(broadcast(left[step * kPanelRows + i]));
        unroll<kTilePanels>([&](int j) {
          const auto theirs = int16x8_t(right[j * depth + step]);
          lows[i][j] = vmlal_s16(lows[i][j], vget_low_s16(own), vget_low_s16(theirs));
          highs[i][j] = vmlal_high_s16(highs[i][j], own, theirs);
        });
      });
    }
    unroll<kTileRows>([&](int i) {
      unroll<kTilePanels>([&](int j) { dots[i][j] += Words(vpaddq_s32(lows[i][j], highs[i][j])); });
    });
  }
#if defined(__ARM_FEATURE_DOTPROD)
  for (; step < depth; ++step) {
    const auto own = load_bits<int8x16_t>(left + step * kPanelRows);
    unroll<kTileRows>([&](auto i) {
      unroll<kTilePanels>([&](int j) {
        const auto theirs = int8x16_t(right[j * depth + step]);
        dots[i][j] = Words(vdotq_laneq_s32(int32x4_t(dots[i][j]), theirs, own, decltype(i)::value));
      });
    });
  }
#endif
#endif
  for (; step < depth; ++step) add_word(dots, step, add_dots<precision>);
}

// Where a row starts among panels of `depth` vectors each.
template <class V>
UNIVFAST_INLINE Element<V>* row_in_panels(V* panels, int64_t row, int64_t depth) {
  return reinterpret_cast<Element<V>*>(panels + row / kPanelRows * depth) + row % kPanelRows;
}

UNIVFAST_INLINE Floats to_floats(Words dots) {
  return __builtin_convertvector(Vector<int32_t>(dots), Floats);
}

}  // namespace univfast::UNIVFAST_BACKEND
