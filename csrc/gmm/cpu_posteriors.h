// The posteriors that matter, for a block of descriptors.
//
// Descriptors lie across the lanes, so the softmax needs no sums within a vector, and the ones that
// a component explains are the bits of one word. Every cost that is used comes from x - mean
// directly, so nothing cancels however far the data lie from the origin.
#pragma once

#include <optional>
#include <span>

#include "gmm/cpu_screen.h"
#include "gmm/encodings.h"

namespace univfast::UNIVFAST_BACKEND {

constexpr int kBlock = 64;  // descriptors

// exp(x) for x between about -80 and 0, and NaN for NaN.
template <class V, class R = Element<V>>
UNIVFAST_INLINE V exponential(V x) {
  using Unsigned = Vector<std::make_unsigned_t<IntegerLike<R>>>;
  constexpr int degree = sizeof(R) == 8 ? 12 : 6;
  const V shifted = x * std::numbers::log2e_v<R> + kRounder<R>;
  const V rest = x - (shifted - kRounder<R>)*std::numbers::ln2_v<R>;
  static constexpr auto kTaylor = [] {
    std::array<R, degree + 1> coefficients{1};
    for (int i = 1; i <= degree; ++i) coefficients[i] = coefficients[i - 1] / i;
    return coefficients;
  }();
  V series = broadcast(kTaylor[degree]);
#pragma GCC unroll 16
  for (int i = degree - 1; i >= 0; --i) series = series * rest + kTaylor[i];
  const Unsigned exponent = Unsigned(shifted) << (std::numeric_limits<R>::digits - 1);
  return series * V(exponent + Unsigned(broadcast<R>(1)));
}

template <class R>
class Posteriors {
 public:
  // A component and its descriptors: bit i stands for descriptor i of the block.
  struct Share {
    int64_t component;
    uint64_t members;
  };

  Posteriors(const Mixture<R>& mixture, const MixtureScreen* screen)
      : mixture_(mixture),
        screen_(screen),
        dim_(mixture.padded_dim),
        rows_(kBlock * dim_),
        columns_(kVectors * dim_),
        table_(mixture.padded_size * kBlock),
        shares_(mixture.size),
        features_(screen ? screen->width : 0) {
    if (screen) codes_.emplace(CodedRows::right, screen->precision, kBlock, screen->width);
  }

  // Takes from 1 to kBlock descriptors.
  template <class T>
  UNIVFAST_HOT void read(const T* descriptors, int count) {
    const int64_t dim = mixture_.dim;
    for (int i = 0; i < count; ++i) {
      for (int64_t d = 0; d < dim; d += kLanes<R>) {
        prefetch(descriptors, ((i + kBlock) * dim + d) * sizeof(T));
        store(&rows_[i * dim_ + d], load_within(descriptors + i * dim, d, dim));
      }
    }
    count_ = count;
    vectors_ = ceil_div(count, kLanes<R>);
  }

  // Finds the posteriors of the descriptors last read.
  void compute() {
    transpose_descriptors();
    if (!compute_likely_costs()) compute_all_costs();
    apply_softmax();
  }

  std::span<const Share> shares() const { return {shares_.data(), share_count_}; }
  const R* descriptor(int i) const { return &rows_[i * dim_]; }  // padded like the means

  // Valid for the members of k's share.
  R posterior(int64_t k, int i) const { return table_[k * kBlock + i] * inverse_totals_[i]; }

 private:
  using V = Vector<R>;
  static constexpr int kVectors = kBlock / kLanes<R>;
  static constexpr int kBlocksBetweenTrials = 32;

  // A cost this far above the least has a posterior under kMinPosterior.
  static R reach() { return -2 * std::log(kMinPosterior); }

  UNIVFAST_HOT void transpose_descriptors() {
    for (int v = 0; v < vectors_; ++v) {
      const R* rows[kLanes<R>];
      for (int i = 0; i < kLanes<R>; ++i) {
        rows[i] = descriptor(std::min(v * kLanes<R> + i, count_ - 1));
      }
      transpose_rows(dim_, &columns_[v * dim_],
                     [&](int i, int64_t d) { return load(rows[i] + d); });
    }
  }

  // Screens the pairs and computes those that remain, unless computing all would be quicker.
  bool compute_likely_costs() {
    if constexpr (std::is_same_v<R, float>) {
      if (!screen_ || blocks_until_screening_-- > 0) return false;
      for (int v = 0; v < round_up(vectors_, kTilePanels); ++v) {
        const V* columns = &columns_[std::min(v, vectors_ - 1) * dim_];
        screen_->set_descriptors(*codes_, v, columns, features_.data());
      }
      const CodedRows& components = screen_->components();
      V limits[kVectors];
      std::fill_n(limits, kVectors, broadcast(kInfinity<R>));
      for (int64_t k = 0; k < mixture_.size; k += kTileRows) {
        components.bound(k, *codes_, count_,
                         [&, table = cell(k, 0)](int i, int64_t v, V lower, V width) {
                           store(table + i * kBlock + v * kLanes<R>, lower);
                           limits[v] = smaller(lower + width, limits[v]);
                         });
      }
      for (V& limit : limits) limit += reach();
      list_all_components();
      if (keep_costs_within(limits) < count_ * screen_->affordable_pairs) {
        compute_listed_costs();
        return true;
      }
      blocks_until_screening_ = kBlocksBetweenTrials;
    }
    return false;
  }

  UNIVFAST_HOT void compute_listed_costs() {
    for (const Share& share : shares()) compute_costs(share);
  }

  void compute_costs(const Share share) {
    constexpr int batch = kSumsAtOnce<R>;
    const R *mean = mixture_.mean(share.component), *sharpness = mean + dim_;
    const R base = mixture_.bases()[share.component];
    R* const costs = cell(share.component, 0);
    const int first = std::countr_zero(share.members);
    for (uint64_t rest = share.members; rest;) {
      int members[batch];
#pragma GCC unroll 16
      for (int i = 0; i < batch; ++i) {
        members[i] = rest ? std::countr_zero(rest) : first;
        rest &= rest - 1;
      }
      V sums[batch] = {};
      for (int64_t d = 0; d < dim_; d += kLanes<R>) {
#pragma GCC unroll 16
        for (int i = 0; i < batch; ++i) {
          const V z = (load(descriptor(members[i]) + d) - load(mean + d)) * load(sharpness + d);
          sums[i] += z * z;
        }
      }
      const V totals = add_up_each(sums) + base;
#pragma GCC unroll 16
      for (int i = 0; i < batch; ++i) costs[members[i]] = totals[i];
    }
  }

  UNIVFAST_HOT void compute_all_costs() {
    constexpr int64_t kRun = 128;  // dimensions: keeps columns in the cache, and sums short
    for (int64_t first = 0; first < mixture_.dim; first += kRun) {
      for (int64_t k = 0; k < mixture_.size; k += kTileRows) {
        const int64_t end = std::min(mixture_.dim, first + kRun);
        for (int v = 0; v + 1 < vectors_; v += 2) add_tile<2>(k, v, first, end);
        if (vectors_ % 2) add_tile<1>(k, vectors_ - 1, first, end);
      }
    }
    list_all_components();
  }

  template <int vectors>
  void add_tile(int64_t k, int v, int64_t first, int64_t end) {
    V sums[kTileRows][vectors] = {};
    for (int64_t d = first; d < end; ++d) {
#pragma GCC unroll 16
      for (int i = 0; i < kTileRows; ++i) {
        const R mean = mixture_.mean(k + i)[d], sharpness = mixture_.sharpness(k + i)[d];
#pragma GCC unroll 16
        for (int j = 0; j < vectors; ++j) {
          const V z = (columns_[(v + j) * dim_ + d] - mean) * sharpness;
          sums[i][j] += z * z;
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 16
      for (int j = 0; j < vectors; ++j) {
        const V before = first ? load(cell(k + i, v + j)) : broadcast(mixture_.bases()[k + i]);
        store(cell(k + i, v + j), before + sums[i][j]);
      }
    }
  }

  // A bound that the screen left in the table is out of reach, and so counts for nothing here.
  UNIVFAST_HOT void apply_softmax() {
    const std::span<const Share> candidates = shares();
    V limits[kVectors] = {}, least[kVectors];
    for (int v = 0; v < vectors_; ++v) {
      V cheapest = broadcast(kInfinity<R>);
      for (const Share& share : candidates) {
        cheapest = smaller(load(cell(share.component, v)), cheapest);
      }
      least[v] = cheapest;
      limits[v] = cheapest + reach();
    }
    keep_costs_within(limits);
    const std::span<const Share> kept = shares();
    for (int v = 0; v < vectors_; ++v) {
      R* const column = cell(0, v);
      V total{};
      for (const Share& share : kept) {
        const V cost = load(column + share.component * kBlock);
        const V term = exponential(R(-0.5) * smaller(broadcast(2 * reach()), cost - least[v]));
        total += cost > limits[v] ? 0 : term;
        store(column + share.component * kBlock, term);
      }
      store(inverse_totals_ + v * kLanes<R>, 1 / total);
    }
  }

  void list_all_components() {
    share_count_ = mixture_.size;
    for (int64_t k = 0; k < mixture_.size; ++k) shares_[k] = {k, ~uint64_t{0} >> (kBlock - count_)};
  }

  // Drops the pairs that cost more than their descriptor's limit, and counts the rest.
  UNIVFAST_HOT int64_t keep_costs_within(const V* limits) {
    const std::span<Share> all(shares_.data(), share_count_);
    for (Share& share : all) {
      uint64_t within = 0;
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const uint64_t lanes = lanes_not_below(limits[v], load(cell(share.component, v)));
        within |= lanes << v * kLanes<R>;
      }
      share.members &= within;
    }
    int64_t pairs = 0;
    size_t kept = 0;
    for (const Share share : all) {
      all[kept] = share;
      kept += share.members != 0;
      pairs += std::popcount(share.members);
    }
    share_count_ = kept;
    return pairs;
  }

  R* cell(int64_t k, int v) const { return &table_[k * kBlock + v * kLanes<R>]; }

  const Mixture<R>& mixture_;
  const MixtureScreen* const screen_;
  const int64_t dim_;
  Buffer<R> rows_;
  Buffer<V> columns_;  // [vector of descriptors][dimension]
  Buffer<R> table_;    // [component][descriptor]: bounds, then costs, then the softmax's terms
  Buffer<Share> shares_;
  Buffer<Floats> features_;
  std::optional<CodedRows> codes_;
  R inverse_totals_[kBlock];
  size_t share_count_ = 0;
  int count_ = 0, vectors_ = 0, blocks_until_screening_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
