// Vectors as wide as the instruction set being compiled, and the intrinsics that they need.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <utility>

#include "common/scalars.h"

namespace univfast::UNIVFAST_BACKEND {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int lanes>
struct VectorOf {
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
  return bit_cast<Vector<float>>(
      __builtin_convertvector(load_bits<Shorts>(source), Vector<uint32_t>) << 16);
}

UNIVFAST_INLINE Vector<float> load(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_bits<__m128i>(source));
#else
  return Vector<float>{widen(source[0]), widen(source[1]), widen(source[2]), widen(source[3])};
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
#else
  for (int lane = 0; lane < kLanes<float>; ++lane) target[lane] = narrow<Half>(vector[lane]);
#endif
}

// Loads the first `count` lanes, and `fill` into the rest.
template <class T>
UNIVFAST_INLINE Vector<Real<T>> load_first(const T* source, int count, Real<T> fill = 0) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_mask_loadu_ps(broadcast(fill), _bzhi_u32(-1, count), source);
  }
#endif
  auto vector = broadcast(fill);
  for (int lane = 0; lane < count; ++lane) vector[lane] = widen(source[lane]);
  return vector;
}

template <class T>
UNIVFAST_INLINE void store_first(T* target, Vector<Real<T>> vector, int count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_mask_storeu_ps(target, _bzhi_u32(-1, count), vector);
  }
#endif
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

// Bit i is set where lane i is not below `bound`, so also where either is NaN.
template <class V>
UNIVFAST_INLINE uint32_t lanes_not_below(V vector, V bound) {
  [[maybe_unused]] constexpr bool single = std::is_same_v<V, Vector<float>>;
#if defined(__AVX512F__)
  if constexpr (single) return _mm512_cmp_ps_mask(vector, bound, _CMP_NLT_UQ);
  if constexpr (!single) return _mm512_cmp_pd_mask(vector, bound, _CMP_NLT_UQ);
#elif defined(__AVX2__)
  if constexpr (single) return _mm256_movemask_ps(_mm256_cmp_ps(vector, bound, _CMP_NLT_UQ));
  if constexpr (!single) return _mm256_movemask_pd(_mm256_cmp_pd(vector, bound, _CMP_NLT_UQ));
#else
  uint32_t mask = 0;
  for (int lane = 0; lane < kLanes<Element<V>>; ++lane) {
    mask |= uint32_t{!(vector[lane] < bound[lane])} << lane;
  }
  return mask;
#endif
}

}  // namespace univfast::UNIVFAST_BACKEND
