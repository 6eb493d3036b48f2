// gmm_statistics and gmm_encode on the CPU: one pass over the descriptors, reported in two ways.
#include "gmm/cpu_pass.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// Writes one image's code. `encoding_of(k)` gives a component's encoding.
template <class T, class R, class EncodingOf>
void write_code(const Mixture<R>& mixture, const Statistics<R>& statistics, bool normalize, T* code,
                EncodingOf encoding_of) {
  using V = Vector<R>;
  const int64_t size = mixture.size, dim = mixture.dim;
  const auto for_each_vector = [&](int64_t k, auto body) {
    const auto encoding = encoding_of(k);
    const R *z1 = statistics.z1(k), *z2 = statistics.z2(k);
    for (int64_t d = 0; d < dim; d += kLanes<R>) body(d, encoding(load(z1 + d), load(z2 + d)));
  };

  double magnitude = 0;
  for (int64_t k = 0; normalize && k < size; ++k) {
    if (statistics.n(k) == 0) continue;
    V sum{};
    for_each_vector(k, [&](int64_t d, CodeTerms<V> terms) {
      sum += lane_numbers<R>() < IntegerLike<R>(dim - d)
                 ? absolute(terms.mean) + absolute(terms.variance)
                 : 0;
    });
    magnitude += sum_of_lanes(sum);
  }

  const R scale = normalizer(magnitude);
  const auto write = [&](T* row, int64_t d, V terms) {
    if (normalize) terms = with_sign_of(terms, square_root(absolute(terms) * scale));
    d + kLanes<R> <= dim ? store(row + d, terms) : store_first(row + d, terms, dim - d);
  };
  for (int64_t k = 0; k < size; ++k) {
    T *means = code + k * dim, *variances = means + size * dim;
    if (statistics.n(k) == 0) {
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

template <class T>
T* prepare_output(const Array& array) {
  if (array) prefer_huge_pages(array.pointer, array.rows() * array.columns() * sizeof(T));
  return array.data<T>();
}

}  // namespace

void gmm_statistics(Context& context, const Array& x, const Array& lengths, const Array& weights,
                    const Array& means, const Array& variances, const Array& n, const Array& z1,
                    const Array& z2) {
  dispatch(x.dtype, [&]<class T, class R = Real<T>>() {
    const Pass<R> pass(context, x, lengths, weights, means, variances);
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
    const Pass<R> pass(context, x, lengths, weights, means, variances);
    const Mixture<R>& mixture = pass.mixture();
    T *const fishers = prepare_output<T>(fisher), *const supers = prepare_output<T>(super);
    pass.run([&](int64_t image, const Statistics<R>& statistics, int threads) {
      const int64_t start = image * 2 * mixture.size * mixture.dim;
      parallel_for(fisher && super ? threads : 1, 2, [&](int64_t which) {
        if (which == 0 && fisher) {
          write_code(mixture, statistics, normalize, fishers + start, [&](int64_t k) {
            return FisherEncoding<R>(mixture.weights[k], statistics.n(k), pass.length(image));
          });
        } else if (which == 1 && super) {
          write_code(mixture, statistics, normalize, supers + start, [&](int64_t k) {
            return SuperEncoding<R>(mixture.weights[k], statistics.n(k), relevance);
          });
        }
      });
    });
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
