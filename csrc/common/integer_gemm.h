// Dot products of rows that are rounded to small integers. They are exact, and up to four times as
// fast as those of floats. With a bound on what the rounding changed, they let the kernels rule out
// most pairs of rows, and compute only the rest exactly.
#pragma once

#include "common/memory.h"
#include "common/simd_lanes.h"

namespace univfast::UNIVFAST_BACKEND {

enum class Precision { int8, int16 };

#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
constexpr Precision kFastestPrecision = Precision::int8;
#else
constexpr Precision kFastestPrecision = Precision::int16;
#endif

// Bytes are signed on the left and unsigned on the right. Without VNNI their products are summed in
// 16 bits, a run of words at a time, which leaves 7 bits for the right and limits sums on the left.
// Arm's sums have 32 bits, but it takes both sides as signed, which also leaves 7 bits.
#if defined(__AVX512VNNI__)
constexpr bool kShortSums = false;
constexpr int kTopByte = 255;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kShortSums = false;
constexpr int kTopByte = 127;
#else
constexpr bool kShortSums = true;
constexpr int kTopByte = 127;
#endif
constexpr int kWordsInRun = 4;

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
#if defined(__AVX512VNNI__)
  // In assembly, because GCC copies the sums to another register around each of these intrinsics.
  if constexpr (precision == Precision::int8) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
  } else {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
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

// The least scale for bytes on the left at which no short sum overflows. `value(word, i)` gives
// what a byte stands for. Besides rounding, the codes of one sum may be off by `excess` in all.
template <class Value>
UNIVFAST_INLINE Floats scale_for_short_sums(int64_t depth, int excess, Value value) {
  Floats most{};
  for (int64_t first = 0; kShortSums && first < depth; first += kWordsInRun) {
    for (int half = 0; half < 4; half += 2) {
      Floats sizes{}, total{};
      for (int64_t word = first; word < std::min(depth, first + kWordsInRun); ++word) {
        const Floats a = value(word, half), b = value(word, half + 1);
        sizes += absolute(a) + absolute(b), total += a + b;
      }
      most = maximum((sizes + absolute(total)) / 2, most);  // of the terms of one sign
    }
  }
  return most / float(INT16_MAX / 127 - kWordsInRun - 1 - excess);
}

using TileOfDots = Words[kTileRows][kTilePanels];

// Both sides are stored as [panel][word], with `depth` words to a row. `left` points at the first
// word of the tile's first row.
template <Precision precision>
UNIVFAST_INLINE void add_tile(TileOfDots& dots, const uint32_t* left, const Words* right,
                              int64_t depth) {
  int64_t step = 0;
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  for (; precision == Precision::int8 && step + kWordsInRun <= depth; step += kWordsInRun) {
    __m256i shorts[kTileRows][kTilePanels];
    unroll<kWordsInRun>([&](int word) {
      unroll<kTileRows>([&](int i) {
        const auto own = __m256i(broadcast(left[(step + word) * kPanelRows + i]));
        unroll<kTilePanels>([&](int j) {
          const __m256i more = _mm256_maddubs_epi16(__m256i(right[j * depth + step + word]), own);
          shorts[i][j] = word ? _mm256_add_epi16(shorts[i][j], more) : more;
          asm("" : "+x"(shorts[i][j]));  // or GCC reorders the sums, and runs out of registers
        });
      });
    });
    unroll<kTileRows>([&](int i) {
      unroll<kTilePanels>([&](int j) {
        dots[i][j] += Words(_mm256_madd_epi16(shorts[i][j], _mm256_set1_epi16(1)));
      });
    });
  }
#elif defined(__aarch64__)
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
  for (; step < depth; ++step) {
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows; ++i) {
      const Words word = broadcast(left[step * kPanelRows + i]);
#pragma GCC unroll 16
      for (int j = 0; j < kTilePanels; ++j) {
        dots[i][j] = add_dots<precision>(dots[i][j], word, right[j * depth + step]);
      }
    }
  }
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
