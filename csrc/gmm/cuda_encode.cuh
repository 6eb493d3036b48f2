// From statistics to Fisher vectors and super-codings. Each block takes one part of one image.
#pragma once

#include "gmm/cuda_statistics.cuh"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kEncodingWarps = 8;

// The statistics of a batch, as the encodings read them.
struct BatchStatistics {
  Statistics statistics;
  const float* weights;
  const int64_t* lengths;
  int64_t descriptors;
  int components, dim;
  float relevance;
  int parts;  // blocks for each image

  __device__ int64_t image() const { return blockIdx.x / parts; }
  __device__ int part() const { return blockIdx.x % parts; }
  __device__ int64_t place(int k) const { return image() * components + k; }

  // Where component k's mean terms (0) or variance terms (1) start in a batch of codes.
  __device__ int64_t code_start(int k, int half) const {
    return ((2 * image() + half) * components + k) * dim;
  }

  template <int kCode>
  __device__ auto encoding(int k) const {
    if constexpr (kCode == 0) {
      return FisherEncoding<float>(weights[k], statistics.n[place(k)],
                                   lengths ? lengths[image()] : descriptors);
    } else {
      return SuperEncoding<float>(weights[k], statistics.n[place(k)], relevance);
    }
  }

  // Four dimensions of one component.
  struct Sums {
    int k, d, count;
    Quad<float> z1, z2;

    template <class Encoding>
    __device__ CodeTerms<Quad<float>> encode(const Encoding& encoding) const {
      CodeTerms<Quad<float>> terms;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const CodeTerms<float> own = i < count ? encoding(z1[i], z2[i]) : CodeTerms<float>{};
        terms.mean[i] = own.mean, terms.variance[i] = own.variance;
      }
      return terms;
    }
  };

  __device__ Sums sums(int k, int d) const {
    return {k, d, dim - d, load_quad(statistics.z1 + place(k) * dim, d, dim),
            load_quad(statistics.z2 + place(k) * dim, d, dim)};
  }

  template <class Visit>
  __device__ void for_each_quad(Visit visit) const {
    const int quads = ceil_div(dim, 4), step = parts * team_threads();
    for (int i = part() * team_threads() + team_thread(); i < components * quads; i += step) {
      visit(sums(i / quads, i % quads * 4));
    }
  }
};

// Two sums over the whole of an image's code come from `measure(stats)`, which covers one part.
// With several parts, an earlier launch has left every part's share.
template <class Measure>
__global__ void measure_parts(BatchStatistics stats, Measure measure, float2* __restrict__ shares) {
  const float2 share = measure(stats);
  if (team_thread() == 0) shares[blockIdx.x] = share;
}

template <class Measure>
__device__ float2 measure_image(const BatchStatistics& stats, const Measure& measure,
                                const float2* shares) {
  if (stats.parts == 1) return measure(stats);
  shares += stats.image() * stats.parts;
  float2 sums{0, 0};
  for (int part = lane(); part < stats.parts; part += kWarp) {
    sums.x += shares[part].x, sums.y += shares[part].y;
  }
  return {lane_sum(sums.x), lane_sum(sums.y)};
}

// Launches `kernel(stats, measure, normalize, shares, arguments...)`.
template <class Kernel, class Measure, class... Arguments>
void launch_on_parts(const Gpu& gpu, Kernel kernel, int64_t images, BatchStatistics stats,
                     const Measure& measure, bool normalize, const Arguments&... arguments) {
  const int size =
      checked_size("the size of the means", int64_t{stats.components} * round_up(stats.dim, 4));
  stats.parts = std::min(ceil_div(size, 8192), 256);
  const Launch launch = team_per_job(images * stats.parts, kEncodingWarps);
  float2* shares = nullptr;
  if (normalize && stats.parts > 1) {
    shares = gpu.context.scratch<float2>(launch.blocks);
    gpu.launch(measure_parts<Measure>, launch, stats, measure, shares);
  }
  gpu.launch(kernel, launch, stats, measure, normalize, shares, arguments...);
}

__device__ __forceinline__ float magnitude_of(const CodeTerms<Quad<float>>& terms) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum += fabsf(terms.mean[i]) + fabsf(terms.variance[i]);
  return sum;
}

// The sums of absolute values of the Fisher vector and of the super-coding, where wanted.
struct Magnitudes {
  bool fisher, super;

  __device__ float2 operator()(const BatchStatistics& stats) const {
    float2 sums{0, 0};
    stats.for_each_quad([&](const BatchStatistics::Sums& quad) {
      if (fisher) sums.x += magnitude_of(quad.encode(stats.encoding<0>(quad.k)));
      if (super) sums.y += magnitude_of(quad.encode(stats.encoding<1>(quad.k)));
    });
    return {team_sum(sums.x), team_sum(sums.y)};
  }
};

template <class T>
__global__ void write_codes(BatchStatistics stats, Magnitudes measure, bool normalize,
                            const float2* __restrict__ shares, T* __restrict__ fisher,
                            T* __restrict__ super) {
  const float2 magnitudes = normalize ? measure_image(stats, measure, shares) : float2{1, 1};
  const float2 scales{normalizer(magnitudes.x), normalizer(magnitudes.y)};
  stats.for_each_quad([&](const BatchStatistics::Sums& quad) {
    const auto write = [&](T* codes, float scale, const CodeTerms<Quad<float>>& terms) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Quad<float> values = half == 0 ? terms.mean : terms.variance;
        for (float& value : values.at) {
          if (normalize) value = copysignf(fast_sqrt(fabsf(value) * scale), value);
        }
        store_quad(codes + stats.code_start(quad.k, half), quad.d, stats.dim, values);
      }
    };
    if (fisher) write(fisher, scales.x, quad.encode(stats.encoding<0>(quad.k)));
    if (super) write(super, scales.y, quad.encode(stats.encoding<1>(quad.k)));
  });
}

inline BatchStatistics batch_statistics(const Statistics& statistics, const Array& weights,
                                        int64_t dim, const Array& lengths, int64_t descriptors,
                                        double relevance) {
  return {.statistics = statistics,
          .weights = weights.data<float>(),
          .lengths = lengths.data<int64_t>(),
          .descriptors = descriptors,
          .components = checked_size("the number of components", weights.columns()),
          .dim = checked_size("the length of a descriptor", dim),
          .relevance = static_cast<float>(relevance),
          .parts = 1};
}

}  // namespace univfast::UNIVFAST_BACKEND
