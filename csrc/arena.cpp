#include "arena.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "require.h"

namespace treadle {
namespace {

constexpr size_t kHugePageBytes = 1 << 21;

// Linux aligns a mapping of whole huge pages to them. Without that, it could not use them for a file.
size_t mapped_bytes(size_t bytes) {
  const size_t spare = -bytes % kHugePageBytes;
  return bytes < kHugePageBytes ? bytes : std::max(bytes, bytes + spare);
}

uint64_t mix(uint64_t digest, uint64_t value) { return std::rotl((digest ^ value) * 0x9e3779b97f4a7c15, 29); }

// Fletcher's sums, in several lanes. The second makes the order of the words count. It is rotated, or else changes to
// the words' highest bits would overflow out of it.
uint64_t checksum_of(std::span<const std::byte> bytes) {
  constexpr int kSums = 4;
  uint64_t words[kSums], sums[kSums] = {}, sums_of_sums[kSums] = {}, digest = 0;
  for (; bytes.size() >= sizeof words; bytes = bytes.subspan(sizeof words)) {
    std::memcpy(words, bytes.data(), sizeof words);
    for (int lane = 0; lane < kSums; ++lane) {
      sums[lane] += words[lane];
      sums_of_sums[lane] = std::rotl(sums_of_sums[lane], 1) + sums[lane];
    }
  }
  for (int lane = 0; lane < kSums; ++lane) digest = mix(mix(digest, sums[lane]), sums_of_sums[lane]);
  for (std::byte last : bytes) digest = mix(digest, uint64_t(last));
  return digest;
}

}  // namespace

Arena::Arena(size_t bytes) : size_(bytes), pages_(mapped_bytes(bytes)) {}

std::byte* Arena::take(size_t bytes) {
  require(bytes <= size_ - used_, "the arena is full");
  used_ += bytes;
  return pages_.data() + used_ - bytes;
}

uint64_t Arena::checksum(Pool& pool) const {
  std::vector<uint64_t> digests((size_ + kHugePageBytes - 1) / kHugePageBytes);
  pool.run(digests.size(), [&](int item, int) {
    const auto rest = contents().subspan(item * kHugePageBytes);
    digests[item] = checksum_of(rest.first(std::min(rest.size(), kHugePageBytes)));
  });
  uint64_t digest = size_;
  for (uint64_t each : digests) digest = mix(digest, each);
  return digest;
}

}  // namespace treadle
