#pragma once

#include <algorithm>
#include <cstdint>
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

  // The thread's room. Unless it holds the band already, fill(room) is called first.
  template <class Fill>
  std::byte* holding(int band, int thread, const Fill& fill) {
    std::byte* room = pages_.data() + thread * bytes_each_;
    if (Contents& held = contents_[thread]; held.job != job_ || held.band != band) {
      fill(room);
      held = {job_, band};
    }
    return room;
  }

 private:
  struct alignas(128) Contents {
    uint64_t job;
    int band;
  };

  std::vector<Contents> contents_;
  Pages pages_;
  size_t bytes_each_ = 0;
  uint64_t job_ = 0;
};

}  // namespace treadle
