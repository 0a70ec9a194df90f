// Works the thread pool and a team of ranks hard, for ThreadSanitizer. The shared data is plain memory on purpose, so
// that any ordering that the pool or the team fails to give shows as a race.
#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <vector>

#include "pool.h"
#include "require.h"
#include "team.h"
#include "wait.h"

using namespace treadle;

namespace {

// Each job reads what other threads wrote in the one before.
void run_jobs(int num_threads, int num_jobs, uint32_t last_job_number) {
  Pool pool(num_threads, last_job_number);
  std::vector<int> before(67), after(67), done_by(num_threads);
  int expected = 0;
  for (int job = 1; job <= num_jobs; ++job, std::swap(before, after)) {
    const int size = before.size(), extra = job % (num_threads + 4);
    pool.run(size, [&](int item, int) { after[item] = before[(item * 7 + job) % size] + 1; });
    pool.run(extra, [&](int, int thread) {
      require(thread < extra, "a job involved more threads than it has items");
      ++done_by[thread];
    });
    expected += extra;
    require(after[job % size] == job, "an item saw a stale value");
    // Long enough for the threads to fall asleep.
    if (job % 300 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
  for (int count : done_by) expected -= count;
  require(expected == 0, "an item was lost or done twice");
}

// Every thread but one stalls in its first item until all other items are done, so the one has to find them all.
void run_with_stalled_threads(int num_threads, int free_thread) {
  Pool pool(num_threads);
  const int num_items = 5 * num_threads + 3;
  std::vector<int> times_done(num_items);
  std::atomic<int> num_started{0};
  pool.run(num_items, [&](int item, int thread) {
    ++times_done[item];
    ++num_started;
    while (thread != free_thread && num_started < num_items)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  });
  require(std::ranges::count(times_done, 1) == num_items, "an item was lost or done twice");
}

// No item ends before every thread holds one, so nothing can be stolen until then.
void check_first_items(int num_threads) {
  Pool pool(num_threads);
  std::vector<int> first_item(num_threads, -1);
  std::atomic<int> num_arrived{0};
  pool.run(3 * num_threads, [&](int item, int thread) {
    if (first_item[thread] >= 0) return;
    first_item[thread] = item;
    for (++num_arrived; num_arrived < num_threads;) std::this_thread::yield();
  });
  for (int thread = 0; thread < num_threads; ++thread)
    require(first_item[thread] == 3 * thread, "a thread did not start on its own neighbouring items");
}

// Now and then the work takes so long that the others fall asleep.
void run_once_in_each_job(int num_threads) {
  Pool pool(num_threads);
  int times_done = 0;
  for (int job = 1; job <= 300; ++job) {
    const auto work = [&] {
      if (job % 10 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      ++times_done;
    };
    Once once;
    pool.run(3 * num_threads, [&](int, int) {
      once.run_or_wait(work, [] {});
      require(times_done == job, "an item began before the work that it needs, or that was done twice");
    });
  }
}

void run_more_items_than_a_job_holds() {
  Pool pool(3);
  std::vector<int> times_done(2 * UINT16_MAX + 1);
  pool.run(times_done.size(), [&](int item, int) { ++times_done[item]; });
  require(std::ranges::count(times_done, 1) == std::ssize(times_done), "an item was lost or done twice");
}

// The last rank gives up halfway, and the others have to notice.
void run_team(Team& team, int rank) {
  Pool pool(2);
  std::vector<float> row(kGroupSize);
  try {
    for (int round = 1;; ++round) {
      if (round == 500 && rank == team.size() - 1) return team.abort();
      pool.run(row.size(), [&](int item, int) { row[item] = round; });
      const auto all_shared = team.exchange(rank, {{row.data(), kGroupSize}, 1});
      for (const Team::SharedRows& shared : all_shared)
        require(shared.rows[0][rank] == round, "a rank saw a stale row");
      team.barrier();
    }
  } catch (const std::runtime_error&) {
  }
}

}  // namespace

int main() {
  std::vector<std::thread> threads;
  for (int size : {1, 2, 5}) threads.emplace_back(run_jobs, size, 3000, UINT32_MAX);
  for (int size : {9, 20, 64}) threads.emplace_back(run_jobs, size, 400, UINT32_MAX);
  threads.emplace_back(run_jobs, 3, 400, 7);
  for (std::thread& thread : threads) thread.join();
  for (int size : {2, 8, 19}) {
    for (int free_thread : {0, size / 2, size - 1}) run_with_stalled_threads(size, free_thread);
    check_first_items(size);
    run_once_in_each_job(size);
  }
  run_more_items_than_a_job_holds();
  Team team(3);
  for (int attempt = 0; attempt < 3; ++attempt, team.reset()) {
    threads.clear();
    for (int rank = 0; rank < team.size(); ++rank) threads.emplace_back(run_team, std::ref(team), rank);
    for (std::thread& thread : threads) thread.join();
  }
  std::puts("the pool and the team work");
}
