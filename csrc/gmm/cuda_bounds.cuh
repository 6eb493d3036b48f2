// Rules out, on the tensor cores, the components whose posterior must be under kMinPosterior.
#pragma once

#include "gmm/cuda_mixture.cuh"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kRowTiles = 4, kScreenRows = 16 * kRowTiles;  // descriptors for one warp
constexpr int kScreenWarps = 4;

// [tile of 16 descriptors][tile of 8 components], each in the layout of multiply_add.
using Products = float[kRowTiles][kWordTiles][4];

// Standardises a warp's descriptors into `fragments` [steps][kRowTiles][32 lanes]. Each lane reads
// back only what it wrote. Overflow gives infinities, and with them bounds that rule nothing out.
template <class T>
__device__ void stage_descriptors(const T* x, int first_row, int rows, const Mixture& mixture,
                                  uint4* fragments) {
  for (int step = 0; step < mixture.steps(); ++step) {
    const int d = step * kStepDims + lane() % 4 * 4;
    Quad<float> values[2 * kRowTiles];
    load_quads(values, x, d, mixture.dim,
               [&](int i) { return min(first_row + 8 * i + lane() / 4, rows - 1); });
    const Quad<float> centre = quad_at(mixture.centre + d), scale = quad_at(mixture.scale + d);
    const auto pair = [&](const Quad<float>& quad, int i) {
      return pack_halves((quad[i] - centre[i]) * scale[i],
                         (quad[i + 1] - centre[i + 1]) * scale[i + 1]);
    };
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      const Quad<float>&top = values[2 * tile], &bottom = values[2 * tile + 1];
      fragments[(step * kRowTiles + tile) * kWarp] = {pair(top, 0), pair(bottom, 0), pair(top, 2),
                                                      pair(bottom, 2)};
    }
  }
}

// Streams through the coefficients two steps ahead of their use, to hide the cache's latency.
class ProductStream {
 public:
  __device__ ProductStream(const Mixture& mixture, const uint4* fragments)
      : fragments_(fragments), next_(mixture.coefficients + lane()), steps_(mixture.steps()) {
    fetch(ahead_[0]), fetch(ahead_[1]);
  }

  __device__ void next_word(Products& products) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kWordTiles * 4; ++i) {
      products[i / (4 * kWordTiles)][i / 4 % kWordTiles][i % 4] = 0;
    }
    for (int step = 0; step < steps_; step += 2) {
      multiply(step, ahead_[0], products);
      multiply(step + 1, ahead_[1], products);
    }
  }

 private:
  using Coefficients = uint4[kWordTiles];

  __device__ void fetch(Coefficients& b) {
#pragma unroll
    for (int j = 0; j < kWordTiles; ++j, next_ += kWarp) b[j] = *next_;
  }

  // Each tile of coefficients is replaced as soon as it has been used.
  __device__ void multiply(int step, Coefficients& b, Products& products) {
    uint4 first[kRowTiles], second[kRowTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      const uint4 x = fragments_[(step * kRowTiles + i) * kWarp];
      first[i] = {x.x, x.y, square_halves(x.x), square_halves(x.y)};
      second[i] = {x.z, x.w, square_halves(x.z), square_halves(x.w)};
    }
#pragma unroll
    for (int j = 0; j < kWordTiles; ++j, next_ += kWarp) {
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) multiply_add(products[i][j], first[i], b[j].x, b[j].y);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) multiply_add(products[i][j], second[i], b[j].z, b[j].w);
      b[j] = *next_;
    }
  }

  const uint4 *fragments_, *next_;
  int steps_;
  Coefficients ahead_[2];
};

// Calls `visit(row, bit, product, term)` on a lane's 8 descriptors by 8 components of one word.
template <class Visit>
__device__ __forceinline__ void for_each_product(const Products& products, const float* terms,
                                                 int word, Visit visit) {
  const float* own = terms + word * kWordComponents + lane() % 4 * 8;
  const Quad<float> quads[2] = {quad_at(own), quad_at(own + 4)};
#pragma unroll
  for (int row = 0; row < 2 * kRowTiles; ++row) {
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      visit(row, bit, products[row / 2][bit / 2][row % 2 * 2 + bit % 2], quads[bit / 4][bit % 4]);
    }
  }
}

// Sets, in masks [words, rows], the bits of the components that may matter. A first pass finds a
// floor under each descriptor's best log-likelihood.
template <class T>
__global__ void __launch_bounds__(kScreenWarps* kWarp, 2)
    screen_components(const T* __restrict__ x, int rows, Mixture mixture,
                      uint32_t* __restrict__ masks) {
  const int first_row = static_cast<int>(job()) * kScreenRows;
  if (first_row >= rows || mixture.is_settled()) return;
  uint4* fragments =
      dynamic_shared<uint4>() + block_warp() * mixture.steps() * kRowTiles * kWarp + lane();
  stage_descriptors(x, first_row, rows, mixture, fragments);

  Products products;
  float cuts[2 * kRowTiles];
#pragma unroll
  for (float& cut : cuts) cut = -INFINITY;
  ProductStream first_pass(mixture, fragments);
  for (int word = 0; word < mixture.words; ++word) {
    first_pass.next_word(products);
    for_each_product(products, mixture.lower, word, [&](int row, int, float product, float term) {
      cuts[row] = fmaxf(cuts[row], mixture.lower_bound(product, term));
    });
  }
#pragma unroll
  for (float& cut : cuts) cut = across_lanes<4>(cut, Larger{}) + logf(kMinPosterior);

  ProductStream second_pass(mixture, fragments);
  for (int word = 0; word < mixture.words; ++word) {
    if (mixture.words > 1) second_pass.next_word(products);
    uint32_t bytes[2 * kRowTiles] = {};
    for_each_product(products, mixture.upper, word,
                     [&](int row, int bit, float product, float term) {
                       if (!(mixture.upper_bound(product, term) < cuts[row]))
                         bytes[row] |= 1 << bit;
                     });
    uint8_t* own = reinterpret_cast<uint8_t*>(masks + word * rows + first_row) + lane();
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) {
      if (first_row + 8 * row + lane() / 4 < rows) own[row * kWarp] = bytes[row];
    }
  }
}

template <class T>
void screen(const Gpu& gpu, const T* x, int rows, const Mixture& mixture, uint32_t* masks) {
  const size_t warp_bytes = size_t{sizeof(uint4)} * mixture.steps() * kRowTiles * kWarp;
  const int jobs = ceil_div(rows, kScreenRows);
  const int warps = std::min<int>(
      {kScreenWarps, int(gpu.shared_bytes() / warp_bytes), ceil_div(jobs, gpu.multiprocessors())});
  // Descriptors too long for shared memory are measured against every component.
  if (warps == 0) return gpu.fill(masks, 0xff, mixture.words * rows * sizeof *masks);
  gpu.launch(screen_components<T>,
             {ceil_div(jobs, warps), dim3(kWarp, 1, warps), warps * warp_bytes}, x, rows, mixture,
             masks);
}

}  // namespace univfast::UNIVFAST_BACKEND
