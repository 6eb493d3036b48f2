// The limit of the screens' integer products, for the benchmarks to time.
#include "common/integer_gemm.h"
#include "common/threads.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

int64_t integer_peak(Context& context, int64_t rounds) {
  constexpr int kChains = 14;  // enough to hide the instructions' latency
  parallel_for(context.threads, context.threads, [=](int64_t) {
    volatile uint32_t opaque = 1;  // so that the compiler can neither foresee nor drop the sums
    const Words factor = broadcast<uint32_t>(opaque);
    Words sums[kChains];
    unroll<kChains>([&](int i) { sums[i] = broadcast<uint32_t>(opaque); });
    for (int64_t round = 0; round < rounds; ++round) {
      unroll<kChains>([&](int i) {
        sums[i] = kShortSums ? add_short_dots(sums[i], factor, sums[i])
                             : add_dots<kFastestPrecision>(sums[i], factor, sums[i]);
      });
    }
    unroll<kChains>([&](int i) { opaque = sum_of_lanes(sums[i]); });
  });
  return context.threads * rounds * kChains * kPanelRows * kCodesPerWord<kFastestPrecision>;
}

}  // namespace univfast::UNIVFAST_BACKEND
