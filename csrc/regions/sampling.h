// From a box to the points at which RoIAlign samples it, rounded as torchvision.ops.roi_align does.
#pragma once

#include "regions/geometry.h"

namespace univfast {

struct Sampling {
  double scale;
  int64_t ratio;  // samples along a bin's side; if not positive, one for each cell that it spans
  bool aligned;
};

// A point between two cells, which are the same one at the map's last edge.
template <class B>
struct Sample {
  int low, high;
  B low_weight, high_weight;  // a bin's weights add up to 1, if it lies on the map
};

// A product that is rounded before it is added to. Fused, it would move a sample by an ulp of its
// position, and at times off the map.
template <class B>
UNIVFAST_INLINE B rounded_product(B left, B right) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<B, float>) {
    return __fmul_rn(left, right);
  } else {
    return __dmul_rn(left, right);
  }
#else
  const volatile B product = left * right;
  return product;
#endif
}

// One axis of a box, on a map of `size` cells. B is the boxes' own precision.
template <class B>
class SampledAxis {
 public:
  SampledAxis() = default;

  UNIVFAST_INLINE SampledAxis(B low, B high, int64_t bins, int64_t size, const Sampling& sampling)
      : size_(static_cast<int>(size < kMostCells ? size : kMostCells)) {
    const B scale = B(sampling.scale), shift = sampling.aligned ? 0.5 : 0;
    start_ = within_reach(rounded_product(low, scale)) - shift;
    const B length = within_reach(rounded_product(high, scale)) - shift - start_;
    bin_size_ = (sampling.aligned || length > 1 ? length : 1) / B(bins);
    // The limit bounds the work on a bin that is far larger than the map.
    const int64_t spanned = static_cast<int64_t>(std::ceil(bin_size_)), limit = 4 * size + 4096;
    const int64_t count = sampling.ratio > 0 ? sampling.ratio : spanned < limit ? spanned : limit;
    samples_ = static_cast<int>(size == 0 || count < 0 ? 0
                                : count < kMostCells   ? count
                                                       : kMostCells);
    share_ = samples_ > 0 ? 1 / B(samples_) : 0;
  }

  // Those of a bin's samples that count: the others lie more than a cell off the map.
  UNIVFAST_INLINE Span samples_of(int64_t bin) const {
    int begin = 0, end = samples_;
    while (begin < end && !counts(position(bin, begin))) ++begin;
    while (begin + 1 < end && !counts(position(bin, end - 1))) --end;
    return {begin, end};
  }

  // Samples are numbered towards higher cells, even in a reversed box.
  UNIVFAST_INLINE Sample<B> sample(int64_t bin, int number) const {
    const B place = position(bin, number), inside = place > 0 ? place : 0;
    const int low = static_cast<int>(inside);
    if (low >= size_ - 1) return {size_ - 1, size_ - 1, share_, 0};
    const B fraction = inside - B(low);
    return {low, low + 1, (1 - fraction) * share_, fraction * share_};
  }

 private:
  static constexpr int64_t kMostCells = (1 << 30) + (1 << 20);  // past what `within_reach` reaches

  UNIVFAST_INLINE B position(int64_t bin, int number) const {
    const B middle = B(bin_size_ < 0 ? samples_ - 1 - number : number) + B(0.5);
    return start_ + rounded_product(B(bin), bin_size_) + middle * bin_size_ / B(samples_);
  }

  UNIVFAST_INLINE bool counts(B place) const { return place >= -1 && place <= B(size_); }

  B start_, bin_size_, share_;
  int samples_, size_;
};

// A box's level, where there may be no table of them.
UNIVFAST_INLINE int64_t level_of_box(const int64_t* levels, int64_t row) {
  return levels ? levels[row] : 0;
}

}  // namespace univfast
