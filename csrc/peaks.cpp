#include "peaks.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;

template <class Work>
double seconds_of(Pool& pool, int num_items, const Work& work) {
  const auto start = Clock::now();
  pool.run(num_items, work);
  return std::chrono::duration<double>(Clock::now() - start).count();
}

template <class Work>
double median_seconds(Pool& pool, int num_items, const Work& work) {
  std::array<double, 15> seconds;
  for (double& taken : seconds) taken = seconds_of(pool, num_items, work);
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace

double bytes_read_per_second(Device& device) {
  constexpr size_t kItemBytes = 2 << 20, kItems = 256;
  const Pages pages(kItems * kItemBytes);
  // Untouched pages would all be the one page of zeros.
  device.pool.run(kItems, [&](int item, int) { std::memset(pages.data() + item * kItemBytes, 1, kItemBytes); });
  const auto read = [&](int item, int) { device.kernels.read_memory(pages.data() + item * kItemBytes, kItemBytes); };
  return pages.size() / median_seconds(device.pool, kItems, read);
}

double multiply_adds_per_second(Device& device, Format format) {
  constexpr int kRounds = 200'000;
  const int num_items = 32 * device.pool.size();
  const auto multiply = [&](int, int) { return device.kernels.multiply_at_peak(format, kRounds); };
  return num_items * multiply(0, 0) / median_seconds(device.pool, num_items, multiply);
}

std::optional<double> seconds_per_barrier(Device& device) {
  constexpr size_t kSamples = 2000;
  Pool& pool = device.pool;
  std::atomic<bool> was_stolen;
  // Empty items would all be done by the caller before another thread had seen them.
  const auto keep_busy = [&](int item, int thread) {
    if (item != thread) was_stolen = true;
    for (const auto end = Clock::now() + std::chrono::microseconds(20); Clock::now() < end;) continue;
  };
  std::vector<double> samples;
  for (const auto end = Clock::now() + std::chrono::seconds(1); samples.size() < kSamples && Clock::now() < end;) {
    was_stolen = false;
    const double extra = seconds_of(pool, pool.size(), keep_busy) - seconds_of(pool, 1, keep_busy);
    if (!was_stolen) samples.push_back(extra);
  }
  if (samples.size() < kSamples / 10) return std::nullopt;
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

}  // namespace treadle
