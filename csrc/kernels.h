// The entry points that every backend (each CPU instruction set, and CUDA) provides.
//
// univfast/ops checks shapes and types, allocates the outputs and handles empty ones. Arrays are
// contiguous unless marked strided. T is the input's element type, and Real is Real<T>.
#pragma once

#include "common/array.h"
#include "episodes/classify.h"
#include "sift/dense_sift.h"
#include "svm/solver.h"

namespace univfast {

// scores, which may be integers, with N along `axis` -> values and int64 indices with k there,
// where 1 <= k <= N. Unless `sorted`, the CPU leaves them in the order of their indices.
using TopK = void(Context&, const Array& scores, int axis, bool largest, bool sorted,
                  const Array& values, const Array& indices);

// scores [..., N], where 0 <= k_min <= k_max <= N and k_max >= 1. Gives `dense` [..., N], the
// selection, or both. The selection is int64 `counts` [...] and `indices` [..., k_max]: each row's
// K, and its K best columns in any order, then zeros. A row with NaN or +inf has the count -1.
using ContentSparsity = void(Context&, const Array& scores, double alpha, int64_t k_min,
                             int64_t k_max, const Array& dense, const Array& counts,
                             const Array& indices);

// Gives `dense` [..., N]: zeros, but for values [..., k] at their distinct int64 indices [..., k],
// where k may be 0. The optional int64 counts [...] cut each row short. Stray indices are skipped.
using ScatterRows = void(Context&, const Array& values, const Array& indices, const Array& counts,
                         const Array& dense);

// x [B, N, D], where N may be 0; optional int64 lengths [B]; Real weights [K], means [K, D] and
// variances [K, D]. Gives Real n [B, K], z1 [B, K, D] and z2 [B, K, D].
using GmmStatistics = void(Context&, const Array& x, const Array& lengths, const Array& weights,
                           const Array& means, const Array& variances, const Array& n,
                           const Array& z1, const Array& z2);

// The same input. Gives `fisher`, `super` or both, each T [B, 2 K D], from one pass over x.
using GmmEncode = void(Context&, const Array& x, const Array& lengths, const Array& weights,
                       const Array& means, const Array& variances, bool normalize, double relevance,
                       const Array& fisher, const Array& super);

// The second half of GmmEncode, from the statistics of images with `descriptors` or `lengths`.
using EncodeStatistics = void(Context&, const Array& n, const Array& z1, const Array& z2,
                              const Array& weights, const Array& lengths, int64_t descriptors,
                              bool normalize, double relevance, const Array& fisher,
                              const Array& super);

// The same input, with the T gradient of exactly one of the two codes. Gives the Real gradients of
// the statistics, and each image's share [B, K] of the weights' gradient.
using EncodeStatisticsBackward = void(Context&, const Array& n, const Array& z1, const Array& z2,
                                      const Array& weights, const Array& lengths,
                                      int64_t descriptors, bool normalize, double relevance,
                                      const Array& grad_fisher, const Array& grad_super,
                                      const Array& grad_n, const Array& grad_z1,
                                      const Array& grad_z2, const Array& grad_weights);

// The input and results of GmmStatistics, and the results' gradients. Gives the T gradient of x
// (zeros past the lengths), the three Real gradients of the mixture, or all four.
using GmmStatisticsBackward = void(Context&, const Array& x, const Array& lengths,
                                   const Array& weights, const Array& means, const Array& variances,
                                   const Array& n, const Array& z1, const Array& z2,
                                   const Array& grad_n, const Array& grad_z1, const Array& grad_z2,
                                   const Array& grad_x, const Array& grad_weights,
                                   const Array& grad_means, const Array& grad_variances);

// Strided features [B, C, H, W], where B, H and W may be 0; float32 or float64 boxes [R, 5]. Gives
// pooled [R, C, rows, columns], contiguous or channels-last. Returns the first bad box, or -1.
using RegionPool = int64_t(Context&, const Array& features, const Array& boxes, double scale,
                           bool average, const Array& pooled);

// The same input and result. Gives pooled [R, C].
using BackgroundPool = RegionPool;

// The input of either pool, where R >= 1, and the strided gradient of its result. Fills the
// non-empty grad_features, contiguous or channels-last, alike in every run. Bad boxes are skipped.
using PoolBackward = void(Context&, const Array& features, const Array& boxes, double scale,
                          bool average, const Array& grad_pooled, const Array& grad_features);

// The input of the pools, where R >= 1; int64 grids [G, 2]; Real weight [classes, C (bins + 1)].
// Gives Real sums [R, classes + 1]: the weights' products with the maxima of the grids and of the
// background, then those maxima's sum of squares, or 0 without `with_squares`. Returns as the
// pools.
using RegionProducts = int64_t(Context&, const Array& features, const Array& boxes, double scale,
                               const Array& grids, const Array& weight, bool with_squares,
                               const Array& sums);

// Boxes as for the pools, where R >= 1; optional int64 levels [R] into the pyramid, which is
// strided maps [B, C, H, W] that differ only in H and W, each with its scale. A box with a stray
// level gives zeros. Gives and returns what RegionPool does.
using RoiAlign = int64_t(Context&, const Array& boxes, const Array& levels,
                         const std::vector<Array>& pyramid, const std::vector<double>& scales,
                         int64_t sampling_ratio, bool aligned, const Array& pooled);

// The same for one level, with the strided gradient of the result. Otherwise as PoolBackward.
using RoiAlignBackward = void(Context&, const Array& boxes, const Array& levels, int64_t level,
                              double scale, int64_t sampling_ratio, bool aligned,
                              const Array& grad_pooled, const Array& grad_features);

// Strided features [B, C, H, W], where only B may be 0; int64 levels [L]. Gives T `pooled` and
// int64 `indices`, both [B, C sum(n^2)]. An index is a maximum's offset in its image, were that
// contiguous or `channels_last`; it is -1 where no cell counts.
using PyramidMaxima = void(Context&, const Array& features, const Array& levels, bool channels_last,
                           const Array& pooled, const Array& indices);

// Gives `sums` [B, M] of the values [B, N] at each of the int64 indices [B, N]. Strays are skipped.
using ScatterAdd = void(Context&, const Array& values, const Array& indices, const Array& sums);

// float32 pixels [B, H, W, 3] -> the non-empty float32 `cells` [B, rows, columns, 18], which sum
// the gradients' magnitudes by orientation. The last row and column are at least half inside.
using HogHistograms = void(Context&, const Array& pixels, int64_t cell_size, const Array& cells);

// queries [Q, D] and bank [M, D] -> Real distances or similarities [Q, k] and int64 indices [Q, k],
// where 1 <= k <= M and D >= 1. NaN comes last. `metric` numbers a Metric. The optional `prepared`
// is what the same backend's PrepareBank made of this bank, for this metric.
using Knn = void(Context&, const Array& queries, const Array& bank, int metric,
                 const Array& prepared, const Array& distances, const Array& indices);

// Does the part of Knn's work that depends on the non-empty bank alone, and keeps it in the uint8
// `prepared`, which starts on a cache line. Returns its size, and without it does nothing else.
using PrepareBank = int64_t(Context&, const Array& bank, int metric, const Array& prepared);

// Real scores [Q, C]; keys [Q, D]; bank [M, D]; labels, either int64 [M] or Real [M, C]. Gives Real
// rectified [Q, C]. The optional Real `settings` [Q, 3] holds each row's k, alpha and bandwidth;
// the plain `k` then only bounds the rows' own. 1 <= k <= M.
using Rectify = void(Context&, const Array& scores, const Array& keys, const Array& bank,
                     const Array& labels, int64_t k, double alpha, double bandwidth,
                     const Array& settings, const Array& rectified);

// Runs the screens' fastest integer product on registers alone, on every thread. Returns how many
// multiplications that was.
using IntegerPeak = int64_t(Context&, int64_t rounds);

#define UNIVFAST_FOR_EACH_KERNEL(X)                       \
  X(TopK, topk)                                           \
  X(ContentSparsity, content_sparsity)                    \
  X(ScatterRows, scatter_rows)                            \
  X(GmmStatistics, gmm_statistics)                        \
  X(GmmEncode, gmm_encode)                                \
  X(EncodeStatistics, encode_statistics)                  \
  X(EncodeStatisticsBackward, encode_statistics_backward) \
  X(GmmStatisticsBackward, gmm_statistics_backward)       \
  X(RegionPool, region_pool)                              \
  X(BackgroundPool, background_pool)                      \
  X(PoolBackward, region_pool_backward)                   \
  X(PoolBackward, background_pool_backward)               \
  X(RoiAlign, roi_align)                                  \
  X(RoiAlignBackward, roi_align_backward)                 \
  X(Knn, knn)                                             \
  X(Rectify, rectify)

// The entry points that only the CPU backends provide.
#define UNIVFAST_FOR_EACH_CPU_KERNEL(X)  \
  X(SvmDescend, svm_descend)             \
  X(SvmNewton, svm_newton)               \
  X(ClassifyEpisodes, classify_episodes) \
  X(PyramidMaxima, pyramid_maxima)       \
  X(ScatterAdd, scatter_add)             \
  X(PrepareBank, prepare_bank)           \
  X(HogHistograms, hog_histograms)       \
  X(IntegerPeak, integer_peak)           \
  X(RowProducts, row_products) X(DenseSift, dense_sift) X(RegionProducts, region_products)

#define UNIVFAST_FIELD(Type, name) Type* name;
#define UNIVFAST_ENTRY(Type, name) name,

struct Kernels {
  UNIVFAST_FOR_EACH_KERNEL(UNIVFAST_FIELD)
};

struct CpuKernels {
  UNIVFAST_FOR_EACH_CPU_KERNEL(UNIVFAST_FIELD)
};

struct InstructionSet {
  Kernels kernels;
  CpuKernels cpu_kernels;
};

// The one function that the library of an instruction set exports.
using StartInstructionSet = const InstructionSet*(ForkJoin*);

// The largest k that the CUDA kernels select; their candidates must fit in shared memory.
constexpr int kMaxCudaSelection = 1024;

#ifdef UNIVFAST_BACKEND
namespace UNIVFAST_BACKEND {
#define UNIVFAST_DECLARE(Type, name) Type name;
UNIVFAST_FOR_EACH_KERNEL(UNIVFAST_DECLARE)
UNIVFAST_FOR_EACH_CPU_KERNEL(UNIVFAST_DECLARE)
}  // namespace UNIVFAST_BACKEND
#endif

}  // namespace univfast
