// Rounds queries and bank rows to the integers that the screen multiplies.
#pragma once

#include <optional>

#include "common/threads.h"
#include "neighbors/cpu_distances.h"
#include "neighbors/cpu_scalar_quantizer.h"

namespace univfast::UNIVFAST_BACKEND {

// The precision that a search tries first.
inline Precision first_precision(int64_t dim) {
  constexpr int64_t kMinByteDim = 17;  // below this, shorts cost hardly more and are much sharper
  return dim < kMinByteDim ? Precision::int16 : fastest_precision(dim);
}

template <class R>
class Encoder {
 public:
  Encoder(const DistanceComputer<R>& computer, int threads)
      : computer_(computer), threads_(threads), centre_(computer.centre()) {
    if (computer.takes_products) axis_.emplace(centre_.data(), computer.dim);
  }

  void encode_queries(Queries queries, QuantizedRows& codes) const {
    encode(codes, queries.size(), [&](int64_t row, Floats* columns) {
      computer_.read_queries(queries.subspan(row), axis_ ? nullptr : centre_.data(), columns);
    });
  }

  void encode_bank(int64_t first, int64_t count, QuantizedRows& codes) const {
    encode(codes, round_up(count, kTilePanels * kPanelRows), [&](int64_t row, Floats* columns) {
      computer_.read_bank(first + row, centre_.data(), columns);
    });
  }

 private:
  // `read(row, columns)` gives the panel that starts at a row.
  template <class Read>
  void encode(QuantizedRows& codes, int64_t rows, Read read) const {
    const int64_t panels = ceil_div(rows, kPanelRows), parts = std::min<int64_t>(threads_, panels);
    parallel_for(threads_, parts, [&](int64_t part) {
      const Buffer<Floats> columns(round_up(computer_.dim, kPanelRows));
      for (int64_t panel = panels * part / parts; panel < panels * (part + 1) / parts; ++panel) {
        read(panel * kPanelRows, columns.data());
        axis_ ? codes.set_panel(panel, columns.data(), *axis_)
              : codes.set_panel(panel, columns.data());
      }
    });
  }

  const DistanceComputer<R>& computer_;
  const int threads_;
  const Buffer<R> centre_;
  std::optional<Axis> axis_;
};

}  // namespace univfast::UNIVFAST_BACKEND
