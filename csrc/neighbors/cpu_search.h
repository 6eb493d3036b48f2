// Exact nearest neighbours: bound every distance cheaply, then measure the rows that remain.
//
// The bank goes by in slabs that fit the cache. Each is rounded to integers once and screened
// against a block of queries. If the bounds leave too much to measure, as among near duplicates,
// the remaining slabs get a sharper precision, or are measured whole. None of this can change the
// result.
#pragma once

#include <functional>

#include "common/threads.h"
#include "neighbors/cpu_sifter.h"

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
  static constexpr int64_t kSlabBytes = 384 << 10;

  int64_t slab_rows(int64_t bytes) const {
    return std::clamp<int64_t>(kSlabBytes / (bytes * keys_.dim) / 64 * 64, 64, Slab::kMaxRows);
  }

  // For a few queries: each thread measures its part of the bank against all of them.
  void share_bank(int64_t first, int64_t count, const Report& report) const {
    const int64_t parts = threads_, step = slab_rows(sizeof(R));
    std::vector<Shortlists<R>> lists;
    for (int64_t part = 0; part < parts; ++part) lists.emplace_back(first, count, k_, capacity_);
    parallel_for(threads_, parts, [&](int64_t part) {
      Sifter<R> sifter(keys_, capacity_);
      const int64_t end = keys_.bank_size * (part + 1) / parts;
      for (int64_t row = keys_.bank_size * part / parts; row < end; row += step) {
        const Slab slab{row, std::min(step, end - row), nullptr};
        for (int64_t i = 0; i < count; ++i) sifter.measure(slab, lists[part][i]);
      }
      for (int64_t i = 0; i < count; ++i) sifter.finish(lists[part][i]);
    });
    NearestPicker<R> picker(k_);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t part = 1; part < parts; ++part) {
        lists[0][i].merge(std::span(lists[part][i].nearest, lists[part][i].found), picker);
      }
      report(first + i, lists[0][i].nearest);
    }
  }

  // For many: threads round each slab together, then screen it against tiles of queries.
  void share_queries(int64_t first, int64_t count, const Report& report) const {
    const Shortlists<R> lists(first, count, k_, capacity_);
    const int64_t row = screen(fastest_precision(keys_.dim), first, count, 0, lists);
    if (row < keys_.bank_size) screen(Precision::int16, first, count, row, lists);
    share_tasks(threads_, ceil_div(count, kTileRows), [&](Tasks& tasks) {
      Sifter<R> sifter(keys_, capacity_);
      for (int64_t tile; tasks.next(tile);) {
        for (Shortlist<R>& list : lists.tile(tile)) {
          sifter.finish(list);
          report(list.query, list.nearest);
        }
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
        Sifter<R> sifter(keys_, capacity_);
        int64_t own_measured = 0;
        for (int64_t tile; tasks.next(tile);) {
          own_measured += sifter.screen(slab, queries, tile * kTileRows, lists.tile(tile));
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

  const Keys<R>& keys_;
  const int64_t k_, capacity_;
  const int threads_;
};

}  // namespace univfast::UNIVFAST_BACKEND
