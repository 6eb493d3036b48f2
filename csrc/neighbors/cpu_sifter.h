// One thread's part in the search: passing a slab of the bank through queries' shortlists.
#pragma once

#include "neighbors/cpu_keys.h"
#include "neighbors/cpu_shortlist.h"

namespace univfast::UNIVFAST_BACKEND {

// Consecutive rows of the bank.
struct Slab {
  static constexpr int64_t kMaxRows = 4096;

  int64_t first, count;
  const CodedRows* codes;  // null where the bounds are the distances themselves

  int64_t panels() const { return ceil_div(count, kPanelRows); }
};

template <class R>
class Sifter {
 public:
  Sifter(const Keys<R>& keys, int64_t capacity) : keys_(keys), picker_(capacity) {}

  // Serves at most one tile of lists, whose queries are the rows of `queries` from `first` on.
  // Returns how many distances had to be measured.
  int64_t screen(const Slab& slab, const CodedRows& queries, int64_t first,
                 std::span<Shortlist<R>> lists) {
    float cutoffs[kTileRows] = {};
    for (size_t i = 0; i < lists.size(); ++i) cutoffs[i] = lists[i].cutoff;
    const auto record = [=, bounds = bounds_.data(), marks = marks_.data()](int i, int64_t panel,
                                                                            Floats lower, Floats) {
      store(bounds + i * kBoundsStride + panel * kPanelRows, lower);
      marks[i * kMarksStride + panel] = NotAbove{cutoffs[i]}(lower);
    };
    queries.bound(first, *slab.codes, slab.count, record);

    int64_t measured = 0;
    for (size_t i = 0; i < lists.size(); ++i) {
      const int64_t before = lists[i].measured;
      sift(slab, row(i, queries.row_terms(first + i)), lists[i]);
      measured += lists[i].measured - before;
    }
    return measured;
  }

  // Serves one list without a screen.
  void measure(const Slab& slab, Shortlist<R>& list) { measure(slab, row(0, {}), list); }

  // Leaves the list's k nearest in order.
  void finish(Shortlist<R>& list) { list.settle(0, keys_, picker_); }

 private:
  static constexpr int64_t kBoundsStride = Slab::kMaxRows + kTilePanels * kPanelRows;
  static constexpr int64_t kMarksStride = Slab::kMaxRows / kPanelRows + kPanelRows;

  // One query against the slab.
  struct Row {
    float* lower;
    uint32_t* marks;  // for each panel, the lanes that are not ruled out
    RowTerms<float> terms;
  };

  Row row(int i, const RowTerms<float>& terms) const {
    return {&bounds_[i * kBoundsStride], &marks_[i * kMarksStride], terms};
  }

  void measure(const Slab& slab, const Row& row, Shortlist<R>& list) {
    keys_.measure_run(list.query, slab.first, slab.count, row.lower);
    list.measured += slab.count;
    mark(slab, row, list.cutoff);
    sift({slab.first, slab.count, nullptr}, row, list);
  }

  // Adds to the list the rows that their lower bounds do not rule out.
  void sift(const Slab& slab, const Row& row, Shortlist<R>& list) {
    int64_t count = list.cutoff == kInfinity<float> ? slab.count : list_hits(slab, row);
    if (count > list.capacity / 2 || count == slab.count) {
      list.cutoff = std::min(list.cutoff, cutoff_within(slab, row, list.k));
      mark(slab, row, list.cutoff);
      count = list_hits(slab, row);
    }
    const bool blunt = count > list.capacity || list.measured > list.capacity / 2;
    if (slab.codes && blunt && count > slab.count / 4) return measure(slab, row, list);

    for (std::span<int32_t> hits(hits_.data(), count); !hits.empty();) {
      const size_t taken = std::min<size_t>(hits.size(), list.capacity - list.size);
      append(slab, row, hits.first(taken), list);
      if (list.is_stale()) list.settle(list.capacity * 3 / 4, keys_, picker_);
      const auto ruled_out = [&](int32_t hit) { return row.lower[hit] > list.cutoff; };
      hits = {hits.begin() + taken, std::remove_if(hits.begin() + taken, hits.end(), ruled_out)};
    }
  }

  UNIVFAST_HOT static void mark(const Slab slab, const Row row, float cutoff) {
    for (int64_t panel = 0, panels = slab.panels(); panel < panels; ++panel) {
      row.marks[panel] = NotAbove{cutoff}(load(row.lower + panel * kPanelRows));
    }
  }

  // Lists the marked rows, by way of the few panels that have any.
  UNIVFAST_HOT int64_t list_hits(const Slab slab, const Row row) {
    int32_t *const marked = marked_.data(), *const hits = hits_.data();
    const int panels = slab.panels();
    store(row.marks + panels, Words{});
    int64_t marked_count = 0, count = 0;
    for (int first = 0; first < panels; first += kPanelRows) {
      const uint32_t any = lanes_above(Vector<int32_t>(load(row.marks + first)), Vector<int32_t>{});
      marked_count += list_lanes(marked + marked_count, any, first);
    }
    // Four at a time, because a load that follows a store may wait for that store's address.
    std::fill_n(marked + marked_count, 4, panels);
    for (int64_t i = 0; i < marked_count; i += 4) {
      int32_t some[4];
      uint32_t masks[4];
      for (int j = 0; j < 4; ++j) masks[j] = row.marks[some[j] = marked[i + j]];
      for (int j = 0; j < 4; ++j) count += list_lanes(hits + count, masks[j], some[j] * kPanelRows);
    }
    while (count > 0 && hits[count - 1] >= slab.count) --count;
    return count;
  }

  UNIVFAST_HOT static void append(const Slab slab, const Row row, std::span<const int32_t> hits,
                                  Shortlist<R>& list) {
    float *lower = list.lower + list.size, *upper = list.upper + list.size;
    int64_t* indices = list.indices + list.size;
    for (const int32_t hit : hits) {
      const float low = row.lower[hit];
      const float width = slab.codes ? uncertainty(row.terms, slab.codes->row_terms(hit)) : 0;
      *lower++ = low, *upper++ = low + width, *indices++ = slab.first + hit;
    }
    list.size += hits.size();
  }

  // Deals the rows into about 2k hands. The k-th least of the hands' least upper bounds is a cutoff
  // nearly as good as the k-th least of all.
  UNIVFAST_HOT float cutoff_within(const Slab slab, const Row row, int64_t k) {
    const int64_t panels = slab.count / kPanelRows;
    const int64_t groups = std::min(panels, ceil_div(2 * k, kPanelRows));
    for (int64_t group = 0; group < groups; ++group) {
      Floats least = broadcast(kInfinity<float>);
      for (int64_t panel = group; panel < panels; panel += groups) {
        Floats upper = load(row.lower + panel * kPanelRows);
        if (slab.codes) upper += uncertainty(row.terms, slab.codes->panel_terms(panel));
        least = smaller(upper, least);
      }
      store(&minima_[group * kPanelRows], least);
    }
    return picker_.kth_bound(minima_.data(), groups * kPanelRows, k);
  }

  const Keys<R>& keys_;
  NearestPicker<R> picker_;
  Buffer<float> bounds_{kTileRows * kBoundsStride}, minima_{Slab::kMaxRows};
  Buffer<uint32_t> marks_{kTileRows * kMarksStride};
  Buffer<int32_t> marked_{kMarksStride}, hits_{Slab::kMaxRows + kPanelRows};
};

}  // namespace univfast::UNIVFAST_BACKEND
