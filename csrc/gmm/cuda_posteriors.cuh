// Exact posteriors of the components that passed the screen, kept sparse.
#pragma once

#include <cfloat>

#include "gmm/cuda_bounds.cuh"

namespace univfast::UNIVFAST_BACKEND {

// The descriptors that an image has, or -1 if its length is out of range.
__device__ __forceinline__ int64_t checked_length(const int64_t* lengths, int64_t image,
                                                  int64_t total) {
  const int64_t given = lengths ? lengths[image] : total;
  return given < 0 || given > total ? -1 : given;
}

// A bounded run of descriptors: whole images, or one part of one image.
template <class T>
struct Chunk {
  const T* x;
  int64_t first_image;
  int images, height;      // descriptors of each image in this chunk
  int64_t above, total;    // descriptors of each image before this chunk, and in all
  const int64_t* lengths;  // optional, for the whole batch

  UNIVFAST_INLINE int rows() const { return images * height; }

  __device__ int64_t length(int image) const {
    return checked_length(lengths, first_image + image, total);
  }

  __device__ int used_height(int image) const {
    return static_cast<int>(max(int64_t{0}, min(int64_t{height}, length(image) - above)));
  }

  __device__ bool is_used(int row) const {
    return row < rows() && (!lengths || row % height < used_height(row / height));
  }
};

// A descriptor's j-th candidate, in the order of the mask's bits, has its value in values[j, row].
// Only the first few j are ever touched, unless the posteriors are flat.
struct SparseTable {
  uint32_t* masks;                   // [words, rows]
  int* before;                       // [words, rows], the candidates in earlier words
  float* values;                     // [components, rows]
  float negligible = kMinPosterior;  // sums leave out values no larger than this
};

constexpr int kRowLanes = 8, kRowsPerWarp = kWarp / kRowLanes;

template <class T>
Launch launch_for_rows(const Chunk<T>& chunk) {
  return team_per_job(ceil_div(chunk.rows(), kRowsPerWarp), 1, kWarp * kWordComponents);
}

// Up to kRowLanes candidates of each of a warp's descriptors, one to a lane.
struct Batch {
  int k;     // the lane's component, or -1
  int j;     // its place among the descriptor's candidates
  int size;  // of the fullest descriptor's share

  // Calls `visit(k, i)` with the candidate of each of the descriptor's lanes i, or with k = -1.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRowLanes; ++i) {
      if (i < size) visit(__shfl_sync(kAllLanes, k, i, kRowLanes), i);
    }
  }

  // The sum of `term(k)` over the descriptor's lanes, for this lane's own k.
  template <class Term>
  __device__ float sum(Term term) const {
    float terms[kRowLanes] = {};
    for_each([&](int k, int i) {
      if (k >= 0) terms[i] = term(k);
    });
    return combine_transposed<1>(terms, Plus{});
  }
};

// Calls `visit(Batch)` on all candidates of a warp's descriptors. Returns how many `row` has.
template <class Visit>
__device__ __forceinline__ int for_each_batch(const Mixture& mixture, const SparseTable& table,
                                              int row, int rows, bool used, Visit visit) {
  const int member = lane() % kRowLanes;
  uint8_t* list =
      dynamic_shared<uint8_t>() + (block_warp() * kWarp + lane() - member) * kWordComponents;
  int count = 0;
  for (int first_word = 0; first_word < mixture.words; first_word += kRowLanes) {
    const int word = first_word + member, real = mixture.components - word * kWordComponents;
    const bool present = used && real > 0;
    uint32_t bits = present ? table.masks[word * rows + row] : 0;
    if (present && real < kWordComponents) bits &= (1u << real) - 1;
    int slot = sum_before<kRowLanes>(__popc(bits));
    if (present) table.before[word * rows + row] = count + slot;
    for (; bits != 0; bits &= bits - 1) list[slot++] = member * kWordComponents + __ffs(bits) - 1;
    __syncwarp();

    const int size = __shfl_sync(kAllLanes, slot, kRowLanes - 1, kRowLanes);
    const int most = warp_max(size);
    for (int i = member; i - member < most; i += kRowLanes) {
      visit(Batch{i < size ? first_word * kWordComponents + list[i] : -1, count + i,
                  most - (i - member)});
    }
    count += size;
    __syncwarp();
  }
  return count;
}

constexpr int kMaxHeld = 4, kHeldDims = 4 * kMaxHeld * kRowLanes;

// A descriptor shared by kRowLanes lanes. Each holds kHeld quads of it, from dimension `first` on.
template <class T, int kHeld>
class Descriptor {
 public:
  __device__ Descriptor(const T* x, const Mixture& mixture, int first = 0)
      : x_(x), mixture_(mixture), first_(first + 4 * (lane() % kRowLanes)) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = load_quad(x, start(i), mixture.dim);
  }

  __device__ int start(int quad) const { return first_ + 4 * kRowLanes * quad; }

  // A held quad of z = (x - mean) / deviation for component k.
  __device__ Quad<float> standardised(int k, int quad) const {
    return standardised(k, start(quad), held_[quad]);
  }

  // Calls `visit(d, z)` on all of the lane's quads of z, held or not.
  template <class Visit>
  __device__ void for_each_standardised(int k, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) visit(start(i), standardised(k, i));
    for (int i = kHeld; kHeld == kMaxHeld && start(i) < mixture_.padded_dim; ++i) {
      visit(start(i), standardised(k, start(i), load_quad(x_, start(i), mixture_.dim)));
    }
  }

 private:
  __device__ Quad<float> standardised(int k, int d, Quad<float> x) const {
    const int at = k * mixture_.padded_dim + d;
    const Quad<float> mean = quad_at(mixture_.means + at);
    const Quad<float> inverse = quad_at(mixture_.inverse_deviations + at);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = (x[i] - mean[i]) * inverse[i];
    return x;
  }

  const T* x_;
  const Mixture& mixture_;
  const int first_;
  Quad<float> held_[kHeld];
};

// Calls `body.operator()<kHeld>()` with as many quads as a lane has, up to the most that it holds.
template <class Body>
void with_held_quads(const Mixture& mixture, Body&& body) {
  if (mixture.padded_dim == 32) return body.template operator()<1>();
  if (mixture.padded_dim == 64) return body.template operator()<2>();
  if (mixture.padded_dim == 96) return body.template operator()<3>();
  return body.template operator()<kMaxHeld>();
}

// Gives a far descriptor that has rivals exact log-likelihoods, less a constant, and returns the
// best. `square` is the sum(z^2) behind the `best` that it has. The whole warp must call it.
template <class T>
__device__ __forceinline__ float settle_far(const Chunk<T>& chunk, const Mixture& mixture,
                                            const float* variances, const SparseTable& table,
                                            int row, int count, float best, float square) {
  const FarCosts far(mixture.dim);
  const bool is_far = count > 1 && square > far.start;
  if (__ballot_sync(kAllLanes, is_far) == 0) return best;

  const int rows = chunk.rows();
  float* values = table.values + min(row, rows - 1);
  float lowest = best - far.margin(square) / 2, rivals = 0;
#pragma unroll 1
  for (int j = lane() % kRowLanes; j < count; j += kRowLanes) rivals += values[j * rows] >= lowest;
  const bool contested = lane_sum<kRowLanes>(rivals) > 1 && is_far;
  if (__ballot_sync(kAllLanes, contested) == 0) return best;

  // The first round finds the best, so that the second can store differences that are small.
  double anchor = 0;
#pragma unroll 1
  for (int round = 0; round < 2; ++round, lowest = -FLT_MAX) {
    if (contested) anchor += best, best = -FLT_MAX;
    for_each_batch(mixture, table, row, rows, contested, [&](Batch batch) {
      if (batch.k < 0) return;
      float value = -INFINITY;
      if (values[batch.j * rows] >= lowest) {
        const double exact = exact_square(chunk.x + int64_t{row} * mixture.dim,
                                          mixture.means + batch.k * mixture.padded_dim,
                                          variances + batch.k * mixture.dim, mixture.dim);
        value = static_cast<float>(mixture.offsets[batch.k] - exact / 2 - anchor);
      }
      best = fmaxf(best, values[batch.j * rows] = value);
    });
    best = across_lanes<kRowLanes>(best, Larger{});
  }
  return best;
}

// Differences are taken before squaring, so nothing cancels however far the data lie from 0.
template <class T, int kHeld>
__device__ __forceinline__ void find_row_posteriors(const Chunk<T>& chunk, const Mixture& mixture,
                                                    const float* variances,
                                                    const SparseTable& table, int row) {
  const int rows = chunk.rows(), member = lane() % kRowLanes;
  const Descriptor<T, kHeld> x(chunk.x + int64_t{min(row, rows - 1)} * mixture.dim, mixture);
  float* values = table.values + min(row, rows - 1);

  float own_best = -FLT_MAX, own_square = 0;
  const int count = for_each_batch(mixture, table, row, rows, chunk.is_used(row), [&](Batch batch) {
    const float square = batch.sum([&](int k) {
      float sum = 0;
      x.for_each_standardised(k, [&](int, const Quad<float>& z) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sum += z[i] * z[i];
      });
      return sum;
    });
    if (batch.k < 0) return;
    const float log_likelihood = mixture.offsets[batch.k] - square / 2;
    if (log_likelihood > own_best) own_best = log_likelihood, own_square = square;
    values[batch.j * rows] = log_likelihood;
  });
  float best = across_lanes<kRowLanes>(own_best, Larger{});
  const float square = across_lanes<kRowLanes>(own_best == best ? own_square : 0.f, Larger{});
  best = settle_far(chunk, mixture, variances, table, row, count, best, square);

  float sum = 0;
#pragma unroll 1
  for (int j = member; j < count; j += kRowLanes) sum += __expf(values[j * rows] - best);
  const float inverse = 1 / lane_sum<kRowLanes>(sum);
#pragma unroll 1
  for (int j = member; j < count; j += kRowLanes) {
    values[j * rows] = __expf(values[j * rows] - best) * inverse;
  }
}

template <class T, int kHeld>
__global__ void find_posteriors(Chunk<T> chunk, Mixture mixture, const float* variances,
                                SparseTable table) {
  if (mixture.is_settled()) return;
  for_each_job(ceil_div(chunk.rows(), kRowsPerWarp), [&](int index) {
    find_row_posteriors<T, kHeld>(chunk, mixture, variances, table,
                                  index * kRowsPerWarp + lane() / kRowLanes);
  });
}

// Calls `use(chunk, table)` with the posteriors of each chunk of x [B, N, D] in turn.
template <class T, class Use>
void for_each_chunk(const Gpu& gpu, const Array& x, const Array& lengths, const Mixture& mixture,
                    const Array& variances, Use use) {
  const int64_t images = x.shape[0], total = x.shape[1];
  const int64_t most_rows =
      std::max<int64_t>(1, gpu.table_elements() / (mixture.words * kWordComponents));
  const int64_t height = std::min(total, most_rows);
  const int64_t most_images = most_rows / std::max<int64_t>(1, height);
  const int64_t group = ceil_div(images, ceil_div(images, most_images));

  const int64_t words = mixture.words * group * height;
  SparseTable table;
  table.masks = gpu.context.scratch<uint32_t>(2 * words + mixture.components * group * height);
  table.before = reinterpret_cast<int*>(table.masks + words);
  table.values = reinterpret_cast<float*>(table.before + words);

  for (int64_t image = 0; image < images; image += group) {
    int64_t above = 0;
    do {
      const Chunk<T> chunk{x.data<T>() + (image * total + above) * mixture.dim,
                           image,
                           static_cast<int>(std::min(group, images - image)),
                           static_cast<int>(std::min(height, total - above)),
                           above,
                           total,
                           lengths.data<int64_t>()};
      if (chunk.rows() > 0) {
        screen(gpu, chunk.x, chunk.rows(), mixture, table.masks);
        with_held_quads(mixture, [&]<int kHeld>() {
          gpu.launch(find_posteriors<T, kHeld>, capped(gpu, launch_for_rows(chunk)), chunk, mixture,
                     variances.data<float>(), table);
        });
      }
      use(chunk, table);
    } while ((above += height) < total);
  }
}

}  // namespace univfast::UNIVFAST_BACKEND
