// What a pool's items cost, from which benchmarks/simulation.py works out how long more threads would take.
#pragma once

#include <chrono>
#include <utility>
#include <vector>

#include "require.h"

namespace treadle {

// While a thread has a trace, every pool that it calls runs all items on that thread, in order, and times them.
class Trace {
 public:
  static inline thread_local Trace* of_this_thread = nullptr;

  Trace() {
    require(!of_this_thread, "this thread has a trace already");
    of_this_thread = this;
  }
  Trace(const Trace&) = delete;
  ~Trace() { of_this_thread = nullptr; }

  std::vector<int> num_items;         // for each job
  std::vector<float> item_seconds;    // for each item of each job
  std::vector<float> serial_seconds;  // before each job, and after the last

  void add_serial_time() { serial_seconds.push_back(lap()); }
  void add_item() { item_seconds.push_back(lap()); }

 private:
  using Clock = std::chrono::steady_clock;

  float lap() {
    const auto start = std::exchange(lap_start_, Clock::now());
    return std::chrono::duration<float>(lap_start_ - start).count();
  }

  Clock::time_point lap_start_ = Clock::now();
};

}  // namespace treadle
