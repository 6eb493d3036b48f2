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
    if (mixture.doubts) sum_densely<T>(gpu, x, lengths, mixture, statistics);
    for_each_piece<T>(gpu, x, lengths, mixture, variances,
                      [&](const Piece<T>& piece, SparseTable table) {
                        sum_over_piece(gpu, piece, mixture, table, statistics);
                      });
  });
}

void encode(const Gpu& gpu, const Summaries& summaries, bool normalize, const Array& fisher,
            const Array& super) {
  const Array& code = fisher ? fisher : super;
  dispatch<false>(code.dtype, [&]<class T>() {
    launch_on_parts(gpu, write_codes<T>, code.rows(), summaries,
                    Magnitudes{bool(fisher), bool(super)}, normalize, fisher.data<T>(),
                    super.data<T>());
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
  encode(gpu, summaries_of(statistics, weights, mixture.dim, lengths, x.shape[1], relevance),
         normalize, fisher, super);
}

void encode_statistics(Context& context, const Array& n, const Array& z1, const Array& z2,
                       const Array& weights, const Array& lengths, int64_t descriptors,
                       bool normalize, double relevance, const Array& fisher, const Array& super) {
  encode(Gpu(context),
         summaries_of({n, z1, z2}, weights, z1.columns(), lengths, descriptors, relevance),
         normalize, fisher, super);
}

void encode_statistics_backward(Context& context, const Array& n, const Array& z1, const Array& z2,
                                const Array& weights, const Array& lengths, int64_t descriptors,
                                bool normalize, double relevance, const Array& grad_fisher,
                                const Array& grad_super, const Array& grad_n, const Array& grad_z1,
                                const Array& grad_z2, const Array& grad_weights) {
  const Gpu gpu(context);
  const Summaries summaries =
      summaries_of({n, z1, z2}, weights, z1.columns(), lengths, descriptors, relevance);
  const auto launch = [&]<int kCode>(const Array& grad_codes) {
    dispatch<false>(grad_codes.dtype, [&]<class T>() {
      launch_on_parts(gpu, backpropagate_codes<T, kCode>, n.rows(), summaries,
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
  const Statistics pulls(context, grad_means ? x.shape[0] : 0, mixture);
  dispatch<false>(x.dtype, [&]<class T>() {
    float* pull_values = nullptr;  // the first piece is the largest
    for_each_piece<T>(
        gpu, x, lengths, mixture, variances, [&](const Piece<T>& piece, SparseTable table) {
          if (!pull_values) pull_values = context.scratch<float>(mixture.components * piece.rows());
          T* grad_piece = grad_x ? grad_x.data<T>() + (piece.x - x.data<T>()) : nullptr;
          with_held_quads(mixture, [&]<int kHeld>() {
            if (piece.rows() == 0) return;
            gpu.launch(backpropagate_rows<T, kHeld>, launch_for_rows(piece), piece, mixture, table,
                       grad, pull_values, grad_piece);
          });
          table.values = pull_values, table.negligible = 0;
          if (grad_means) sum_over_piece(gpu, piece, mixture, table, pulls);
        });
  });
  if (!grad_means) return;
  const int warps = static_cast<int>(std::clamp<int64_t>(x.shape[0] / 4, 1, kWarp));
  gpu.launch(sum_mixture_gradients,
             team_per_job(mixture.components * (mixture.padded_dim / kWarp), warps), x.shape[0],
             mixture, weights.data<float>(), Statistics(n, z1, z2), grad, pulls,
             Statistics(grad_weights, grad_means, grad_variances));
}

}  // namespace univfast::UNIVFAST_BACKEND
