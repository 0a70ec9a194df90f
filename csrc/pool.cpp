#include "pool.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "float_mode.h"
#include "os/os.h"
#include "require.h"
#include "trace.h"
#include "wait.h"

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr int kMaxThreads = 1024;
constexpr int kGroupThreads = Pool::kGroupThreads;
// More items make several jobs, so that a job's number and two counts fit one word.
constexpr int kMaxJobItems = UINT16_MAX;
// Long enough to bridge the Python between two steps; an idle engine then sleeps.
constexpr microseconds kSpinForWork{1000};
// If the last item takes longer, its thread is probably waiting for a core, so the caller sleeps and frees its own.
constexpr microseconds kSpinForStragglers{200};

// Where the queue of a thread starts. Past the last thread, this is the end of the items.
int first_in_queue(int thread, int num_items, int num_threads) {
  return int64_t(num_items) * std::min(thread, num_threads) / num_threads;
}

struct alignas(8) Job {
  uint32_t number;
  uint16_t num_items, num_threads;

  int num_groups() const { return (num_threads + kGroupThreads - 1) / kGroupThreads; }
  int first_item(int thread) const { return first_in_queue(thread, num_items, num_threads); }
  int items_in_group(int group) const {
    return first_item((group + 1) * kGroupThreads) - first_item(group * kGroupThreads);
  }
};

// The next two start from zero when they first meet a later job, so the caller has nothing to reset.

// One thread's items.
class alignas(128) Queue {
 public:
  struct Claim {
    int item;  // -1 if there was none
    bool is_last;
  };

  Claim claim(Job job, int first, int end, bool from_front) {
    for (Taken seen = taken_; seen.job <= job.number;) {
      Taken next = seen.job == job.number ? seen : Taken{job.number, 0, 0};
      const int num_left = end - first - next.from_front - next.from_back;
      if (num_left == 0) break;
      const int item = from_front ? first + next.from_front++ : end - ++next.from_back;
      if (taken_.compare_exchange_weak(seen, next)) return {item, num_left == 1};
    }
    return {-1, false};
  }

 private:
  struct alignas(8) Taken {
    uint32_t job;
    uint16_t from_front, from_back;
  };
  std::atomic<Taken> taken_{};
};

// How far the queues of one group have got.
class alignas(128) Progress {
 public:
  struct alignas(8) State {
    uint32_t job;
    uint16_t empty_queues;  // a bit for each
    uint16_t num_done;
  };

  State of(Job job) const { return within(job, state_); }

  // Only for a thread that holds an item of the job, which therefore has not ended. Returns the new count.
  int add(Job job, int empty_queues, int num_done) {
    for (State seen = state_;;) {
      State next = within(job, seen);
      next.empty_queues |= empty_queues;
      next.num_done += num_done;
      if (state_.compare_exchange_weak(seen, next)) return next.num_done;
    }
  }

 private:
  static State within(Job job, State state) { return state.job >= job.number ? state : State{job.number, 0, 0}; }

  std::atomic<State> state_{};
};

// Each item is told the thread whose queue it would be in.
template <class Work>
void run_traced(Trace& trace, int num_items, int num_threads, const Work& work) {
  trace.add_serial_time();
  trace.num_items.push_back(num_items);
  for (int thread = 0, item = 0; thread < num_threads; ++thread) {
    for (const int end = first_in_queue(thread + 1, num_items, num_threads); item < end; ++item) {
      work(item, thread);
      trace.add_item();
    }
  }
}

}  // namespace

// The threads of a pool, and the job that they are on. A forked child has to start new ones.
class Pool::Workers {
 public:
  const int forks_at_start = os::num_forks();

  explicit Workers(int size) : queues_(size), groups_((size + kGroupThreads - 1) / kGroupThreads) {}

  void start() {
    for (int thread = 1; thread < int(queues_.size()); ++thread)
      threads_.emplace_back([this, thread] { serve(thread); });
  }

  ~Workers() {
    closing_ = true;
    for (Group& group : groups_) group.job_posted.notify();
    for (std::thread& thread : threads_) thread.join();
  }

  uint32_t num_jobs() const { return num_jobs_; }

  // Returns the time spent waiting for other threads.
  Clock::duration run(int first_item, int num_items, const void* context, Function function) {
    const Job job{++num_jobs_, uint16_t(num_items), uint16_t(std::min<int>(num_items, queues_.size()))};
    for (int index = 0; index < job.num_groups(); ++index) {
      Group& group = groups_[index];
      group.call = {function, context, first_item};
      group.job = job;
      group.job_posted.notify();
    }
    work(job, 0);

    int group = 0;
    const auto all_are_done = [&] {
      while (group < job.num_groups() && groups_[group].progress.of(job).num_done == job.items_in_group(group)) ++group;
      return group == job.num_groups();
    };
    if (all_are_done()) return {};
    const auto start = Clock::now();
    group_done_.wait(kSpinForStragglers, all_are_done);
    return Clock::now() - start;
  }

 private:
  struct Call {
    Function function;
    const void* context;
    int first_item;
  };
  struct Group {
    std::atomic<Job> job{};
    Call call;
    Signal job_posted;
    Progress progress;
  };

  void serve(int thread) {
    os::prefer_performance_cores();
    const DefaultFloatMode float_mode;
    Group& group = groups_[thread / kGroupThreads];
    for (Job job{};;) {
      group.job_posted.wait(kSpinForWork, [&] { return group.job.load().number != job.number || closing_; });
      if (closing_) return;
      job = group.job;
      if (thread < job.num_threads) work(job, thread);
    }
  }

  // Its own queue, those of its group, then the other groups. Thieves start at different places, so few meet.
  void work(Job job, int thread) {
    for (int group_offset = 0; group_offset < job.num_groups(); ++group_offset) {
      const int group = (thread / kGroupThreads + group_offset) % job.num_groups();
      for (int offset = 0; offset < kGroupThreads; ++offset) {
        const int member = (thread + offset) % kGroupThreads;
        const int owner = group * kGroupThreads + member;
        if (owner >= job.num_threads) continue;
        if (owner == thread || !(groups_[group].progress.of(job).empty_queues >> member & 1))
          empty_queue(job, owner, thread);
      }
    }
  }

  void empty_queue(Job job, int owner, int thread) {
    const int first = job.first_item(owner), end = job.first_item(owner + 1);
    Progress& progress = groups_[owner / kGroupThreads].progress;
    // A job cannot end while one of its items is claimed, so even a thread that comes late reads the right call.
    const Call& call = groups_[thread / kGroupThreads].call;
    int num_done = 0;
    for (Queue::Claim claim; (claim = queues_[owner].claim(job, first, end, owner == thread)).item >= 0; ++num_done) {
      if (claim.is_last) progress.add(job, 1 << owner % kGroupThreads, 0);
      call.function(call.context, call.first_item + claim.item, thread);
    }
    if (num_done > 0 && progress.add(job, 0, num_done) == job.items_in_group(owner / kGroupThreads))
      group_done_.notify();
  }

  std::vector<Queue> queues_;
  std::vector<Group> groups_;
  std::vector<std::thread> threads_;
  std::atomic<bool> closing_{false};
  Signal group_done_;
  alignas(128) uint32_t num_jobs_ = 0;
};

namespace {

// Engines that share a pool take turns at their steps, so another caller is rare: one that copies or checks some bytes.
// Nothing within a job waits for the GIL, so this cannot deadlock.
class OneJobAtATime {
 public:
  explicit OneJobAtATime(std::atomic<bool>& in_use) : in_use_(in_use) {
    while (in_use_.exchange(true, std::memory_order_acquire))
      std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  OneJobAtATime(const OneJobAtATime&) = delete;
  ~OneJobAtATime() { in_use_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool>& in_use_;
};

}  // namespace

Pool::Pool(int num_threads, uint32_t last_job_number) : size_(num_threads), last_job_number_(last_job_number) {
  require(num_threads >= 1 && num_threads <= kMaxThreads, "a pool has from 1 to 1024 threads");
}

Pool::~Pool() { forget_workers_after_fork(); }

// A child process has none of the threads, so it can neither use nor join them.
void Pool::forget_workers_after_fork() {
  if (workers_ && workers_->forks_at_start != os::num_forks()) static_cast<void>(workers_.release());
}

Pool::Workers& Pool::running_workers() {
  forget_workers_after_fork();
  if (!workers_ || workers_->num_jobs() == last_job_number_) {
    workers_ = std::make_unique<Workers>(size_);
    workers_->start();
  }
  return *workers_;
}

void Pool::dispatch(int num_items, const void* context, Function function) {
  if (Trace* trace = Trace::of_this_thread) [[unlikely]] {
    return run_traced(*trace, num_items, std::min(num_items, size_),
                      [&](int item, int thread) { function(context, item, thread); });
  }
  if (num_items <= 1 || size_ == 1) {
    for (int item = 0; item < num_items; ++item) function(context, item, 0);
    return;
  }
  const OneJobAtATime guard(in_use_);
  for (int first = 0, count; first < num_items; first += count) {
    count = std::min(num_items - first, kMaxJobItems);
    const std::chrono::duration<double> waited = running_workers().run(first, count, context, function);
    seconds_waited_.store(seconds_waited_ + waited.count(), std::memory_order_relaxed);
  }
}

}  // namespace treadle
