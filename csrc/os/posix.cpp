// What Linux and macOS share.
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <new>

#include "os.h"

namespace treadle::os {
namespace {

std::atomic<int> forks_so_far{0};
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { ++forks_so_far; });

void* map(void* address, size_t bytes, int flags, int descriptor) {
  void* mapped = mmap(address, bytes, PROT_READ | PROT_WRITE, flags | MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
#ifdef MADV_HUGEPAGE
  if (mapped != MAP_FAILED) madvise(mapped, bytes, MADV_HUGEPAGE);
#endif
  return mapped;
}

}  // namespace

void* allocate_pages(size_t bytes) {
  void* pages = map(nullptr, bytes, MAP_ANONYMOUS, -1);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return pages;
}

void free_pages(void* pages, size_t bytes) { munmap(pages, bytes); }

void clear_pages(void* pages, size_t bytes) {
  if (map(pages, bytes, MAP_FIXED | MAP_ANONYMOUS, -1) == MAP_FAILED) throw std::bad_alloc();
}

// They are shared with other processes until they are written.
bool back_pages_with_file(void* pages, size_t bytes, File file) {
  return map(pages, bytes, MAP_FIXED, file) != MAP_FAILED;
}

int num_forks() { return forks_so_far; }

}  // namespace treadle::os
