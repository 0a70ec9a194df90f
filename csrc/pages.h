#pragma once

#include <bit>
#include <cstddef>
#include <memory>

#include "os/os.h"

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
    void* mapped = os::allocate_pages(bytes + kFenceBytes);
    set_fence(mapped, bytes, true);
    memory_ = Memory(mapped, Unmap{bytes});
  }

  // Growing drops the contents, and the pages that were touched, so it is done in large strides.
  void reserve(size_t bytes) {
    if (bytes > size()) *this = Pages(kFenceBytes ? bytes : std::bit_ceil(bytes));
  }

  // Puts the start of a file in their place. If that fails it returns false, and they are zeros.
  bool map_file(os::File file) {
    if (memory_ && os::back_pages_with_file(data(), size(), file)) return true;
    clear();
    return false;
  }

  void clear() {
    if (memory_) os::clear_pages(data(), size());
  }

  size_t size() const { return memory_ ? memory_.get_deleter().bytes : 0; }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }

 private:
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
      os::free_pages(mapped, bytes + kFenceBytes);
    }
  };
  using Memory = std::unique_ptr<void, Unmap>;
  Memory memory_;
};

}  // namespace treadle
