// What kernels see of a tensor, and of the caller that owns its memory.
#pragma once

#include <stdexcept>
#include <vector>

#include "common/scalars.h"

namespace univfast {

// clang-format off
enum class Dtype {
  float32, float64, float16, bfloat16, int8, int16, int32, int64, uint8, uint16, uint32, uint64
};
// clang-format on

// A view of memory that the caller owns. An optional argument that was left out converts to false.
struct Array {
  void* pointer = nullptr;
  Dtype dtype = Dtype::float32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // in elements
  void* owner = nullptr;

  explicit operator bool() const { return owner != nullptr; }

  template <class T>
  T* data() const {
    return static_cast<T*>(pointer);
  }

  // The array as a matrix: the last axis against all the others.
  int64_t columns() const { return shape.back(); }
  int64_t rows() const {
    int64_t count = 1;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) count *= shape[axis];
    return count;
  }
};

// The caller's side of one call: where to run, and what it does for the kernels.
class Context {
 public:
  int threads = 1;
  int device = -1;
  void* stream = nullptr;

  // An uninitialised matrix on the call's device, which lives until the call returns.
  virtual Array allocate(Dtype dtype, int64_t rows, int64_t columns) = 0;

  // product = left * transpose(right), summed in float32, for matrices that came from allocate().
  virtual void multiply(const Array& left, const Array& right, const Array& product) = 0;

  template <class T>
  T* scratch(int64_t count) {
    return allocate(Dtype::uint8, count, sizeof(T)).data<T>();
  }

 protected:
  ~Context() = default;
};

// Calls `body(data)` on up to `threads` threads, and waits for them. This is GOMP_parallel, which
// the OpenMP runtimes of GNU, LLVM and Intel all export.
using ForkJoin = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Calls `body.operator()<T>()` with the element type that `dtype` names. CUDA kernels leave out
// float64.
template <bool with_float64 = true, class Body>
auto dispatch(Dtype dtype, Body&& body) {
  if (dtype == Dtype::float32) return body.template operator()<float>();
  if (dtype == Dtype::float16) return body.template operator()<Half>();
  if (dtype == Dtype::bfloat16) return body.template operator()<BFloat16>();
  if constexpr (with_float64) {
    if (dtype == Dtype::float64) return body.template operator()<double>();
  }
  throw std::invalid_argument("no kernel for this element type");
}

}  // namespace univfast
