// Gradients of the encodings, and of the statistics.
//
// A descriptor's posterior g_k has the gradient h = grad_n + sum(grad_z1 z + grad_z2 z^2), so its
// log-likelihood has the gradient u = g (h - sum_j g_j h_j), and z has the gradient
// g (grad_z1 + 2 grad_z2 z) - u z. What the mixture needs of that is linear in the statistics, and
// in the same three sums taken with u in place of g.
#pragma once

#include "gmm/cuda_encode.cuh"

namespace univfast::UNIVFAST_BACKEND {

// The gradient of one kind of code. As a measure, it gives what NormalizationBackward needs.
template <class T, int kCode>
struct CodeGradient {
  const T* codes;

  __device__ CodeTerms<Quad<float>> at(const BatchStatistics& stats, int k, int d) const {
    return {load_quad(codes + stats.code_start(k, 0), d, stats.dim),
            load_quad(codes + stats.code_start(k, 1), d, stats.dim)};
  }

  __device__ float2 operator()(const BatchStatistics& stats) const {
    float magnitude = 0, alignment = 0;
    const auto root = [](float code) { return copysignf(fast_sqrt(fabsf(code)), code); };
    stats.for_each_quad([&](const BatchStatistics::Sums& quad) {
      const auto code = quad.encode(stats.encoding<kCode>(quad.k));
      const auto grad = at(stats, quad.k, quad.d);
      magnitude += magnitude_of(code);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        alignment += grad.mean[i] * root(code.mean[i]) + grad.variance[i] * root(code.variance[i]);
      }
    });
    return {team_sum(magnitude), team_sum(alignment)};
  }
};

// kRowLanes lanes take each component, as its gradients of n and of the weight sum over dimensions.
template <class T, int kCode>
__global__ void backpropagate_codes(BatchStatistics stats, CodeGradient<T, kCode> upstream,
                                    bool normalize, const float2* __restrict__ shares,
                                    Statistics grad, float* __restrict__ grad_weights) {
  const float2 sums = normalize ? measure_image(stats, upstream, shares) : float2{1, 0};
  const NormalizationBackward<float> normalization(sums.x, sums.y);
  const auto of_raw = [&](float code, float grad) {
    return !normalize ? grad : code == 0 ? 0 : normalization(code, rsqrtf(fabsf(code)), grad);
  };
  const int dim = stats.dim, member = lane() % kRowLanes;
  const int step = stats.parts * team_warps() * kRowsPerWarp;
  for (int first = (stats.part() * team_warps() + team_warp()) * kRowsPerWarp;
       first < stats.components; first += step) {
    const bool real = first + lane() / kRowLanes < stats.components;
    const int k = real ? first + lane() / kRowLanes : first;
    const auto encoding = stats.encoding<kCode>(k);
    float grad_n = 0, grad_log_weight = 0;
    for (int d = 4 * member; real && d < dim; d += 4 * kRowLanes) {
      const BatchStatistics::Sums quad = stats.sums(k, d);
      const auto code = quad.encode(encoding), given = upstream.at(stats, k, d);
      Quad<float> grad_z1, grad_z2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const StatisticTerms<float> terms = encoding.backward(
            quad.z1[i], quad.z2[i],
            {of_raw(code.mean[i], given.mean[i]), of_raw(code.variance[i], given.variance[i])});
        grad_z1[i] = terms.z1, grad_z2[i] = terms.z2;
        grad_n += terms.n, grad_log_weight += terms.log_weight;
      }
      store_quad(grad.z1 + stats.place(k) * dim, d, dim, grad_z1);
      store_quad(grad.z2 + stats.place(k) * dim, d, dim, grad_z2);
    }
    grad_n = lane_sum<kRowLanes>(grad_n), grad_log_weight = lane_sum<kRowLanes>(grad_log_weight);
    if (!real || member > 0) continue;
    grad.n[stats.place(k)] = grad_n;
    grad_weights[stats.place(k)] = grad_log_weight / fmaxf(stats.weights[k], kMinWeight);
  }
}

// Fills `grad_logits`, laid out like the posteriors, and the optional gradient of the chunk's x.
template <class T, int kHeld>
__global__ void backpropagate_rows(Chunk<T> chunk, Mixture mixture, SparseTable table,
                                   Statistics grad, float* grad_logits, T* __restrict__ grad_x) {
  const int rows = chunk.rows(), member = lane() % kRowLanes, dim = mixture.dim;
  const int row = static_cast<int>(job()) * kRowsPerWarp + lane() / kRowLanes;
  const int own = min(row, rows - 1);
  const bool used = chunk.is_used(row);
  const T* descriptor = chunk.x + int64_t{own} * dim;
  const auto posterior_at = [&](int j) {
    const float posterior = table.values[j * rows + own];
    return posterior < float(kMinPosterior) ? 0 : posterior;
  };
  grad_logits += own;
  const int64_t place = (chunk.first_image + own / chunk.height) * mixture.components;
  const auto upstream = [&](int k, int d) {
    Quad<float> z1[1], z2[1];
    load_quads(z1, grad.z1 + place * dim, d, dim, [&](int) { return k; });
    load_quads(z2, grad.z2 + place * dim, d, dim, [&](int) { return k; });
    return CodeTerms<Quad<float>>{z1[0], z2[0]};
  };

  const Descriptor<T, kHeld> x(descriptor, mixture);
  float mean_grad_posterior = 0;
  const int count = for_each_batch(mixture, table, row, rows, used, [&](Batch batch) {
    const float posterior = batch.k < 0 ? 0 : posterior_at(batch.j);
    const int candidate = batch.k;
    if (posterior == 0) batch.k = -1;
    float grad_posterior = batch.sum([&](int k) {
      float sum = 0;
      x.for_each_standardised(k, [&](int d, const Quad<float>& z) {
        const auto [z1, z2] = upstream(k, d);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum += (z1[i] + z2[i] * z[i]) * z[i];
      });
      return sum;
    });
    if (candidate < 0) return;
    grad_logits[batch.j * rows] = grad_posterior += grad.n[place + candidate];
    mean_grad_posterior += posterior * grad_posterior;
  });
  mean_grad_posterior = lane_sum<kRowLanes>(mean_grad_posterior);
  for (int j = member; j < count; j += kRowLanes) {
    grad_logits[j * rows] = posterior_at(j) * (grad_logits[j * rows] - mean_grad_posterior);
  }

  // The barrier in for_each_batch publishes those.
  for (int first = 0; grad_x && first < dim; first += kHeldDims) {
    const Descriptor<T, kHeld> part(descriptor, mixture, first);
    Quad<float> sums[kHeld] = {};
    for_each_batch(mixture, table, row, rows, used, [&](Batch batch) {
      const float own_posterior = batch.k < 0 ? 0 : posterior_at(batch.j);
      const float own_grad_logit = batch.k < 0 ? 0 : grad_logits[batch.j * rows];
      batch.for_each([&](int k, int owner) {
        const float posterior = __shfl_sync(kAllLanes, own_posterior, owner, kRowLanes);
        const float grad_logit = __shfl_sync(kAllLanes, own_grad_logit, owner, kRowLanes);
        if (posterior == 0) return;
#pragma unroll
        for (int q = 0; q < kHeld; ++q) {
          if (part.start(q) >= dim) continue;
          const Quad<float> z = part.standardised(k, q);
          const Quad<float> inverse =
              quad_at(mixture.inverse_deviations + k * mixture.padded_dim + part.start(q));
          const auto [z1, z2] = upstream(k, part.start(q));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sums[q][i] += (posterior * (z1[i] + 2 * z2[i] * z[i]) - grad_logit * z[i]) * inverse[i];
          }
        }
      });
    });
#pragma unroll
    for (int q = 0; q < kHeld; ++q) {
      if (row < rows) store_quad(grad_x + int64_t{row} * dim, part.start(q), dim, sums[q]);
    }
  }
}

// A team sums 32 dimensions of one component over the batch. `results` holds the gradients of the
// weights, the means and the variances.
static __global__ void __launch_bounds__(kWarp* kWarp)
    sum_mixture_gradients(int64_t images, Mixture mixture, const float* __restrict__ weights,
                          Statistics sums, Statistics grad, Statistics grad_logits,
                          Statistics results) {
  const int chunks = mixture.padded_dim / kWarp, dim = mixture.dim;
  const int k = static_cast<int>(job() / chunks), d = job() % chunks * kWarp + lane();
  if (k >= mixture.components) return;
  float grad_logit = 0, along_z = 0, along_log_z = 0;
#pragma unroll 4
  for (int64_t image = team_warp(); image < images; image += team_warps()) {
    const int64_t place = image * mixture.components + k, at = place * dim + min(d, dim - 1);
    grad_logit += grad_logits.n[place];
    along_z += grad.z1[at] * sums.n[place] + 2 * grad.z2[at] * sums.z1[at] - grad_logits.z1[at];
    along_log_z += grad.z1[at] * sums.z1[at] + 2 * grad.z2[at] * sums.z2[at] - grad_logits.z2[at];
  }
  if (team_warps() > 1) {
    __shared__ float shares[kWarp][2][kWarp];
    shares[team_warp()][0][lane()] = along_z, shares[team_warp()][1][lane()] = along_log_z;
    grad_logit = across_warps(grad_logit, Plus{});  // its barriers also publish the shares
    for (int warp = 1; team_warp() == 0 && warp < team_warps(); ++warp) {
      along_z += shares[warp][0][lane()], along_log_z += shares[warp][1][lane()];
    }
  }
  if (team_warp() > 0 || d >= dim) return;
  const float inverse = mixture.inverse_deviations[k * mixture.padded_dim + d];
  if (d == 0) results.n[k] = weights[k] == 0 ? 0 : grad_logit / weights[k];
  results.z1[k * dim + d] = -along_z * inverse;
  results.z2[k * dim + d] = -(along_log_z + grad_logit) * inverse * inverse / 2;
}

}  // namespace univfast::UNIVFAST_BACKEND
