#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

void knn(Context&, const Array&, const Array&, const Array&, const Array&) {
  throw std::logic_error("not written yet");
}

void rectify(Context&, const Array&, const Array&, const Array&, const Array&, int64_t, double,
             double, const Array&, const Array&) {
  throw std::logic_error("not written yet");
}

}  // namespace univfast::UNIVFAST_BACKEND
