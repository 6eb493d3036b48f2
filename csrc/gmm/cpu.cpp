// Mixture statistics and encodings on the CPU: one pass over the descriptors, reported in two ways.
#include "gmm/cpu_e_step.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// Writes one image's code. `encoding_of(k)` gives a component's encoding.
template <class T, class R, class EncodingOf>
void write_code(const StatisticsView<R> stats, bool normalize, T* code, EncodingOf encoding_of) {
  using V = Vector<R>;
  const int64_t size = stats.size, dim = stats.dim;
  const auto for_each_vector = [&](int64_t k, auto body) {
    const auto encoding = encoding_of(k);
    stats.for_each_vector(k, [&](int64_t d, V z1, V z2) { body(d, encoding(z1, z2)); });
  };

  double magnitude = 0;
  for (int64_t k = 0; normalize && k < size; ++k) {
    if (stats.n[k] == 0) continue;
    V sum{};
    for_each_vector(k, [&](int64_t d, CodeTerms<V> terms) {
      sum += stats.within(d, absolute(terms.mean) + absolute(terms.variance));
    });
    magnitude += sum_of_lanes(sum);
  }

  const R scale = normalizer(magnitude);
  const auto write = [&](T* row, int64_t d, V terms) {
    if (normalize) terms = with_sign_of(terms, square_root(absolute(terms) * scale));
    store_within(row, d, dim, terms);
  };
  for (int64_t k = 0; k < size; ++k) {
    T *means = code + k * dim, *variances = means + size * dim;
    if (stats.n[k] == 0) {
      std::fill_n(means, dim, T{});
      std::fill_n(variances, dim, T{});
      continue;
    }
    for_each_vector(k, [&](int64_t d, CodeTerms<V> terms) {
      write(means, d, terms.mean);
      write(variances, d, terms.variance);
    });
  }
}

// Writes an image's row in whichever of the two outputs are wanted.
template <class T, class R = Real<T>>
struct CodeWriter {
  bool normalize;
  double relevance;
  T *fishers, *supers;

  void operator()(int64_t image, const StatisticsView<R>& stats, int threads = 1) const {
    const int64_t start = image * 2 * stats.size * stats.dim;
    parallel_for(fishers && supers ? threads : 1, 2, [&](int64_t which) {
      if (which == 0 && fishers) {
        write_code(stats, normalize, fishers + start, [&](int64_t k) { return stats.fisher(k); });
      } else if (which == 1 && supers) {
        write_code(stats, normalize, supers + start,
                   [&](int64_t k) { return stats.super(k, relevance); });
      }
    });
  }
};

}  // namespace

void gmm_statistics(Context& context, const Array& x, const Array& lengths, const Array& weights,
                    const Array& means, const Array& variances, const Array& n, const Array& z1,
                    const Array& z2) {
  dispatch(x.dtype, [&]<class T, class R = Real<T>>() {
    const EStep<R> pass(context, x, lengths, weights, means, variances);
    const int64_t size = means.rows(), dim = means.columns();
    R *const first = prepare_output<R>(z1), *const second = prepare_output<R>(z2);
    pass.run([&](int64_t image, const Statistics<R>& statistics, int) {
      for (int64_t k = 0, row = image * size; k < size; ++k, ++row) {
        n.data<R>()[row] = statistics.n(k);
        std::copy_n(statistics.z1(k), dim, first + row * dim);
        std::copy_n(statistics.z2(k), dim, second + row * dim);
      }
    });
  });
}

void gmm_encode(Context& context, const Array& x, const Array& lengths, const Array& weights,
                const Array& means, const Array& variances, bool normalize, double relevance,
                const Array& fisher, const Array& super) {
  dispatch(x.dtype, [&]<class T, class R = Real<T>>() {
    const EStep<R> pass(context, x, lengths, weights, means, variances);
    const CodeWriter<T> write{normalize, relevance, prepare_output<T>(fisher),
                              prepare_output<T>(super)};
    pass.run([&](int64_t image, const Statistics<R>& statistics, int threads) {
      write(image, statistics.stats(pass.length(image)), threads);
    });
  });
}

void encode_statistics(Context& context, const Array& n, const Array& z1, const Array& z2,
                       const Array& weights, const Array& lengths, int64_t descriptors,
                       bool normalize, double relevance, const Array& fisher, const Array& super) {
  dispatch((fisher ? fisher : super).dtype, [&]<class T>() {
    const CodeWriter<T> write{normalize, relevance, prepare_output<T>(fisher),
                              prepare_output<T>(super)};
    for_each_image_stats<Real<T>>(context.threads, n, z1, z2, weights, lengths, descriptors, write);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
