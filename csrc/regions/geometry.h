// From a box to the cells of its bins, rounded exactly as torchvision.ops.roi_pool does.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/scalars.h"

namespace univfast {

// A maximum starts here and skips NaN, as torchvision's does.
template <class R>
constexpr R kLowest = std::is_same_v<R, double> ? R(-DBL_MAX) : R(-FLT_MAX);

// The cells from begin to end - 1 along one axis.
struct Span {
  int64_t begin, end;
};

// Converting an out-of-range float to an integer is undefined, so positions are clamped first.
template <class B>
UNIVFAST_INLINE B within_reach(B position) {
  constexpr B kLimit = 1 << 30;
  return position < -kLimit ? -kLimit : position > kLimit ? kLimit : position;
}

// One axis of a box, in cells. B is the boxes' own precision, on which the rounding depends.
template <class B>
struct BoxAxis {
  int64_t start;
  B bin_size;

  BoxAxis() = default;

  UNIVFAST_INLINE BoxAxis(B low, B high, double scale, int64_t bins) : start(cell(low * B(scale))) {
    const int64_t length = cell(high * B(scale)) - start + 1;
    bin_size = B(length < 1 ? 1 : length) / B(bins);  // a reversed box covers one cell
  }

  // Neighbouring bins may overlap; a bin outside the map is empty.
  UNIVFAST_INLINE Span bin(int64_t index, int64_t map_size) const {
    const auto inside = [&](B offset) {
      const int64_t position = start + static_cast<int64_t>(offset);
      return position < 0 ? 0 : position > map_size ? map_size : position;
    };
    return {inside(std::floor(B(index) * bin_size)), inside(std::ceil(B(index + 1) * bin_size))};
  }

 private:
  UNIVFAST_INLINE static int64_t cell(B position) {
    return static_cast<int64_t>(std::round(within_reach(position)));
  }
};

// The image of a row (image, x1, y1, x2, y2), or -1 if it has none or a coordinate is not finite.
template <class B>
UNIVFAST_INLINE int64_t image_of_box(const B* box, int64_t images) {
  const bool finite = box[1] * 0 + box[2] * 0 + box[3] * 0 + box[4] * 0 == 0;
  const bool indexed = box[0] >= 0 && box[0] < double(images) && box[0] == std::floor(box[0]);
  return finite && indexed ? static_cast<int64_t>(box[0]) : -1;
}

}  // namespace univfast
