// The element types, and conversions that work on the host and on the device.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

// UNIVFAST_INLINE marks maths that CPU and CUDA share. It is always inlined, so that no copy
// compiled for one instruction set can end up serving another.
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define UNIVFAST_INLINE __host__ __device__ __forceinline__
#else
#define UNIVFAST_INLINE inline __attribute__((always_inline))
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

UNIVFAST_INLINE float widen(float value) { return value; }
UNIVFAST_INLINE double widen(double value) { return value; }
UNIVFAST_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
UNIVFAST_INLINE float widen(Half value) {
#ifdef __CUDACC__
  return __half2float(__half_raw{value.bits});
#else
  return bit_cast<_Float16>(value);
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
UNIVFAST_INLINE T narrow(Real<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
#ifdef __CUDACC__
    return {__half_raw(__float2half_rn(value)).x};
#else
    return bit_cast<Half>(static_cast<_Float16>(value));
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
