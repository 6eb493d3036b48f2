// Sums over descriptors, one component to a team: in registers, and always in the same order.
#pragma once

#include "gmm/cuda_posteriors.cuh"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kSliceDims = 4 * kWarp;  // one team sums this many dimensions
constexpr int kSummingWarps = 8;

UNIVFAST_INLINE int slices_of(int dim) { return ceil_div(dim, kSliceDims); }

// One lane's four dimensions of the sums of g, g z and g z^2.
struct Moments {
  float n = 0;
  Quad<float> z1{}, z2{};

  template <class Change>
  __device__ void each(Change change) {
    n = change(n, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) z1[i] = change(z1[i], 1 + i), z2[i] = change(z2[i], 5 + i);
  }
};

struct alignas(8) WeightedRow {
  int row;
  float weight;
};

// One component, and one slice of the dimensions, over a run of descriptors. Short descriptors
// take only a part of the warp, which then sums several at once.
template <class T>
class ComponentSum {
 public:
  static constexpr int kScanRows = 8 * kWarp, kListSize = 2 * kScanRows;

  __device__ ComponentSum(const Chunk<T>& chunk, const Mixture& mixture, int k, int slice)
      : width(mixture.dim <= 32   ? 8
              : mixture.dim <= 64 ? 16
                                  : kWarp),
        d(slice * kSliceDims + 4 * (lane() & (width - 1))),
        chunk_(chunk),
        mixture_(mixture),
        k_(k) {}

  const int width, d;

  __device__ Moments over(const SparseTable& table, int begin, int end) const {
    WeightedRow* list = dynamic_shared<WeightedRow>() + block_warp() * kListSize;
    const int word_start = k_ / kWordComponents * chunk_.rows();
    const uint32_t bit = 1u << k_ % kWordComponents;
    const int64_t at = int64_t{k_} * mixture_.padded_dim;
    const Quad<float> mean = load_quad(mixture_.means + at, d, mixture_.padded_dim);
    const Quad<float> inverse = load_quad(mixture_.inverse_deviations + at, d, mixture_.padded_dim);

    Moments sums;
    for (int first = begin; first < end;) {
      int size = 0;
      for (; first < end && size + kScanRows <= kListSize; first += kScanRows) {
        uint32_t words[kScanRows / kWarp];
#pragma unroll
        for (int i = 0; i < kScanRows / kWarp; ++i) {
          const int row = first + i * kWarp + lane();
          words[i] = row < end ? table.masks[word_start + row] : 0;
        }
#pragma unroll
        for (int i = 0; i < kScanRows / kWarp; ++i) {
          const int slot = claim_slot(words[i] & bit, size);
          if (words[i] & bit) list[slot] = {first + i * kWarp + lane(), bit_cast<float>(words[i])};
        }
      }
      __syncwarp();
      int kept = 0;
      for (int i = lane(); i - lane() < size; i += kWarp) {
        WeightedRow entry = i < size ? list[i] : WeightedRow{};
        if (i < size) {
          const int j = table.before[word_start + entry.row] +
                        __popc(bit_cast<uint32_t>(entry.weight) & (bit - 1));
          entry.weight = table.values[j * chunk_.rows() + entry.row];
        }
        const bool matters = i < size && !(fabsf(entry.weight) <= table.negligible);
        const int slot = claim_slot(matters, kept);
        __syncwarp();
        if (matters) list[slot] = entry;
      }
      __syncwarp();
      // Summed apart first, so that rounding grows only with the number of lists.
      Moments listed;
      add(list, kept, mean, inverse, listed);
      sums.n += listed.n;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.z1[i] += listed.z1[i], sums.z2[i] += listed.z2[i];
      __syncwarp();
    }
    for (int distance = width; distance < kWarp; distance *= 2) {
      sums.each([&](float sum, int) { return sum + __shfl_xor_sync(kAllLanes, sum, distance); });
    }
    return sums;
  }

 private:
  __device__ void add(const WeightedRow* list, int size, const Quad<float>& mean,
                      const Quad<float>& inverse, Moments& sums) const {
    constexpr int kInFlight = 4;
    const int shift = __ffs(width) - 1, together = kWarp >> shift;
    for (int first = lane() >> shift; first < size; first += kInFlight * together) {
      Quad<float> x[kInFlight];
      float weights[kInFlight];
      load_quads(x, chunk_.x, d, mixture_.dim, [&](int i) {
        const WeightedRow entry = list[min(first + i * together, size - 1)];
        weights[i] = first + i * together < size ? entry.weight : 0;
        return entry.row;
      });
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        sums.n += weights[j];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float z = (x[j][i] - mean[i]) * inverse[i], weighted = weights[j] * z;
          sums.z1[i] += weighted;
          sums.z2[i] += weighted * z;
        }
      }
    }
  }

  const Chunk<T>& chunk_;
  const Mixture& mixture_;
  const int k_;
};

// Adds the other warps' sums to those of the team's first.
__device__ inline void gather_team(Moments& sums, int list_size) {
  if (team_warps() == 1) return;
  const int stride = list_size * sizeof(WeightedRow) / sizeof(float);
  float* shared = dynamic_shared<float>() + lane();
  sums.each([&](float sum, int i) { return shared[team_warp() * stride + i * kWarp] = sum; });
  __syncthreads();
  for (int warp = 1; team_warp() == 0 && warp < team_warps(); ++warp) {
    sums.each([&](float sum, int i) { return sum + shared[warp * stride + i * kWarp]; });
  }
}

struct Statistics {
  float *n, *z1, *z2;  // [B, K], [B, K, D] and [B, K, D]

  Statistics(const Array& n, const Array& z1, const Array& z2)
      : n(n.data<float>()), z1(z1.data<float>()), z2(z2.data<float>()) {}

  // In scratch memory.
  Statistics(Context& context, int64_t images, const Mixture& mixture) {
    const int64_t count = images * mixture.components, sums = round_up(count * mixture.dim, 4);
    z1 = context.scratch<float>(2 * sums + count), z2 = z1 + sums, n = z2 + sums;
  }
};

// Writes the statistics or, for a later part of an image, adds to them.
template <class T>
__device__ __forceinline__ void sum_component(const Chunk<T>& chunk, const Mixture& mixture,
                                              const SparseTable& table,
                                              const Statistics& statistics, int task) {
  const int slices = slices_of(mixture.dim), dim = mixture.dim;
  const int k = task % mixture.components, slice = task / mixture.components % slices;
  const int image = task / mixture.components / slices;
  const int height = chunk.used_height(image), share = ceil_div(height, team_warps());
  const int top = image * chunk.height;
  const ComponentSum<T> sum(chunk, mixture, k, slice);
  Moments sums =
      sum.over(table, top + team_warp() * share, top + min(height, (team_warp() + 1) * share));
  gather_team(sums, sum.kListSize);
  if (team_warp() > 0) return;

  const int64_t place = (chunk.first_image + image) * mixture.components + k;
  const int d = lane() < sum.width ? sum.d : dim;
  float *z1 = statistics.z1 + place * dim, *z2 = statistics.z2 + place * dim;
  if (chunk.length(image) < 0) sums.each([](float, int) { return NAN; });
  if (chunk.above > 0) {
    const Quad<float> old_z1 = load_quad(z1, d, dim), old_z2 = load_quad(z2, d, dim);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.z1[i] += old_z1[i], sums.z2[i] += old_z2[i];
  }
  store_quad(z1, d, dim, sums.z1);
  store_quad(z2, d, dim, sums.z2);
  if (slice == 0 && lane() == 0)
    statistics.n[place] = sums.n + (chunk.above > 0 ? statistics.n[place] : 0);
}

template <class T>
__global__ void __launch_bounds__(kSummingWarps* kWarp, 3)
    sum_statistics(Chunk<T> chunk, Mixture mixture, SparseTable table, Statistics statistics,
                   int jobs) {
  if (mixture.is_settled()) return;
  for_each_job(jobs, [&](int task) {
    sum_component(chunk, mixture, table, statistics, task);
    sync_team();
  });
}

template <class T>
void sum_over_chunk(const Gpu& gpu, const Chunk<T>& chunk, const Mixture& mixture,
                    const SparseTable& table, const Statistics& statistics) {
  const int64_t jobs = int64_t{chunk.images} * mixture.components * slices_of(mixture.dim);
  const int warps = warps_per_job(gpu, jobs, std::min(kSummingWarps, chunk.height / 128));
  const size_t list_bytes = ComponentSum<T>::kListSize * sizeof(WeightedRow);
  gpu.launch(sum_statistics<T>, capped(gpu, team_per_job(jobs, warps, list_bytes)), chunk, mixture,
             table, statistics, checked_size("the size of the statistics", jobs));
}

}  // namespace univfast::UNIVFAST_BACKEND
