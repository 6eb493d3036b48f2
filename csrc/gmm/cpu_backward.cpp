// Gradients of the encodings, and of the statistics, on the CPU.
#include "gmm/cpu_e_step.h"
#include "gmm/cpu_gradients.h"
#include "gmm/cpu_statistics_view.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

template <class R>
struct StatisticsGradient {
  R *n, *z1, *z2, *weights;
};

template <class T, class R, class EncodingOf>
void backpropagate_code(const StatisticsView<R> stats, bool normalize, const T* grad_code,
                        const StatisticsGradient<R> grad, EncodingOf encoding_of) {
  using V = Vector<R>;
  const int64_t size = stats.size, dim = stats.dim;
  const auto upstream = [&](int64_t k, int64_t d) {
    return CodeTerms<V>{load_within(grad_code + k * dim, d, dim),
                        load_within(grad_code + (size + k) * dim, d, dim)};
  };

  double magnitude = 0, alignment = 0;
  for (int64_t k = 0; normalize && k < size; ++k) {
    if (stats.n[k] == 0) continue;
    const auto encoding = encoding_of(k);
    const auto root = [](V code) { return with_sign_of(code, square_root(absolute(code))); };
    V magnitudes{}, alignments{};
    stats.for_each_vector(k, [&](int64_t d, V z1, V z2) {
      const CodeTerms<V> code = encoding(z1, z2), given = upstream(k, d);
      magnitudes += stats.within(d, absolute(code.mean) + absolute(code.variance));
      alignments += given.mean * root(code.mean) + given.variance * root(code.variance);
    });
    magnitude += sum_of_lanes(magnitudes), alignment += sum_of_lanes(alignments);
  }

  const NormalizationBackward<R> normalization(magnitude, alignment);
  const auto of_raw = [&](V code, V given) {
    if (!normalize) return given;
    return code == 0 ? 0 : normalization(code, 1 / square_root(absolute(code)), given);
  };
  for (int64_t k = 0; k < size; ++k) {
    const auto encoding = encoding_of(k);
    V grad_n{}, grad_log_weight{};
    stats.for_each_vector(k, [&](int64_t d, V z1, V z2) {
      const CodeTerms<V> code = encoding(z1, z2), given = upstream(k, d);
      const StatisticTerms<V> terms = encoding.backward(
          z1, z2, {of_raw(code.mean, given.mean), of_raw(code.variance, given.variance)});
      store_within(grad.z1 + k * dim, d, dim, terms.z1);
      store_within(grad.z2 + k * dim, d, dim, terms.z2);
      grad_n += stats.within(d, terms.n);
      grad_log_weight += stats.within(d, terms.log_weight);
    });
    grad.n[k] = sum_of_lanes(grad_n);
    grad.weights[k] = sum_of_lanes(grad_log_weight) / std::max(stats.weights[k], R(kMinWeight));
  }
}

// Writes `rows` rows of grad_x from `first` on: those of the last block's `count`, then zeros.
template <class R>
void write_descriptors(const Gradients<R>& gradients, int count, const Array& grad_x, int64_t first,
                       int rows) {
  dispatch(grad_x.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Real<T>, R>) {
      const int64_t dim = grad_x.columns();
      T* const block = grad_x.data<T>() + first * dim;
      for (int i = 0; i < count; ++i) {
        for (int64_t d = 0; d < dim; d += kLanes<R>) {
          store_within(block + i * dim, d, dim, load(gradients.of_descriptor(i) + d));
        }
      }
      std::fill(block + count * dim, block + rows * dim, T{});
    }
  });
}

}  // namespace

void encode_statistics_backward(Context& context, const Array& n, const Array& z1, const Array& z2,
                                const Array& weights, const Array& lengths, int64_t descriptors,
                                bool normalize, double relevance, const Array& grad_fisher,
                                const Array& grad_super, const Array& grad_n, const Array& grad_z1,
                                const Array& grad_z2, const Array& grad_weights) {
  const Array& grad_codes = grad_fisher ? grad_fisher : grad_super;
  dispatch(grad_codes.dtype, [&]<class T, class R = Real<T>>() {
    R *const first = prepare_output<R>(grad_z1), *const second = prepare_output<R>(grad_z2);
    const auto backpropagate = [&](int64_t image, const StatisticsView<R>& stats) {
      const int64_t row = image * stats.size, start = row * stats.dim;
      const T* grad_code = grad_codes.data<T>() + 2 * start;
      const StatisticsGradient<R> grad{grad_n.data<R>() + row, first + start, second + start,
                                       grad_weights.data<R>() + row};
      if (grad_fisher) {
        backpropagate_code(stats, normalize, grad_code, grad,
                           [&](int64_t k) { return stats.fisher(k); });
      } else {
        backpropagate_code(stats, normalize, grad_code, grad,
                           [&](int64_t k) { return stats.super(k, relevance); });
      }
    };
    for_each_image_stats<R>(context.threads, n, z1, z2, weights, lengths, descriptors,
                            backpropagate);
  });
}

// Each part of the batch has sums of its own, added in order, so every run gives the same result.
void gmm_statistics_backward(Context& context, const Array& x, const Array& lengths,
                             const Array& weights, const Array& means, const Array& variances,
                             const Array&, const Array&, const Array&, const Array& grad_n,
                             const Array& grad_z1, const Array& grad_z2, const Array& grad_x,
                             const Array& grad_weights, const Array& grad_means,
                             const Array& grad_variances) {
  dispatch(x.dtype, [&]<class T>() { prepare_output<T>(grad_x); });
  const auto backpropagate = [&]<class R>() {
    const EStep<R> pass(context, x, lengths, weights, means, variances);
    const int64_t size = means.rows(), dim = means.columns(), height = x.shape[1];
    const int64_t block = pass.block(), blocks = ceil_div(height, block),
                  all_blocks = x.shape[0] * blocks;
    const int64_t parts = std::clamp<int64_t>(all_blocks, 1, pass.threads());
    std::vector<std::optional<Gradients<R>>> sums(parts);
    parallel_for(pass.threads(), parts, [&](int64_t part) {
      Posteriors<R> posteriors = pass.make_posteriors();
      Gradients<R>& gradients = sums[part].emplace(pass.mixture(), block);
      for (int64_t i = part; i < all_blocks; i += parts) {
        const int64_t image = i / blocks, first = i % blocks * block, row = image * size;
        const int count = std::clamp<int64_t>(pass.length(image) - first, 0, block);
        if (count > 0) {
          pass.find_posteriors(image, first, count, posteriors);
          gradients.add(posteriors, count,
                        {grad_n.data<R>() + row, grad_z1.data<R>() + row * dim,
                         grad_z2.data<R>() + row * dim});
        }
        if (!grad_x) continue;
        write_descriptors(gradients, count, grad_x, image * height + first,
                          std::min(block, height - first));
      }
    });
    if (!grad_means) return;
    for (int64_t part = 1; part < parts; ++part) sums[0]->add(*sums[part]);
    sums[0]->write_mixture(grad_weights.data<R>(), grad_means.data<R>(), grad_variances.data<R>());
  };
  x.dtype == Dtype::float64 ? backpropagate.operator()<double>()
                            : backpropagate.operator()<float>();
}

}  // namespace univfast::UNIVFAST_BACKEND
