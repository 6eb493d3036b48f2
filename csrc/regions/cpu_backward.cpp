// Gradients of region_pool and background_pool. A task owns one block of channels of one image, and
// takes its boxes in a fixed order, so the result is the same in every run.
#include "common/threads.h"
#include "kernels.h"
#include "regions/cpu_background_pool.h"
#include "regions/cpu_gradients.h"
#include "regions/cpu_planes.h"
#include "regions/cpu_region_pool.h"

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

template <class R, class Backward>
void run_tasks(int threads, const Array& features, const Boxes& boxes, const Array& grad_pooled,
               const Array& grad_features) {
  constexpr int64_t kChannels = Cell<R>::kChannels, kMostBoxes = 4096;
  const int64_t blocks = ceil_div(features.shape[1], kChannels);
  const int64_t cells = 1 + round_up(features.shape[2] * features.shape[3], kChannels);
  check_index_range<R>(cells);
  const std::vector<BoxGroup> groups = boxes.groups(kMostBoxes);

  share_tasks(threads, features.shape[0] * blocks, [&](Tasks& tasks) {
    Backward backward(features, grad_pooled);
    const Buffer<Cell<R>> sums(cells);  // the first takes the gradients that reach no cell
    const BoxGroup* prepared = nullptr;
    for (int64_t task; tasks.next(task);) {
      const int64_t image = task / blocks, first_channel = task % blocks * kChannels;
      std::fill_n(sums.data(), cells, Cell<R>{});
      for (const BoxGroup& group : std::ranges::equal_range(groups, image, {}, &BoxGroup::image)) {
        if (std::exchange(prepared, &group) != &group) backward.prepare(boxes, group);
        backward.accumulate(group, first_channel, &sums[1]);
      }
      write_map(&sums[1], grad_features, image, first_channel);
    }
  });
}

// The gradient of region_pool's maxima, a plane to a task. Returns false where that would not pay.
template <class T, class R = Real<T>>
bool max_backward_by_planes(int threads, const Array& features, const Boxes& boxes,
                            const Array& grad_pooled, const Array& grad_features, bool lazy) {
  const int64_t images = features.shape[0], channels = features.shape[1], width = features.shape[3];
  const int64_t count = grad_pooled.shape[0], rows = grad_pooled.shape[2],
                columns = grad_pooled.shape[3];
  const int64_t cells = features.shape[2] * width;
  const double bins = double(count) * rows * columns / images;
  if (!planes_are_faster<R>(features, bins, 0)) return false;
  const std::vector<BoxGroup> groups = boxes.groups(count);
  std::vector<Span> spans(count * (rows + columns));
  double area = 0;
  for (const BoxGroup& group : groups) {
    if (group.image < 0) continue;  // bad boxes
    for (const int64_t box : group.rows) {
      Span* own = &spans[box * (rows + columns)];
      boxes.find_bins(box, rows, columns, own);
      area += double(own[rows - 1].end - own[0].begin) *
              (own[rows + columns - 1].end - own[rows].begin);
    }
  }
  if (!planes_are_faster<R>(features, bins, area / images, lazy)) return false;

  const std::vector<int64_t>&from = grad_pooled.strides, &to = grad_features.strides;
  const bool in_place = std::is_same_v<T, R> && grad_features.strides[1] == cells;
  share_tasks(threads, images * channels, [&](Tasks& tasks) {
    const Buffer<R> apart(in_place ? 0 : cells);
    for (int64_t task; tasks.next(task);) {
      const int64_t image = task / channels, channel = task % channels;
      const Plane<T> plane(features, image, channel);
      T* const target = grad_features.data<T>() + image * to[0] + channel * to[1];
      R* const sums = in_place ? reinterpret_cast<R*>(target) : apart.data();
      std::fill_n(sums, cells, R(0));
      for (const BoxGroup& group : std::ranges::equal_range(groups, image, {}, &BoxGroup::image)) {
        for (const int64_t box : group.rows) {
          const Span* own = &spans[box * (rows + columns)];
          const T* grads = grad_pooled.data<T>() + box * from[0] + channel * from[1];
          for (int64_t i = 0; i < rows; ++i) {
            for (int64_t j = 0; j < columns; ++j) {
              const auto best = plane.maximum_in(own[i], own[rows + j]);
              if (best.y >= 0)
                sums[best.y * width + best.x] += widen(grads[i * from[2] + j * from[3]]);
            }
          }
        }
      }
      for (int64_t i = 0; !in_place && i < cells; ++i) target[i * to[3]] = narrow<T>(sums[i]);
    }
  });
  return true;
}

// As an ArgmaxReader, but copies the cells only when they are asked for.
template <class R>
struct LazyArgmaxReader {
  MapReader<R, Pooling<R, false>> map;
  Cell<R>* cells;
  int64_t width;

  void read(Span down, Span across, ArgmaxCell<R>* totals) const {
    for (int64_t y = down.begin; y < down.end; ++y) {
      map.read({y, y + 1}, across, cells + y * width + across.begin);
    }
    ArgmaxReader<R>{cells, width}.read(down, across, totals);
  }
};

// Stands in for the PooledWriter, and adds each bin's gradient straight to the result.
template <class R>
struct DirectScatter {
  const WholeMaps<R>& upstream;
  const Array& maps;
  int64_t image, first_channel;

  void prefetch_for(int64_t) const {}

  void write(int64_t box, const ArgmaxCell<R>* maxima) const {
    const int64_t channel_stride = maps.strides[1], cell_stride = maps.strides[3];
    const int channels = std::min<int64_t>(Cell<R>::kChannels, maps.shape[1] - first_channel);
    R* const sums = maps.data<R>() + image * maps.strides[0] + first_channel * channel_stride;
    const Cell<R>* const grads = upstream.read(box, first_channel);
    for (int64_t bin = 0, bins = upstream.height * upstream.width; bin < bins; ++bin) {
      const auto* indices = reinterpret_cast<const IntegerLike<R>*>(&maxima[bin].indices);
      const R* grad = reinterpret_cast<const R*>(&grads[bin]);
      for (int i = 0; i < channels; ++i) {
        if (indices[i]) sums[i * channel_stride + (indices[i] - 1) * cell_stride] += grad[i];
      }
    }
  }
};

// The same gradient, for boxes so few that copying whole maps to cells and back would not pay.
template <class R>
void max_backward_in_place(int threads, const Array& features, const Boxes& boxes,
                           const Array& grad_pooled, const Array& grad_features) {
  const int64_t width = features.shape[3], area = features.shape[2] * width;
  check_index_range<R>(area);
  const int64_t size = grad_features.rows() * width, part = ceil_div(size, threads);
  parallel_for(threads, ceil_div(size, part), [&](int64_t i) {
    std::fill_n(grad_features.data<R>() + i * part, std::min(part, size - i * part), R(0));
  });
  const std::vector<BoxGroup> groups = boxes.groups(grad_pooled.shape[0]);
  const int64_t blocks = ceil_div(features.shape[1], Cell<R>::kChannels);
  share_tasks(threads, groups.size() * blocks, [&](Tasks& tasks) {
    RegionPooler<ArgmaxPooling<R>> pooler(features, grad_pooled);
    const WholeMaps<R> upstream(grad_pooled);
    const Buffer<Cell<R>> cells(area);
    const BoxGroup* prepared = nullptr;
    for (int64_t task; tasks.next(task);) {
      const BoxGroup& group = groups[task / blocks];
      if (group.image < 0) continue;  // bad boxes
      if (std::exchange(prepared, &group) != &group) pooler.prepare(boxes, group);
      const int64_t channel = task % blocks * Cell<R>::kChannels;
      pooler.pool(group, LazyArgmaxReader<R>{{features, group.image, channel}, cells.data(), width},
                  DirectScatter<R>{upstream, grad_features, group.image, channel});
    }
  });
}

template <template <class> class Pooler, template <class> class AvgBackward>
void backpropagate(Context& context, const Array& features, const Array& table, double scale,
                   bool average, const Array& grad_pooled, const Array& grad_features) {
  const Boxes boxes(table, scale, features);
  dispatch(features.dtype, [&]<class T, class R = Real<T>>() {
    prepare_output<T>(grad_features);
    const bool has_grid = grad_pooled.shape.size() == 4;
    if (has_grid && !average) {
      const int threads = context.threads;
      // Out of the cache, planes are streamed whole faster than boxes are picked out of them.
      const bool near = features.strides[1] == 1 || features.rows() * features.columns() <= 1 << 21;
      const bool few =
          std::is_same_v<T, R> && near && grad_pooled.shape[0] <= 3 * features.shape[0];
      if (max_backward_by_planes<T>(threads, features, boxes, grad_pooled, grad_features, few))
        return;
      if (few)
        return max_backward_in_place<R>(threads, features, boxes, grad_pooled, grad_features);
    }
    const auto run =
        average ? run_tasks<R, AvgBackward<R>> : run_tasks<R, MaxPoolBackward<R, Pooler>>;
    run(context.threads, features, boxes, grad_pooled, grad_features);
  });
}

}  // namespace

void region_pool_backward(Context& context, const Array& features, const Array& boxes, double scale,
                          bool average, const Array& grad_pooled, const Array& grad_features) {
  backpropagate<RegionPooler, RegionAvgBackward>(context, features, boxes, scale, average,
                                                 grad_pooled, grad_features);
}

void background_pool_backward(Context& context, const Array& features, const Array& boxes,
                              double scale, bool average, const Array& grad_pooled,
                              const Array& grad_features) {
  backpropagate<BackgroundPooler, BackgroundAvgBackward>(context, features, boxes, scale, average,
                                                         grad_pooled, grad_features);
}

}  // namespace univfast::UNIVFAST_BACKEND
