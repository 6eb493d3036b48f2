// Exact nearest neighbours: bound every distance cheaply, then measure the rows that remain.
//
// The bank goes by in slabs that fit the cache. Each is rounded to integers once and screened
// against a block of queries. If the bounds leave too much to measure, as among near duplicates,
// the remaining slabs get a sharper precision, or are measured whole. None of this can change the
// result.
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
    const bool screening = keys_.query_count >= kMinQueriesToScreen && keys_.dim <= kMaxScreenDim;
    const int64_t bytes_each = 16 * (capacity_ + k_) + 2 * keys_.dim;
    const int64_t most = std::clamp<int64_t>(kBlockBytes / bytes_each, kTileRows, kMaxBlock);
    const int64_t block = ceil_div(keys_.query_count, ceil_div(keys_.query_count, most));
    for (int64_t first = 0; first < keys_.query_count; first += block) {
      const int64_t count = std::min(block, keys_.query_count - first);
      screening ? share_queries(first, count, report) : share_bank(first, count, report);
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
    explicit Scratch(const Search& search) : picker(search.capacity_) {}

    NearestPicker<R> picker;
    Buffer<float> bounds{kTileRows * kStride}, minima{kMaxSlab + kPanelRows};
    Buffer<uint32_t> marks{kTileRows * kMarks};
    Buffer<int32_t> marked{kMarks}, hits{kMaxSlab + kPanelRows};
  };

  int64_t slab_rows(int64_t bytes) const {
    return std::clamp<int64_t>(kSlabBytes / (bytes * keys_.dim) / 64 * 64, 64, kMaxSlab);
  }

  // For a few queries: each thread measures its part of the bank against all of them.
  void share_bank(int64_t first_query, int64_t count, const Report& report) const {
    const int64_t parts = threads_, step = slab_rows(sizeof(R));
    const Shortlists<R> lists(parts * count, k_, capacity_);
    parallel_for(threads_, parts, [&](int64_t part) {
      Scratch scratch(*this);
      const int64_t end = keys_.bank_size * (part + 1) / parts;
      for (int64_t first = keys_.bank_size * part / parts; first < end; first += step) {
        const Slab slab{first, std::min(step, end - first), nullptr};
        const Row row{scratch.bounds.data(), scratch.marks.data(), {}};
        for (int64_t i = 0; i < count; ++i)
          sift_exactly(slab, row, first_query + i, lists[part * count + i], scratch);
      }
      for (int64_t i = 0; i < count; ++i)
        settle(first_query + i, 0, lists[part * count + i], scratch);
    });
    NearestPicker<R> picker(k_);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t part = 1; part < parts; ++part) {
        const Shortlist<R>& other = lists[part * count + i];
        lists[i].merge(std::span(other.nearest, other.found), picker);
      }
      report(first_query + i, lists[i].nearest);
    }
  }

  void share_queries(int64_t first, int64_t count, const Report& report) const {
    const Shortlists<R> lists(count, k_, capacity_);
    const int64_t row = screen(fastest_precision(keys_.dim), first, count, 0, lists);
    if (row < keys_.bank_size) screen(Precision::int16, first, count, row, lists);
    share_tasks(threads_, count, [&](Tasks& tasks) {
      Scratch scratch(*this);
      for (int64_t i; tasks.next(i);) {
        settle(first + i, 0, lists[i], scratch);
        report(first + i, lists[i].nearest);
      }
    });
  }

  // Screens the bank from row `start` on. Returns its size, or the row where int8 proved too blunt.
  int64_t screen(Precision precision, int64_t first, int64_t count, int64_t start,
                 const Shortlists<R>& lists) const {
    const int64_t step = slab_rows(precision == Precision::int8 ? 1 : 2);
    CodedRows queries(CodedRows::left, precision, count, keys_.dim);
    CodedRows bank(CodedRows::right, precision, step, keys_.dim);
    encode(CodedRows::left, first, count, queries);

    std::atomic<int64_t> measured = 0;
    for (int64_t row = start; row < keys_.bank_size; row += step) {
      // Measuring a pair costs about as much as screening sixteen more sharply.
      if (precision == Precision::int8 && measured > count * (row / 16 + 4 * k_)) return row;
      const Slab slab{row, std::min(step, keys_.bank_size - row), &bank};
      encode(CodedRows::right, row, round_up(slab.count, kTilePanels * kPanelRows), bank);
      share_tasks(threads_, ceil_div(count, kTileRows), [&](Tasks& tasks) {
        Scratch scratch(*this);
        int64_t own_measured = 0;
        for (int64_t tile; tasks.next(tile);) {
          const int64_t i = tile * kTileRows, rows = std::min<int64_t>(kTileRows, count - i);
          own_measured += scan(slab, first + i, rows, queries, i, &lists[i], scratch);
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
  int64_t scan(const Slab& slab, int64_t first, int64_t count, const CodedRows& queries,
               int64_t coded_row, Shortlist<R>* lists, Scratch& scratch) const {
    float* const bounds = scratch.bounds.data();
    uint32_t* const marks = scratch.marks.data();
    float cutoffs[kTileRows] = {};
    for (int i = 0; i < count; ++i) cutoffs[i] = lists[i].cutoff;
    queries.bound(coded_row, *slab.codes, slab.count,
                  [=](int i, int64_t panel, Floats lower, Floats) {
                    store(bounds + i * kStride + panel * kPanelRows, lower);
                    marks[i * kMarks + panel] = NotAbove{cutoffs[i]}(lower);
                  });
    int64_t measured = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Row row{bounds + i * kStride, marks + i * kMarks, queries.row_terms(coded_row + i)};
      measured -= lists[i].measured;
      sift(slab, row, first + i, lists[i], scratch);
      measured += lists[i].measured;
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
  void sift(const Slab slab, const Row row, int64_t query, Shortlist<R>& list,
            Scratch& scratch) const {
    int64_t count = list.cutoff == kInfinity<float> ? slab.count : list_hits(slab, row, scratch);
    if (count > list.capacity / 2 || count == slab.count) {
      list.cutoff = std::min(list.cutoff, cutoff_within(slab, row, scratch));
      mark(slab, row, list.cutoff);
      count = list_hits(slab, row, scratch);
    }
    const bool blunt = count > list.capacity || list.measured > list.capacity / 2;
    if (slab.codes && blunt && count > slab.count / 4)
      return sift_exactly(slab, row, query, list, scratch);

    for (std::span<int32_t> hits(scratch.hits.data(), count); !hits.empty();) {
      const size_t taken = std::min<size_t>(hits.size(), list.capacity - list.size);
      append(slab, row, hits.first(taken), list);
      if (list.is_stale()) settle(query, list.capacity * 3 / 4, list, scratch);
      const auto ruled_out = [&](int32_t hit) { return row.lower[hit] > list.cutoff; };
      hits = {hits.begin() + taken, std::remove_if(hits.begin() + taken, hits.end(), ruled_out)};
    }
  }

  // The same, with the distances themselves as bounds.
  void sift_exactly(const Slab slab, const Row row, int64_t query, Shortlist<R>& list,
                    Scratch& scratch) const {
    keys_.measure_run(query, slab.first, slab.count, row.lower);
    list.measured += slab.count;
    mark(slab, row, list.cutoff);
    sift({slab.first, slab.count, nullptr}, row, query, list, scratch);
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
  UNIVFAST_HOT float cutoff_within(const Slab slab, const Row row, Scratch& scratch) const {
    float* const minima = scratch.minima.data();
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
    return scratch.picker.kth_bound(minima, groups * kPanelRows, k_);
  }

  void settle(int64_t query, int64_t room, Shortlist<R>& list, Scratch& scratch) const {
    const auto measure = [this, query](Neighbor<R>* neighbors, int64_t count) {
      keys_.measure(query, neighbors, count);
    };
    list.settle(room, measure, scratch.picker);
  }

  const Keys<R>& keys_;
  const int64_t k_, capacity_;
  const int threads_;
};

}  // namespace univfast::UNIVFAST_BACKEND
