// Exact nearest neighbours: bound every distance cheaply, then measure the rows that remain.
//
// The bank goes by in slabs that fit the cache. Each is rounded to integers once and screened
// against a block of queries. If the bounds leave too much to measure, as among near duplicates,
// the remaining slabs get a sharper precision. None of this can change the result.
#pragma once

#include <span>

#include "common/threads.h"
#include "neighbors/cpu_keys.h"
#include "neighbors/cpu_shortlist.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class Search {
 public:
  // Gets each query's k nearest, in order, on any thread. It may overwrite them.
  using Report = std::function<void(int64_t query, Neighbor<R>* nearest)>;

  Search(const Keys<R>& keys, int64_t k, int threads)
      : keys_(keys),
        k_(k),
        capacity_(3 * k + std::clamp<int64_t>(2 * keys.dim, 256, 2048)),
        threads_(keys.query_count * keys.bank_size < kMinSharedWork / (keys.dim + 32) ? 1
                                                                                      : threads) {}

  void run(const Report& report) const {
    if (keys_.query_count < kMinQueriesToScreen) return share_bank(report);
    const int64_t bytes_each = 16 * (capacity_ + k_) + 2 * keys_.dim;
    const int64_t most = std::clamp<int64_t>(kBlockBytes / bytes_each, kTileRows, kMaxBlock);
    const int64_t block = ceil_div(keys_.query_count, ceil_div(keys_.query_count, most));
    for (int64_t first = 0; first < keys_.query_count; first += block) {
      share_queries(first, std::min(block, keys_.query_count - first), report);
    }
  }

 private:
  static constexpr int64_t kMinQueriesToScreen = 8;  // fewer do not repay rounding the bank
  static constexpr int64_t kMinSharedWork = 1 << 18;
  static constexpr int64_t kBlockBytes = 48 << 20, kMaxBlock = 2048;
  static constexpr int64_t kSlabBytes = 384 << 10, kMaxSlab = 4096;
  static constexpr int64_t kStride = kMaxSlab + 2 * kPanelRows;  // between queries' bounds

  static constexpr int64_t kMarks = kMaxSlab / kPanelRows + kPanelRows;

  struct Slab {
    int64_t first, count;
    const CodedRows* codes;  // null where the bounds are exact

    int64_t panels() const { return ceil_div(count, kPanelRows); }
  };

  // One query against a slab.
  struct Row {
    float* lower;
    uint32_t* marks;  // for each panel, the lanes that are not ruled out
    RowTerms<float> terms;
  };

  struct Scratch {
    explicit Scratch(const Search& search) : pool(search.capacity_ + search.k_ + 1) {}

    Pool<R> pool;
    Buffer<float> bounds{kTileRows * kStride}, minima{kMaxSlab + kPanelRows};
    Buffer<uint32_t> marks{kTileRows * kMarks};
    Buffer<int32_t> marked{kMarks}, hits{kMaxSlab + kPanelRows};
  };

  int64_t slab_rows(Precision precision) const {
    const int64_t bytes = precision == Precision::exact ? sizeof(R) : 1 + int(precision);
    return std::clamp<int64_t>(kSlabBytes / (bytes * keys_.dim) / 64 * 64, 64, kMaxSlab);
  }

  // For a few queries: each thread measures its part of the bank against all of them.
  void share_bank(const Report& report) const {
    const int64_t count = keys_.query_count, parts = threads_, step = slab_rows(Precision::exact);
    const Shortlists<R> lists(parts * count, k_, capacity_);
    parallel_for(threads_, parts, [&](int64_t part) {
      Scratch scratch(*this);
      const int64_t end = keys_.bank_size * (part + 1) / parts;
      for (int64_t first = keys_.bank_size * part / parts; first < end; first += step) {
        const Slab slab{first, std::min(step, end - first), nullptr};
        scan(slab, 0, count, nullptr, 0, &lists[part * count], scratch);
      }
      for (int64_t i = 0; i < count; ++i) settle(i, 0, lists[part * count + i], scratch);
    });
    Pool<R> pool(2 * k_);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t part = 1; part < parts; ++part) lists[i].merge(lists[part * count + i], pool);
      report(i, lists[i].nearest);
    }
  }

  void share_queries(int64_t first, int64_t count, const Report& report) const {
    const Shortlists<R> lists(count, k_, capacity_);
    int64_t row = 0;
    for (auto level = fastest_precision(keys_.dim); row < keys_.bank_size; level = sharper(level)) {
      row = scan_while_sharp(level, first, count, row, lists);
    }
    share_tasks(threads_, count, [&](Tasks& tasks) {
      Scratch scratch(*this);
      for (int64_t i; tasks.next(i);) {
        settle(first + i, 0, lists[i], scratch);
        report(first + i, lists[i].nearest);
      }
    });
  }

  // Scans the bank from row `start` on, and returns the row where this precision proved too blunt.
  int64_t scan_while_sharp(Precision precision, int64_t first, int64_t count, int64_t start,
                           const Shortlists<R>& lists) const {
    const bool exact = precision == Precision::exact;
    const int64_t step = slab_rows(precision);
    CodedRows queries(CodedRows::left, precision, exact ? 0 : count, keys_.dim);
    CodedRows bank(CodedRows::right, precision, exact ? 0 : step, keys_.dim);
    if (!exact) encode(CodedRows::left, first, count, queries);

    std::atomic<int64_t> measured = 0;
    for (int64_t row = start; row < keys_.bank_size; row += step) {
      // Measuring a pair costs about as much as screening sixteen more sharply.
      if (!exact && measured > count * ((row - start) / 16 + 4 * k_)) return row;
      const Slab slab{row, std::min(step, keys_.bank_size - row), exact ? nullptr : &bank};
      if (!exact) encode(CodedRows::right, row, round_up(slab.count, 64), bank);
      share_tasks(threads_, ceil_div(count, kTileRows), [&](Tasks& tasks) {
        Scratch scratch(*this);
        int64_t own_measured = 0;
        for (int64_t tile; tasks.next(tile);) {
          const int64_t i = tile * kTileRows, rows = std::min<int64_t>(kTileRows, count - i);
          own_measured +=
              scan(slab, first + i, rows, exact ? nullptr : &queries, i, &lists[i], scratch);
        }
        measured += own_measured;
      });
    }
    return keys_.bank_size;
  }

  void encode(CodedRows::Side side, int64_t first, int64_t count, CodedRows& codes) const {
    const int64_t panels = ceil_div(count, kPanelRows), parts = std::min<int64_t>(threads_, panels);
    parallel_for(threads_, parts, [&](int64_t part) {
      const Buffer<Floats> columns(round_up(keys_.dim, kPanelRows));
      for (int64_t panel = panels * part / parts; panel < panels * (part + 1) / parts; ++panel) {
        keys_.read_panel(side, first + panel * kPanelRows, columns.data());
        codes.set_panel(panel, columns.data(), [](Floats squares) { return squares; });
      }
    });
  }

  // Shows a slab to `count` queries from `first` on, which are the rows of `queries` from
  // `coded_row` on. Returns how many distances had to be measured.
  int64_t scan(const Slab& slab, int64_t first, int64_t count, const CodedRows* queries,
               int64_t coded_row, Shortlist<R>* lists, Scratch& scratch) const {
    float* const bounds = scratch.bounds.data();
    uint32_t* const marks = scratch.marks.data();
    if (queries) {
      float cutoffs[kTileRows] = {};
      for (int i = 0; i < count; ++i) cutoffs[i] = lists[i].cutoff;
      queries->bound(coded_row, *slab.codes, slab.count,
                     [=](int i, int64_t panel, Floats lower, Floats) {
                       store(bounds + i * kStride + panel * kPanelRows, lower);
                       marks[i * kMarks + panel] = NotAbove{cutoffs[i]}(lower);
                     });
    }
    int64_t measured = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (queries) {
        const Row row{bounds + i * kStride, marks + i * kMarks, queries->row_terms(coded_row + i)};
        measured += sift(slab, row, first + i, lists[i], scratch);
      } else {
        const Row row{bounds, marks, {}};
        keys_.measure_run(first + i, slab.first, slab.count, bounds);
        mark(slab, row, lists[i].cutoff);
        measured += sift(slab, row, first + i, lists[i], scratch);
      }
    }
    return measured;
  }

  UNIVFAST_HOT static void mark(const Slab& slab, const Row row, float cutoff) {
    for (int64_t panel = 0, panels = slab.panels(); panel < panels; ++panel) {
      row.marks[panel] = NotAbove{cutoff}(load(row.lower + panel * kPanelRows));
    }
  }

  // Lists the marked rows: first the panels that have any, since most have none.
  UNIVFAST_HOT static int64_t list_hits(const Slab& slab, const Row row, Scratch& scratch) {
    int32_t *const marked = scratch.marked.data(), *const hits = scratch.hits.data();
    const int panels = slab.panels();
    store(row.marks + panels, Words{});
    int64_t marked_count = 0, count = 0;
    for (int first = 0; first < panels; first += kPanelRows) {
      const uint32_t any = lanes_above(Vector<int32_t>(load(row.marks + first)), Vector<int32_t>{});
      marked_count += list_lanes(marked + marked_count, any, first);
    }
    std::fill_n(marked + marked_count, 4, panels);
    // Loading ahead of each store keeps the loop from waiting for that store's address.
    for (int64_t i = 0; i < marked_count; i += 4) {
      int32_t some[4];
      uint32_t masks[4];
      for (int j = 0; j < 4; ++j) masks[j] = row.marks[some[j] = marked[i + j]];
      for (int j = 0; j < 4; ++j) count += list_lanes(hits + count, masks[j], some[j] * kPanelRows);
    }
    while (count > 0 && hits[count - 1] >= slab.count) --count;
    return count;
  }

  // Adds to one query's list the rows that their lower bounds do not rule out.
  int64_t sift(const Slab slab, const Row row, int64_t query, Shortlist<R>& list,
               Scratch& scratch) const {
    int64_t count = list.cutoff == kInfinity<float> ? slab.count : list_hits(slab, row, scratch);
    if (count > list.capacity / 2 || count == slab.count) {
      list.cutoff = std::min(list.cutoff, cutoff_within(slab, row, scratch.minima.data()));
      mark(slab, row, list.cutoff);
      count = list_hits(slab, row, scratch);
    }

    int64_t measured = 0;
    for (const int32_t *hit = scratch.hits.data(), *const end = hit + count; hit < end;) {
      const int64_t taken = std::min(end - hit, list.capacity - list.size);
      append(slab, row, std::span(hit, taken), list);
      hit += taken;
      if (list.is_stale()) measured += settle(query, list.capacity * 3 / 4, list, scratch);
    }
    return measured;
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
  UNIVFAST_HOT float cutoff_within(const Slab slab, const Row row, float* minima) const {
    const int64_t panels = slab.count / kPanelRows;
    const int64_t groups = std::min(panels, ceil_div(2 * k_, kPanelRows));
    for (int64_t group = 0; group < groups; ++group) {
      Floats least = broadcast(kInfinity<float>);
      for (int64_t panel = group; panel < panels; panel += groups) {
        Floats upper = load(row.lower + panel * kPanelRows);
        if (slab.codes) upper += uncertainty(row.terms, slab.codes->panel_terms(panel));
        least = smaller(upper, least);
      }
      store(minima + group * kPanelRows, least);
    }
    return kth_bound(minima, groups * kPanelRows, k_);
  }

  int64_t settle(int64_t query, int64_t room, Shortlist<R>& list, Scratch& scratch) const {
    const auto measure = [this, query](Neighbor<R>* neighbors, int64_t count) {
      keys_.measure(query, neighbors, count);
    };
    return list.settle(room, measure, scratch.pool);
  }

  const Keys<R>& keys_;
  const int64_t k_, capacity_;
  const int threads_;
};

}  // namespace univfast::UNIVFAST_BACKEND
