// content_sparsity: each thread takes whole rows.
#include <numbers>

#include "kernels.h"
#include "topk/cpu_rows.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

// log2 of positive normal numbers, and something finite for smaller ones. With x = m 2^e and m
// within a factor sqrt(2) of 1, the series of ln m = 2 atanh((m - 1) / (m + 1)) converges fast.
template <class R>
UNIVFAST_INLINE Vector<R> log2_of(Vector<R> x) {
  using Signed = IntegerLike<R>;
  using Bits = std::make_unsigned_t<Signed>;  // may wrap around
  constexpr int kFractionBits = std::numeric_limits<R>::digits - 1;
  constexpr int kTerms = sizeof(R) == 4 ? 4 : 10;
  const auto bits = bit_cast<Vector<Bits>>(x);
  const auto lowered = bits - bit_cast<Bits>(std::numbers::sqrt2_v<R> / 2);
  const auto exponent = bit_cast<Vector<Signed>>(lowered) >> kFractionBits;
  const auto mantissa = bit_cast<Vector<R>>(bits - (lowered >> kFractionBits << kFractionBits));
  const Vector<R> z = (mantissa - 1) / (mantissa + 1);
  const auto coefficient = [](int term) { return 2 * std::numbers::log2e_v<R> / (2 * term + 1); };
  Vector<R> series = broadcast(coefficient(kTerms - 1));
#pragma GCC unroll 16
  for (int term = kTerms - 2; term >= 0; --term) series = series * (z * z) + coefficient(term);
  return z * series + __builtin_convertvector(exponent, Vector<R>);
}

// The row's K, or -1 if it holds NaN or +inf.
template <class T>
int64_t count_to_keep(const T* row, int64_t width, const SparsityRule& rule) {
  using R = Real<T>;
  constexpr int64_t kRun = 64 * kLanes<R>;  // longer sums go on in float64
  Vector<R> maxima{};
  double sum = 0, sum_s_log2_s = 0;
  for (int64_t column = 0; column < width;) {
    Vector<R> sums{}, sums_s_log2_s{};
    const auto add = [&](Vector<R> scores) {
      const Vector<R> s = maximum(Vector<R>{}, scores);  // keeps NaN
      maxima = maximum(s, maxima);
      sums += s;
      sums_s_log2_s += s * log2_of<R>(s);
    };
    const int64_t end = std::min(width, column + kRun);
    for (; column + kLanes<R> <= end; column += kLanes<R>) add(load(row + column));
    if (column < end) add(load_first(row + column, end - column));
    column = end;
    sum += sum_of_lanes(sums);
    sum_s_log2_s += sum_of_lanes(sums_s_log2_s);
  }
  const double largest = max_of_lanes(maxima);
  return std::isnan(sum) || std::isinf(largest) ? -1 : rule.count(largest, sum, sum_s_log2_s);
}

}  // namespace

void content_sparsity(Context& context, const Array& scores, double alpha, int64_t k_min,
                      int64_t k_max, const Array& dense, const Array& counts,
                      const Array& indices) {
  dispatch(scores.dtype, [&]<class T>() {
    const int64_t width = scores.columns();
    prepare_output<T>(dense);
    using Key = IntegerLike<Real<T>>;
    for_each_row<Key>(
        context.threads, scores.rows(), width, k_max, [&](auto& selector, int64_t row) {
          const T* own = scores.data<T>() + row * width;
          // A fixed K needs no entropy, and any NaN or +inf then shows among the best.
          int64_t count = k_min == k_max ? k_max : count_to_keep(own, width, {alpha, k_min, k_max});
          if (count > 0) selector.start(FloatOrder<T, true>(), own, width, count);
          const int64_t* best = count > 0 ? selector.unsorted() : nullptr;
          for (int64_t i = 0; k_min == k_max && i < count; ++i) {
            if (!(widen(own[best[i]]) < INFINITY)) count = -1;
          }
          if (dense) {
            T* kept = dense.data<T>() + row * width;
            std::fill_n(kept, width, narrow<T>(count < 0 ? NAN : 0));
            for (int64_t i = 0; i < count; ++i) kept[best[i]] = own[best[i]];
          }
          if (counts) {
            counts.data<int64_t>()[row] = count;
            int64_t* columns = indices.data<int64_t>() + row * k_max;
            std::fill(std::copy_n(best, count, columns), columns + k_max, 0);
          }
        });
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
