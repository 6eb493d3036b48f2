// The E-step: one pass over a batch of descriptors, shared between threads.
#pragma once

#include <functional>

#include "gmm/cpu_statistics.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class EStep {
 public:
  // Gets each image's statistics, on any thread, and how many threads it may use itself.
  using Report = std::function<void(int64_t image, const Statistics<R>&, int threads)>;

  EStep(const Context& context, const Array& x, const Array& lengths, const Array& weights,
        const Array& means, const Array& variances)
      : x_(x),
        lengths_(lengths.data<int64_t>()),
        mixture_threads_(means.rows() * means.columns() < kMinSharedParameters ? 1
                                                                               : context.threads),
        mixture_(weights, means, variances, mixture_threads_),
        threads_(x.rows() < kMinSharedWork / (mixture_.size * mixture_.padded_dim)
                     ? 1
                     : context.threads),
        block_(std::clamp<int64_t>(x.shape[1], 1, kMaxBlock)) {
    if constexpr (std::is_same_v<R, float>) {
      if (MixtureScreen::suits(mixture_, x.rows())) screen_.emplace(mixture_, mixture_threads_);
    }
  }

  const Mixture<R>& mixture() const { return mixture_; }
  int64_t length(int64_t image) const { return lengths_ ? lengths_[image] : x_.shape[1]; }
  int threads() const { return threads_; }
  int block() const { return block_; }

  Posteriors<R> make_posteriors() const {
    return {mixture_, screen_ ? &*screen_ : nullptr, block_};
  }

  // For a block of `count` descriptors of an image, from `first` on.
  void find_posteriors(int64_t image, int64_t first, int count, Posteriors<R>& posteriors) const {
    dispatch(x_.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Real<T>, R>) {
        posteriors.block.read(x_.data<T>() + (image * x_.shape[1] + first) * mixture_.dim, count);
      }
    });
    posteriors.compute();
  }

  // Threads take runs of whole images, and split those that would leave some of them idle.
  void run(const Report& report) const {
    std::vector<int64_t> whole, shared;
    choose_splits(whole, shared);
    const int64_t count = whole.size(), runs = std::min<int64_t>(count, kRunsPerThread * threads_);
    share_tasks(threads_, runs, [&](Tasks& tasks) {
      if (runs == 0) return;
      Posteriors<R> posteriors = make_posteriors();
      Statistics<R> statistics(mixture_);
      for (int64_t run; tasks.next(run);) {
        posteriors.restart();
        for (int64_t i = count * run / runs; i < count * (run + 1) / runs; ++i) {
          sum(whole[i], 0, length(whole[i]), posteriors, statistics);
          report(whole[i], statistics, 1);
        }
      }
    });
    for (const int64_t image : shared) split(image, report);
  }

 private:
  static constexpr int64_t kMinSharedWork = 1 << 19;  // descriptors by components by dimensions
  static constexpr int64_t kMinSharedParameters = 1 << 14;
  static constexpr int64_t kMinOutsize = 512;  // descriptors
  static constexpr int kRunsPerThread = 4;
  static constexpr int kGrain = 64;                // images are split between multiples of this
  static constexpr int64_t kLongestSum = 1 << 14;  // longer ones would lose precision

  // Splits an image that is much longer than the average, and any left over by an even deal.
  void choose_splits(std::vector<int64_t>& whole, std::vector<int64_t>& shared) const {
    const int64_t images = x_.shape[0], left_over = images % threads_;
    int64_t total = 0;
    for (int64_t image = 0; image < images; ++image) total += length(image);
    for (int64_t image = 0; image < images; ++image) {
      const int64_t own = length(image), blocks = ceil_div(own, kGrain);
      const bool outsize =
          own > std::max({total / images * 3 / 2, total / threads_ / kRunsPerThread, kMinOutsize});
      const int64_t at_once = outsize ? 1 : image >= images - left_over ? left_over : threads_;
      (at_once * (ceil_div(blocks, threads_) + 1) < blocks ? shared : whole).push_back(image);
    }
  }

  void split(int64_t image, const Report& report) const {
    const int64_t count = length(image), blocks = ceil_div(count, kGrain);
    const int64_t parts = std::clamp<int64_t>(blocks, 1, threads_);
    std::vector<std::optional<Statistics<R>>> sums(parts);
    parallel_for(threads_, parts, [&](int64_t part) {
      const auto start = [&](int64_t i) { return std::min(count, blocks * i / parts * kGrain); };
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
    for (int count; first < end; first += count) {
      count = std::min<int64_t>(posteriors.preferred_count(), end - first);
      find_posteriors(image, first, count, posteriors);
      statistics.add(posteriors);
    }
  }

  const Array& x_;
  const int64_t* const lengths_;
  const int mixture_threads_;
  const Mixture<R> mixture_;
  const int threads_, block_;
  std::optional<MixtureScreen> screen_;
};

}  // namespace univfast::UNIVFAST_BACKEND
