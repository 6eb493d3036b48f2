// region_scores: a task is one share of the channels, for one group of boxes and every grid.
#include "common/threads.h"
#include "kernels.h"
#include "regions/cpu_background_pool.h"
#include "regions/cpu_fused_linear.h"
#include "regions/cpu_region_pool.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

template <class T, class R = Real<T>>
struct ScoringTask {
  using Pool = Pooling<R, false>;
  static constexpr int64_t kChannels = Cell<R>::kChannels;

  const Array &features, &weight;
  const Boxes& boxes;
  const BoxGroup& group;
  Span blocks;  // of channels
  bool with_squares;
  R* table;

  void run(const Array& grids) const {
    int64_t column = 0;
    for (int64_t grid = 0; grid < grids.rows(); ++grid) {
      const int64_t* sides = grids.data<int64_t>() + 2 * grid;
      Array pooled;  // which is never stored, and has only a shape
      pooled.shape = {std::ssize(group.rows), features.shape[1], sides[0], sides[1]};
      score(RegionPooler<Pool>(features, pooled), column, sides[0] * sides[1]);
      column += features.shape[1] * sides[0] * sides[1];
    }
    score(BackgroundPooler<Pool>(features, {}), column, 1);
  }

  void score(auto pooler, int64_t column, int64_t bins) const {
    FusedLinear<R> products(weight, column, bins, group.rows.size(), with_squares);
    pooler.prepare(boxes, group);
    for (int64_t first = blocks.begin * kChannels; first < blocks.end * kChannels;
         first += kChannels) {
      products.choose_channels(first, std::min(kChannels, features.shape[1] - first));
      pooler.pool(group, MapReader<T, Pool>(features, group.image, first), products);
    }
    products.add_to(table);
  }
};

}  // namespace

int64_t region_products(Context& context, const Array& features, const Array& table, double scale,
                        const Array& grids, const Array& weight, bool with_squares,
                        const Array& sums) {
  constexpr int64_t kMostBoxes = 4096;
  const Boxes boxes(table, scale, features);
  if (boxes.first_bad_row() >= 0) return boxes.first_bad_row();
  dispatch(features.dtype, [&]<class T, class R = Real<T>>() {
    const std::vector<BoxGroup> groups = boxes.groups(kMostBoxes);
    const int64_t blocks = ceil_div<int64_t>(features.shape[1], Cell<R>::kChannels);
    // As few shares as give all threads equal work: each has to plan its group afresh.
    const int64_t count = groups.size(), threads = context.threads;
    const int64_t even = count >= 4 * threads ? 1 : threads / std::gcd(threads, count);
    const int64_t shares = std::min(blocks, even), size = sums.rows() * sums.columns();
    // Each share has its own table, so that the order of the additions is the same in every run.
    std::vector<R> tables(shares * size);
    parallel_for(threads, count * shares, [&](int64_t task) {
      const int64_t share = task % shares;
      const Span own{blocks * share / shares, blocks * (share + 1) / shares};
      ScoringTask<T>{
          features, weight, boxes, groups[task / shares], own, with_squares, &tables[share * size]}
          .run(grids);
    });
    R* total = sums.data<R>();
    std::fill_n(total, size, 0);
    for (int64_t share = 0; share < shares; ++share) {
      for (int64_t i = 0; i < size; ++i) total[i] += tables[share * size + i];
    }
  });
  return -1;
}

}  // namespace univfast::UNIVFAST_BACKEND
