// What the encodings need of one image, wherever its statistics are stored.
#pragma once

#include "common/simd_lanes.h"
#include "common/threads.h"
#include "gmm/encodings.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
struct StatisticsView {
  int64_t size, dim, descriptors;
  const R *weights, *n;
  const R *z1, *z2;  // rows `stride` apart, which may hold anything where n is 0
  int64_t stride;

  FisherEncoding<R> fisher(int64_t k) const { return {weights[k], n[k], descriptors}; }
  SuperEncoding<R> super(int64_t k, R relevance) const { return {weights[k], n[k], relevance}; }

  // Calls `body(d, z1, z2)` for each vector of a component's dimensions, padded with zeros.
  template <class Body>
  UNIVFAST_INLINE void for_each_vector(int64_t k, Body body) const {
    const R *first = z1 + k * stride, *second = z2 + k * stride;
    for (int64_t d = 0, end = dim; d < end; d += kLanes<R>) {
      body(d, load_within(first, d, end), load_within(second, d, end));
    }
  }

  // Zeroes the padding of the vector that starts at dimension d.
  UNIVFAST_INLINE Vector<R> within(int64_t d, Vector<R> vector) const {
    return lane_numbers<R>() < IntegerLike<R>(dim - d) ? vector : 0;
  }
};

// Calls `body(image, stats)` for each image of statistics that are stored as arrays.
template <class R, class Body>
void for_each_image_stats(int threads, const Array& n, const Array& z1, const Array& z2,
                          const Array& weights, const Array& lengths, int64_t descriptors,
                          Body body) {
  constexpr int64_t kMinSharedWork = 1 << 15;
  const int64_t size = n.columns(), dim = z1.columns();
  parallel_for(z1.rows() * dim < kMinSharedWork ? 1 : threads, n.rows(), [&](int64_t image) {
    const int64_t row = image * size;
    body(image, StatisticsView<R>{size, dim, lengths ? lengths.data<int64_t>()[image] : descriptors,
                                  weights.data<R>(), n.data<R>() + row, z1.data<R>() + row * dim,
                                  z2.data<R>() + row * dim, dim});
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
