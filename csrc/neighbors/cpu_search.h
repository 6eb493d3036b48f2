// Exact nearest neighbours: bound every distance cheaply, then measure the rows that remain.
//
// The bank goes by in slabs that fit the cache. Each is rounded to integers, unless the whole bank
// was prepared so, and screened against a block of queries. A query whose bounds leave too much to
// measure, as among near duplicates, starts again with a sharper precision, and at last without a
// screen. None of this can change the result.
#pragma once

#include "neighbors/cpu_brute_force.h"
#include "neighbors/cpu_candidate_filter.h"
#include "neighbors/cpu_encoder.h"

namespace univfast::UNIVFAST_BACKEND {

template <class R>
class ScreenedSearch {
 public:
  // Whether the products saved could repay rounding the bank, and measuring rows one by one.
  // A prepared bank repays even one query, unless that would leave many threads idle.
  static bool suits(const DistanceComputer<R>& computer, int64_t queries, int64_t k, int threads,
                    bool prepared) {
    return queries >= (prepared && threads <= 4 ? 1 : 16) && computer.bank_size >= 32 * k + 128 &&
           computer.dim <= kMaxScreenDim &&
           computer.bank_size <= std::numeric_limits<int32_t>::max() - Slab::kMaxRows;
  }

  ScreenedSearch(const DistanceComputer<R>& computer, int64_t k, Precision precision, int threads,
                 const QuantizedRows* prepared)
      : computer_(computer),
        k_(k),
        capacity_(3 * k + std::clamp<int64_t>(2 * computer.dim, 256, 2048)),
        precision_(precision),
        threads_(threads),
        prepared_(prepared),
        encoder_(computer, threads) {}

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

  std::pair<Buffer<std::byte>, QuantizedRows> allocate(QuantizedRows::Side side,
                                                       int64_t rows) const {
    Buffer<std::byte> memory(QuantizedRows::bytes(side, precision_, rows, computer_.dim));
    const QuantizedRows codes(side, precision_, rows, computer_.dim, memory.data());
    return {std::move(memory), codes};
  }

  // Threads round each slab together, then screen it against tiles of queries.
  void screen(Queries queries, const Shortlists<R>& lists) const {
    const int64_t size = computer_.bank_size;
    const int64_t bytes = (precision_ == Precision::int8 ? 1 : 2) * computer_.dim;
    const int64_t step = std::clamp<int64_t>(kSlabBytes / bytes / 64 * 64, 64, Slab::kMaxRows);
    auto [left_memory, left] = allocate(QuantizedRows::left, queries.size());
    auto [right_memory, right] = allocate(QuantizedRows::right, prepared_ ? 0 : step);
    encoder_.encode_queries(queries, left);
    for (int64_t first = 0; first < size; first += step) {
      // Measuring one row costs about as much as scanning sixteen.
      const int64_t count = std::min(step, size - first);
      const Slab slab{first, count, right, (first + count + size / 8) / 16};
      if (prepared_) {
        right = prepared_->from(first);
      } else {
        encoder_.encode_bank(first, count, right);
      }
      // Where most queries give up, so do the rest. The first tiles are a sample from all over.
      std::atomic<int64_t> abandoned = 0;
      std::atomic<bool> futile = false;  // final, because tiles are skipped once it is set
      const int64_t enough = std::min<int64_t>(queries.size(), kSamples * kTileRows);
      const int64_t apart = ceil_div(lists.tiles(), kSamples);
      share_tasks(threads_, kSamples * apart, [&](Tasks& tasks) {
        CandidateFilter<R> filter(computer_, k_, capacity_);
        for (int64_t task; tasks.next(task) && !futile;) {
          const int64_t i = task % kSamples * apart + task / kSamples;
          if (i >= lists.tiles()) continue;
          filter.apply(slab, left, i * kTileRows, lists.tile(i));
          const int64_t lost = std::ranges::count_if(lists.tile(i), &Shortlist<R>::is_abandoned);
          const int64_t tried = std::clamp<int64_t>((task + 1) * kTileRows, enough, queries.size());
          if (lost && 4 * (abandoned += lost) > 3 * tried) futile = true;
        }
      });
      if (!futile) continue;
      for (Shortlist<R>& list : lists.all()) list.abandon();
      return;
    }
  }

  const DistanceComputer<R>& computer_;
  const int64_t k_, capacity_;
  const Precision precision_;
  const int threads_;
  const QuantizedRows* const prepared_;
  const Encoder<R> encoder_;
};

// The optional `prepared` is the whole bank in the first precision.
template <class R>
void search(const DistanceComputer<R>& computer, const QuantizedRows* prepared, int64_t k,
            int threads, const Report<R>& report) {
  constexpr int64_t kMinSharedWork = 1 << 18;
  if (computer.query_count * computer.bank_size < kMinSharedWork / (computer.dim + 32)) threads = 1;
  std::vector<int64_t> queries(computer.query_count);
  std::iota(queries.begin(), queries.end(), 0);
  const auto screen = [&](Precision precision, const QuantizedRows* codes) {
    if (!ScreenedSearch<R>::suits(computer, queries.size(), k, threads, codes)) return;
    queries = ScreenedSearch<R>(computer, k, precision, threads, codes).run(queries, report);
  };
  screen(first_precision(computer.dim), prepared);
  if (first_precision(computer.dim) == Precision::int8) screen(Precision::int16, nullptr);
  if (!queries.empty()) brute_force_search(computer, queries, k, threads, report);
}

}  // namespace univfast::UNIVFAST_BACKEND
