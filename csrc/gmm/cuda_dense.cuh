// Statistics from two tensor-core products, for small mixtures in which they are accurate.
//
// A block holds the sums of the whole mixture in registers, 16 components to a set, and streams
// tiles of descriptors past them: log-likelihoods are coefficients times [x, x^2], and moments are
// posteriors times [x, x^2]. Every factor is split into two float16 values, which gives about the
// precision of float32. Expanded squares cancel for components that lie far out, so whenever that
// could matter the kernel says so, and the sparse kernels do the work again from exact differences.
#pragma once

#include "gmm/cuda_statistics.cuh"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kDenseRows = 32, kDenseRowTiles = kDenseRows / 8;
constexpr float kPosteriorScale = 1 << 14;  // keeps small posteriors out of float16's subnormals

// As many as the registers allow, for warps that each hold `sets` of components.
UNIVFAST_INLINE constexpr int dense_warps(int padded_dim, int sets) {
  return padded_dim <= 64 && sets == 1 ? 12 : 8;
}

// A tile of descriptors in shared memory: [high, low][kDenseRows][x, then x^2, then padding].
template <int kDims>
struct Powers {
  static constexpr int kPitch = 2 * kDims + 8;  // rows start in different banks
  static constexpr size_t kBytes = 2 * kDenseRows * kPitch * sizeof(Half);

  __device__ static Half* at(int part, int row, int column) {
    return dynamic_shared<Half>() + (part * kDenseRows + row) * kPitch + column;
  }

  // Repeats the last of `rows` to fill the tile. Returns whether all values fit in float16.
  template <class T>
  __device__ static bool stage(const T* x, int rows, const Mixture& mixture) {
    bool fit = true;
    const int own = afresh(lane());
#pragma unroll 1
    for (int unit = afresh(team_warp()); unit < kDims / 16; unit += team_warps()) {
      const int d = unit / 2 * 32 + own % 8 * 4, first = unit % 2 * 16 + own / 8 * 4;
      Quad<float> values[4];
      load_quads(values, x, d, mixture.dim, [&](int i) { return min(first + i, rows - 1); });
      const Quad<float> centre = quad_at(mixture.centre + d), scale = quad_at(mixture.scale + d);
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        Quad<float> standard, square;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          standard[i] = (values[row][i] - centre[i]) * scale[i];
          square[i] = standard[i] * standard[i];
          fit &= square[i] < kMaxDenseSquare;
        }
        store(first + row, d, standard);
        store(first + row, kDims + d, square);
      }
    }
    return fit;
  }

 private:
  __device__ static void store(int row, int column, const Quad<float>& values) {
    const SplitPair first(values[0], values[1]), second(values[2], values[3]);
    *reinterpret_cast<uint2*>(at(0, row, column)) = {first.high, second.high};
    *reinterpret_cast<uint2*>(at(1, row, column)) = {first.low, second.low};
  }
};

// A value for each of a set's components and a tile's descriptors, as multiply_add lays them out.
// A lane has two components of eight descriptors, and speaks for one of those descriptors.
struct TileValues {
  float at[kDenseRowTiles][4];

  __device__ float& of(int descriptor, int component) {
    return at[descriptor / 2][2 * component + descriptor % 2];
  }

  __device__ static int own_row() { return lane() / 8 * 8 + lane() % 4 * 2 + lane() / 4 % 2; }
};

// Combines over all of a warp's components, for the lane's own descriptor.
template <int kSets, class Combine>
__device__ __forceinline__ float over_components(TileValues (&sets)[kSets], Combine combine) {
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = combine(sets[0].of(i, 0), sets[0].of(i, 1));
    if (kSets > 1)
      values[i] = combine(values[i], combine(sets[kSets - 1].of(i, 0), sets[kSets - 1].of(i, 1)));
  }
  return combine_transposed<4>(values, combine);
}

// Replaces each value with `change(value, own)`, where `own` comes from its descriptor's lane.
template <int kSets, class Change>
__device__ __forceinline__ void update(TileValues (&sets)[kSets], float own, Change change) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float theirs = __shfl_sync(kAllLanes, own, 4 * i + lane() % 4);
#pragma unroll
    for (int j = 0; j < 2 * kSets; ++j) {
      sets[j / 2].of(i, j % 2) = change(sets[j / 2].of(i, j % 2), theirs);
    }
  }
}

// Small terms are summed apart, as the tensor cores truncate each time they add to a large one.
template <int kDims>
__device__ __forceinline__ TileValues log_likelihoods(const Mixture& mixture, int set) {
  const uint4* coefficients = mixture.split_coefficients + set * kDims / 4 * kWarp + lane();
  const float* constants = mixture.constants + 16 * set + lane() / 4;
  TileValues large{}, small{};
  const Half* rows = Powers<kDims>::at(lane() / 16, lane() % 8, lane() & 8);
#pragma unroll 2
  for (int step = 0; step < 2 * kDims / kStepDims; ++step) {
    const uint4 high = coefficients[2 * step * kWarp], low = coefficients[(2 * step + 1) * kWarp];
#pragma unroll
    for (int j = 0; j < kDenseRowTiles; ++j) {
      const uint4 b = load_matrices<false>(rows + 8 * j * Powers<kDims>::kPitch + step * kStepDims);
      multiply_add(small.at[j], low, b.x, b.y);
      multiply_add(large.at[j], high, b.x, b.y);
      multiply_add(small.at[j], high, b.z, b.w);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    large.of(i, 0) = large.of(i, 0) + constants[0] + small.of(i, 0);
    large.of(i, 1) = large.of(i, 1) + constants[8] + small.of(i, 1);
  }
  return large;
}

// The sums of g, g x and g x^2 for a set of components, times kPosteriorScale.
template <int kDims>
struct RawMoments {
  static constexpr int kTiles = 2 * kDims / 8;
  float n[2] = {}, sums[kTiles][4] = {};

  // Each tile is summed afresh and then added with proper rounding, so truncation cannot build up.
  __device__ void add(const TileValues& g, int dim) {
    uint4 high[2], low[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float (&left)[4] = g.at[2 * half], (&right)[4] = g.at[2 * half + 1];
      const SplitPair a(left[0], left[1]), b(left[2], left[3]);
      const SplitPair c(right[0], right[1]), d(right[2], right[3]);
      high[half] = {a.high, b.high, c.high, d.high}, low[half] = {a.low, b.low, c.low, d.low};
    }
    const auto times = [&](const uint4(&b)[2], float (&product)[4]) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multiply_add(product, low[i], b[i].x, b[i].y);
        multiply_add(product, high[i], b[i].z, b[i].w);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) multiply_add(product, high[i], b[i].x, b[i].y);
    };
    const uint32_t ones = pack_halves(1, 1);
    float count[4] = {};
    times({{ones, ones, 0, 0}, {ones, ones, 0, 0}}, count);
    n[0] += count[0], n[1] += count[2];

    const Half* rows = Powers<kDims>::at(lane() / 16, lane() % 16, 0);
#pragma unroll
    for (int first = 0; first < kDims; first += kStepDims) {
      // The branch also stops the compiler from overlapping too many tiles.
      if (first >= dim) break;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = first + j / 2 * kDims + j % 2 * 8;
        float product[4] = {};
        times({load_matrices<true>(rows + column),
               load_matrices<true>(rows + 16 * Powers<kDims>::kPitch + column)},
              product);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[column / 8][i] += product[i];
      }
    }
  }

  // Writes the statistics of the lane's first or second component, which is k.
  __device__ void write(int which, int k, const Mixture& mixture, int64_t place, float factor,
                        const Statistics& statistics) {
    const float2* frames = mixture.standardised + k * kDims + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kDims / 4; ++i) {
      const auto [mean, inverse] = frames[i / 2 * 8 + i % 2];
      float &first = sums[i / 2][2 * which + i % 2],
            &second = sums[kTiles / 2 + i / 2][2 * which + i % 2];
      const float centred = fmaf(-mean, n[which], first);
      second = fmaf(-mean, centred, fmaf(-mean, first, second)) * inverse * inverse * factor;
      first = centred * inverse * factor;
    }
    if (lane() % 4 == 0) statistics.n[place] = n[which] * factor;
    float *z1 = statistics.z1 + place * mixture.dim, *z2 = statistics.z2 + place * mixture.dim;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int d = afresh(tile % (kTiles / 2) * 8 + lane() % 4 * 2);
      float* out = (tile < kTiles / 2 ? z1 : z2) + d;
      const float2 pair{sums[tile][2 * which], sums[tile][2 * which + 1]};
      if (mixture.dim % 2 == 0) {
        if (d < mixture.dim) *reinterpret_cast<float2*>(out) = pair;
      } else {
        if (d < mixture.dim) out[0] = pair.x;
        if (d + 1 < mixture.dim) out[1] = pair.y;
      }
    }
  }
};

// Turns log-likelihoods into posteriors times kPosteriorScale, across the whole block. Descriptors
// from `rows` on get zeros.
template <int kSets>
__device__ __forceinline__ void normalize_over_block(TileValues (&g)[kSets], int rows) {
  __shared__ float2 masses[dense_warps(0, 1)][kWarp];  // each warp's peak, and its sum from there
  const float peak = fmaxf(over_components(g, Larger{}), -FLT_MAX);
  update(g, peak, [](float value, float peak) { return __expf(value - peak); });
  masses[team_warp()][lane()] = {peak, over_components(g, Plus{})};
  __syncthreads();

  float top = -FLT_MAX, total = 0;
#pragma unroll 2
  for (int warp = 0; warp < afresh(team_warps()); ++warp) {
    const auto [other, sum] = masses[warp][lane()];
    const float ratio = __expf(-fabsf(other - top));
    total = other > top ? sum + total * ratio : total + sum * ratio;
    top = fmaxf(top, other);
  }
  const float share = TileValues::own_row() < rows ? __fdividef(__expf(peak - top), total) : 0;
  update(g, share * kPosteriorScale, [](float value, float share) {
    return value * share < float(kMinPosterior) * kPosteriorScale ? 0 : value * share;
  });
}

// Rounding moves a log-likelihood in proportion to M, and that moves g in proportion to g (1 - g).
__device__ __forceinline__ bool is_contested(TileValues& g, const Mixture& mixture, int set) {
  float rivalry[2] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float scaled = g.of(i / 2, i % 2);
    rivalry[i % 2] = fmaxf(rivalry[i % 2], scaled * (kPosteriorScale - scaled));
  }
  const float* energies = mixture.mean_energies + 16 * set + lane() / 4;
  return fmaxf(rivalry[0] * energies[0], rivalry[1] * energies[8]) >
         kMaxContestedEnergy * kPosteriorScale * kPosteriorScale;
}

// A block takes one slab of one image.
template <class T>
struct DenseWork {
  const T* x;
  const int64_t* lengths;
  int64_t height, slab_height;
  int slabs;
  Statistics statistics;  // [images * slabs, ...]
};

template <class T, int kDims, int kSets>
__global__ void __launch_bounds__(dense_warps(kDims, kSets) * kWarp, 1)
    sum_slabs(DenseWork<T> work, Mixture mixture) {
  if (mixture.fallback->mixture) return;
  const int64_t image = blockIdx.x / work.slabs, begin = blockIdx.x % work.slabs * work.slab_height;
  const int64_t length = checked_length(work.lengths, image, work.height);
  int rows_left = static_cast<int>(max(int64_t{0}, min(work.slab_height, length - begin)));
  const T* x = work.x + (image * work.height + begin) * mixture.dim;

  RawMoments<kDims> moments[kSets];
  for (; rows_left > 0; rows_left -= kDenseRows, x += kDenseRows * mixture.dim) {
    __syncthreads();
    bool inaccurate = !Powers<kDims>::stage(x, rows_left, mixture);
    const int ahead = kDenseRows * mixture.dim + afresh(team_thread()) * (128 / sizeof(T));
    if (ahead < min(rows_left, 2 * kDenseRows) * mixture.dim) prefetch(x + ahead);
    __syncthreads();

    const int first_set = kSets * afresh(team_warp());
    TileValues g[kSets];
#pragma unroll
    for (int i = 0; i < kSets; ++i) g[i] = log_likelihoods<kDims>(mixture, first_set + i);
    normalize_over_block(g, rows_left);
#pragma unroll
    for (int i = 0; i < kSets; ++i) {
      inaccurate |= is_contested(g[i], mixture, first_set + i);
    }
    if (inaccurate) mixture.fallback->data = true;
#pragma unroll
    for (int i = 0; i < kSets; ++i) moments[i].add(g[i], afresh(mixture.dim));
  }

#pragma unroll
  for (int i = 0; i < 2 * kSets; ++i) {
    const int k = 16 * kSets * team_warp() + 8 * i + lane() / 4;
    if (k >= mixture.components) continue;
    moments[i / 2].write(i % 2, k, mixture, int64_t{blockIdx.x} * mixture.components + k,
                         length < 0 ? NAN : 1 / kPosteriorScale, work.statistics);
  }
}

static __global__ void add_slabs(int64_t images, int slabs, Mixture mixture, Statistics parts,
                                 Statistics statistics) {
  const int size = mixture.components * mixture.dim, chunks = ceil_div(size, kWarp);
  const int64_t image = job() / chunks;
  const int at = job() % chunks * kWarp + lane();
  if (image >= images || at >= size || mixture.fallback->mixture) return;
  float n = 0, z1 = 0, z2 = 0;
#pragma unroll 8
  for (int64_t slab = image * slabs; slab < (image + 1) * slabs; ++slab) {
    z1 += parts.z1[slab * size + at], z2 += parts.z2[slab * size + at];
    if (at < mixture.components) n += parts.n[slab * mixture.components + at];
  }
  statistics.z1[image * size + at] = z1, statistics.z2[image * size + at] = z2;
  if (at < mixture.components) statistics.n[image * mixture.components + at] = n;
}

template <class T>
void sum_densely(const Gpu& gpu, const Array& x, const Array& lengths, const Mixture& mixture,
                 const Statistics& statistics) {
  const int64_t images = x.shape[0], height = x.shape[1];
  const int sets = 2 * mixture.words > dense_warps(mixture.padded_dim, 1) ? 2 : 1;
  const int warps = 2 * mixture.words / sets;
  // Enough slabs to fill the device twice over, but none too short to repay its output.
  const int64_t wanted =
      2 * gpu.multiprocessors() * (dense_warps(mixture.padded_dim, sets) / warps) / images;
  const int64_t even = ceil_div(height, std::max<int64_t>(wanted, 1));
  const int64_t slab_height = round_up(std::clamp<int64_t>(even, 256, 1 << 16), kDenseRows);
  const int slabs = static_cast<int>(std::max<int64_t>(ceil_div(height, slab_height), 1));

  const DenseWork<T> work{
      .x = x.data<T>(),
      .lengths = lengths.data<int64_t>(),
      .height = height,
      .slab_height = slab_height,
      .slabs = slabs,
      .statistics = slabs > 1 ? Statistics(gpu.context, images * slabs, mixture) : statistics};
  with_held_quads(mixture, [&]<int kQuads>() {
    constexpr int kDims = 32 * kQuads;
    const Launch launch{images * slabs, dim3(kWarp, warps), Powers<kDims>::kBytes};
    if constexpr (kDims <= 64) {
      if (sets == 2) return gpu.launch(sum_slabs<T, kDims, 2>, launch, work, mixture);
    }
    gpu.launch(sum_slabs<T, kDims, 1>, launch, work, mixture);
  });
  if (slabs == 1) return;
  gpu.launch(add_slabs, warp_per_job(images * ceil_div(mixture.components * mixture.dim, kWarp)),
             images, slabs, mixture, work.statistics, statistics);
}

}  // namespace univfast::UNIVFAST_BACKEND
