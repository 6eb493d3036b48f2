// From statistics to Fisher vectors and super-codings. Each block takes one part of one image.
#pragma once

#include "gmm/cuda_statistics.cuh"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kEncodingWarps = 8;

template <class T>
struct Encoder {
  Statistics statistics;
  const float* weights;
  const int64_t* lengths;
  int64_t descriptors;
  int components, dim, parts;
  float relevance;
  T* codes[2];  // the Fisher vectors and the super-codings; either may be null

  __device__ int64_t image() const { return job() / parts; }

  // Calls `visit(code, k, d, terms)` for each quad of this block's part, in each wanted code.
  template <class Visit>
  __device__ void for_each_quad(Visit visit) const {
    const int quads = ceil_div(dim, 4), step = parts * team_threads();
    const int64_t length = lengths ? lengths[image()] : descriptors;
    for (int i = job() % parts * team_threads() + team_thread(); i < components * quads;
         i += step) {
      const int k = i / quads, d = i % quads * 4;
      const int64_t place = image() * components + k;
      const float n = statistics.n[place], weight = weights[k];
      const Quad<float> z1 = load_quad(statistics.z1 + place * dim, d, dim);
      const Quad<float> z2 = load_quad(statistics.z2 + place * dim, d, dim);
      const auto encode = [&](int code, const auto& encoding) {
        CodeTerms<Quad<float>> terms;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const CodeTerms<float> own = d + j < dim ? encoding(z1[j], z2[j]) : CodeTerms<float>{};
          terms.mean[j] = own.mean, terms.variance[j] = own.variance;
        }
        visit(code, k, d, terms);
      };
      if (codes[0]) encode(0, FisherEncoding<float>(weight, n, length));
      if (codes[1]) encode(1, SuperEncoding<float>(weight, n, relevance));
    }
  }

  // Each code's sum of absolute values over this block's part.
  __device__ float2 magnitudes() const {
    float sums[2] = {};
    for_each_quad([&](int code, int, int, const CodeTerms<Quad<float>>& terms) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[code] += fabsf(terms.mean[j]) + fabsf(terms.variance[j]);
    });
    return {team_sum(sums[0]), team_sum(sums[1])};
  }

  // The same over the whole image, given every part's share if there are several.
  __device__ float2 whole_magnitudes(const float2* shares) const {
    if (parts == 1) return magnitudes();
    float2 sums{0, 0};
    for (int part = lane(); part < parts; part += kWarp) {
      sums.x += shares[image() * parts + part].x, sums.y += shares[image() * parts + part].y;
    }
    return {lane_sum(sums.x), lane_sum(sums.y)};
  }
};

template <class T>
__global__ void measure_codes(Encoder<T> encoder, float2* __restrict__ shares) {
  const float2 share = encoder.magnitudes();
  if (team_thread() == 0) shares[job()] = share;
}

template <class T>
__global__ void write_codes(Encoder<T> encoder, bool normalize, const float2* __restrict__ shares) {
  const float2 magnitudes = normalize ? encoder.whole_magnitudes(shares) : float2{1, 1};
  const float scales[2] = {normalizer(magnitudes.x), normalizer(magnitudes.y)};
  const int64_t half = int64_t{encoder.components} * encoder.dim;
  encoder.for_each_quad([&](int code, int k, int d, const CodeTerms<Quad<float>>& terms) {
    const auto write = [&](int64_t start, Quad<float> values) {
      for (float& value : values.at) {
        if (normalize) value = copysignf(fast_sqrt(fabsf(value) * scales[code]), value);
      }
      store_quad(encoder.codes[code] + start + int64_t{k} * encoder.dim, d, encoder.dim, values);
    };
    write(2 * encoder.image() * half, terms.mean);
    write((2 * encoder.image() + 1) * half, terms.variance);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
