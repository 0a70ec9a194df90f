#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace treadle {

// With fewer work items, threads are often left waiting for the last one.
constexpr int kEnoughItemsPerThread = 4;

// Runs work items on persistent threads, the caller's among them.
//
// Each thread starts on its own queue of neighbouring items, so that it streams through memory, and then
// steals from the ends of the others' queues. A job is over when its items are, not when every thread has
// seen it: a thread that the system has descheduled delays nobody unless it holds an item.
//
// Threads form groups. A job is posted to each group once, and a group keeps one word that says which of its queues are
// empty and how many of its items are done. So nobody visits every queue, and no word is written by every thread.
// A job involves no more threads than it has items. benchmarks/simulation.py follows the same policy.
class Pool {
 public:
  static constexpr int kGroupThreads = 8;

  // Jobs are numbered. After `last_job_number` the threads are started anew, so that no number comes twice.
  explicit Pool(int num_threads, uint32_t last_job_number = UINT32_MAX);
  ~Pool();

  int size() const { return size_; }
  // How long the calling thread has waited for the others to finish their last items, in all.
  double seconds_waited() const { return seconds_waited_; }

  // Calls work(item, thread) for every item, and returns when all are done. `work` must not throw.
  template <class Work>
  void run(int num_items, const Work& work) {
    dispatch(num_items, &work,
             [](const void* context, int item, int thread) { (*static_cast<const Work*>(context))(item, thread); });
  }

 private:
  using Function = void (*)(const void* context, int item, int thread);
  class Workers;

  void dispatch(int num_items, const void* context, Function function);
  Workers& running_workers();
  void forget_workers_after_fork();

  const int size_;
  const uint32_t last_job_number_;
  std::unique_ptr<Workers> workers_;
  std::atomic<bool> in_use_{false};
  std::atomic<double> seconds_waited_{0};
};

}  // namespace treadle
