// Pools the pixels' histograms into the spatial bins of a grid of frames: across, then down.
#pragma once

#include "sift/cpu_gradients.h"
#include "sift/dense_sift.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kBins = 4;  // along each axis

// Along one axis, bin j weighs the 2 b - 1 pixels around its centre by gains[j] * taps[j]: a
// triangle times the frame's Gaussian. In a flat window, all bins have the same taps.
struct Window {
  std::array<std::vector<float>, kBins> taps;
  std::array<float, kBins> gains;
  bool flat;

  Window(int64_t bin_size, double deviation, bool flat) : flat(flat) {
    for (int bin = 0; bin < kBins; ++bin) {
      double total = 0;
      for (int64_t offset = 1 - bin_size; offset < bin_size; ++offset) {
        const double in_bins = static_cast<double>(offset) / bin_size;
        const double weight = gaussian(in_bins + bin - (kBins - 1) / 2.0, deviation);
        taps[bin].push_back((1 - std::abs(in_bins)) * (flat ? 1 : weight));
        total += weight;
      }
      gains[bin] = flat ? total / taps[bin].size() : 1;
    }
  }
};

// A row of bins holds kOrientations sums for each column of bins. Frames share the columns and rows
// that have the same centre and taps, so a flat window pools each place once.
class SpatialBins {
 public:
  SpatialBins(const float* image, int64_t height, int64_t width, const SiftScale& scale,
              int64_t step, double blur, const Window& window)
      : height_(height),
        width_(width),
        scale_(scale),
        step_(step),
        window_(window),
        gradients_(image, height, width, blur * scale.bin_size),
        histograms_((width + 2 * reach()) * kOrientations),
        sources_(2 * reach() + 1),
        length_(list_columns()),
        across_(std::min((kBins + 1) * scale.bin_size, height), length_),
        down_(window.flat ? (kBins - 1) * scale.bin_size + 1 : kBins, length_) {}

  // Where the bins of the frames in one column of the grid lie in any row of bins.
  const std::array<int64_t, kBins>& offsets(int64_t frame) const { return offsets_[frame]; }

  // Lasts until another row of frames is asked for.
  const float* row(int64_t frame, int bin) {
    const int64_t y = center(frame, bin);
    return down_.get(window_.flat ? y : frame * kBins + bin, [&](float* target) {
      for (int64_t i = 0; i <= 2 * reach(); ++i) {
        const int64_t source = std::clamp<int64_t>(y + i - reach(), 0, height_ - 1);
        sources_[i] = across_.get(source, [&](float* row) { pool_across(source, row); });
      }
      combine_rows(window_.taps[bin], sources_.data(), length_, target);
    });
  }

 private:
  // As wide as one histogram, if the instruction set allows.
  static constexpr int kPartLanes = std::min(kOrientations, kLanes<float>);
  using Part = Vector<float, kPartLanes>;
  static constexpr int kColumnsAtOnce = 8;

  struct Column {
    int64_t center;
    int bin;
  };

  int64_t reach() const { return scale_.bin_size - 1; }
  int64_t center(int64_t frame, int bin) const {
    return scale_.origin + frame * step_ + bin * scale_.bin_size;
  }

  // Lists the columns in groups with the same taps, and returns the length of a row of bins.
  int64_t list_columns() {
    std::vector<int64_t> offset_at(width_, -1);
    offsets_.resize(scale_.columns);
    for (int bin = 0; bin < kBins; ++bin) {
      for (int64_t frame = 0; frame < scale_.columns; ++frame) {
        int64_t& offset = offset_at[center(frame, bin)];
        if (offset < 0 || !window_.flat) {
          offset = columns_.size() * kOrientations;
          columns_.push_back({center(frame, bin), bin});
        }
        offsets_[frame][bin] = offset;
      }
      if (!window_.flat || bin == kBins - 1) {
        columns_.resize(round_up(columns_.size(), kColumnsAtOnce), Column(columns_.back()));
      }
    }
    return columns_.size() * kOrientations;
  }

  UNIVFAST_HOT void pool_across(int64_t y, float* target) {
    float* const first = histograms_.data() + reach() * kOrientations;
    float* const last = first + (width_ - 1) * kOrientations;
    gradients_.histograms(y, first);
    for (int64_t i = 1; i <= reach(); ++i) {
      std::copy_n(first, kOrientations, first - i * kOrientations);
      std::copy_n(last, kOrientations, last + i * kOrientations);
    }
    for (size_t group = 0; group < columns_.size(); group += kColumnsAtOnce) {
      const Column* const columns = &columns_[group];
      for (int part = 0; part < kOrientations; part += kPartLanes) {
        Part sums[kColumnsAtOnce] = {};
        const float* pixels = histograms_.data() + part;
        for (const float tap : window_.taps[columns->bin]) {
          unroll<kColumnsAtOnce>([&](int i) {
            sums[i] += tap * load_bits<Part>(pixels + columns[i].center * kOrientations);
          });
          pixels += kOrientations;
        }
        unroll<kColumnsAtOnce>(
            [&](int i) { store_bits(target + (group + i) * kOrientations + part, sums[i]); });
      }
    }
  }

  const int64_t height_, width_;
  const SiftScale scale_;
  const int64_t step_;
  const Window& window_;
  Gradients gradients_;
  const Buffer<float> histograms_;
  std::vector<const float*> sources_;
  std::vector<Column> columns_;
  std::vector<std::array<int64_t, kBins>> offsets_;
  const int64_t length_;
  RowCache across_, down_;
};

}  // namespace univfast::UNIVFAST_BACKEND
