// The posteriors that matter, for a block of descriptors.
//
// They end up in one list, sorted by component. It comes either from a screen, whose survivors are
// computed pair by pair, or from a table of all costs. Both keep the same pairs.
#pragma once

#include <optional>
#include <vector>

#include "gmm/cpu_bounds.h"
#include "gmm/cpu_log_likelihoods.h"
#include "gmm/encodings.h"

namespace univfast::UNIVFAST_BACKEND {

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
  DescriptorBlock<R> block;

  Posteriors(const Mixture<R>& mixture, const MixtureScreen* screen, int capacity)
      : block(mixture, capacity),
        mixture_(mixture),
        screen_(screen),
        far_(mixture.dim),
        most_pairs_(mixture.padded_size * stride_for(std::max(capacity, 2 * kPanelRows))),
        table_(most_pairs_ / kLanes<R>),
        masks_(most_pairs_ / kLanes<R> + kPanelRows),
        marked_(most_pairs_ / kLanes<R> + kPanelRows),
        pairs_(most_pairs_ + 2 * kPanelRows),
        values_(most_pairs_ + kPanelRows),
        starts_(mixture.size + 2 * kPanelRows),
        codes_(screen ? kTilePanels * screen->depth : 0) {}

  // Forgets how earlier blocks fared, so that rounding does not depend on which a thread has seen.
  void restart() { blocks_until_screening_ = 0; }

  // Without the screen, every component reads many of the rows, so they should fit the first cache.
  int preferred_count() const {
    if (screen_ && blocks_until_screening_ <= 0) return kMaxBlock;
    return std::clamp<int64_t>((32 << 10) / sizeof(R) / mixture_.padded_dim / 32 * 32, 32,
                               kMaxBlock);
  }

  // Finds the posteriors of the descriptors in the block.
  void compute() {
    pairing_.shift = std::countr_zero(stride_for(block.count()));
    std::fill_n(masks_.data(), mask_count(), 0);
    if (!list_through_screen()) list_from_all_costs();
    find_shares();
  }

  Pairs pairs() const { return {pairing_, pairs_.data(), starts_.data(), share_count_}; }
  const R* values() const { return values_.data(); }  // for each of the pairs

 private:
  using V = Vector<R>;
  static constexpr int kBlocksBetweenTrials = 32;

  // A cost this far above the least has a posterior under kMinPosterior.
  static R reach() { return -2 * std::log(kMinPosterior); }

  static unsigned stride_for(unsigned count) {
    return std::bit_ceil(std::max<unsigned>(count, kLanes<R>));
  }

  // The mask of a component and a vector of descriptors has a bit for each pair that is wanted.
  int64_t mask_count() const { return (mixture_.size << pairing_.shift) / kLanes<R>; }

  // Sets the masks of vector v, from a value for each component.
  UNIVFAST_HOT void mark_within(int v, const V* values, V limit) {
    const int64_t stride = (1 << pairing_.shift) / kLanes<R>, size = mixture_.size;
    const uint32_t present = first_lanes<R>(block.count() - v * kLanes<R>);
    int32_t* const masks = &masks_[v];
#pragma GCC unroll 4
    for (int64_t k = 0; k < size; ++k)
      masks[k * stride] = lanes_not_below(limit, values[k]) & present;
  }

  // Lists the pairs in the masks, and calls `visit(first pair, mask, place)` for each that has any.
  template <class Visit>
  UNIVFAST_HOT void list_pairs(Visit visit) {
    int32_t *const masks = masks_.data(), *const marked = marked_.data();
    int32_t* const pairs = pairs_.data();
    const int32_t marked_count = list_marked(marked, masks, mask_count());
    int32_t count = 0;
    for (int32_t i = 0; i < marked_count; ++i) {
      const int32_t first = marked[i] * kLanes<R>, mask = masks[marked[i]];
      visit(first, mask, count);
      count += list_lanes(pairs + count, mask, first);
    }
    pair_count_ = count;
  }

  // Returns false where computing all costs is quicker, or the screen's guess was wrong.
  bool list_through_screen() {
    if constexpr (std::is_same_v<R, float>) {
      if (!screen_ || blocks_until_screening_-- > 0) return false;
      float covered[kMaxBlock];
      for (int v = 0; v < block.vectors(); v += kTilePanels) screen_tile(v, covered);
      list_pairs([](int32_t, uint32_t, int32_t) {});
      const MixtureScreen::Effort effort(mixture_);
      const double remaining = effort.pair * pair_count_ / block.count();
      if (effort.screening + remaining > effort.all) blocks_until_screening_ = kBlocksBetweenTrials;
      if (remaining > effort.all) return false;
      find_shares();
      block.compute_costs(pairs(), values_.data());
      return apply_softmax_to_list(covered);
    }
    return false;
  }

  // Marks all pairs within reach of a descriptor whose least cost is at most `covered`.
  void screen_tile(int first, float* covered) {
    MixtureScreen::Panel panels[kTilePanels];
    const auto standardise = [this](V x, int64_t d) { return screen_->standardise(x, d); };
    for (int j = 0; j < kTilePanels; ++j) {
      panels[j] =
          screen_->encode(block.columns(first + j, standardise), &codes_[j * screen_->depth]);
    }
    V least[kTilePanels];
    screen_->bound(block, codes_.data(), panels, table_.data(), mixture_.padded_size, least);
    for (int j = 0, v = first; j < kTilePanels && v < block.vectors(); ++j, ++v) {
      const V slack = screen_->rounding() * (panels[j].squares + absolute(least[j]));
      store(covered + v * kLanes<R>, least[j] + slack + panels[j].squares);
      mark_within(v, &table_[j * mixture_.padded_size], least[j] + 2 * slack + reach());
    }
  }

  // Turns the list's costs into posteriors, unless some descriptor's least cost was not covered.
  UNIVFAST_HOT bool apply_softmax_to_list(const float* covered) {
    const PairIndex pairing = pairing_;
    int32_t* const pairs = pairs_.data();
    R* const values = values_.data();
    const int32_t count = pair_count_, descriptors = block.count();
    R least[kMaxBlock], totals[kMaxBlock] = {};
    std::ranges::fill(least, kInfinity<R>);
    for (int32_t p = 0; p < count; ++p) {
      // Costs are not negative, so their bits are in order too, and integers have less latency.
      R& own = least[pairing.descriptor(pairs[p])];
      own = bit_cast<R>(std::min(bit_cast<int32_t>(values[p]), bit_cast<int32_t>(own)));
    }
    int misses = 0, far = 0;
    for (int i = 0; i < descriptors; ++i) {
      misses += !(least[i] - covered[i] <= 0);
      far += least[i] > far_.start;
    }
    if (misses) return false;
    if (far && count > descriptors) settle_far_in_list(least);

    const auto of_members = [&](const R* table, int32_t p) {
      return look_up<kMaxBlock>(table, load(pairs + p) & ((1 << pairing.shift) - 1));
    };
    int32_t kept = 0;
    for (int32_t p = 0; p < count; p += kLanes<R>) {
      const V excess = load(values + p) - of_members(least, p);
      const uint32_t mask = lanes_not_below(broadcast(reach()), excess) & first_lanes<R>(count - p);
      store_picked(pairs + kept, load(pairs + p), mask);
      store_picked(values + kept, term_of(excess), mask);
      kept += std::popcount(mask);
    }
    for (int32_t p = 0; p < kept; ++p) totals[pairing.descriptor(pairs[p])] += values[p];
    for (int i = 0; i < descriptors; ++i) totals[i] = 1 / totals[i];
    for (int32_t p = 0; p < kept; p += kLanes<R>) {
      store(values + p, load(values + p) * of_members(totals, p));
    }
    pair_count_ = kept;
    return true;
  }

  // Gives each far descriptor that has rivals exact costs, of which the least is 0.
  void settle_far_in_list(R* least) {
    const auto member = [&](int32_t p) { return pairing_.descriptor(pairs_[p]); };
    const auto contends = [&](int32_t p) {
      const R own = least[member(p)];
      return own > far_.start && values_[p] - own <= far_.margin(own);
    };
    int rivals[kMaxBlock] = {};
    for (int32_t p = 0; p < pair_count_; ++p) rivals[member(p)] += contends(p);
    if (std::ranges::max(rivals) < 2) return;

    double best[kMaxBlock];
    std::ranges::fill(best, kInfinity<double>);
    exact_.assign(pair_count_, kInfinity<double>);
    for (int32_t p = 0; p < pair_count_; ++p) {
      if (const int i = member(p); rivals[i] > 1 && contends(p)) {
        exact_[p] = mixture_.exact_cost(block.descriptor(i), pairing_.component(pairs_[p]));
        best[i] = std::min(best[i], exact_[p]);
      }
    }
    for (int32_t p = 0; p < pair_count_; ++p) {
      if (const int i = member(p); rivals[i] > 1) values_[p] = exact_[p] - best[i], least[i] = 0;
    }
  }

  // The same for vector v of the table. Returns the new least costs.
  V settle_far_in_table(int v, std::span<V> costs, V least) {
    const V margin = far_.margin(least);
    V rivals{};
    for (const V cost : costs) rivals += cost - least <= margin ? broadcast<R>(1) : 0;
    for (int i = 0; i < std::min<int>(kLanes<R>, block.count() - v * kLanes<R>); ++i) {
      if (rivals[i] < 2 || least[i] <= far_.start) continue;
      const R* const x = block.descriptor(v * kLanes<R> + i);
      exact_.assign(mixture_.size, kInfinity<double>);
      for (int64_t k = 0; k < mixture_.size; ++k) {
        if (costs[k][i] - least[i] <= margin[i]) exact_[k] = mixture_.exact_cost(x, k);
      }
      const double best = std::ranges::min(exact_);
      for (int64_t k = 0; k < mixture_.size; ++k) costs[k][i] = exact_[k] - best;
      least[i] = 0;
    }
    return least;
  }

  void list_from_all_costs() {
    const int64_t stride = mixture_.padded_size;
    V scales[kMaxBlock / kLanes<R>];
    for (int v = 0; v < block.vectors(); ++v) {
      if (v % kTilePanels == 0) block.compute_all_costs(v, &table_[v * stride]);
      scales[v] = apply_softmax_to_table(v);
    }
    list_pairs([&, table = table_.data(), values = values_.data(), pairing = pairing_](
                   int32_t first, uint32_t mask, int32_t place) {
      const int v = unsigned(pairing.descriptor(first)) / kLanes<R>;
      store_picked(values + place, table[v * stride + pairing.component(first)] * scales[v], mask);
    });
  }

  // Marks the pairs within reach, and turns costs into terms. Returns the inverse of their sums.
  UNIVFAST_HOT V apply_softmax_to_table(int v) {
    const std::span<V> costs(&table_[v * mixture_.padded_size], mixture_.size);
    V least = broadcast(kInfinity<R>), total{};
    for (const V cost : costs) least = smaller(cost, least);
    if constexpr (std::is_same_v<R, float>) {
      if (lanes_not_below(least, broadcast(far_.start)))
        least = settle_far_in_table(v, costs, least);
    }
    const V limit = least + reach();
    mark_within(v, costs.data(), limit);
    for (V& cost : costs) {
      const V term = term_of(cost - least);
      total += cost > limit ? 0 : term;
      cost = term;
    }
    return 1 / total;
  }

  static V term_of(V excess) {
    return exponential(R(-0.5) * smaller(broadcast(2 * reach()), excess));
  }

  UNIVFAST_HOT void find_shares() {
    int32_t *const pairs = pairs_.data(), *const starts = starts_.data();
    const int32_t end = pair_count_, shift = pairing_.shift;
    int64_t count = end > 0;
    starts[0] = 0;
    for (int32_t p = 1; p < end; p += kPanelRows) {
      const uint32_t changes = lanes_above(load(pairs + p) >> shift, load(pairs + p - 1) >> shift);
      count += list_lanes(starts + count, changes & first_lanes<float>(end - p), p);
    }
    starts[share_count_ = count] = end;
  }

  const Mixture<R>& mixture_;
  const MixtureScreen* const screen_;
  const FarCosts far_;
  const int64_t most_pairs_;
  Buffer<V> table_;  // [vector of descriptors][component]: bounds, or costs and then terms
  Buffer<int32_t> masks_, marked_;  // [component][vector of descriptors], and those that are not 0
  Buffer<int32_t> pairs_;
  Buffer<R> values_;        // for each pair: its cost, and then its posterior
  Buffer<int32_t> starts_;  // of the shares
  Buffer<Words> codes_;
  std::vector<double> exact_;  // the costs of far descriptors
  PairIndex pairing_{};
  int32_t pair_count_ = 0, share_count_ = 0, blocks_until_screening_ = 0;
};

}  // namespace univfast::UNIVFAST_BACKEND
