#pragma once

#include <sys/mman.h>

#include <bit>
#include <cstddef>
#include <memory>
#include <new>

namespace treadle {

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes) {
    if (bytes == 0) return;
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(mapped, bytes, MADV_HUGEPAGE);
#endif
    memory_ = Memory(mapped, Unmap{bytes});
  }

  // Growing drops the contents, and the pages that were touched, so it is done in large strides.
  void reserve(size_t bytes) {
    if (bytes > size()) *this = Pages(std::bit_ceil(bytes));
  }

  size_t size() const { return memory_ ? memory_.get_deleter().bytes : 0; }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* mapped) const { munmap(mapped, bytes); }
  };
  using Memory = std::unique_ptr<void, Unmap>;
  Memory memory_;
};

}  // namespace treadle
