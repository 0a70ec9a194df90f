// All that the core asks of the operating system. windows.cpp answers it, or posix.cpp with linux.cpp or macos.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle::os {

// An open file: a descriptor, or on Windows a handle.
using File = intptr_t;

// Zeroed memory that takes no RAM until it is touched. This and clear_pages throw std::bad_alloc.
void* allocate_pages(size_t bytes);
void free_pages(void* pages, size_t bytes);
// Makes them as they were at first, in the same place.
void clear_pages(void* pages, size_t bytes);
// Gives them the start of a file, which may end before they do. Writing to them never changes the file, and deleting
// the file never changes them. If it returns false, they have to be cleared.
bool back_pages_with_file(void* pages, size_t bytes, File file);

// Tells the system that somebody waits for the calling thread, so that it is not kept to the efficiency cores.
void prefer_performance_cores();
// Changes in the child of every fork.
int num_forks();

#if defined(__x86_64__)
// Whether the system keeps AMX's registers for this process. Only for a CPU that has them.
bool enable_amx();
#elif defined(__aarch64__)
// On Arm, only the system knows what the CPU has.
struct ArmFeatures {
  bool dotprod, i8mm;
};
ArmFeatures arm_features();
#endif

}  // namespace treadle::os
