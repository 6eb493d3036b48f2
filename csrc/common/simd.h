// Vectors as wide as the instruction set being compiled, and the intrinsics that they need.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "common/scalars.h"

#if !__has_builtin(__builtin_shufflevector)  // GCC 11, where the result must be as wide as `low`
#define __builtin_shufflevector(low, high, ...) \
  __builtin_shuffle(low, high, decltype((low) < (high)){__VA_ARGS__})
#endif

namespace univfast::UNIVFAST_BACKEND {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

// Empty for the 16-bit floats, so that overloads which name a vector of them drop out.
template <class T, int lanes>
struct VectorOf {};

template <class T, int lanes>
  requires std::is_arithmetic_v<T>
struct VectorOf<T, lanes> {
  typedef T type __attribute__((vector_size(lanes * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int lanes = kLanes<T>>
using Vector = typename VectorOf<T, lanes>::type;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class T>
UNIVFAST_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};  // subtracting zero keeps the sign of a zero, and compiles to nothing
}

// The signed integer as wide as R. Comparing two Vector<R> gives a vector of these, -1 for true.
template <class R>
using IntegerLike = std::conditional_t<sizeof(R) == 8, int64_t, int32_t>;

// 0, 1, 2, ...
template <class R>
UNIVFAST_INLINE Vector<IntegerLike<R>> lane_numbers() {
  return []<size_t... lane>(std::index_sequence<lane...>) {
    return Vector<IntegerLike<R>>{lane...};
  }(std::make_index_sequence<kLanes<R>>());
}

template <class V, class T>
UNIVFAST_INLINE V load_bits(const T* source) {
  V vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class V, class T>
UNIVFAST_INLINE void store_bits(T* target, V vector) {
  memcpy(target, &vector, sizeof vector);
}

// Loads one vector's worth of elements from any address, widening the 16-bit types.
template <class T>
UNIVFAST_INLINE Vector<T> load(const T* source) {
  return load_bits<Vector<T>>(source);
}

using Shorts = Vector<uint16_t, kLanes<float>>;

UNIVFAST_INLINE Vector<float> load(const BFloat16* source) {
#if defined(__AVX512F__)  // GCC would widen each half apart
  const auto bits =
      Vector<uint32_t>(_mm512_maskz_cvtepu16_epi32(0xffff, load_bits<__m256i>(source)));
#elif defined(__AVX2__)
  const auto bits = Vector<uint32_t>(_mm256_cvtepu16_epi32(load_bits<__m128i>(source)));
#elif defined(__aarch64__)
  const auto bits = Vector<uint32_t>(vmovl_u16(load_bits<uint16x4_t>(source)));
#else
  const auto bits = __builtin_convertvector(load_bits<Shorts>(source), Vector<uint32_t>);
#endif
  return bit_cast<Vector<float>>(bits << 16);
}

UNIVFAST_INLINE Vector<float> load(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_bits<__m128i>(source));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_bits<float16x4_t>(source));
#else
  const auto bits = __builtin_convertvector(load_bits<Shorts>(source), Vector<int32_t>);
  return widen_half_bits<Vector<float>>(bits);
#endif
}

// Stores a vector to any address, rounding to the 16-bit types.
template <class T>
UNIVFAST_INLINE void store(T* target, Vector<T> vector) {
  store_bits(target, vector);
}

UNIVFAST_INLINE void store(BFloat16* target, Vector<float> vector) {
  const auto bits = bit_cast<Vector<uint32_t>>(vector);
  const auto rounded = vector != vector ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(target, __builtin_convertvector(rounded, Shorts));
}

UNIVFAST_INLINE void store(Half* target, Vector<float> vector) {
#if defined(__AVX512F__)
  store_bits(target, _mm512_maskz_cvtps_ph(0xffff, vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store_bits(target, _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  store_bits(target, vcvt_f16_f32(vector));
#else
  store_bits(target, __builtin_convertvector(narrow_to_half_bits<Vector<int32_t>>(vector), Shorts));
#endif
}

// Loads the first `count` lanes, and `fill` into the rest.
template <class T>
UNIVFAST_INLINE Vector<Real<T>> load_first(const T* source, int count, Real<T> fill = 0) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_mask_loadu_ps(broadcast(fill), _bzhi_u32(-1, count), source);
  } else if constexpr (sizeof(T) == 2) {
    T padded[kLanes<float>];
    store_bits(padded, _mm256_maskz_loadu_epi16(_bzhi_u32(-1, count), source));
    return lane_numbers<float>() < count ? load(padded) : broadcast(fill);
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    const auto wanted = lane_numbers<float>() < count;
    return wanted ? _mm256_maskload_ps(source, bit_cast<__m256i>(wanted)) : broadcast(fill);
  }
#endif
  if (count == kLanes<Real<T>>) return load(source);
  auto vector = broadcast(fill);
  for (int lane = 0; lane < count; ++lane) vector[lane] = widen(source[lane]);
  return vector;
}

template <class T>
UNIVFAST_INLINE void store_first(T* target, Vector<Real<T>> vector, int count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_mask_storeu_ps(target, _bzhi_u32(-1, count), vector);
  } else if constexpr (sizeof(T) == 2) {
    T rounded[kLanes<float>];
    store(rounded, vector);
    return _mm256_mask_storeu_epi16(target, _bzhi_u32(-1, count), load_bits<__m256i>(rounded));
  }
#endif
  if (count == kLanes<Real<T>>) return store(target, vector);
  for (int lane = 0; lane < count; ++lane) target[lane] = narrow<T>(vector[lane]);
}

// The larger in each lane; `current` where either is NaN.
template <class V>
UNIVFAST_INLINE V maximum(V candidate, V current) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float>>) {
    return _mm512_maskz_max_ps(0xffff, candidate, current);
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm256_max_ps(candidate, current);
#endif
  return candidate > current ? candidate : current;
}

// Folds all lanes into one, pairwise. `combine` takes and returns whole vectors.
template <class V, int distance = sizeof(V) / sizeof(Element<V>) / 2, class Combine>
UNIVFAST_INLINE Element<V> fold(V vector, Combine combine) {
  if constexpr (distance == 0) {
    return vector[0];
  } else {
    const V swapped = [&]<size_t... lane>(std::index_sequence<lane...>) {
      return __builtin_shufflevector(vector, vector, (lane ^ distance)...);
    }(std::make_index_sequence<sizeof(V) / sizeof(Element<V>)>());
    return fold<V, distance / 2>(combine(vector, swapped), combine);
  }
}

template <class V>
UNIVFAST_INLINE Element<V> sum_of_lanes(V vector) {
  return fold(vector, [](V left, V right) { return left + right; });
}

template <class V>
UNIVFAST_INLINE Element<V> max_of_lanes(V vector) {
  return fold(vector, [](V left, V right) { return maximum(left, right); });
}

// Bit i is set where lane i of a comparison's result is true.
#if defined(__AVX512F__)
template <class Mask>
UNIVFAST_INLINE uint32_t true_lanes(Mask mask) {
  asm("" : "+k"(mask));  // or GCC 12 may spill the mask in 16 bits, and read it back in 32
  return mask;
}
#else
template <class Truths>
UNIVFAST_INLINE uint32_t true_lanes(Truths truths) {
  constexpr bool single = sizeof(Element<Truths>) == 4;
#if defined(__AVX2__)
  return single ? _mm256_movemask_ps(__m256(truths)) : _mm256_movemask_pd(__m256d(truths));
#elif defined(__SSE2__)
  return single ? _mm_movemask_ps(__m128(truths)) : _mm_movemask_pd(__m128d(truths));
#elif defined(__aarch64__)
  return vaddvq_u32(uint32x4_t(truths) &
                    (single ? uint32x4_t{1, 2, 4, 8} : uint32x4_t{1, 0, 2, 0}));
#else
  return sum_of_lanes(truths & (1 << lane_numbers<std::conditional_t<single, float, double>>()));
#endif
}
#endif

// Bit i is set where lane i is not below `bound`, so also where either is NaN.
template <class V>
UNIVFAST_INLINE uint32_t lanes_not_below(V vector, V bound) {
  [[maybe_unused]] constexpr bool single = std::is_same_v<V, Vector<float>>;
#if defined(__AVX512F__)
  if constexpr (single) return true_lanes(_mm512_cmp_ps_mask(vector, bound, _CMP_NLT_UQ));
  if constexpr (!single) return true_lanes(_mm512_cmp_pd_mask(vector, bound, _CMP_NLT_UQ));
#elif defined(__AVX2__)
  if constexpr (single) return _mm256_movemask_ps(_mm256_cmp_ps(vector, bound, _CMP_NLT_UQ));
  if constexpr (!single) return _mm256_movemask_pd(_mm256_cmp_pd(vector, bound, _CMP_NLT_UQ));
#else
  return true_lanes(vector < bound) ^ ((1u << kLanes<Element<V>>)-1);
#endif
}

// Bit i is set where lane i is above `bound`, or either is NaN.
template <class V>
UNIVFAST_INLINE uint32_t lanes_above(V vector, V bound) {
  constexpr bool integers = std::is_integral_v<Element<V>>;
#if defined(__AVX512F__)
  constexpr bool single = sizeof(Element<V>) == 4;
  if constexpr (integers) {
    const auto left = bit_cast<__m512i>(vector), right = bit_cast<__m512i>(bound);
    return single ? true_lanes(_mm512_cmpgt_epi32_mask(left, right))
                  : true_lanes(_mm512_cmpgt_epi64_mask(left, right));
  } else if constexpr (single) {
    return true_lanes(_mm512_cmp_ps_mask(vector, bound, _CMP_NLE_UQ));
  } else {
    return true_lanes(_mm512_cmp_pd_mask(vector, bound, _CMP_NLE_UQ));
  }
#else
  if constexpr (integers) return true_lanes(vector > bound);
  return true_lanes(vector <= bound) ^ ((1u << kLanes<Element<V>>)-1);
#endif
}

// Writes first + i for each set bit i of a mask of lanes, and returns how many there are. `target`
// needs room for a whole vector.
UNIVFAST_INLINE int list_lanes(int32_t* target, uint32_t mask, int32_t first) {
#if defined(__AVX512F__)
  // The zeroing form waits for its target register's old value on AMD, and takes twice as long.
  const auto numbers = __m512i(lane_numbers<float>() + first);
  store_bits(target, _mm512_mask_compress_epi32(numbers, mask, numbers));
  return std::popcount(mask);
#else
  struct List {
    int32_t lanes[kLanes<int32_t>], count;
  };
  static constexpr auto kLists = [] {
    std::array<List, 1 << kLanes<int32_t>> lists{};
    for (size_t bits = 0; bits < lists.size(); ++bits) {
      for (int lane = 0; lane < kLanes<int32_t>; ++lane) {
        if (bits >> lane & 1) lists[bits].lanes[lists[bits].count++] = lane;
      }
    }
    return lists;
  }();
  store(target, load(kLists[mask].lanes) + first);
  return kLists[mask].count;
#endif
}

// Swaps the odd runs of `run` lanes in `low` with the even ones in `high`.
template <int run, class V>
UNIVFAST_INLINE void swap_runs(V& low, V& high) {
  constexpr int lanes = sizeof(V) / sizeof(Element<V>);
  [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
    const V evens = __builtin_shufflevector(low, high, (i & run ? lanes + i - run : i)...);
    high = __builtin_shufflevector(low, high, (i & run ? lanes + i : i + run)...);
    low = evens;
  }(std::make_integer_sequence<int, lanes>());
}

// Transposes a square of vectors, by swapping ever smaller blocks across the diagonal.
template <class V, size_t lanes, size_t block = lanes / 2>
UNIVFAST_INLINE void transpose(V (&rows)[lanes]) {
  if constexpr (block > 0) {
#pragma GCC unroll 16
    for (size_t row = 0; row < lanes; ++row) {
      if (!(row & block)) swap_runs<block>(rows[row], rows[row + block]);
    }
    transpose<V, lanes, block / 2>(rows);
  }
}

// Writes one aligned cache line without first reading it, and without keeping it in the cache.
// Other threads see it only after finish_streaming().
UNIVFAST_INLINE void stream_line(void* target, const void* source) {
  for (int byte = 0; byte < 64; byte += kVectorBytes) {
    float* place = reinterpret_cast<float*>(static_cast<char*>(target) + byte);
    const auto bits = load_bits<Vector<float>>(static_cast<const char*>(source) + byte);
#if defined(__AVX512F__)
    _mm512_stream_ps(place, bits);
#elif defined(__AVX2__)
    _mm256_stream_ps(place, bits);
#elif defined(__SSE2__)
    _mm_stream_ps(place, bits);
#else
    store_bits(place, bits);
#endif
  }
}

UNIVFAST_INLINE void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

}  // namespace univfast::UNIVFAST_BACKEND
