// Scratch memory for the CPU kernels.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>

#include "common/array.h"

namespace univfast::UNIVFAST_BACKEND {

// Page faults on a fresh, large block can cost more than the kernel that fills it.
inline void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(block);
  const uintptr_t first = round_up(start, kHugePage), last = (start + bytes) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// The elements of an optional output that a kernel is about to fill.
template <class T>
T* prepare_output(const Array& array) {
  if (array) prefer_huge_pages(array.pointer, array.rows() * array.columns() * sizeof(T));
  return array.data<T>();
}

// Starts loading the cache line some bytes past `base`, which need not belong to any array.
UNIVFAST_INLINE void prefetch(const void* base, int64_t bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// Uninitialised elements that start on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : elements_(static_cast<T*>(::operator new(count * sizeof(T), kCacheLine))) {
    prefer_huge_pages(data(), count * sizeof(T));
  }

  T* data() const { return elements_.get(); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  static constexpr std::align_val_t kCacheLine{64};
  struct Free {
    void operator()(T* elements) const { ::operator delete(elements, kCacheLine); }
  };
  std::unique_ptr<T, Free> elements_;
};

}  // namespace univfast::UNIVFAST_BACKEND
