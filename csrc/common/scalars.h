// The element types, and conversions that work on the host and on the device.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

// UNIVFAST_INLINE marks maths that CPU and CUDA share, and whatever takes or gives vectors.
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define UNIVFAST_INLINE __host__ __device__ __forceinline__
#else
#define UNIVFAST_INLINE inline __attribute__((always_inline))
#endif

#if defined(__F16C__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

namespace univfast {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which sums over T are taken.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
UNIVFAST_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class Int>
UNIVFAST_INLINE constexpr Int ceil_div(Int count, std::type_identity_t<Int> step) {
  return (count + step - 1) / step;
}

template <class Int>
UNIVFAST_INLINE constexpr Int round_up(Int count, std::type_identity_t<Int> step) {
  return ceil_div(count, step) * step;
}

// float16 without an instruction for it, on one number or on a vector of them. Bits are int32_t.
template <class Float, class Bits>
UNIVFAST_INLINE Float widen_half_bits(Bits half) {
  constexpr int32_t kRebias = (127 - 15) << 23, kLeastNormal = 1 << 23, kInfinite = 31 << 23;
  const Bits size = (half & 0x7fff) << 13;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(size + kRebias + kLeastNormal) - 0x1p-14f);
  const Bits normal = size < kInfinite ? size + kRebias : size + 2 * kRebias;
  return bit_cast<Float>((size < kLeastNormal ? subnormal : normal) | (half & 0x8000) << 16);
}

template <class Bits, class Float>
UNIVFAST_INLINE Bits narrow_to_half_bits(Float value) {
  constexpr int32_t kRebias = (127 - 15) << 23, kLeastNormal = 1 << 23, kInfinite = 31 << 23;
  const Bits bits = bit_cast<Bits>(value), size = bits & 0x7fffffff, rebiased = size - kRebias;
  // Adding a half rounds to a multiple of the least subnormal.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(size) + 0.5f) - bit_cast<int32_t>(0.5f);
  const Bits normal = (rebiased + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits special = 0x7c00 | ((0x7f800000 - size) >> 31 & 0x200);  // infinity, or NaN
  const Bits half = rebiased < kLeastNormal ? subnormal : rebiased < kInfinite ? normal : special;
  return half | (bits >> 16 & 0x8000);
}

UNIVFAST_INLINE float widen(float value) { return value; }
UNIVFAST_INLINE double widen(double value) { return value; }
UNIVFAST_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
UNIVFAST_INLINE float widen(Half value) {
#ifdef __CUDACC__
  return __half2float(__half_raw{value.bits});
#elif defined(__F16C__)
  return _cvtsh_ss(value.bits);
#elif defined(__aarch64__)
  __fp16 half;
  memcpy(&half, &value, sizeof half);
  return half;
#else
  return widen_half_bits<float>(int32_t{value.bits});
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
UNIVFAST_INLINE T narrow(Real<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
#ifdef __CUDACC__
    return {__half_raw(__float2half_rn(value)).x};
#elif defined(__F16C__)
    return {static_cast<uint16_t>(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT))};
#elif defined(__aarch64__)
    const __fp16 half = value;
    Half result;
    memcpy(&result, &half, sizeof result);
    return result;
#else
    return {static_cast<uint16_t>(narrow_to_half_bits<int32_t>(value))};
#endif
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __CUDACC__
    return {__nv_bfloat16_raw(__float2bfloat16_rn(value)).x};
#else
    const uint32_t bits = bit_cast<uint32_t>(value);
    return {
        static_cast<uint16_t>(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
  } else {
    return value;
  }
}

}  // namespace univfast
