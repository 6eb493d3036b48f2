// gmm_statistics and gmm_encode on the CPU: one pass over the descriptors, reported in two ways.
#include <functional>

#include "gmm/cpu_statistics.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int64_t kMinSharedWork = 1 << 19;  // descriptors times components times dimensions
constexpr int64_t kMinSharedParameters = 1 << 14;

int threads_for_mixture(const Context& context, const Array& means) {
  return means.rows() * means.columns() < kMinSharedParameters ? 1 : context.threads;
}

template <class R>
class Pass {
 public:
  // Gets each image's statistics, on any thread, and how many threads it may use itself.
  using Report = std::function<void(int64_t image, const Statistics<R>&, int threads)>;

  Pass(const Context& context, const Array& x, const Array& lengths, const Array& weights,
       const Array& means, const Array& variances)
      : x_(x),
        lengths_(lengths.data<int64_t>()),
        mixture_threads_(threads_for_mixture(context, means)),
        mixture_(weights, means, variances, mixture_threads_),
        threads_(x.rows() < kMinSharedWork / (mixture_.size * mixture_.padded_dim)
                     ? 1
                     : context.threads) {
    if constexpr (std::is_same_v<R, float>) {
      if (MixtureScreen::suits(mixture_, x.rows())) screen_.emplace(mixture_, mixture_threads_);
    }
  }

  const Mixture<R>& mixture() const { return mixture_; }
  int64_t length(int64_t image) const { return lengths_ ? lengths_[image] : x_.shape[1]; }

  // Threads take runs of whole images, and split any left over that are worth it.
  void run(const Report& report) const {
    const int64_t images = x_.shape[0], blocks = ceil_div(x_.shape[1], kBlock);
    const int64_t left_over = images % threads_;
    const bool splitting = left_over * (ceil_div(blocks, threads_) + 1) < blocks;
    const int64_t whole = splitting ? images - left_over : images;
    const int64_t runs = std::min<int64_t>(whole, kRunsPerThread * threads_);
    parallel_for(threads_, runs, [&](int64_t run) {
      Posteriors<R> posteriors = make_posteriors();
      Statistics<R> statistics(mixture_);
      for (int64_t image = whole * run / runs; image < whole * (run + 1) / runs; ++image) {
        sum(image, 0, length(image), posteriors, statistics);
        report(image, statistics, 1);
      }
    });
    for (int64_t image = whole; image < images; ++image) split(image, report);
  }

 private:
  static constexpr int kRunsPerThread = 4;
  static constexpr int64_t kLongestSum = 256 * kBlock;  // longer ones would lose precision

  Posteriors<R> make_posteriors() const { return {mixture_, screen_ ? &*screen_ : nullptr}; }

  void split(int64_t image, const Report& report) const {
    const int64_t count = length(image), blocks = ceil_div(count, kBlock);
    const int64_t parts = std::clamp<int64_t>(blocks, 1, threads_);
    std::vector<std::optional<Statistics<R>>> sums(parts);
    parallel_for(threads_, parts, [&](int64_t part) {
      const auto start = [&](int64_t i) { return std::min(count, blocks * i / parts * kBlock); };
      Posteriors<R> posteriors = make_posteriors();
      sum(image, start(part), start(part + 1), posteriors, sums[part].emplace(mixture_));
    });
    parallel_for(mixture_threads_, mixture_threads_, [&](int64_t share) {
      const auto start = [&](int64_t i) { return mixture_.size * i / mixture_threads_; };
      for (int64_t part = 1; part < parts; ++part) {
        sums[0]->add(*sums[part], start(share), start(share + 1));
      }
    });
    report(image, *sums[0], mixture_threads_);
  }

  // Sets `statistics` to those of an image's descriptors from `first` to `end`.
  void sum(int64_t image, int64_t first, int64_t end, Posteriors<R>& posteriors,
           Statistics<R>& statistics) const {
    statistics.clear();
    if (end - first > kLongestSum) {
      Statistics<R> part(mixture_);
      for (; first < end; first += kLongestSum) {
        sum(image, first, std::min(end, first + kLongestSum), posteriors, part);
        statistics.add(part, 0, mixture_.size);
      }
    }
    for (; first < end; first += kBlock) {
      dispatch(x_.dtype, [&]<class T>() {
        if constexpr (std::is_same_v<Real<T>, R>) {
          const T* block = x_.data<T>() + (image * x_.shape[1] + first) * mixture_.dim;
          posteriors.read(block, std::min<int64_t>(kBlock, end - first));
        }
      });
      posteriors.compute();
      statistics.add(posteriors);
    }
  }

  const Array& x_;
  const int64_t* const lengths_;
  const int mixture_threads_;
  const Mixture<R> mixture_;
  const int threads_;
  std::optional<MixtureScreen> screen_;
};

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
