// Writes pooled cells to an output [R, C, ...] that is contiguous or channels-last.
//
// A task's writes lie far apart, which no hardware prefetcher follows. So an output that fits in
// the cache is prefetched by hand, and a larger one is streamed past the cache. Only whole
// lines can be, so a line that two blocks of channels share waits for the second.
#pragma once

#include <span>

#include "common/memory.h"
#include "common/threads.h"
#include "regions/cpu_cells.h"

namespace univfast::UNIVFAST_BACKEND {

// All threads write all over the output. Left to fault on the same fresh page, each would clear it.
inline void map_pages(int threads, void* output, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  prefer_huge_pages(output, bytes);
  parallel_for(threads, bytes / kHugePage,
               [&](int64_t page) { static_cast<char*>(output)[page * kHugePage] = 0; });
}

template <class T>
class PooledWriter {
  using R = Real<T>;
  static constexpr int kWidth = kLanes<R>, kChannels = Cell<R>::kChannels, kLine = 64 / sizeof(T);
  static constexpr size_t kMostCachedBytes = 4 << 20;

 public:
  explicit PooledWriter(const Array& pooled)
      : output_(pooled.data<T>()),
        channels_(pooled.shape[1]),
        bins_(pooled.shape.size() > 2 ? pooled.shape[2] * pooled.shape[3] : 1),
        channels_last_(bins_ == 1 || (pooled.strides[1] == 1 && channels_ > 1)),
        streaming_(pooled.shape[0] * channels_ * bins_ * sizeof(T) > kMostCachedBytes &&
                   (!channels_last_ ||
                    (kChannels == kLine && channels_ % kLine == 0 && is_aligned(output_)))),
        staged_(kLine + bins_ * kChannels + kWidth),
        carries_(streaming_ && !channels_last_ &&
                 (channels_ * bins_ % kLine || bins_ * kChannels % kLine || !is_aligned(output_))),
        carried_(carries_ ? pooled.shape[0] * kLine : 0) {}

  ~PooledWriter() { finish_streaming(); }

  // The flags say whether this writer has just had the block before, and will get the next, for the
  // same boxes.
  void choose_channels(int64_t first, bool continues = false, bool is_continued = false) {
    continues_ = continues && carries_, is_continued_ = is_continued && carries_;
    origin_ = output_ + first * (channels_last_ ? 1 : bins_);
    chosen_ = std::min<int64_t>(kChannels, channels_ - first);
  }

  void prefetch_for(int64_t box) const {
    if (streaming_) return;
    const int64_t lines = channels_last_ ? bins_ : ceil_div(bins_ * chosen_, kLine);
    const int64_t step = (channels_last_ ? channels_ : kLine) * sizeof(T);
    for (int64_t line = 0; line < lines; ++line) prefetch(start(box), line * step);
  }

  // `cells` holds the box's bins. If there are several, it is padded to whole vectors of them.
  UNIVFAST_INLINE void write(int64_t box, const Cell<R>* cells) const {
    channels_last_ ? write_by_bin(start(box), cells) : write_by_channel(box, cells);
  }

 private:
  static bool is_aligned(const T* place) { return reinterpret_cast<uintptr_t>(place) % 64 == 0; }

  T* start(int64_t box) const { return origin_ + box * channels_ * bins_; }

  UNIVFAST_INLINE void write_by_bin(T* target, const Cell<R>* cells) const {
    const int64_t step = channels_;
    const int chosen = chosen_;
    const bool streaming = streaming_;
    for (const Cell<R>& cell : std::span(cells, bins_)) {
      if (streaming) {
        stream_line(target, &cell);
      } else {
        for (int part = 0; part < Cell<R>::kParts && part * kWidth < chosen; ++part) {
          store_first(target + part * kWidth, cell.parts[part],
                      std::min(chosen - part * kWidth, kWidth));
        }
      }
      target += step;
    }
  }

  void write_by_channel(int64_t box, const Cell<R>* cells) const {
    const int64_t bins = bins_, count = bins * chosen_;
    T* const target = start(box);
    R* const staged = staged_.data() + kLine;
    // The last tile spills into the next channel, so it goes first and the others overwrite that.
    for (int64_t first = (bins - 1) / kWidth * kWidth; first >= 0; first -= kWidth) {
      for (int part = 0; part < Cell<R>::kParts; ++part) {
        Vector<R> tile[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) tile[i] = cells[first + i].parts[part];
        transpose(tile);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          store(staged + (part * kWidth + i) * bins + first, tile[i]);
        }
      }
    }
    int64_t done = 0;
    if (streaming_) {
      if (continues_) {
        memcpy(staged - kLine, &carried_[box * kLine], kLine * sizeof(R));
        done = -int64_t(reinterpret_cast<uintptr_t>(target) % 64 / sizeof(T));
      } else {
        done = std::min<int64_t>(count, -reinterpret_cast<uintptr_t>(target) % 64 / sizeof(T));
        narrow_all(target, staged, done);
      }
      for (T line[kLine]; done + kLine <= count; done += kLine) {
        narrow_all(line, staged + done, kLine);
        stream_line(target + done, line);
      }
    }
    if (is_continued_) {
      memcpy(&carried_[box * kLine], staged + count - kLine, kLine * sizeof(R));
    } else {
      narrow_all(target + done, staged + done, count - done);
    }
  }

  UNIVFAST_INLINE static void narrow_all(T* target, const R* source, int64_t count) {
    int64_t i = 0;
    for (; i + kWidth <= count; i += kWidth) store(target + i, load(source + i));
    if (i < count) store_first(target + i, load(source + i), count - i);
  }

  T* const output_;
  const int64_t channels_, bins_;
  const bool channels_last_, streaming_;
  const Buffer<R> staged_;
  const bool carries_;
  const Buffer<R> carried_;  // each box's last line's worth of the block before
  bool continues_ = false, is_continued_ = false;
  T* origin_ = nullptr;
  int chosen_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
