// The mixture as the kernels read it, prepared by one launch.
//
// A log-likelihood is offset - E, with the energy E = sum(a (x - mean)^2) and a = 1 / (2 variance).
// The screen gets M - E, where M = sum(a mean^2), as a float16 product of [x, x^2] with
// [2 a mean, -a], on standardised coordinates. Rounding x, its square and the coefficients to
// u = 2^-11 moves E by at most u (4 E + 8 sqrt(E M) + 4 M) <= 8 u (E + M), which bounds each
// log-likelihood from both sides.
#pragma once

#include "common/cuda_launch.cuh"
#include "common/cuda_warp.cuh"
#include "gmm/encodings.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kWordComponents = 32;  // one mask word, and one step of the screen's outer loop
constexpr int kStepDims = 16;        // one step of its inner loop
constexpr int kWordTiles = kWordComponents / 8;

// The limits within which the dense kernels keep posteriors and z^2 to a few parts in 10,000
// at the very worst.
constexpr float kMaxDenseEnergy = 1 << 16;  // M
constexpr float kMaxContestedEnergy = 512;  // M g (1 - g), for any descriptor
constexpr float kMaxDenseTerm = 512;        // a, and a mean^2, in any dimension
constexpr float kMaxDenseSquare = 1024;     // x^2, in any dimension
constexpr float kMinDenseTerm = 0x1p-10f;   // a

// Why the dense kernels' result does not stand.
struct FallbackFlags {
  bool mixture, data;
};

// Two floats, each as the sum of two float16 values.
struct SplitPair {
  uint32_t high, low;

  __device__ SplitPair(float first, float second) : high(pack_halves(first, second)) {
    const float2 rounded = unpack_halves(high);
    low = pack_halves(first - rounded.x, second - rounded.y);
  }
};

struct Mixture {
  int components, words;
  int dim, padded_dim;  // padded with zeros to a multiple of 32
  float error;          // relative to E + M

  float *centre, *scale;              // [padded_dim], to standardise
  float *means, *inverse_deviations;  // [32 words, padded_dim]
  float* offsets;                     // [32 words]
  float *upper, *lower;               // [32 words], the constant terms of the two bounds
  uint4* coefficients;                // [words, steps, kWordTiles, 32 lanes], and two spare steps

  // Only for the dense kernels; null if they do not run.
  FallbackFlags* fallback;
  float *constants, *mean_energies;  // [32 words]: offset - M, and M
  float2* standardised;              // [32 words, padded_dim]: the mean, and 1 / deviation
  uint4* split_coefficients;         // [2 words, padded_dim / 8, high and low, 32 lanes]

  __device__ bool is_settled() const { return fallback && !fallback->mixture && !fallback->data; }

  UNIVFAST_INLINE int steps() const { return padded_dim / kStepDims; }

  __device__ float upper_bound(float product, float term) const {
    return product * (1 / (1 + error)) + term;
  }
  __device__ float lower_bound(float product, float term) const {
    return product * (1 / (1 - error)) + term;
  }
};

// Any centre and scale are valid, so a few components will do for them.
__device__ inline float2 centre_and_scale(const float* means, const float* variances,
                                          int components, int dim) {
  constexpr int kSample = 16;
  float sampled[kSample], centre = 0, spread = 0;
#pragma unroll
  for (int i = 0; i < kSample; ++i) {
    const int64_t at = int64_t{i} * components / kSample * dim;
    sampled[i] = means[at];
    centre += sampled[i] / kSample;
    spread += variances[at] / kSample;
  }
#pragma unroll
  for (float mean : sampled) spread += (mean - centre) * (mean - centre) / kSample;
  return {centre, rsqrtf(spread)};
}

// Where the two coefficients of component k and dimension d go, in float16 elements. Components
// are dealt out so that a lane's eight products in a row are one byte of the mask word.
__device__ inline int64_t coefficient_place(int k, int d, int steps) {
  const int within = k % kWordComponents, tile = within % 8 / 2;
  const int column = within / 8 * 2 + within % 2, owner = 4 * column + d % kStepDims / 4;
  const int64_t step = int64_t{k / kWordComponents} * steps + d / kStepDims;
  return ((step * kWordTiles + tile) * kWarp + owner) * 8 + d % 4 / 2 * 4 + d % 2;
}

// Stores the coefficient of component k for one column of [x, x^2], as multiply_add takes its `a`.
__device__ inline void store_split(const Mixture& mixture, int k, int column, float coefficient) {
  const int step = k / 16 * (mixture.padded_dim / 8) + column / kStepDims;
  const int owner = k % 8 * 4 + column % 8 / 2;
  uint16_t* high =
      reinterpret_cast<uint16_t*>(mixture.split_coefficients + 2 * step * kWarp + owner) +
      column % 16 / 8 * 4 + k % 16 / 8 * 2 + column % 2;
  const SplitPair split(coefficient, 0);
  high[0] = split.high, high[8 * kWarp] = split.low;
}

static __global__ void pack_mixture(const float* __restrict__ weights,
                                    const float* __restrict__ means,
                                    const float* __restrict__ variances, Mixture mixture) {
  const int k = static_cast<int>(job()), dim = mixture.dim;
  const bool real = k < mixture.components;
  Half* coefficients = reinterpret_cast<Half*>(mixture.coefficients);
  float log_determinant = 0, mean_energy = 0, underflow = 0;
  bool suits_dense = true;
  for (int d = lane(); d < mixture.padded_dim; d += kWarp) {
    float2 frame{0, 0};
    float mean = 0, inverse_deviation = 0, linear = 0, quadratic = 0, standard = 0, inverse_std = 0;
    if (real && d < dim) {
      frame = centre_and_scale(means + d, variances + d, mixture.components, dim);
      const float variance = variances[int64_t{k} * dim + d];
      mean = means[int64_t{k} * dim + d];
      inverse_deviation = 1 / sqrtf(variance);
      log_determinant += logf(variance);

      standard = (mean - frame.x) * frame.y, inverse_std = inverse_deviation / frame.y;
      quadratic = inverse_std * inverse_std / 2;
      linear = 2 * quadratic * standard;
      mean_energy += quadratic * standard * standard;
      suits_dense &=
          quadratic > kMinDenseTerm && quadratic * fmaxf(standard * standard, 1) < kMaxDenseTerm;
      // A subnormal float16 is off by up to 2^-25, times the other factor, which is under 2^16.
      underflow +=
          0x1p-24f * (quadratic + fabsf(linear)) + (quadratic < 0x1p-14f ? 0x1p-8f : 0x1p-16f);
      if (!(quadratic < 6e4f && fabsf(linear) < 6e4f)) underflow = INFINITY, quadratic = linear = 0;
    }
    if (k == 0) mixture.centre[d] = frame.x, mixture.scale[d] = frame.y;
    mixture.means[int64_t{k} * mixture.padded_dim + d] = mean;
    mixture.inverse_deviations[int64_t{k} * mixture.padded_dim + d] = inverse_deviation;
    if (mixture.fallback) {
      mixture.standardised[k * mixture.padded_dim + d] = {standard, inverse_std};
      store_split(mixture, k, d, linear);
      store_split(mixture, k, mixture.padded_dim + d, -quadratic);
    }
    const int64_t place = coefficient_place(k, d, mixture.steps());
    coefficients[place] = narrow<Half>(linear);
    coefficients[place + 2] = narrow<Half>(-quadratic);
  }
  const float offset = (real ? logf(weights[k]) : -INFINITY) - lane_sum(log_determinant) / 2;
  mean_energy = lane_sum(mean_energy);
  const float slack = mixture.error * mean_energy + lane_sum(underflow);
  if (mixture.fallback) {
    if (!(suits_dense && mean_energy < kMaxDenseEnergy && offset < INFINITY))
      mixture.fallback->mixture = true;
    if (lane() == 0)
      mixture.constants[k] = offset - mean_energy, mixture.mean_energies[k] = mean_energy;
  }
  if (lane() > 0) return;
  // Infinite slack gives bounds that are infinite or NaN, and those never rule anything out.
  mixture.offsets[k] = offset;
  mixture.upper[k] = mixture.upper_bound(slack - mean_energy, offset);
  mixture.lower[k] = mixture.lower_bound(-slack - mean_energy, offset);
}

inline Mixture prepare_mixture(const Gpu& gpu, const Array& weights, const Array& means,
                               const Array& variances, bool try_dense) {
  Mixture mixture{};
  mixture.components = checked_size("the number of components", means.rows());
  mixture.words = ceil_div(mixture.components, kWordComponents);
  mixture.dim = checked_size("the length of a descriptor", means.columns());
  mixture.padded_dim = round_up(mixture.dim, 32);
  mixture.error = 0x1.08p-8f + mixture.dim * 0x1p-19f;  // the float32 sums add a little

  const int64_t count = int64_t{mixture.words} * kWordComponents, width = mixture.padded_dim;
  checked_size("the size of the means", count * width);
  const int64_t spare = 2 * kWordComponents * kStepDims;
  // The dense kernels keep all sums in one block's registers.
  const bool dense = try_dense && width <= 128 && count <= (width <= 64 ? 256 : 128);
  float* next = gpu.context.scratch<float>(2 * width + 3 * count + 3 * count * width + spare +
                                           (dense ? 32 + 2 * count + 4 * count * width : 0));
  const auto take = [&](int64_t size) { return (next += size) - size; };
  mixture.centre = take(width), mixture.scale = take(width);
  mixture.means = take(count * width), mixture.inverse_deviations = take(count * width);
  mixture.offsets = take(count), mixture.upper = take(count), mixture.lower = take(count);
  if (dense) {
    mixture.fallback = reinterpret_cast<FallbackFlags*>(take(32));
    mixture.constants = take(count), mixture.mean_energies = take(count);
    mixture.standardised = reinterpret_cast<float2*>(take(2 * count * width));
    mixture.split_coefficients = reinterpret_cast<uint4*>(take(2 * count * width));
    gpu.fill(mixture.fallback, 0, sizeof(FallbackFlags));
  }
  mixture.coefficients = reinterpret_cast<uint4*>(next);
  gpu.launch(pack_mixture, warp_per_job(count), weights.data<float>(), means.data<float>(),
             variances.data<float>(), mixture);
  return mixture;
}

}  // namespace univfast::UNIVFAST_BACKEND
