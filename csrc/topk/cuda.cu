#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

void topk(Context&, const Array&, const Array&, const Array&) {
  throw std::logic_error("not written yet");
}

void content_sparsity(Context&, const Array&, double, int64_t, int64_t, const Array&, const Array&,
                      const Array&) {
  throw std::logic_error("not written yet");
}

}  // namespace univfast::UNIVFAST_BACKEND
