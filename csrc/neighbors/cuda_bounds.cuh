// Lower bounds on squared distances, from one float16 matrix product.
//
// With q and b taken from a common centre, |q - b|^2 = |q|^2 + |b|^2 - 2 |q| |b| cos. Unit vectors
// cannot overflow in float16, and their product is within 2^-10 of cos, plus the rounding of its
// sum. As 2 |q| |b| <= |q|^2 + |b|^2, shrinking the first two terms by that much gives a bound.
#pragma once

#include "common/cuda_warp.cuh"

namespace univfast::UNIVFAST_BACKEND {

class DistanceBound {
 public:
  __device__ DistanceBound(float query_norm, int dim)
      : query_norm_(query_norm), shrink_(1 - 0x1.4p-10f - dim * 0x1p-21f) {}

  // Higher for nearer bank rows. Spelled out so that every call rounds alike.
  __device__ float coarse_score(float cosine, float bank_norm) const {
    return bank_norm * fmaf(2 * query_norm_, cosine, -shrink_ * bank_norm);
  }

  // NaN where nothing is known. The last term covers vectors too short to have a direction.
  __device__ float least_distance(float coarse_score) const {
    return shrink_ * query_norm_ * query_norm_ - coarse_score - 1e-24f;
  }

 private:
  float query_norm_, shrink_;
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

// Splits each centred row into its norm and a unit vector of `padded` elements. A row too long to
// square gets the norm NaN, which keeps it from being screened out.
template <class T>
__global__ void split_into_directions(const T* __restrict__ rows, int count, int dim,
                                      const float* __restrict__ centre, int padded,
                                      Half* __restrict__ directions, float* __restrict__ norms) {
  if (job() >= count) return;
  const auto centred = [&, row = rows + job() * dim](int first) {
    Quad<float> values = load_quad(row, first, dim);
    const Quad<float> middle = load_quad(centre, first, dim);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] -= middle[i];
    return values;
  };
  float square = 0;
  for (int first = 4 * lane(); first < dim; first += 4 * kWarp) {
    for (float value : centred(first).at) square += value * value;
  }
  square = lane_sum(square);
  const bool has_direction = square > 1e-30f && square < 1e36f;
  const float scale = 1 / sqrtf(square);
  for (int first = 4 * lane(); first < padded; first += 4 * kWarp) {
    Quad<float> values = centred(first);
    for (float& value : values.at) value = has_direction ? value * scale : 0;
    store_quad(directions + job() * padded, first, padded, values);
  }
  if (lane() == 0) norms[job()] = square < 1e36f ? sqrtf(square) : NAN;
}

}  // namespace univfast::UNIVFAST_BACKEND
