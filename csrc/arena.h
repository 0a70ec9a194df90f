#pragma once

#include <cstdint>
#include <span>

#include "pages.h"
#include "pool.h"

namespace treadle {

// One mapping for all of a model's matrices, so that small ones share huge pages too. It holds no pointers, so a copy
// of its bytes in a file can take its place.
class Arena {
 public:
  explicit Arena(size_t bytes);

  std::byte* take(size_t bytes);
  std::span<const std::byte> contents() const { return {pages_.data(), size_}; }
  // The contents become the start of this file, which must be long enough. Writes never reach the file. If that fails
  // it returns false, and the contents are zeros.
  bool map_file(os::File file) { return pages_.map_file(file); }
  void clear() { pages_.clear(); }
  // Guards against accidents, at the speed of memory. It is no cryptographic hash.
  uint64_t checksum(Pool& pool) const;

 private:
  size_t size_, used_ = 0;
  Pages pages_;
};

}  // namespace treadle
