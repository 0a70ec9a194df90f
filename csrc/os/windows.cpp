#include <windows.h>

#include <algorithm>
#include <new>

#include "os.h"

namespace treadle::os {

// They count against the commit limit at once. Large pages would need a privilege, and all their RAM from the start.
void* allocate_pages(size_t bytes) {
  void* pages = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!pages) throw std::bad_alloc();
  return pages;
}

void free_pages(void* pages, size_t) { VirtualFree(pages, 0, MEM_RELEASE); }

void clear_pages(void* pages, size_t bytes) {
  if (!VirtualFree(pages, bytes, MEM_DECOMMIT) || !VirtualAlloc(pages, bytes, MEM_COMMIT, PAGE_READWRITE))
    throw std::bad_alloc();
}

// The file is read, because Windows lets nobody delete or replace one that is mapped.
bool back_pages_with_file(void* pages, size_t bytes, File file) {
  constexpr size_t kBytesAtOnce = 1 << 24;
  for (size_t done = 0; done < bytes;) {
    OVERLAPPED position{};
    position.Offset = DWORD(done);
    position.OffsetHigh = DWORD(done >> 32);
    DWORD count;
    if (!ReadFile(HANDLE(file), static_cast<char*>(pages) + done, std::min(bytes - done, kBytesAtOnce), &count,
                  &position))
      return GetLastError() == ERROR_HANDLE_EOF;
    if (count == 0) break;
    done += count;
  }
  return true;
}

// Otherwise Windows may throttle a program whose window is not in front, such as a server.
void prefer_performance_cores() {
  // THREAD_POWER_THROTTLING_STATE, which older versions of MinGW lack.
  constexpr ULONG kExecutionSpeed = 1;
  struct {
    ULONG version = 1, controlled = kExecutionSpeed, throttled = 0;
  } state;
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &state, sizeof state);
}

int num_forks() { return 0; }

#ifdef __x86_64__
// A system that knows the registers makes room for them at their first use.
bool enable_amx() {
  constexpr DWORD64 kTileConfigurationAndData = 3 << 17;
  return (GetEnabledXStateFeatures() & kTileConfigurationAndData) == kTileConfigurationAndData;
}
#else
#error "On Windows, Treadle runs only on x86-64"
#endif

}  // namespace treadle::os
