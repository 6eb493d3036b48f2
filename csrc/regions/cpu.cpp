#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {

int64_t region_pool(Context&, const Array&, const Array&, double, bool, const Array&) {
  throw std::logic_error("not written yet");
}

int64_t background_pool(Context&, const Array&, const Array&, double, bool, const Array&) {
  throw std::logic_error("not written yet");
}

}  // namespace univfast::UNIVFAST_BACKEND
