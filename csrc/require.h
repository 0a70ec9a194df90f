#pragma once

#include <atomic>
#include <stdexcept>

namespace treadle {

// Guards the boundary with Python, where it surfaces as ValueError. Kernels trust their arguments.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Refuses a second user of an object. A mutex could deadlock against the GIL or a signal handler.
class ExclusiveUse {
 public:
  explicit ExclusiveUse(std::atomic<bool>& in_use) : in_use_(in_use) {
    if (in_use_.exchange(true)) throw std::runtime_error("another call is using this object");
  }
  ExclusiveUse(const ExclusiveUse&) = delete;
  ~ExclusiveUse() { in_use_ = false; }

 private:
  std::atomic<bool>& in_use_;
};

}  // namespace treadle
