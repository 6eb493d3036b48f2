// One pass over a batch of descriptors, shared between threads.
#pragma once

#include <functional>

#include "gmm/cpu_statistics.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class Pass {
 public:
  // Gets each image's statistics, on any thread, and how many threads it may use itself.
  using Report = std::function<void(int64_t image, const Statistics<R>&, int threads)>;

  Pass(const Context& context, const Array& x, const Array& lengths, const Array& weights,
       const Array& means, const Array& variances)
      : x_(x),
        lengths_(lengths.data<int64_t>()),
        mixture_threads_(means.rows() * means.columns() < kMinSharedParameters ? 1
                                                                               : context.threads),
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
  int threads() const { return threads_; }

  Posteriors<R> make_posteriors() const { return {mixture_, screen_ ? &*screen_ : nullptr}; }

  // For a block of `count` descriptors of an image, from `first` on.
  void find_posteriors(int64_t image, int64_t first, int count, Posteriors<R>& posteriors) const {
    dispatch(x_.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Real<T>, R>) {
        posteriors.read(x_.data<T>() + (image * x_.shape[1] + first) * mixture_.dim, count);
      }
    });
    posteriors.compute();
  }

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
  static constexpr int64_t kMinSharedWork = 1 << 19;  // descriptors by components by dimensions
  static constexpr int64_t kMinSharedParameters = 1 << 14;
  static constexpr int kRunsPerThread = 4;
  static constexpr int64_t kLongestSum = 256 * kBlock;  // longer ones would lose precision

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
      find_posteriors(image, first, std::min<int64_t>(kBlock, end - first), posteriors);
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

}  // namespace univfast::UNIVFAST_BACKEND
