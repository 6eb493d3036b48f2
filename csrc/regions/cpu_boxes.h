// Sorts boxes into groups that share an image, and finds the cells of their bins.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "common/array.h"
#include "regions/geometry.h"

namespace univfast::UNIVFAST_BACKEND {

struct BoxGroup {
  int64_t image;
  std::span<const int64_t> rows;  // of the table of boxes, and of the output
};

class Boxes {
 public:
  Boxes(const Array& table, double scale, const Array& features)
      : table_(table), scale_(scale), height_(features.shape[2]), width_(features.shape[3]) {
    for (int64_t row = 0; row < table.shape[0]; ++row) {
      images_.push_back(
          visit(row, [&](auto* box) { return image_of_box(box, features.shape[0]); }));
    }
    by_image_.resize(images_.size());
    std::iota(by_image_.begin(), by_image_.end(), 0);
    if (!std::ranges::is_sorted(images_)) {
      std::ranges::sort(by_image_, {}, [&](int64_t row) { return std::pair(images_[row], row); });
    }
  }

  int64_t first_bad_row() const { return images_[by_image_[0]] < 0 ? by_image_[0] : -1; }

  std::vector<BoxGroup> groups(size_t most_boxes) const {
    std::vector<BoxGroup> groups;
    for (auto first = by_image_.begin(), last = first; last != by_image_.end(); first = last) {
      const int64_t image = images_[*first];
      const auto limit = first + std::min<size_t>(most_boxes, by_image_.end() - first);
      last = std::find_if(first, limit, [&](int64_t row) { return images_[row] != image; });
      groups.push_back({image, {first, last}});
    }
    return groups;
  }

  // Writes the spans of the box's `rows` bins downwards, then of its `columns` bins across.
  void find_bins(int64_t row, int64_t rows, int64_t columns, Span* spans) const {
    visit(row, [&]<class B>(const B* box) {
      const BoxAxis<B> down(box[2], box[4], scale_, rows), across(box[1], box[3], scale_, columns);
      for (int64_t i = 0; i < rows; ++i) spans[i] = down.bin(i, height_);
      for (int64_t i = 0; i < columns; ++i) spans[rows + i] = across.bin(i, width_);
    });
  }

  // Calls `body` on the box's row of the table, in its own precision.
  template <class Body>
  std::invoke_result_t<Body, const float*> visit(int64_t row, Body body) const {
    return table_.dtype == Dtype::float64 ? body(table_.data<const double>() + 5 * row)
                                          : body(table_.data<const float>() + 5 * row);
  }

 private:
  const Array& table_;
  const double scale_;
  const int64_t height_, width_;
  std::vector<int64_t> images_, by_image_;
};

}  // namespace univfast::UNIVFAST_BACKEND
