// One thread's part in the screened search: passing a slab of the bank through shortlists.
#pragma once

#include "neighbors/cpu_shortlist.h"

namespace univfast::UNIVFAST_BACKEND {

// Consecutive rows of the bank.
struct Slab {
  static constexpr int64_t kMaxRows = 4096;

  int64_t first, count;
  const QuantizedRows& codes;
  int64_t budget;  // how many distances a query may have measured by the end of it

  int panels() const { return ceil_div(count, kPanelRows); }
};

template <class R>
class CandidateFilter {
 public:
  CandidateFilter(const DistanceComputer<R>& computer, int64_t k, int64_t capacity)
      : k_(k),
        capacity_(capacity),
        reranker_(computer, k, capacity),
        minima_(kTileRows * bucket_vectors<float>(Slab::kMaxRows, k)) {}

  // Serves at most one tile of lists, whose queries are the rows of `queries` from `first` on.
  void apply(const Slab& slab, const QuantizedRows& queries, int64_t first,
             std::span<Shortlist<R>> lists) {
    if (std::ranges::all_of(lists, &Shortlist<R>::is_abandoned)) return;
    float cutoffs[kTileRows] = {};
    const int32_t expected = 2 * k_ * slab.count / (slab.first + slab.count) + 2 * kPanelRows;
    for (size_t i = 0; i < lists.size(); ++i) {
      cutoffs[i] = lists[i].cutoff;
      lists[i].fetch(lists[i].size, lists[i].size + expected);
    }
    const auto record = [=, bounds = lower(0), marks = marks(0)](int i, int64_t panel,
                                                                 Floats lows) {
      bounds[i * kStride + panel] = lows;
      marks[i * kStride + panel] = lanes_within(lows, cutoffs[i]);
    };
    queries.bound(first, slab.codes, slab.count, record);
    if (slab.first == 0) find_first_cutoffs(slab, queries, first, lists);
    for (size_t i = 0; i < lists.size(); ++i) {
      if (!lists[i].is_abandoned()) take_marked(slab, i, queries.row_terms(first + i), lists[i]);
    }
  }

 private:
  static constexpr int64_t kStride = Slab::kMaxRows / kPanelRows + kPanelRows + 1;

  // For a row of the tile and each panel: the lower bounds, and the lanes that are not ruled out.
  Floats* lower(int i) const { return &bounds_[i * kStride]; }
  int32_t* marks(int i) const { return &marks_[i * kStride]; }

  UNIVFAST_HOT void find_first_cutoffs(const Slab slab, const QuantizedRows& queries, int64_t first,
                                       std::span<Shortlist<R>> lists) {
    const int64_t buckets = bucket_vectors<float>(slab.count, k_);
    RowTerms<float> terms[kTileRows];
    for (int i = 0; i < kTileRows; ++i) terms[i] = queries.row_terms(first + i);
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      Floats least[kTileRows];
      unroll<kTileRows>([&](int i) { least[i] = broadcast(kInfinity<float>); });
      for (int64_t panel = bucket; panel < slab.count / kPanelRows; panel += buckets) {
        const RowTerms<Floats> theirs = slab.codes.panel_terms(panel);
        unroll<kTileRows>([&](int i) {
          least[i] = smaller(lower(i)[panel] + uncertainty(terms[i], theirs), least[i]);
        });
      }
      unroll<kTileRows>([&](int i) { minima_[i * buckets + bucket] = least[i]; });
    }
    for (size_t i = 0; i < lists.size(); ++i) {
      const float* const minima = reinterpret_cast<const float*>(&minima_[i * buckets]);
      const float cutoff = lists[i].cutoff = reranker_.kth_bound_of(minima, buckets * kPanelRows);
      const Floats* const lows = lower(i);
      int32_t* const own = marks(i);
      for (int panel = 0, end = slab.panels(); panel < end; ++panel) {
        own[panel] = lanes_within(lows[panel], cutoff);
      }
    }
  }

  // Adds the marked rows to the list, by way of the few panels that have any.
  UNIVFAST_HOT void take_marked(const Slab slab, int i, const RowTerms<float> terms,
                                Shortlist<R>& list) {
    const Floats* const lows = lower(i);
    int32_t *const masks = marks(i), *const marked = marked_.data();
    const int panels = slab.panels();
    if (slab.count % kPanelRows) masks[panels - 1] &= first_lanes<float>(slab.count % kPanelRows);
    const int count = list_marked(marked, masks, panels);
    for (int next = 0; next < count && !list.is_abandoned();) {
      const Shortlist<R> own = list;
      const int32_t most = capacity_ - kPanelRows;
      int32_t size = own.size;
      for (; next < count && size <= most; ++next) {
        const int panel = marked[next];
        const Floats highs = lows[panel] + uncertainty(terms, slab.codes.panel_terms(panel));
        size = own.put(size, masks[panel], lows[panel], highs,
                       lane_numbers<float>() + int32_t(slab.first + panel * kPanelRows));
      }
      list.size = size;
      const bool last = slab.first + slab.count == reranker_.bank_size();
      if (size > most || (!last && size >= 2 * (list.size_when_pruned + k_))) shorten(slab, list);
    }
  }

  __attribute__((noinline)) void shorten(const Slab& slab, Shortlist<R>& list) {
    reranker_.prune(list);
    if (list.size <= capacity_ * 3 / 4) return;
    if (list.measured < slab.budget) reranker_.prune_by_measuring(list);
    if (list.size <= capacity_ * 3 / 4) return;
    list.measured + list.size > slab.budget ? list.abandon() : reranker_.make_room(list);
  }

  const int64_t k_, capacity_;
  Reranker<R> reranker_;
  Buffer<Floats> bounds_{kTileRows * kStride}, minima_;
  Buffer<int32_t> marks_{kTileRows * kStride}, marked_{kStride};
};

}  // namespace univfast::UNIVFAST_BACKEND
