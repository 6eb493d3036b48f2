// Exact nearest neighbours: bound every distance cheaply, then measure the rows that remain.
//
// The bank goes by in slabs that fit the cache. Each is rounded to integers once and screened
// against a block of queries. A query whose bounds leave too much to measure, as among near
// duplicates, starts again with a sharper precision, and at last without a screen. None of this can
// change the result.
#pragma once

#include "neighbors/cpu_brute_force.h"
#include "neighbors/cpu_candidate_filter.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class ScreenedSearch {
 public:
  // Whether the products saved could repay rounding the bank, and measuring rows one by one.
  static bool suits(const DistanceComputer<R>& computer, int64_t queries, int64_t k) {
    return queries >= 16 && computer.bank_size >= 32 * k + 128 && computer.dim <= kMaxScreenDim &&
           computer.bank_size <= std::numeric_limits<int32_t>::max() - Slab::kMaxRows;
  }

  ScreenedSearch(const DistanceComputer<R>& computer, int64_t k, Precision precision, int threads)
      : computer_(computer),
        k_(k),
        capacity_(3 * k + std::clamp<int64_t>(2 * computer.dim, 256, 2048)),
        precision_(precision),
        threads_(threads),
        centre_(computer.centre()) {}

  // Reports the queries that the screen can serve, and returns the others.
  std::vector<int64_t> run(Queries queries, const Report<R>& report) const {
    const int64_t count = queries.size(), bytes_each = 12 * capacity_ + 16 * k_ + 2 * computer_.dim;
    const int64_t most = std::clamp<int64_t>(kBlockBytes / bytes_each, 64, kMaxBlock);
    const int64_t block = ceil_div(count, ceil_div(count, most));
    std::vector<int64_t> unserved;
    for (int64_t first = 0; first < count; first += block) {
      const Queries some = queries.subspan(first, std::min(block, count - first));
      const Shortlists<R> lists(some, k_, capacity_);
      screen(some, lists);
      share_tasks(threads_, lists.tiles(), [&](Tasks& tasks) {
        Reranker<R> reranker(computer_, k_, capacity_);
        for (int64_t tile; tasks.next(tile);) {
          for (const Shortlist<R>& list : lists.tile(tile)) list.fetch(0, list.size);
          for (Shortlist<R>& list : lists.tile(tile)) {
            if (!list.is_abandoned()) report(list.query, reranker.rerank(list).data());
          }
        }
      });
      for (const Shortlist<R>& list : lists.all()) {
        if (list.is_abandoned()) unserved.push_back(list.query);
      }
    }
    return unserved;
  }

 private:
  static constexpr int64_t kBlockBytes = 48 << 20, kMaxBlock = 2048;
  static constexpr int64_t kSlabBytes = 384 << 10, kSamples = 4;

  // Threads round each slab together, then screen it against tiles of queries.
  void screen(Queries queries, const Shortlists<R>& lists) const {
    const int64_t size = computer_.bank_size;
    const int64_t bytes = (precision_ == Precision::int8 ? 1 : 2) * computer_.dim;
    const int64_t step = std::clamp<int64_t>(kSlabBytes / bytes / 64 * 64, 64, Slab::kMaxRows);
    QuantizedRows left(QuantizedRows::left, precision_, queries.size(), computer_.dim);
    QuantizedRows right(QuantizedRows::right, precision_, step, computer_.dim);
    encode(left, queries.size(), [&](int64_t row, Floats* columns) {
      computer_.read_queries(queries.subspan(row), centre_.data(), columns);
    });
    for (int64_t first = 0; first < size; first += step) {
      // Measuring one row costs about as much as scanning sixteen.
      const int64_t count = std::min(step, size - first);
      const Slab slab{first, count, right, (first + count + size / 8) / 16};
      encode(right, round_up(count, kTilePanels * kPanelRows), [&](int64_t row, Floats* columns) {
        computer_.read_bank(first + row, centre_.data(), columns);
      });
      // Where most queries give up, so do the rest. The first tiles are a sample from all over.
      std::atomic<int64_t> tried = 0, abandoned = 0;
      std::atomic<bool> futile = false;  // final, because tiles are skipped once it is set
      const int64_t enough = std::min<int64_t>(queries.size(), kSamples * kTileRows);
      const int64_t apart = ceil_div(lists.tiles(), kSamples);
      share_tasks(threads_, kSamples * apart, [&](Tasks& tasks) {
        CandidateFilter<R> filter(computer_, k_, capacity_);
        for (int64_t task; tasks.next(task) && !futile;) {
          const int64_t i = task % kSamples * apart + task / kSamples;
          if (i >= lists.tiles()) continue;
          filter.apply(slab, left, i * kTileRows, lists.tile(i));
          tried += lists.tile(i).size();
          abandoned += std::ranges::count_if(lists.tile(i), &Shortlist<R>::is_abandoned);
          if (tried >= enough && 4 * abandoned > 3 * tried) futile = true;
        }
      });
      if (!futile) continue;
      for (Shortlist<R>& list : lists.all()) list.abandon();
      return;
    }
  }

  // `read(row, columns)` gives the panel that starts at a row.
  template <class Read>
  void encode(QuantizedRows& codes, int64_t rows, Read read) const {
    const int64_t panels = ceil_div(rows, kPanelRows), parts = std::min<int64_t>(threads_, panels);
    parallel_for(threads_, parts, [&](int64_t part) {
      const Buffer<Floats> columns(round_up(computer_.dim, kPanelRows));
      for (int64_t panel = panels * part / parts; panel < panels * (part + 1) / parts; ++panel) {
        read(panel * kPanelRows, columns.data());
        codes.set_panel(panel, columns.data());
      }
    });
  }

  const DistanceComputer<R>& computer_;
  const int64_t k_, capacity_;
  const Precision precision_;
  const int threads_;
  const Buffer<R> centre_;
};

template <class R>
void search(const DistanceComputer<R>& computer, int64_t k, int threads, const Report<R>& report) {
  constexpr int64_t kMinSharedWork = 1 << 18;
  constexpr int64_t kMinByteDim = 17;  // below this, shorts cost hardly more and are much sharper
  if (computer.query_count * computer.bank_size < kMinSharedWork / (computer.dim + 32)) threads = 1;
  std::vector<int64_t> queries(computer.query_count);
  std::iota(queries.begin(), queries.end(), 0);
  const auto screen = [&](Precision precision) {
    if (!ScreenedSearch<R>::suits(computer, queries.size(), k)) return;
    queries = ScreenedSearch<R>(computer, k, precision, threads).run(queries, report);
  };
  if (fastest_precision(computer.dim) == Precision::int8 && computer.dim >= kMinByteDim) {
    screen(Precision::int8);
  }
  screen(Precision::int16);
  if (!queries.empty()) brute_force_search(computer, queries, k, threads, report);
}

}  // namespace univfast::UNIVFAST_BACKEND
