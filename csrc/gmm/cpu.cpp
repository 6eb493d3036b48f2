#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

void gmm_statistics(Context&, const Array&, const Array&, const Array&, const Array&, const Array&,
                    const Array&, const Array&, const Array&) {
  throw std::logic_error("not written yet");
}

void gmm_encode(Context&, const Array&, const Array&, const Array&, const Array&, const Array&,
                bool, double, const Array&, const Array&) {
  throw std::logic_error("not written yet");
}

}  // namespace univfast::UNIVFAST_BACKEND
