// dense_sift: a thread takes a band of one scale of one image, and streams its rows from pixels to
// descriptors, so that nothing but the result leaves the cache.
#include "common/threads.h"
#include "kernels.h"
#include "sift/cpu_spatial_bins.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int kDimension = kBins * kBins * kOrientations, kVectors = kDimension / kLanes<float>;
constexpr float kClip = 0.2f, kEpsilon = std::numeric_limits<float>::epsilon();
// Bands overlap by a frame's height, so they must be several frames tall to be worth it.
constexpr int64_t kMinBandInBins = 8;

using BinRows = std::array<const float*, kBins>;

// Gathers a frame's bins and normalises them: unit length, clip, unit length.
class DescriptorNormalizer {
 public:
  DescriptorNormalizer(const Window& window, int64_t bin_size, double min_contrast, bool root)
      : min_mass_(min_contrast * std::pow((kBins - 1) * bin_size + 1, 2)), root_(root) {
    for (int i = 0; i < kDimension; ++i) {
      const int bin = i / kOrientations;
      gains_[i] = window.gains[bin / kBins] * window.gains[bin % kBins];
    }
  }

  UNIVFAST_HOT void describe_row(const SpatialBins& bins, const BinRows& rows, int64_t frames,
                                 float* target) const {
    for (int64_t frame = 0; frame < frames; ++frame) {
      describe(rows, bins.offsets(frame), target + frame * kDimension);
    }
  }

 private:
  // The descriptor's elements from `first` on.
  template <int first>
  static Vector<float> gather(const BinRows& rows, const std::array<int64_t, kBins>& offsets) {
    constexpr int bin = first / kOrientations;
    const float* const row = rows[bin / kBins];
#if defined(__AVX512F__)
    const auto histogram = [&](int i) { return load_bits<__m256>(row + offsets[bin % kBins + i]); };
    return _mm512_insertf32x8(_mm512_castps256_ps512(histogram(0)), histogram(1), 1);
#else
    return load(row + offsets[bin % kBins] + first % kOrientations);
#endif
  }

  void describe(const BinRows& rows, const std::array<int64_t, kBins>& offsets,
                float* target) const {
    Vector<float> values[kVectors], mass = {}, energy = {};
    unroll<kVectors>([&](auto v) {
      values[v] = gather<v * kLanes<float>>(rows, offsets) * load(gains_ + v * kLanes<float>);
      mass += values[v];
      energy += values[v] * values[v];
    });
    const bool faint = sum_of_lanes(mass) < min_mass_;
    const float shrink = faint ? 0 : 1 / (std::sqrt(sum_of_lanes(energy)) + kEpsilon);

    energy = Vector<float>{};
    unroll<kVectors>([&](int v) {
      values[v] = smaller(values[v] * shrink, broadcast(kClip));
      if (root_) values[v] = square_root(values[v]);
      energy += values[v] * values[v];
    });
    const float scale = 1 / (std::sqrt(sum_of_lanes(energy)) + kEpsilon);
    unroll<kVectors>([&](int v) { store(target + v * kLanes<float>, values[v] * scale); });
  }

  float gains_[kDimension];
  const float min_mass_;
  const bool root_;
};

struct Band {
  SiftScale scale;
  int64_t first_row, end_row, first_descriptor;  // the last is the scale's, within one image
};

// Scales are cut only as far as is needed to keep the threads busy.
std::vector<Band> list_bands(std::span<const SiftScale> scales, int64_t step, int64_t images,
                             int threads) {
  const int64_t wanted = threads / std::gcd<int64_t>(threads, images * scales.size());
  std::vector<Band> bands;
  int64_t descriptors = 0;
  for (const SiftScale& scale : scales) {
    const int64_t worthwhile = (scale.rows - 1) * step / (kMinBandInBins * scale.bin_size);
    const int64_t count = std::clamp<int64_t>(worthwhile, 1, std::min(wanted, scale.rows));
    for (int64_t i = 0; i < count; ++i) {
      bands.push_back({scale, scale.rows * i / count, scale.rows * (i + 1) / count, descriptors});
    }
    descriptors += scale.rows * scale.columns;
  }
  return bands;
}

}  // namespace

void dense_sift(Context& context, const Array& grey, const Array& scales, int64_t step, double blur,
                double window, bool flat, double min_contrast, bool root,
                const Array& descriptors) {
  const int64_t images = grey.shape[0], height = grey.shape[1], width = grey.shape[2];
  const std::span<const SiftScale> grids(scales.data<SiftScale>(), scales.rows());
  const std::vector<Band> bands = list_bands(grids, step, images, context.threads);
  float* const output = prepare_output<float>(descriptors);

  parallel_for(context.threads, images * bands.size(), [&](int64_t task) {
    const int64_t image = task / bands.size();
    const auto& [scale, first_row, end_row, first_descriptor] = bands[task % bands.size()];
    const Window weights(scale.bin_size, window, flat);
    const DescriptorNormalizer normalizer(weights, scale.bin_size, min_contrast, root);
    SpatialBins bins(grey.data<float>() + image * height * width, height, width, scale, step, blur,
                     weights);
    for (int64_t row = first_row; row < end_row; ++row) {
      BinRows rows;
      for (int bin = 0; bin < kBins; ++bin) rows[bin] = bins.row(row, bin);
      const int64_t first = image * descriptors.shape[1] + first_descriptor + row * scale.columns;
      normalizer.describe_row(bins, rows, scale.columns, output + first * kDimension);
    }
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
