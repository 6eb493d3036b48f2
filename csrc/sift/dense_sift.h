// The entry point of dense SIFT, which univfast/features/descriptors/sift.py drives.
#pragma once

#include "common/array.h"

namespace univfast {

// One grid of frames. The first frame's first bin is centred on the pixel (origin, origin).
struct SiftScale {
  int64_t bin_size, origin, rows, columns;
};

// Contiguous float32 `grey` [B, H, W] and int64 `scales` [S, 4], each a SiftScale with at least one
// frame, all inside the image. Gives float32 `descriptors` [B, N, 128], scale after scale.
//
// Both `blur` and `window`, the deviations of two Gaussians, are in bins. `flat` gives each bin its
// mean window weight. A frame under `min_contrast` is zero. `root` gives RootSIFT.
using DenseSift = void(Context&, const Array& grey, const Array& scales, int64_t step, double blur,
                       double window, bool flat, double min_contrast, bool root,
                       const Array& descriptors);

}  // namespace univfast
