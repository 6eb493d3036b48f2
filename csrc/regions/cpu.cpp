// region_pool and background_pool: a task is some blocks of channels, for one group of boxes.
#include "common/threads.h"
#include "kernels.h"
#include "regions/cpu_background_pool.h"
#include "regions/cpu_region_pool.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

template <template <class> class Pooler, class T, bool average>
void run_tasks(int threads, const Array& features, const Boxes& boxes, const Array& pooled) {
  // Larger groups share more work; smaller ones bound the scratch memory and feed every thread.
  constexpr int64_t kFewestBoxes = 64, kMostBoxes = 4096;
  constexpr int64_t kChannels = Cell<Real<T>>::kChannels;
  const int64_t blocks = ceil_div(features.shape[1], kChannels), count = pooled.shape[0];
  const int64_t share = ceil_div(count, ceil_div<int64_t>(threads, blocks));
  const std::vector<BoxGroup> groups = boxes.groups(std::clamp(share, kFewestBoxes, kMostBoxes));
  map_pages(threads, pooled.pointer, count * pooled.strides[0] * sizeof(T));

  const int64_t runs = std::min<int64_t>(blocks, 2 * threads);
  share_tasks(threads, groups.size() * runs, [&](Tasks& tasks) {
    using Pool = Pooling<Real<T>, average>;
    Pooler<Pool> pooler(features, pooled);
    PooledWriter<T> writer(pooled);
    const BoxGroup* prepared = nullptr;
    for (int64_t task; tasks.next(task);) {
      const BoxGroup& group = groups[task / runs];
      if (std::exchange(prepared, &group) != &group) pooler.prepare(boxes, group);
      const int64_t first = task % runs * blocks / runs, end = (task % runs + 1) * blocks / runs;
      for (int64_t block = first; block < end; ++block) {
        writer.choose_channels(block * kChannels, block > first, block + 1 < end);
        pooler.pool(group, MapReader<T, Pool>(features, group.image, block * kChannels), writer);
      }
    }
  });
}

template <template <class> class Pooler>
int64_t pool(Context& context, const Array& features, const Array& table, double scale,
             bool average, const Array& pooled) {
  const Boxes boxes(table, scale, features);
  if (boxes.first_bad_row() >= 0) return boxes.first_bad_row();
  dispatch(features.dtype, [&]<class T>() {
    const auto run = average ? run_tasks<Pooler, T, true> : run_tasks<Pooler, T, false>;
    run(context.threads, features, boxes, pooled);
  });
  return -1;
}

}  // namespace

int64_t region_pool(Context& context, const Array& features, const Array& boxes, double scale,
                    bool average, const Array& pooled) {
  return pool<RegionPooler>(context, features, boxes, scale, average, pooled);
}

int64_t background_pool(Context& context, const Array& features, const Array& boxes, double scale,
                        bool average, const Array& pooled) {
  return pool<BackgroundPooler>(context, features, boxes, scale, average, pooled);
}

}  // namespace univfast::UNIVFAST_BACKEND
