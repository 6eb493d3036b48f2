// Statistics from two tensor-core products, for the usual mixture in which they are accurate.
//
// A warp keeps 16 components, and its block streams tiles of descriptors past them: log-likelihoods
// are coefficients times [x, x^2], and moments are posteriors times [x, x^2]. Every factor is split
// into two float16 values, which gives about the precision of float32. Expanded squares cancel for
// components that lie far out, so whenever that could matter the kernel says so, and the sparse
// kernels do the work again from exact differences.
#pragma once

#include "gmm/cuda_statistics.cuh"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kDenseRows = 32, kDenseRowTiles = kDenseRows / 8;
constexpr float kPosteriorScale = 1 << 14;  // keeps small posteriors out of float16's subnormals

UNIVFAST_INLINE constexpr int dense_warps(int padded_dim) { return padded_dim <= 64 ? 12 : 8; }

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
          fit &= square[i] < 6e4f;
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

// A value for each of a warp's components and a tile's descriptors, as multiply_add lays them out.
// A lane has two components of eight descriptors, and speaks for one of those descriptors.
struct TileValues {
  float at[kDenseRowTiles][4];

  __device__ float& of(int descriptor, int component) {
    return at[descriptor / 2][2 * component + descriptor % 2];
  }

  __device__ static int own_row() { return lane() / 8 * 8 + lane() % 4 * 2 + lane() / 4 % 2; }

  // Combines over the components, for the lane's own descriptor.
  template <class Combine>
  __device__ float over_components(Combine combine) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = combine(of(i, 0), of(i, 1));
    return combine_transposed<4>(values, combine);
  }

  // Replaces each value with `change(value, own)`, where `own` comes from its descriptor's lane.
  template <class Change>
  __device__ void update(float own, Change change) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float theirs = __shfl_sync(kAllLanes, own, 4 * i + lane() % 4);
      of(i, 0) = change(of(i, 0), theirs), of(i, 1) = change(of(i, 1), theirs);
    }
  }
};

// Small terms are summed apart, as the tensor cores truncate each time they add to a large one.
template <int kDims>
__device__ __forceinline__ TileValues log_likelihoods(const uint4* coefficients, float2 constants) {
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
    large.of(i, 0) = large.of(i, 0) + constants.x + small.of(i, 0);
    large.of(i, 1) = large.of(i, 1) + constants.y + small.of(i, 1);
  }
  return large;
}

// The sums of g, g x and g x^2 for a warp's components, times kPosteriorScale.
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
      if (first >= dim)
        break;  // the branch also stops the compiler from overlapping too many tiles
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
      const int d = tile % (kTiles / 2) * 8 + lane() % 4 * 2;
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

// A sum of exponentials, as sum * exp(peak).
struct alignas(8) Mass {
  float peak, sum;
};

__device__ __forceinline__ Mass total_mass(const Mass* parts, int count, int64_t stride) {
  Mass total{-FLT_MAX, 0};
#pragma unroll 2
  for (int i = 0; i < count; ++i, parts += stride) {
    const Mass part = *parts;
    const float ratio = __expf(-fabsf(part.peak - total.peak));
    total = part.peak > total.peak ? Mass{part.peak, part.sum + total.sum * ratio}
                                   : Mass{total.peak, total.sum + part.sum * ratio};
  }
  return total;
}

// A block takes one group of components over one slab of one image.
template <class T>
struct DenseWork {
  const T* x;
  const int64_t* lengths;
  int64_t images, height, slab_height;
  int slabs, groups;
  Mass* masses;           // [groups, images * height], if there are several groups
  Statistics statistics;  // [images * slabs, ...]
};

// Without kSums, only each group's masses are found, for the launch that follows.
template <class T, int kDims, bool kSums>
__global__ void __launch_bounds__(dense_warps(kDims) * kWarp, 1)
    sum_slabs(DenseWork<T> work, Mixture mixture) {
  if (mixture.doubts->mixture) return;
  const int group = blockIdx.x % work.groups, slab = blockIdx.x / work.groups;
  const int64_t image = slab / work.slabs, all_rows = work.images * work.height;
  const int64_t length = checked_length(work.lengths, image, work.height);
  const int64_t begin = slab % work.slabs * work.slab_height;
  int rows_left = static_cast<int>(max(int64_t{0}, min(work.slab_height, length - begin)));
  int64_t row = image * work.height + begin;

  const int tile = group * team_warps() + team_warp(), k = 16 * tile + lane() / 4;
  const bool real = tile < 2 * mixture.words;
  const uint4* coefficients =
      mixture.split_coefficients + (real ? tile : 0) * kDims / 4 * kWarp + lane();
  __shared__ Mass warp_masses[dense_warps(kDims)][kWarp];
  RawMoments<kDims> moments;
  float rivalry[2] = {};  // the largest g (1 - g), by which an error in a log-likelihood moves g

  for (; rows_left > 0; rows_left -= kDenseRows, row += kDenseRows) {
    const T* x = work.x + row * mixture.dim;
    __syncthreads();
    if (!Powers<kDims>::stage(x, rows_left, mixture)) mixture.doubts->data = true;
    const int ahead = kDenseRows * mixture.dim + afresh(team_thread()) * (128 / sizeof(T));
    if (ahead < min(rows_left, 2 * kDenseRows) * mixture.dim) prefetch(x + ahead);
    __syncthreads();

    const float* own = mixture.constants + afresh(k);
    const float2 constants = real ? float2{own[0], own[8]} : float2{-INFINITY, -INFINITY};
    TileValues g = log_likelihoods<kDims>(coefficients, constants);
    const float peak = fmaxf(g.over_components(Larger{}), -FLT_MAX);
    g.update(peak, [](float value, float peak) { return __expf(value - peak); });
    const bool used = TileValues::own_row() < rows_left;
    Mass* masses = work.masses + row + TileValues::own_row();
    Mass total{};
    if (kSums && work.groups > 1) {
      if (used) total = total_mass(masses, afresh(work.groups), all_rows);
    } else {
      warp_masses[team_warp()][lane()] = {peak, g.over_components(Plus{})};
      __syncthreads();
      if (kSums || team_warp() == 0)
        total = total_mass(warp_masses[0] + lane(), afresh(team_warps()), kWarp);
    }

    if constexpr (kSums) {
      const float share = used ? __fdividef(__expf(peak - total.peak), total.sum) : 0;
      g.update(share * kPosteriorScale, [](float value, float share) {
        return value * share < float(kMinPosterior) * kPosteriorScale ? 0 : value * share;
      });
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float scaled = g.of(i / 2, i % 2);
        rivalry[i % 2] = fmaxf(rivalry[i % 2], scaled * (kPosteriorScale - scaled));
      }
      moments.add(g, mixture.dim);
    } else if (team_warp() == 0 && used) {
      masses[group * all_rows] = total;
    }
  }

#pragma unroll
  for (int which = 0; kSums && which < 2; ++which) {
    const int own = k + 8 * which;
    if (own >= mixture.components) continue;
    const float sensitivity = rivalry[which] / (kPosteriorScale * kPosteriorScale);
    if (sensitivity * mixture.mean_energies[own] > kMaxContestedEnergy) mixture.doubts->data = true;
    moments.write(which, own, mixture, int64_t{slab} * mixture.components + own,
                  length < 0 ? NAN : 1 / kPosteriorScale, work.statistics);
  }
}

static __global__ void add_slabs(int64_t images, int slabs, Mixture mixture, Statistics parts,
                                 Statistics statistics) {
  const int size = mixture.components * mixture.dim, chunks = ceil_div(size, kWarp);
  const int64_t image = job() / chunks;
  const int at = job() % chunks * kWarp + lane();
  if (image >= images || at >= size || mixture.doubts->mixture) return;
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
  const int tiles = ceil_div(mixture.components, 16), most_warps = dense_warps(mixture.padded_dim);
  const int groups = ceil_div(tiles, most_warps), warps = std::max(ceil_div(tiles, groups), 2);
  // Enough slabs to fill the device a few times over, but none too short to repay its output.
  const int64_t wanted = 4 * gpu.multiprocessors() * (most_warps / warps) / (images * groups);
  const int64_t even = ceil_div(height, std::max<int64_t>(wanted, 1));
  const int64_t slab_height = round_up(std::clamp<int64_t>(even, 256, 1 << 16), kDenseRows);
  const int slabs = static_cast<int>(std::max<int64_t>(ceil_div(height, slab_height), 1));

  const DenseWork<T> work{
      .x = x.data<T>(),
      .lengths = lengths.data<int64_t>(),
      .images = images,
      .height = height,
      .slab_height = slab_height,
      .slabs = slabs,
      .groups = groups,
      .masses = groups > 1 ? gpu.context.scratch<Mass>(groups * images * height) : nullptr,
      .statistics = slabs > 1 ? Statistics(gpu.context, images * slabs, mixture) : statistics};
  with_held_quads(mixture, [&]<int kQuads>() {
    constexpr int kDims = 32 * kQuads;
    const Launch launch{images * slabs * groups, dim3(kWarp, warps), Powers<kDims>::kBytes};
    if (groups > 1) gpu.launch(sum_slabs<T, kDims, false>, launch, work, mixture);
    gpu.launch(sum_slabs<T, kDims, true>, launch, work, mixture);
  });
  if (slabs == 1) return;
  gpu.launch(add_slabs, warp_per_job(images * ceil_div(mixture.components * mixture.dim, kWarp)),
             images, slabs, mixture, work.statistics, statistics);
}

}  // namespace univfast::UNIVFAST_BACKEND
