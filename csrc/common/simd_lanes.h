// Moving rows of a matrix into the lanes of vectors, and the maths done on them there.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "common/simd.h"

// Marks an inner loop: all that it calls is inlined, so its arrays of vectors stay in registers.
#define UNIVFAST_HOT __attribute__((flatten, noinline))

// Clang's flatten reaches only one call deep, so `unroll` asks again for its own body.
#if defined(__clang__)
#define UNIVFAST_UNROLLED __attribute__((always_inline, flatten))
#else
#define UNIVFAST_UNROLLED __attribute__((always_inline))
#endif

namespace univfast::UNIVFAST_BACKEND {

template <class R>
constexpr R kInfinity = std::numeric_limits<R>::infinity();

// Calls `body` with each constant from 0 to count - 1, so that arrays it indexes stay in registers.
template <int count, class Body>
UNIVFAST_INLINE void unroll(Body&& body) {
  [&]<int... i>(std::integer_sequence<int, i...>) UNIVFAST_UNROLLED {
    (body(std::integral_constant<int, i>()), ...);
  }(std::make_integer_sequence<int, count>());
}

// The smaller in each lane; `current` where either is NaN.
template <class V>
UNIVFAST_INLINE V smaller(V candidate, V current) {
  return candidate < current ? candidate : current;
}

template <class V>
UNIVFAST_INLINE V square_root(V vector) {
  for (int lane = 0; lane < kLanes<Element<V>>; ++lane) vector[lane] = std::sqrt(vector[lane]);
  return vector;
}

// `size` must not be negative.
template <class V>
UNIVFAST_INLINE V with_sign_of(V source, V size) {
  using Words = Vector<IntegerLike<Element<V>>>;
  return bit_cast<V>((bit_cast<Words>(source) & bit_cast<Words>(-V{})) | bit_cast<Words>(size));
}

template <class V>
UNIVFAST_INLINE V absolute(V vector) {
  using Words = Vector<IntegerLike<Element<V>>>;
  return bit_cast<V>(bit_cast<Words>(vector) & ~bit_cast<Words>(-V{}));
}

// Adding this rounds a small number to an integer, which the sum's low bits then hold.
template <class R>
constexpr R kRounder = R(1.5) / std::numeric_limits<R>::epsilon();

// Makes lane i of columns[d] the element d of row i, where `read(i, d)` gives that row's vector
// from element d on. Writes `dim` columns, rounded up to whole vectors.
template <class V, class Read>
UNIVFAST_INLINE void transpose_rows(int64_t dim, V* columns, Read read) {
  constexpr int lanes = kLanes<Element<V>>;
  for (int64_t d = 0; d < dim; d += lanes) {
    V square[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) square[i] = read(i, d);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) columns[d + i] = square[i];
  }
}

// The vector of a row from element d on, with zeros past the row's end.
template <class T>
UNIVFAST_INLINE Vector<Real<T>> load_within(const T* row, int64_t d, int64_t dim) {
  return d + kLanes<Real<T>> <= dim ? load(row + d) : load_first(row + d, dim - d);
}

template <class T>
UNIVFAST_INLINE void store_within(T* row, int64_t d, int64_t dim, Vector<Real<T>> vector) {
  d + kLanes<Real<T>> <= dim ? store(row + d, vector) : store_first(row + d, vector, dim - d);
}

// Lane i of the result is lane places[i] of `vector`.
UNIVFAST_INLINE Vector<int32_t> permute(Vector<int32_t> vector, Vector<int32_t> places) {
#if defined(__clang__)
  return __builtin_shufflevector(vector, places);
#else
  return __builtin_shuffle(vector, places);
#endif
}

// Writes the lanes that `mask` picks, side by side. `target` needs room for a whole vector.
template <class T>
UNIVFAST_INLINE void store_picked(T* target, Vector<T> vector, uint32_t mask) {
#if defined(__AVX512F__)
  const auto bits = __m512i(vector);  // merged into, as in list_lanes
  store_bits(target, sizeof(T) == 4 ? _mm512_mask_compress_epi32(bits, mask, bits)
                                    : _mm512_mask_compress_epi64(bits, mask, bits));
#elif defined(__aarch64__)
  static constexpr auto kBytesPicked = [] {
    std::array<std::array<uint8_t, kVectorBytes>, 1 << kLanes<T>> lists{};
    for (size_t bits = 0; bits < lists.size(); ++bits) {
      for (size_t byte = 0, count = 0; byte < kVectorBytes; ++byte) {
        if (bits >> byte / sizeof(T) & 1) lists[bits][count++] = byte;
      }
    }
    return lists;
  }();
  store_bits(target, vqtbl1q_u8(uint8x16_t(vector), vld1q_u8(kBytesPicked[mask].data())));
#else
  // A wide lane moves as two words. AVX2 has no other shuffle, and Clang 19 miscompiles SSE2's.
  if (sizeof(T) == 8) mask = (mask & 1) * 3 | (mask & 2) * 6 | (mask & 4) * 12 | (mask & 8) * 24;
  int32_t order[kLanes<int32_t>];
  list_lanes(order, mask, 0);
  store_bits(target, permute(bit_cast<Vector<int32_t>>(vector), load(order)));
#endif
}

// The entries at `places`, modulo the size, of a small table. Shuffles beat the gather instruction.
template <int size>
UNIVFAST_INLINE Vector<float> look_up(const float* table, Vector<int32_t> places) {
#if defined(__AVX512F__)
  if constexpr (size == 2 * kLanes<float>) {
    return _mm512_permutex2var_ps(load(table), __m512i(places), load(table + kLanes<float>));
  } else {
    const auto low = look_up<size / 2>(table, places);
    const auto high = look_up<size / 2>(table + size / 2, places);
    return (places & size / 2) == 0 ? low : high;
  }
#else
  Vector<float> values{};
  for (int lane = 0; lane < kLanes<float>; ++lane) values[lane] = table[places[lane] & (size - 1)];
  return values;
#endif
}

// The mask of the lanes that lie within `count` elements, which must be positive.
template <class R>
UNIVFAST_INLINE uint32_t first_lanes(int64_t count) {
  return (1u << std::min<int64_t>(count, kLanes<R>)) - 1;
}

// Lists the places of the masks that are not 0, and returns how many there are. Where few are,
// this saves listing the others' lanes. It reads and writes whole vectors.
UNIVFAST_INLINE int32_t list_marked(int32_t* places, const int32_t* masks, int32_t count) {
  int32_t marked = 0;
  for (int32_t first = 0; first < count; first += kLanes<int32_t>) {
    const uint32_t any = lanes_above(load(masks + first), Vector<int32_t>{});
    marked += list_lanes(places + marked, any & first_lanes<int32_t>(count - first), first);
  }
  return marked;
}

// How many sums `add_up_each` finishes at once.
template <class R>
constexpr int kSumsAtOnce = std::min(4, kLanes<R>);

// Lane i of the result is the sum of the lanes of sums[i], added in the same order for every i.
template <int run = 1, class V, int count>
UNIVFAST_INLINE V add_up_each(V (&sums)[count]) {
  if constexpr (run == kLanes<Element<V>>) {
    return sums[0];
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < count; i += 2 * run) {
      V other = sums[run < count ? i + run : i];
      swap_runs<run>(sums[i], other);
      sums[i] += other;
    }
    return add_up_each<2 * run>(sums);
  }
}

// A median of medians of `samples` (a power of 3) rows spread evenly from `first` to `end`, lane by
// lane. Unlike a mean, it ignores outliers.
template <class Read>
auto typical_of_rows(int64_t first, int64_t end, int samples, const Read& read)
    -> decltype(read(first)) {
  if (samples == 1 || end - first < 3) return read(first);
  const int64_t third = (end - first) / 3;
  const auto a = typical_of_rows(first, first + third, samples / 3, read);
  const auto b = typical_of_rows(first + third, end - third, samples / 3, read);
  const auto c = typical_of_rows(end - third, end, samples / 3, read);
  return maximum(smaller(a, b), smaller(maximum(a, b), c));
}

}  // namespace univfast::UNIVFAST_BACKEND
