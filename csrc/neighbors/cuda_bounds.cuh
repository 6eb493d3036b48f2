// Lower bounds on squared distances, from one float16 matrix product.
//
// With q and b taken from a common centre, |q - b|^2 = |q|^2 + |b|^2 - 2 |q| |b| cos. Unit vectors
// cannot overflow in float16, and their product is within 2^-10 of cos, plus the rounding of its
// sum. As 2 |q| |b| <= |q|^2 + |b|^2, shrinking the first two terms by that much gives a bound.
// An inner product needs no centre, and is at most |q| |b| (cos + that much).
#pragma once

#include "common/cuda_warp.cuh"
#include "neighbors/metric.h"

namespace univfast::UNIVFAST_BACKEND {

class DistanceBound {
 public:
  __device__ DistanceBound(float query_norm, int dim, bool products) : query_norm_(query_norm) {
    const float error = 0x1.4p-10f + dim * 0x1p-21f;
    gain_ = products ? query_norm : 2 * query_norm;
    margin_ = products ? query_norm * error : 0;
    shrink_ = products ? 0 : 1 - error;
  }

  // Higher for nearer bank rows. Spelled out so that every call rounds alike.
  __device__ float coarse_score(float cosine, float bank_norm) const {
    return bank_norm * fmaf(gain_, cosine, fmaf(-shrink_, bank_norm, margin_));
  }

  // NaN where nothing is known. The last term covers vectors too short to have a direction.
  __device__ float least_distance(float coarse_score) const {
    return shrink_ * query_norm_ * query_norm_ - coarse_score - 1e-24f;
  }

 private:
  float query_norm_, gain_, margin_, shrink_;
};

// Any centre is valid, and one inside the bank keeps the bounds tight: a sample's mean will do.
template <class T>
__global__ void find_centre(const T* __restrict__ bank, int size, int dim,
                            float* __restrict__ centre) {
  if (job() >= dim) return;
  constexpr int kSample = 4 * kWarp;
  float sum = 0;
#pragma unroll
  for (int sample = lane(); sample < kSample; sample += kWarp) {
    const float value = widen(bank[int64_t{sample} * size / kSample * dim + job()]);
    sum += fabsf(value) < INFINITY ? value / kSample : 0;
  }
  sum = lane_sum(sum);
  if (lane() == 0) centre[job()] = sum;
}

template <class T>
__global__ void find_inverse_lengths(const T* __restrict__ rows, int64_t count, int dim,
                                     float* __restrict__ factors) {
  if (job() >= count) return;
  const T* row = rows + job() * dim;
  float unit = 0, squares = 0;
  for (int first = 4 * lane(); first < dim; first += 4 * kWarp) {
    for (float value : load_quad(row, first, dim).at) unit = fmaxf(unit, fabsf(value));
  }
  unit = across_lanes(unit, Larger{});
  const float scale = 1 / unit;
  for (int first = 4 * lane(); first < dim; first += 4 * kWarp) {
    for (float value : load_quad(row, first, dim).at) squares += (value * scale) * (value * scale);
  }
  squares = lane_sum(squares);
  if (lane() == 0) factors[job()] = inverse_length(unit, squares);
}

// Splits each row, centred or else times its optional factor, into its norm and a unit vector of
// `padded` elements. The norm NaN keeps a row from being screened out: one too long to square or,
// for inner products, too short.
template <class T>
__global__ void split_into_directions(const T* __restrict__ rows, int count, int dim,
                                      const float* __restrict__ centre,
                                      const float* __restrict__ factors, int padded,
                                      Half* __restrict__ directions, float* __restrict__ norms) {
  if (job() >= count) return;
  const float factor = factors ? factors[job()] : 1;
  const auto centred = [&, row = rows + job() * dim](int first) {
    Quad<float> values = load_quad(row, first, dim);
    const Quad<float> middle = centre ? load_quad(centre, first, dim) : Quad<float>{};
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = values[i] * factor - middle[i];
    return values;
  };
  float square = 0;
  bool nonzero = false;
  for (int first = 4 * lane(); first < dim; first += 4 * kWarp) {
    for (float value : centred(first).at) square += value * value, nonzero |= value != 0;
  }
  square = lane_sum(square);
  const bool has_direction = square > 1e-30f && square < 1e36f;
  const bool too_short = __ballot_sync(kAllLanes, nonzero) && !has_direction && !centre;
  const float scale = 1 / sqrtf(square);
  for (int first = 4 * lane(); first < padded; first += 4 * kWarp) {
    Quad<float> values = centred(first);
    for (float& value : values.at) value = has_direction ? value * scale : 0;
    store_quad(directions + job() * padded, first, padded, values);
  }
  if (lane() == 0) norms[job()] = square < 1e36f && !too_short ? sqrtf(square) : NAN;
}

}  // namespace univfast::UNIVFAST_BACKEND
