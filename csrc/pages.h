#pragma once

#include <sys/mman.h>

#include <bit>
#include <cstddef>
#include <memory>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace treadle {

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes) {
    if (bytes == 0) return;
    void* mapped = map(nullptr, bytes + kFenceBytes, MAP_ANONYMOUS, -1);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    set_fence(mapped, bytes, true);
    memory_ = Memory(mapped, Unmap{bytes});
  }

  // Growing drops the contents, and the pages that were touched, so it is done in large strides.
  void reserve(size_t bytes) {
    if (bytes > size()) *this = Pages(kFenceBytes ? bytes : std::bit_ceil(bytes));
  }

  // Puts the start of a file in their place, to be copied on write. If that fails it returns false, and they are zeros.
  bool map_file(int descriptor) {
    if (memory_ && map(data(), size(), MAP_FIXED, descriptor) != MAP_FAILED) return true;
    clear();
    return false;
  }

  void clear() {
    if (memory_ && map(data(), size(), MAP_FIXED | MAP_ANONYMOUS, -1) == MAP_FAILED) throw std::bad_alloc();
  }

  size_t size() const { return memory_ ? memory_.get_deleter().bytes : 0; }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  static void* map(void* address, size_t bytes, int flags, int descriptor) {
    void* mapped = mmap(address, bytes, PROT_READ | PROT_WRITE, flags | MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
#ifdef MADV_HUGEPAGE
    if (mapped != MAP_FAILED) madvise(mapped, bytes, MADV_HUGEPAGE);
#endif
    return mapped;
  }

  // AddressSanitizer does not know where a mapping's use ends, unless it is told.
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kFenceBytes = 1 << 16;
  static void set_fence(void* mapped, size_t bytes, bool closed) {
    (closed ? __asan_poison_memory_region : __asan_unpoison_memory_region)(static_cast<char*>(mapped) + bytes,
                                                                           kFenceBytes);
  }
#else
  static constexpr size_t kFenceBytes = 0;
  static void set_fence(void*, size_t, bool) {}
#endif

  // The deleter of a mapping, which also remembers its size.
  struct Unmap {
    size_t bytes;
    void operator()(void* mapped) const {
      set_fence(mapped, bytes, false);
      munmap(mapped, bytes + kFenceBytes);
    }
  };
  using Memory = std::unique_ptr<void, Unmap>;
  Memory memory_;
};

}  // namespace treadle
