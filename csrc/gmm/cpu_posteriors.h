// The posteriors that matter, for a block of descriptors.
//
// Descriptors lie across the lanes, so the softmax needs no sums within a vector, and the ones that
// a component explains are the bits of one word. Every cost that is used comes from x - mean
// directly, so nothing cancels however far the data lie from the origin.
#pragma once

#include <span>

#include "gmm/cpu_mixture.h"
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
  V series{};
  unroll<degree + 1>([&](auto i) {
    R factorial = 1;
    for (int factor = 2; factor <= degree - i; ++factor) factorial *= factor;
    series = i == 0 ? broadcast(1 / factorial) : series * rest + 1 / factorial;
  });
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

  // Forgets how well screening has worked, so that results do not depend on earlier work.
  void restart() { blocks_until_screening_ = 0; }

  // Takes from 1 to kBlock descriptors.
  template <class T>
  void compute(const T* descriptors, int count) {
    const int64_t dim = mixture_.dim;
    for (int i = 0; i < count; ++i) {
      for (int64_t d = 0; d < dim; d += kLanes<R>) {
        prefetch(descriptors, ((i + kBlock) * dim + d) * sizeof(T));
        store(&rows_[i * dim_ + d], load_within(descriptors + i * dim, d, dim));
      }
    }
    compute_from_rows(count);
  }

  std::span<const Share> shares() const { return {shares_.data(), share_count_}; }
  const R* descriptor(int i) const { return &rows_[i * dim_]; }           // padded like the means
  const R* of_component(int64_t k) const { return &table_[k * kBlock]; }  // valid for its members

 private:
  using V = Vector<R>;
  static constexpr int kVectors = kBlock / kLanes<R>;
  static constexpr int kTileColumns = kTilePanels * kLanes<R>;
  static constexpr int kBlocksBetweenTrials = 32;

  // A cost this far above the least has a posterior under kMinPosterior.
  static R reach() { return -2 * std::log(kMinPosterior); }

  void compute_from_rows(int count) {
    count_ = count;
    vectors_ = round_up(count, kTileColumns) / kLanes<R>;
    for (int v = 0; v < vectors_; ++v) {
      transpose_rows(dim_, &columns_[v * dim_], [&](int i, int64_t d) {
        return load(descriptor(std::min(v * kLanes<R> + i, count - 1)) + d);
      });
    }
    if (!compute_likely_costs()) compute_all_costs();
    apply_softmax();
  }

  // Screens the pairs and computes those that remain, unless computing all would be quicker.
  bool compute_likely_costs() {
    if constexpr (std::is_same_v<R, float>) {
      if (!screen_ || blocks_until_screening_-- > 0) return false;
      for (int v = 0; v < vectors_; ++v) {
        screen_->set_descriptors(*codes_, v, &columns_[v * dim_], features_.data());
      }
      const CodedRows& components = screen_->components();
      for (int64_t k = 0; k < mixture_.size; k += kTileRows) {
        components.lower_bounds(k, *codes_, count_, &table_[k * kBlock], kBlock);
      }
      V limits[kVectors] = {};
      for (int v = 0; v < vectors_; ++v) {
        const RowTerms<V> terms = codes_->panel_terms(v);
        V least = broadcast(kInfinity<R>);
        for (int64_t k = 0; k < mixture_.size; ++k) {
          least = smaller(load(cell(k, v)) + uncertainty(components.row_terms(k), terms), least);
        }
        limits[v] = least + reach();
      }
      list_all_components();
      const int64_t pairs = keep_costs_within(limits);
      if (pairs * (dim_ + 128) * 3 < count_ * mixture_.size * dim_) {
        for (const Share& share : shares()) compute_costs(share);
        return true;
      }
      blocks_until_screening_ = kBlocksBetweenTrials;
    }
    return false;
  }

  void compute_costs(const Share& share) {
    constexpr int batch = kSumsAtOnce<R>;
    const R *mean = mixture_.mean(share.component), *sharpness = mean + dim_;
    const R base = mixture_.bases()[share.component];
    R* const costs = cell(share.component, 0);
    const int first = std::countr_zero(share.members);
    for (uint64_t rest = share.members; rest;) {
      int members[batch];
      unroll<batch>([&](int i) {
        members[i] = rest ? std::countr_zero(rest) : first;
        rest &= rest - 1;
      });
      V sums[batch] = {};
      for (int64_t d = 0; d < dim_; d += kLanes<R>) {
        unroll<batch>([&](int i) {
          const V z = (load(descriptor(members[i]) + d) - load(mean + d)) * load(sharpness + d);
          sums[i] += z * z;
        });
      }
      const V totals = add_up_each(sums) + base;
      unroll<batch>([&](int i) { costs[members[i]] = totals[i]; });
    }
  }

  void compute_all_costs() {
    constexpr int64_t kRun = 128;  // dimensions: keeps columns in the cache, and sums short
    for (int64_t first = 0; first < mixture_.dim; first += kRun) {
      for (int64_t k = 0; k < mixture_.size; k += kTileRows) {
        for (int v = 0; v < vectors_; v += kTilePanels) {
          add_tile(k, v, first, std::min(mixture_.dim, first + kRun));
        }
      }
    }
    list_all_components();
  }

  void add_tile(int64_t k, int v, int64_t first, int64_t end) {
    V sums[kTileRows][kTilePanels] = {};
    for (int64_t d = first; d < end; ++d) {
      unroll<kTileRows>([&](int i) __attribute__((always_inline)) {
        const R mean = mixture_.mean(k + i)[d], sharpness = mixture_.sharpness(k + i)[d];
        unroll<kTilePanels>([&](int j) {
          const V z = (columns_[(v + j) * dim_ + d] - mean) * sharpness;
          sums[i][j] += z * z;
        });
      });
    }
    unroll<kTileRows>([&](int i) __attribute__((always_inline)) {
      unroll<kTilePanels>([&](int j) __attribute__((always_inline)) {
        const V before = first ? load(cell(k + i, v + j)) : broadcast(mixture_.bases()[k + i]);
        store(cell(k + i, v + j), before + sums[i][j]);
      });
    });
  }

  // A bound that the screen left in the table is out of reach, and so counts for nothing here.
  void apply_softmax() {
    V least[kVectors], limits[kVectors], totals[kVectors] = {};
    std::fill_n(least, kVectors, broadcast(kInfinity<R>));
    for (const Share& share : shares()) {
      for (int v = 0; v < vectors_; ++v)
        least[v] = smaller(load(cell(share.component, v)), least[v]);
    }
    for (int v = 0; v < kVectors; ++v) limits[v] = least[v] + reach();
    keep_costs_within(limits);
    for (const Share& share : shares()) {
      for (int v = 0; v < vectors_; ++v) {
        const V cost = load(cell(share.component, v));
        const V term = exponential(R(-0.5) * smaller(broadcast(2 * reach()), cost - least[v]));
        totals[v] += cost > limits[v] ? 0 : term;
        store(cell(share.component, v), term);
      }
    }
    for (int v = 0; v < vectors_; ++v) {
      const V inverse = 1 / totals[v];
      for (const Share& share : shares()) {
        store(cell(share.component, v), load(cell(share.component, v)) * inverse);
      }
    }
  }

  void list_all_components() {
    share_count_ = mixture_.size;
    for (int64_t k = 0; k < mixture_.size; ++k) shares_[k] = {k, ~uint64_t{0} >> (kBlock - count_)};
  }

  // Drops the pairs that cost more than their descriptor's limit, and counts the rest.
  int64_t keep_costs_within(const V* limits) {
    int64_t pairs = 0;
    size_t kept = 0;
    for (Share share : shares()) {
      uint64_t within = 0;
      unroll<kVectors>([&](int v) {
        const uint64_t lanes = lanes_not_below(limits[v], load(cell(share.component, v)));
        within |= lanes << v * kLanes<R>;
      });
      share.members &= within;
      shares_[kept] = share;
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
  Buffer<R> table_;    // [component][descriptor]: bounds, then costs, then posteriors
  Buffer<Share> shares_;
  Buffer<Floats> features_;
  std::optional<CodedRows> codes_;
  size_t share_count_ = 0;
  int count_ = 0, vectors_ = 0, blocks_until_screening_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
