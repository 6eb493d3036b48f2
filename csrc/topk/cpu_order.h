// How the CPU kernels read scores of each type, and which of two is the better.
//
// An order gives the scores in lanes of 32 or 64 bits, and turns those into signed keys that are
// higher for better scores. Passes over a whole row compare the lanes themselves, which is cheaper.
#pragma once

#include "common/array.h"
#include "common/simd_lanes.h"
#include "common/sort_keys.h"
#include "topk/ranking.h"

namespace univfast::UNIVFAST_BACKEND {

template <class T, bool largest>
struct FloatOrder {
  using Stored = T;
  using Score = Real<T>;
  using Key = IntegerLike<Score>;
  using Lanes = Vector<Score>;
  static constexpr Score kWorstNumber = largest ? -kInfinity<Score> : kInfinity<Score>;
  static constexpr Key kWorstKey = largest ? -std::bit_cast<Key>(kInfinity<Score>) : kNoKey<Key>;

  Score score(T stored) const { return widen(stored); }
  Lanes read(const T* source) const { return load(source); }
  Lanes read_first(const T* source, int count) const { return load_first(source, count); }

  static Vector<Key> keys(Lanes scores) { return largest ? keys_of(scores) : ~keys_of(scores); }
  static Lanes bound(Key key) { return broadcast(score_of<Score>(largest ? key : ~key)); }

  // `current` where either is NaN.
  static Lanes better(Lanes candidate, Lanes current) {
    return largest ? maximum(candidate, current) : smaller(candidate, current);
  }

  // The mask of the better lanes. It may have more if the bound is NaN.
  static uint32_t beyond(Lanes scores, Lanes bound) {
    if (largest) return lanes_above(scores, bound);
    return lanes_above(bound, scores) & ~lanes_above(scores, scores);
  }
};

template <class T>
struct IntegerOrder {
  using Stored = T;
  using Key = IntegerLike<T>;
  using Score = Key;
  using Lanes = Vector<Key>;
  static constexpr Key kWorstNumber = kNoKey<Key>, kWorstKey = kNoKey<Key>;

  T flipped_bits = 0;  // as dispatch_integers gives them

  Score score(T stored) const { return stored ^ flipped_bits; }
  Lanes read(const T* source) const {
    return widened(source) ^ Key { flipped_bits };
  }

  Lanes read_first(const T* source, int count) const {
    T padded[kLanes<T>] = {};
#if defined(__AVX512F__)
    store_bits(padded, _mm512_maskz_loadu_epi8(_bzhi_u64(-1, count * sizeof(T)), source));
#else
    std::copy_n(source, count, padded);
#endif
    return read(padded);
  }

  static Lanes keys(Lanes scores) { return scores; }
  static Lanes bound(Key key) { return broadcast(key); }
  static Lanes better(Lanes candidate, Lanes current) { return maximum(candidate, current); }
  static uint32_t beyond(Lanes scores, Lanes bound) { return lanes_above(scores, bound); }

 private:
  // GCC would widen each half apart.
  static Lanes widened(const T* source) {
    if constexpr (sizeof(T) == sizeof(Key)) return load_bits<Lanes>(source);
#if defined(__AVX512F__)
    if (sizeof(T) == 1)
      return Lanes(_mm512_maskz_cvtepi8_epi32(0xffff, load_bits<__m128i>(source)));
    return Lanes(_mm512_maskz_cvtepi16_epi32(0xffff, load_bits<__m256i>(source)));
#elif defined(__AVX2__)
    if (sizeof(T) == 2) return Lanes(_mm256_cvtepi16_epi32(load_bits<__m128i>(source)));
    return Lanes(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(source))));
#else
    return __builtin_convertvector(load_bits<Vector<T, kLanes<Key>>>(source), Lanes);
#endif
  }
};

// The keys of a vector of scores, of which only `available` may be read.
template <class Order>
UNIVFAST_INLINE auto read_keys(const Order& order, const typename Order::Stored* source,
                               int64_t available) {
  const bool whole = available >= kLanes<typename Order::Key>;
  return order.keys(whole ? order.read(source) : order.read_first(source, available));
}

// How many scores come before the first from which vectors do not straddle cache lines.
template <class T>
UNIVFAST_INLINE int64_t before_aligned(const T* scores) {
  return -(reinterpret_cast<uintptr_t>(scores) / sizeof(T)) % kLanes<IntegerLike<T>>;
}

// Calls `body(order)` with the order of this element type.
template <class Body>
void dispatch_order(Dtype dtype, bool largest, Body body) {
  if (is_integer(dtype)) {
    return dispatch_integers(dtype, largest, [&]<class T>(T bits) { body(IntegerOrder<T>{bits}); });
  }
  dispatch(dtype, [&]<class T>() {
    largest ? body(FloatOrder<T, true>()) : body(FloatOrder<T, false>());
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
