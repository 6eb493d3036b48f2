// Gradients of region_pool and background_pool. A task owns one block of channels of one image, and
// takes its boxes in a fixed order, so the result is the same in every run.
#include "common/threads.h"
#include "kernels.h"
#include "regions/cpu_inside.h"
#include "regions/cpu_outside.h"
#include "regions/cpu_spreaders.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

template <class R>
void write_map(const Cell<R>* cells, const Array& maps, int64_t image, int64_t first_channel) {
  dispatch(maps.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Real<T>, R>) {
      PooledWriter<T> writer(maps);
      writer.choose_channels(first_channel);
      writer.write(image, cells);
    }
  });
}

template <class R, class Spreader>
void run_tasks(int threads, const Array& features, const Boxes& boxes, const Array& grad_pooled,
               const Array& grad_features) {
  constexpr int64_t kChannels = Cell<R>::kChannels, kMostBoxes = 4096;
  const int64_t blocks = ceil_div(features.shape[1], kChannels);
  const int64_t cells = 1 + round_up(features.shape[2] * features.shape[3], kChannels);
  check_places<R>(cells);
  const std::vector<BoxGroup> groups = boxes.groups(kMostBoxes);

  share_tasks(threads, features.shape[0] * blocks, [&](Tasks& tasks) {
    Spreader spreader(features, grad_pooled);
    const Buffer<Cell<R>> sums(cells);  // the first takes the gradients that reach no cell
    const BoxGroup* prepared = nullptr;
    for (int64_t task; tasks.next(task);) {
      const int64_t image = task / blocks, first_channel = task % blocks * kChannels;
      std::fill_n(sums.data(), cells, Cell<R>{});
      for (const BoxGroup& group : std::ranges::equal_range(groups, image, {}, &BoxGroup::image)) {
        if (std::exchange(prepared, &group) != &group) spreader.prepare(boxes, group);
        spreader.spread(group, first_channel, &sums[1]);
      }
      write_map(&sums[1], grad_features, image, first_channel);
    }
  });
}

template <template <class> class Pooler, template <class> class MeanSpreader>
void backpropagate(Context& context, const Array& features, const Array& table, double scale,
                   bool average, const Array& grad_pooled, const Array& grad_features) {
  const Boxes boxes(table, scale, features);
  dispatch(features.dtype, [&]<class T, class R = Real<T>>() {
    prepare_output<T>(grad_features);
    const auto run =
        average ? run_tasks<R, MeanSpreader<R>> : run_tasks<R, MaximumSpreader<R, Pooler>>;
    run(context.threads, features, boxes, grad_pooled, grad_features);
  });
}

}  // namespace

void region_pool_backward(Context& context, const Array& features, const Array& boxes, double scale,
                          bool average, const Array& grad_pooled, const Array& grad_features) {
  backpropagate<InsidePooler, InsideMeanSpreader>(context, features, boxes, scale, average,
                                                  grad_pooled, grad_features);
}

void background_pool_backward(Context& context, const Array& features, const Array& boxes,
                              double scale, bool average, const Array& grad_pooled,
                              const Array& grad_features) {
  backpropagate<OutsidePooler, OutsideMeanSpreader>(context, features, boxes, scale, average,
                                                    grad_pooled, grad_features);
}

}  // namespace univfast::UNIVFAST_BACKEND
