// Checks what differs between operating systems and their C libraries: memory, files, the float mode and rounding.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <random>
#include <thread>
#include <vector>

#include "arena.h"
#include "float_mode.h"
#include "require.h"
#include "sine.h"

#define TREADLE_ISA checked
#include "isa/portable.h"

#ifdef _WIN32
#include <io.h>
#endif

using namespace treadle;

namespace {

os::File file_of(std::FILE* stream) {
#ifdef _WIN32
  return _get_osfhandle(fileno(stream));
#else
  return fileno(stream);
#endif
}

bool is_zeros(std::span<const std::byte> bytes) { return std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes); }

// Gives the arena the file, which is closed again at once.
bool map(Arena& arena, const std::string& path, const char* mode = "rb") {
  std::FILE* stream = std::fopen(path.c_str(), mode);
  require(stream, "the file cannot be opened");
  const bool is_mapped = arena.map_file(file_of(stream));
  std::fclose(stream);
  return is_mapped;
}

// As with packed weights, the file is a little longer than the arena, and may be shorter than the arena's pages.
void check_arena_from_file(size_t size) {
  std::vector<std::byte> saved(size + 32);
  std::ranges::generate(saved, [random = std::minstd_rand()]() mutable { return std::byte(random()); });
  const auto contents = std::span(saved).first(size);
  const auto name = "treadle-arena-" + std::to_string(std::random_device()());
  const std::string path = (std::filesystem::temp_directory_path() / name).string();
  std::FILE* stream = std::fopen(path.c_str(), "wb");
  require(stream && std::fwrite(saved.data(), saved.size(), 1, stream) && !std::fclose(stream), "no file was written");

  Arena first(size), second(size), unreadable(size);
  std::byte* taken = first.take(size);
  require(is_zeros(first.contents()), "a new arena is not zeros");
  require(map(first, path) && std::ranges::equal(std::span(taken, size), contents), "the file is not in the arena");
  std::ranges::fill_n(taken, size, std::byte{1});
  require(map(second, path) && std::ranges::equal(second.contents(), contents), "a write reached the file");

  *unreadable.take(1) = std::byte{1};
  require(!map(unreadable, path, "ab") && is_zeros(unreadable.contents()), "a failure did not leave zeros");

  require(std::filesystem::remove(path), "a file that an arena has cannot be deleted");
  require(std::ranges::equal(second.contents(), contents), "deleting the file changed the arena");
  first.clear();
  require(first.contents().data() == taken && is_zeros(first.contents()), "clearing did not leave zeros in place");
  taken[size - 1] = std::byte{1};
}

void check_too_much_memory() {
  try {
    Pages pages(size_t{1} << 62);
  } catch (const std::bad_alloc&) {
    return;
  }
  require(false, "more memory than there are addresses was not refused");
}

bool is_in_default_mode() {
  volatile float one = 1, little = 0x1p-30f, subnormal = 0x1p-140f;
  return one + little == 1 && std::bit_cast<uint32_t>(subnormal * one) != 0;
}

void round_upwards() { std::fesetround(FE_UPWARD); }

void flush_subnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
#endif
}

// The caller's mode is wrong when the pool's threads are started.
void check_float_mode(void (*spoil_mode)()) {
  spoil_mode();
  {
    const DefaultFloatMode float_mode;
    require(is_in_default_mode(), "the float mode was not set");
  }
  require(!is_in_default_mode(), "the caller's float mode was not put back");
  Pool pool(2);
  std::atomic<bool> has_run{false};
  pool.run(2, [&](int, int thread) {
    if (thread == 1) require(is_in_default_mode(), "a thread of the pool has its starter's float mode");
    if (thread == 1) has_run = true;
    while (!has_run) std::this_thread::yield();
  });
}

// In the first four, the exact sum lies so near to halfway between two floats that a double cannot tell the side.
void check_fused_multiply_add() {
  constexpr float kInfinity = INFINITY, kUp = 1 + 0x1p-23f, kDown = 1 - 0x1p-23f;
  constexpr float kCases[][4] = {
      {kUp, kDown * 0x1p-24f, kUp, kUp},
      {-kUp, kDown * 0x1p-24f, kUp, kUp},
      {kUp * 0x1p-75f, kDown * 0x1p-75f, 0x1.00002p-130f, 0x1.00002p-130f},
      {0x1.001p0f, 0x1.001p0f, 0x1p-80f, 0x1.002002p0f},
      {0x1.001p0f, 0x1.001p0f, 0, 0x1.002p0f},
      {kUp, kDown, -1, -0x1p-46f},
      {0x1p127f, 2, -0x1p127f, 0x1p127f},
      {0x1p127f, 2, 1, kInfinity},
      {1, 1, -kInfinity, -kInfinity},
      {-0.0f, 1, -0.0f, -0.0f},
  };
  for (const auto& [a, b, c, expected] : kCases) {
    const float result = checked::fma(checked::splat(a), checked::splat(b), checked::splat(c))[0];
    require(std::bit_cast<uint32_t>(result) == std::bit_cast<uint32_t>(expected), "fma does not round once");
  }
}

// The C library's doubles are near enough to show any error beyond the rounding to a float.
void check_sines() {
  const auto is_nearest = [](float value, double exact) {
    const float next = std::nextafter(value, exact > value ? 2.0f : -2.0f);
    return std::abs(exact - value) <= std::abs(exact - next) + 1e-11;
  };
  for (float angle = 1e-9f; angle < 0x1p24f; angle *= 1.001f) {
    const auto [sine, cosine] = sine_and_cosine(angle);
    require(is_nearest(sine, std::sin(double(angle))) && is_nearest(cosine, std::cos(double(angle))),
            "a sine or a cosine is not the nearest float");
  }
}

}  // namespace

int main() {
  for (size_t size : {1000, 1 << 21, (17 << 20) + 5}) check_arena_from_file(size);
  check_too_much_memory();
  for (auto spoil_mode : {round_upwards, flush_subnormals}) std::thread(check_float_mode, spoil_mode).join();
  check_fused_multiply_add();
  check_sines();
  std::puts("memory, files and floats work");
}
