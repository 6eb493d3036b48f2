// The gradient of roi_align. A task owns one block of channels of one image, and takes its boxes in
// a fixed order, so the result is the same in every run.
//
// Boxes come from the top down, so the rows above a box are final. They are written out once, and
// the gradient is never cleared or read.
#include "common/simd_lanes.h"
#include "kernels.h"
#include "regions/cpu_align_planes.h"
#include "regions/cpu_gradients.h"
#include "regions/cpu_pooled_writer.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// Spreads each row of bins along a line, and that line over the rows which the bins read.
template <class R>
UNIVFAST_HOT void spread(const Footprint<R>& box, const Cell<R>* grads, Cell<R>* __restrict line,
                         const RowRing<R>& ring) {
  constexpr int kParts = Cell<R>::kParts;
  const int64_t rows = box.bins_down(), columns = box.bins_across();
  const auto row_at = ring.rows_from(box.down.begin);
  for (int64_t row = 0; row < rows; ++row, grads += columns) {
    const std::span down = box.taps_of_row(row);
    if (down.empty()) continue;
    in_runs(box.taps_per_bin, [&]<int count, bool>(int first) {
      const Tap<R>* taps = &box.line_taps[first];
      for (int64_t bin = 0; bin < columns; ++bin, taps += box.taps_per_bin) {
        const Cell<R> grad = grads[bin];
        unroll<count>([&](int i) {
          const auto [place, weight] = taps[i];
          unroll<kParts>([&](int part) { line[place].parts[part] += weight * grad.parts[part]; });
        });
      }
    });
    in_runs(down.size(), [&]<int count, bool>(int first) {
      Cell<R>* targets[count];
      R weights[count];
      unroll<count>([&](int i) {
        targets[i] = row_at(down[first + i].index), weights[i] = down[first + i].weight;
      });
      const bool is_last = first + count == std::ssize(down);
      Cell<R>* source = line;
      for (const int64_t x : box.columns) {
        const Cell<R> grad = *source;
        unroll<count>([&](int i) {
          unroll<kParts>(
              [&](int part) { targets[i][x].parts[part] += weights[i] * grad.parts[part]; });
        });
        if (is_last) *source = {};
        ++source;
      }
    });
  }
  line[box.columns.size()] = {};  // it took the padding
}

// Moves rows of cells into maps [B, C, H, W] that are contiguous or channels-last.
template <class T, class R = Real<T>>
class RowWriter {
  static constexpr int kWidth = kLanes<R>, kChannels = Cell<R>::kChannels;

 public:
  RowWriter(const Array& maps, int64_t image, int64_t first_channel)
      : origin_(maps.data<T>() + image * maps.strides[0] + first_channel * maps.strides[1]),
        channel_stride_(maps.strides[1]),
        row_stride_(maps.strides[2]),
        cell_stride_(maps.strides[3]),
        width_(maps.shape[3]),
        channels_(std::min<int64_t>(kChannels, maps.shape[1] - first_channel)),
        streaming_(sizeof(T) == sizeof(R) && maps.shape[1] % kChannels == 0 &&
                   reinterpret_cast<uintptr_t>(origin_) % 64 == 0 &&
                   maps.shape[0] * maps.strides[0] * sizeof(T) > 4 << 20) {}

  ~RowWriter() { finish_streaming(); }

  // Leaves zeros in `cells`.
  UNIVFAST_HOT void move(int64_t y, Cell<R>* cells) const {
    T* const row = origin_ + y * row_stride_;
    channel_stride_ == 1 ? write_by_cell(row, cells) : write_by_channel(row, cells);
    std::fill_n(cells, width_, Cell<R>{});
  }

 private:
  void write_by_cell(T* target, const Cell<R>* cells) const {
    for (int64_t x = 0; x < width_; ++x, target += cell_stride_) {
      if (streaming_) {
        stream_line(target, &cells[x]);
        continue;
      }
      for (int part = 0; part < Cell<R>::kParts && part * kWidth < channels_; ++part) {
        store_within(target, part * kWidth, channels_, cells[x].parts[part]);
      }
    }
  }

  void write_by_channel(T* row, const Cell<R>* cells) const {
    for (int64_t x = 0; x < width_; x += kWidth) {
      const int64_t last = width_ - 1 - x;
      for (int part = 0; part < Cell<R>::kParts && part * kWidth < channels_; ++part) {
        Vector<R> tile[kWidth];
        unroll<kWidth>([&](int i) { tile[i] = cells[x + std::min<int64_t>(i, last)].parts[part]; });
        transpose(tile);
        unroll<kWidth>([&](int i) {
          if (part * kWidth + i >= channels_) return;
          store_within(row + (part * kWidth + i) * channel_stride_, x, width_, tile[i]);
        });
      }
    }
  }

  T* const origin_;
  const int64_t channel_stride_, row_stride_, cell_stride_, width_;
  const int channels_;
  const bool streaming_;
};

template <class R>
const Footprints<R>& boxes_of(const AlignPlan<R>& plan, int64_t image) {
  static const Footprints<R> none{};
  const auto found = std::ranges::equal_range(plan.groups, image, {}, &Footprints<R>::image);
  return found.empty() ? none : found.front();
}

template <class T, class R = Real<T>>
void run_by_planes(int threads, const AlignPlan<R>& plan, const Array& grad_pooled,
                   const Array& gradient) {
  const int64_t channels = gradient.shape[1], height = gradient.shape[2], width = gradient.shape[3];
  share_tasks(threads, gradient.shape[0] * channels, [&](Tasks& tasks) {
    const Buffer<R> line(width + 1), sums(height * width);
    for (int64_t task; tasks.next(task);) {
      const int64_t image = task / channels, channel = task % channels;
      std::fill_n(sums.data(), height * width, R(0));
      for (const Footprint<R>& box : boxes_of(plan, image).boxes) {
        spread_plane<T>(box, {grad_pooled, box.row, channel}, line.data(), sums.data(), width);
      }
      const StridedPlane<T> target(gradient, image, channel);
      for (int64_t y = 0; y < height; ++y) {
        for (int64_t x = 0; x < width; ++x) target(y, x) = narrow<T>(sums[y * width + x]);
      }
    }
  });
}

template <class T, class R = Real<T>>
void run_by_cells(int threads, const AlignPlan<R>& plan, const Array& grad_pooled,
                  const Array& gradient) {
  constexpr int64_t kChannels = Cell<R>::kChannels;
  const int64_t blocks = ceil_div(gradient.shape[1], kChannels), height = gradient.shape[2];
  share_tasks(threads, gradient.shape[0] * blocks, [&](Tasks& tasks) {
    const WholeMaps<R> upstream(grad_pooled);
    std::vector<Cell<R>> line(gradient.shape[3] + 1);
    RowRing<R> ring;
    for (int64_t task; tasks.next(task);) {
      const int64_t image = task / blocks, first_channel = task % blocks * kChannels;
      const Footprints<R>& group = boxes_of(plan, image);
      const RowWriter<T> writer(gradient, image, first_channel);
      ring.resize(group.tallest, gradient.shape[3]);
      ring.clear();
      int64_t y = 0;
      for (const Footprint<R>& box : group.boxes) {
        if (&box != &group.boxes.back()) upstream.prefetch_for((&box)[1].row, first_channel);
        for (; y < box.down.begin; ++y) writer.move(y, ring.row(y));
        spread(box, upstream.read(box.row, first_channel), line.data(), ring);
      }
      for (; y < height; ++y) writer.move(y, ring.row(y));
    }
  });
}

}  // namespace

void roi_align_backward(Context& context, const Array& table, const Array& levels, int64_t level,
                        double scale, int64_t sampling_ratio, bool aligned,
                        const Array& grad_pooled, const Array& grad_features) {
  const Boxes boxes(table, scale, grad_features);
  const auto place = [&](int64_t row) -> int64_t {
    return level_of_box(levels.data<int64_t>(), row) == level ? 0 : -1;
  };
  const std::vector<int64_t>& shape = grad_features.shape;
  dispatch(grad_features.dtype, [&]<class T, class R = Real<T>>() {
    const AlignPlan<R> plan(context.threads, boxes,
                            {{shape[2], shape[3], {scale, sampling_ratio, aligned}}}, place,
                            grad_pooled, table.shape[0]);
    map_pages(context.threads, grad_features.pointer,
              grad_features.rows() * grad_features.columns() * sizeof(T));
    const auto run = 4 * shape[1] < Cell<R>::kChannels ? run_by_planes<T> : run_by_cells<T>;
    run(context.threads, plan, grad_pooled, grad_features);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
