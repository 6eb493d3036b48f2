// Mixture statistics and encodings. Tensor cores screen the components, the survivors get exact
// posteriors, and each component then sums only the descriptors that matter to it.
#include "gmm/cuda_encode.cuh"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

template <class T>
void find_statistics(const Gpu& gpu, const Array& x, const Array& lengths, const Mixture& mixture,
                     const Statistics& statistics) {
  for_each_piece<T>(gpu, x, lengths, mixture, [&](const Piece<T>& piece, const SparseTable& table) {
    sum_over_piece(gpu, piece, mixture, table, statistics);
  });
}

}  // namespace

void gmm_statistics(Context& context, const Array& x, const Array& lengths, const Array& weights,
                    const Array& means, const Array& variances, const Array& n, const Array& z1,
                    const Array& z2) {
  const Gpu gpu(context);
  const Mixture mixture = prepare_mixture(gpu, weights, means, variances);
  const Statistics statistics{n.data<float>(), z1.data<float>(), z2.data<float>()};
  dispatch<false>(x.dtype,
                  [&]<class T>() { find_statistics<T>(gpu, x, lengths, mixture, statistics); });
}

void gmm_encode(Context& context, const Array& x, const Array& lengths, const Array& weights,
                const Array& means, const Array& variances, bool normalize, double relevance,
                const Array& fisher, const Array& super) {
  const Gpu gpu(context);
  const Mixture mixture = prepare_mixture(gpu, weights, means, variances);
  const int64_t images = x.shape[0];
  const int size = checked_size("the size of the means", means.rows() * mixture.padded_dim);
  const int parts = std::min(ceil_div(size, 8192), 256);

  const int64_t sums = round_up(images * means.rows() * mixture.dim, 4);
  float* memory = context.scratch<float>(2 * sums + images * (2 * parts + mixture.components));
  float2* shares = reinterpret_cast<float2*>(memory + 2 * sums);
  const Statistics statistics{memory + 2 * sums + 2 * images * parts, memory, memory + sums};

  dispatch<false>(x.dtype, [&]<class T>() {
    find_statistics<T>(gpu, x, lengths, mixture, statistics);
    const Encoder<T> encoder{.statistics = statistics,
                             .weights = weights.data<float>(),
                             .lengths = lengths.data<int64_t>(),
                             .descriptors = x.shape[1],
                             .components = mixture.components,
                             .dim = mixture.dim,
                             .parts = parts,
                             .relevance = static_cast<float>(relevance),
                             .codes = {fisher.data<T>(), super.data<T>()}};
    const Launch launch{images * parts, dim3(kWarp, kEncodingWarps)};
    if (normalize && parts > 1) gpu.launch(measure_codes<T>, launch, encoder, shares);
    gpu.launch(write_codes<T>, launch, encoder, normalize, shares);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
