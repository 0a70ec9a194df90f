#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace treadle {

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Waits by spinning and then by sleeping. Signalling is free while nobody sleeps.
class Signal {
 public:
  template <class Ready>
  void wait(std::chrono::microseconds spin, Ready ready) {
    using Clock = std::chrono::steady_clock;
    for (const auto deadline = Clock::now() + spin; Clock::now() < deadline; std::this_thread::yield()) {
      for (int tries = 0; tries < 256; ++tries, relax())
        if (ready()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// A short piece of work that several threads need. Unlike with std::call_once, those that wait for it spin first.
class alignas(128) Once {
 public:
  // Returns when the work is done. A thread that finds another at it calls `meanwhile` before it waits.
  template <class Work, class Meanwhile>
  void run_or_wait(const Work& work, const Meanwhile& meanwhile) {
    if (is_done_) return;
    if (is_begun_.exchange(true)) {
      meanwhile();
      return done_.wait(kSpin, [&] { return is_done_.load(); });
    }
    work();
    is_done_ = true;
    done_.notify();
  }

 private:
  static constexpr std::chrono::microseconds kSpin{200};

  std::atomic<bool> is_begun_{false}, is_done_{false};
  Signal done_;
};

}  // namespace treadle
