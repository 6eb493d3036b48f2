// A block of descriptors, and their exact costs: -2 times their log-likelihoods.
//
// Every cost comes from x - mean directly, so nothing cancels however far the data lie from the
// origin.
#pragma once

#include <span>

#include "gmm/cpu_mixture.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kMaxBlock = 128;  // descriptors
static_assert(kMaxComponents <= (1 << 30) / kMaxBlock, "pairs have 32-bit numbers");

// A component and a descriptor of the block share one number, which sorts by component.
struct PairIndex {
  int shift;

  int32_t component(int32_t pair) const { return pair >> shift; }
  int32_t descriptor(int32_t pair) const { return pair & ((1 << shift) - 1); }
};

// A component, and its places in a list of pairs.
struct ComponentRange {
  int64_t component;
  int32_t first, end;
};

// A sorted list of pairs.
struct Pairs {
  PairIndex pairing;
  const int32_t *numbers, *starts;  // the latter of each share, and then the list's length
  int32_t share_count;

  int32_t size() const { return starts[share_count]; }
  uint32_t member(int64_t place) const { return pairing.descriptor(numbers[place]); }

  ComponentRange share(int32_t i) const {
    return {pairing.component(numbers[starts[i]]), starts[i], starts[i + 1]};
  }
};

// Calls `body(vectors, first)` for runs of dimensions that fit in registers, where `vectors` is a
// constant.
template <class R, class Body>
UNIVFAST_INLINE void for_each_run(int64_t padded_dim, Body body) {
  constexpr int most = kRegisters >= 32 ? 8 : 6;
  for (int64_t first = 0, vectors; first < padded_dim; first += vectors * kLanes<R>) {
    const int64_t rest = (padded_dim - first) / kLanes<R>;
    vectors = ceil_div(rest, ceil_div(rest, most));  // runs of equal length
    unroll<most>([&](auto i) {
      if (vectors == i + 1) body(std::integral_constant<int, i + 1>(), first);
    });
  }
}

template <class R>
class DescriptorBlock {
 public:
  DescriptorBlock(const Mixture<R>& mixture, int capacity)
      : mixture_(mixture),
        dim_(mixture.padded_dim),
        rows_(round_up(capacity, kTilePanels * kLanes<R>) * dim_),
        columns_(kTilePanels * dim_) {}

  int count() const { return count_; }
  int vectors() const { return ceil_div(count_, kLanes<R>); }
  const R* descriptor(int i) const { return &rows_[i * dim_]; }  // padded like the means

  // Takes at least one descriptor. The last also fills the rest of its tile.
  template <class T>
  UNIVFAST_HOT void read(const T* descriptors, int count) {
    const int64_t dim = mixture_.dim;
    R* target = rows_.data();
    for (int i = 0; i < round_up(count, kTilePanels * kLanes<R>); ++i) {
      const T* const row = descriptors + std::min(i, count - 1) * dim;
      for (int64_t d = 0; d < dim; d += kLanes<R>, target += kLanes<R>) {
        store(target, load_within(row, d, dim));
      }
    }
    count_ = count;
    ahead_ = reinterpret_cast<uintptr_t>(descriptors + count * dim);
    lines_ = ceil_div<int64_t>(kTilePanels * kLanes<R> * dim * sizeof(T),
                               64 * ceil_div(mixture_.size, kTileRows));
  }

  // The descriptors of vector v across the lanes, after `change(vector of a row, d)`.
  template <class Change>
  UNIVFAST_HOT const Vector<R>* columns(int v, Change change) {
    V* const columns = &columns_[v % kTilePanels * dim_];
    const R* const rows = descriptor(v * kLanes<R>);
    const int64_t dim = dim_;
    transpose_rows(dim, columns,
                   [&](int i, int64_t d) { return change(load(rows + i * dim + d), d); });
    return columns;
  }

  // Fills `costs` [vector][padded component] for the tile of vectors that starts at v.
  void compute_all_costs(int v, Vector<R>* costs) {
    const auto same = [](V x, int64_t) { return x; };
    columns(v, same);
    if (v + 1 == vectors()) return compute_all_costs<1>(costs);
    columns(v + 1, same);
    compute_all_costs<2>(costs);
  }

  // Fills `costs` for the pairs, and may write a vector too many.
  void compute_costs(const Pairs& pairs, R* costs) {
    for_each_run<R>(dim_,
                    [&](auto vectors, int64_t first) { add_costs<vectors>(pairs, first, costs); });
  }

  // Starts to load a little of what follows the block. Called once for each tile of pairs, it
  // spreads the wait for a whole block over the arithmetic.
  UNIVFAST_INLINE void fetch_ahead() {
    for (const uintptr_t end = ahead_ + 64 * lines_; ahead_ < end; ahead_ += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(ahead_), 0, 2);
    }
  }

 private:
  using V = Vector<R>;
  static constexpr int kPending = 64;

  // Sums across lanes are cheap only many at a time, so the pairs' vectors wait in a queue.
  template <int vectors>
  UNIVFAST_HOT void add_costs(const Pairs pairs, int64_t first, R* costs) const {
    V queue[kPending + kMaxBlock + kLanes<R>];
    const R* const rows = &rows_[first];
    const uint32_t dim = dim_;
    for (int32_t i = 0, done = 0; i < pairs.share_count; ++i) {
      const ComponentRange share = pairs.share(i);
      const R* const own = mixture_.mean(share.component) + first;
      V mean[vectors], inverse_std[vectors];
      unroll<vectors>([&](int v) {
        mean[v] = load(own + v * kLanes<R>), inverse_std[v] = load(own + dim + v * kLanes<R>);
      });
      const V base{first ? 0 : mixture_.bases()[share.component]};
      V* next = queue + (share.first - done);
      for (int64_t place = share.first; place < share.end; ++place) {
        const R* const x = rows + uint64_t{pairs.member(place)} * dim;
        V sum = base;
        unroll<vectors>([&](int v) {
          const V z = (load(x + v * kLanes<R>) - mean[v]) * inverse_std[v];
          sum += z * z;
        });
        *next++ = sum;
      }
      if (share.end - done < kPending && i + 1 < pairs.share_count) continue;
      std::fill_n(next, kLanes<R>, V{});
      for (const V* some = queue; some < next; some += kLanes<R>, done += kLanes<R>) {
        V sums[kLanes<R>];
        unroll<kLanes<R>>([&](int j) { sums[j] = some[j]; });
        const V totals = add_up_each(sums);
        const auto fresh = lane_numbers<R>() < IntegerLike<R>(next - some);
        const V before = first ? load(costs + done) : V{};
        store(costs + done, fresh ? before + totals : before);
      }
      done = share.end;
    }
  }

  template <int vectors>
  UNIVFAST_HOT void compute_all_costs(V* costs) {
    constexpr int64_t kRun = 128;  // dimensions: keeps columns in the cache, and sums short
    for (int64_t first = 0; first < mixture_.dim; first += kRun) {
      const int64_t end = std::min(mixture_.dim, first + kRun);
      int64_t k = 0;
      for (; k + kTileRows - 2 < mixture_.size; k += kTileRows) {
        if (first == 0) fetch_ahead();
        add_tile<kTileRows, vectors>(k, first, end, costs);
      }
      for (; k < mixture_.size; k += 2) add_tile<2, vectors>(k, first, end, costs);
    }
  }

  template <int height, int vectors>
  void add_tile(int64_t k, int64_t first, int64_t end, V* costs) const {
    V sums[height][vectors] = {};
    for (int64_t d = first; d < end; ++d) {
      unroll<height>([&](int i) {
        const R mean = mixture_.mean(k + i)[d], inverse_std = mixture_.inverse_std(k + i)[d];
        unroll<vectors>([&](int j) {
          const V z = (columns_[j * dim_ + d] - mean) * inverse_std;
          sums[i][j] += z * z;
        });
      });
    }
    unroll<height>([&](int i) {
      unroll<vectors>([&](int j) {
        V& cost = costs[j * mixture_.padded_size + k + i];
        cost = (first ? cost : broadcast(mixture_.bases()[k + i])) + sums[i][j];
      });
    });
  }

  const Mixture<R>& mixture_;
  const int64_t dim_;
  Buffer<R> rows_;
  Buffer<V> columns_;  // [vector of the tile][dimension]
  int count_ = 0;
  uintptr_t ahead_ = 0;
  int64_t lines_ = 0;  // to fetch for each tile of components
};

}  // namespace univfast::UNIVFAST_BACKEND
