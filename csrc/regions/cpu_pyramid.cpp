// The maxima of a pyramid over whole maps. Its bins are few beside the cells, so noting where each
// maximum lies costs far less than finding it again in the backward pass.
#include "common/simd_lanes.h"
#include "common/threads.h"
#include "kernels.h"
#include "regions/cpu_gradients.h"
#include "regions/cpu_planes.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

Span adaptive_bin(int64_t index, int64_t bins, int64_t size) {
  return {index * size / bins, ceil_div((index + 1) * size, bins)};
}

// A task is one block of channels of one image, or else one plane.
template <class T, class R = Real<T>>
void find_maxima(int threads, const Array& features, const Array& levels, bool channels_last,
                 const Array& pooled, const Array& indices) {
  constexpr int64_t kChannels = Cell<R>::kChannels;
  const int64_t channels = features.shape[1], height = features.shape[2], width = features.shape[3];
  const int64_t blocks = ceil_div(channels, kChannels);
  const int64_t cell_step = channels_last ? channels : 1;
  const int64_t channel_step = channels_last ? 1 : height * width;
  check_index_range<R>(height * width);
  std::vector<Span> spans;  // of each level's bins, downwards and then across
  const std::span sides(levels.data<const int64_t>(), levels.columns());
  for (const int64_t side : sides) {
    for (const int64_t size : {height, width}) {
      for (int64_t i = 0; i < side; ++i) spans.push_back(adaptive_bin(i, side, size));
    }
  }

  if (planes_are_faster<R>(features, pooled.columns() / channels, sides.size() * height * width)) {
    return parallel_for(threads, features.shape[0] * channels, [&](int64_t task) {
      const int64_t image = task / channels, channel = task % channels;
      const Plane<T> plane(features, image, channel);
      const Span* span = spans.data();
      int64_t level_start = image * pooled.columns();
      for (const int64_t side : sides) {
        int64_t at = level_start + channel * side * side;
        for (const Span down : std::span(span, side)) {
          for (const Span across : std::span(span + side, side)) {
            const auto [value, y, x] = plane.maximum_in(down, across);
            pooled.data<T>()[at] = narrow<T>(value);
            indices.data<int64_t>()[at++] =
                y < 0 ? -1 : (y * width + x) * cell_step + channel * channel_step;
          }
        }
        span += 2 * side, level_start += channels * side * side;
      }
    });
  }
  share_tasks(threads, features.shape[0] * blocks, [&](Tasks& tasks) {
    const WholeMaps<R, false> maps(features);
    const Buffer<ArgmaxCell<R>> columns(width);
    for (int64_t task; tasks.next(task);) {
      const int64_t image = task / blocks, first = task % blocks * kChannels;
      const int64_t chosen = std::min(kChannels, channels - first);
      const ArgmaxReader<R> map{maps.read(image, first), width};
      const Span* span = spans.data();
      int64_t level_start = image * pooled.columns();
      for (const int64_t side : sides) {
        const int64_t bins = side * side;
        T* value = pooled.data<T>() + level_start + first * bins;
        int64_t* cell_index = indices.data<int64_t>() + level_start + first * bins;
        for (const Span down : std::span(span, side)) {
          map.read(down, {0, width}, columns.data());
          for (const Span across : std::span(span + side, side)) {
            ArgmaxCell<R> best = columns[across.begin];
            for (int64_t x = across.begin + 1; x < across.end; ++x) {
              best = ArgmaxPooling<R>::add(best, columns[x]);
            }
            for (int64_t i = 0; i < chosen; ++i) {
              const int64_t cell = best.indices.lane(i) - 1;
              value[i * bins] = narrow<T>(best.values.lane(i));
              cell_index[i * bins] = cell < 0 ? -1 : cell * cell_step + (first + i) * channel_step;
            }
            ++value, ++cell_index;
          }
        }
        span += 2 * side, level_start += channels * bins;
      }
    }
  });
}

}  // namespace

void pyramid_maxima(Context& context, const Array& features, const Array& levels,
                    bool channels_last, const Array& pooled, const Array& indices) {
  dispatch(features.dtype, [&]<class T>() {
    find_maxima<T>(context.threads, features, levels, channels_last, pooled, indices);
  });
}

void scatter_add(Context& context, const Array& values, const Array& indices, const Array& sums) {
  dispatch(values.dtype, [&]<class T, class R = Real<T>>() {
    constexpr bool kWidened = !std::is_same_v<T, R>;
    const int64_t count = values.columns(), size = sums.columns();
    T* const output = prepare_output<T>(sums);
    share_tasks(context.threads, sums.rows(), [&](Tasks& tasks) {
      const Buffer<R> widened(kWidened ? size + kLanes<R> : 0);
      for (int64_t row; tasks.next(row);) {
        T* const target = output + row * size;
        R* const totals = kWidened ? widened.data() : reinterpret_cast<R*>(target);
        std::fill_n(totals, size, R(0));
        const T* const value = values.data<T>() + row * count;
        const int64_t* const cell_index = indices.data<int64_t>() + row * count;
        // Neighbours have equal or aliasing addresses, so taken in order each waits for the last.
        constexpr int64_t kRun = 256, kApart = 16;
        for (int64_t run = 0; run < count; run += kRun) {
          const int64_t end = std::min(count, run + kRun);
          for (int64_t first = run; first < run + kApart; ++first) {
            for (int64_t i = first; i < end; i += kApart) {
              if (cell_index[i] >= 0 && cell_index[i] < size)
                totals[cell_index[i]] += widen(value[i]);
            }
          }
        }
        for (int64_t i = 0; kWidened && i < size; i += kLanes<R>) {
          store_within(target, i, size, load(totals + i));
        }
      }
    });
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
