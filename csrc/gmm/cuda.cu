// Mixture statistics and encodings.
//
// Statistics come from dense products where those are accurate and the mixture is small. Otherwise,
// and for gradients, a screen rules out most components, and the rest get exact posteriors and
// sparse sums. The device itself decides, so the sparse kernels are always launched, and usually
// leave at once.
#include "gmm/cuda_backward.cuh"
#include "gmm/cuda_dense.cuh"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

void find_statistics(const Gpu& gpu, const Array& x, const Array& lengths, const Mixture& mixture,
                     const Array& variances, const Statistics& statistics) {
  dispatch<false>(x.dtype, [&]<class T>() {
    if (mixture.fallback) sum_densely<T>(gpu, x, lengths, mixture, statistics);
    for_each_chunk<T>(gpu, x, lengths, mixture, variances,
                      [&](const Chunk<T>& chunk, SparseTable table) {
                        sum_over_chunk(gpu, chunk, mixture, table, statistics);
                      });
  });
}

void encode(const Gpu& gpu, const BatchStatistics& stats, bool normalize, const Array& fisher,
            const Array& super) {
  const Array& code = fisher ? fisher : super;
  dispatch<false>(code.dtype, [&]<class T>() {
    launch_on_parts(gpu, write_codes<T>, code.rows(), stats, Magnitudes{bool(fisher), bool(super)},
                    normalize, fisher.data<T>(), super.data<T>());
  });
}

}  // namespace

void gmm_statistics(Context& context, const Array& x, const Array& lengths, const Array& weights,
                    const Array& means, const Array& variances, const Array& n, const Array& z1,
                    const Array& z2) {
  const Gpu gpu(context);
  find_statistics(gpu, x, lengths, prepare_mixture(gpu, weights, means, variances, true), variances,
                  {n, z1, z2});
}

void gmm_encode(Context& context, const Array& x, const Array& lengths, const Array& weights,
                const Array& means, const Array& variances, bool normalize, double relevance,
                const Array& fisher, const Array& super) {
  const Gpu gpu(context);
  const Mixture mixture = prepare_mixture(gpu, weights, means, variances, true);
  const Statistics statistics(context, x.shape[0], mixture);
  find_statistics(gpu, x, lengths, mixture, variances, statistics);
  encode(gpu, batch_statistics(statistics, weights, mixture.dim, lengths, x.shape[1], relevance),
         normalize, fisher, super);
}

void encode_statistics(Context& context, const Array& n, const Array& z1, const Array& z2,
                       const Array& weights, const Array& lengths, int64_t descriptors,
                       bool normalize, double relevance, const Array& fisher, const Array& super) {
  encode(Gpu(context),
         batch_statistics({n, z1, z2}, weights, z1.columns(), lengths, descriptors, relevance),
         normalize, fisher, super);
}

void encode_statistics_backward(Context& context, const Array& n, const Array& z1, const Array& z2,
                                const Array& weights, const Array& lengths, int64_t descriptors,
                                bool normalize, double relevance, const Array& grad_fisher,
                                const Array& grad_super, const Array& grad_n, const Array& grad_z1,
                                const Array& grad_z2, const Array& grad_weights) {
  const Gpu gpu(context);
  const BatchStatistics stats =
      batch_statistics({n, z1, z2}, weights, z1.columns(), lengths, descriptors, relevance);
  const auto launch = [&]<int kCode>(const Array& grad_codes) {
    dispatch<false>(grad_codes.dtype, [&]<class T>() {
      launch_on_parts(gpu, backpropagate_codes<T, kCode>, n.rows(), stats,
                      CodeGradient<T, kCode>{grad_codes.data<T>()}, normalize,
                      Statistics(grad_n, grad_z1, grad_z2), grad_weights.data<float>());
    });
  };
  grad_fisher ? launch.operator()<0>(grad_fisher) : launch.operator()<1>(grad_super);
}

void gmm_statistics_backward(Context& context, const Array& x, const Array& lengths,
                             const Array& weights, const Array& means, const Array& variances,
                             const Array& n, const Array& z1, const Array& z2, const Array& grad_n,
                             const Array& grad_z1, const Array& grad_z2, const Array& grad_x,
                             const Array& grad_weights, const Array& grad_means,
                             const Array& grad_variances) {
  const Gpu gpu(context);
  const Mixture mixture = prepare_mixture(gpu, weights, means, variances, false);
  const Statistics grad(grad_n, grad_z1, grad_z2);
  const Statistics grad_logits(context, grad_means ? x.shape[0] : 0, mixture);
  dispatch<false>(x.dtype, [&]<class T>() {
    float* grad_logit_values = nullptr;  // the first chunk is the largest
    for_each_chunk<T>(
        gpu, x, lengths, mixture, variances, [&](const Chunk<T>& chunk, SparseTable table) {
          if (!grad_logit_values)
            grad_logit_values = context.scratch<float>(mixture.components * chunk.rows());
          T* grad_chunk = grad_x ? grad_x.data<T>() + (chunk.x - x.data<T>()) : nullptr;
          with_held_quads(mixture, [&]<int kHeld>() {
            if (chunk.rows() == 0) return;
            gpu.launch(backpropagate_rows<T, kHeld>, launch_for_rows(chunk), chunk, mixture, table,
                       grad, grad_logit_values, grad_chunk);
          });
          table.values = grad_logit_values, table.negligible = 0;
          if (grad_means) sum_over_chunk(gpu, chunk, mixture, table, grad_logits);
        });
  });
  if (!grad_means) return;
  const int warps = static_cast<int>(std::clamp<int64_t>(x.shape[0] / 4, 1, kWarp));
  gpu.launch(sum_mixture_gradients,
             team_per_job(mixture.components * (mixture.padded_dim / kWarp), warps), x.shape[0],
             mixture, weights.data<float>(), Statistics(n, z1, z2), grad, grad_logits,
             Statistics(grad_weights, grad_means, grad_variances));
}

}  // namespace univfast::UNIVFAST_BACKEND
