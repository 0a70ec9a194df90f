#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "pages.h"

namespace treadle {

// Memory in which each thread prepares a band of rows for itself, when it takes the band's first item. That repeats a
// little work, but needs no barrier, and leaves the rows in the cache of the core that reads them.
class ThreadRooms {
 public:
  explicit ThreadRooms(int num_threads) : contents_(num_threads) {}

  // Empties the rooms. They move only to grow, and so stay in their threads' caches.
  void start_job(size_t bytes_each) {
    bytes_each_ = std::max(bytes_each_, bytes_each);
    pages_.reserve(bytes_each_ * contents_.size());
    ++job_;
  }

  std::byte* of(int thread) const { return pages_.data() + thread * bytes_each_; }

  // Returns whether the thread has to fill its room, which does not hold this band yet.
  bool turn_to(int band, int thread) {
    const Contents wanted{job_, band};
    return std::exchange(contents_[thread], wanted) != wanted;
  }

 private:
  struct alignas(128) Contents {
    uint64_t job;
    int band;

    bool operator==(const Contents&) const = default;
  };

  std::vector<Contents> contents_;
  Pages pages_;
  size_t bytes_each_ = 0;
  uint64_t job_ = 0;
};

}  // namespace treadle
