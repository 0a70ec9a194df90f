// Where the ranks of one process meet to read each other's rows.
#pragma once

#include <span>
#include <vector>

#include "layout.h"
#include "wait.h"

namespace treadle {

class Team {
 public:
  struct Offer {
    RowsView rows;
    int num_rows;
  };

  explicit Team(int size);
  int size() const { return offers_.size(); }

  // Waits until every rank has made its offer. The rows must then stay as they are until all have met again.
  std::span<const Offer> exchange(int rank, Offer offer);
  void meet();

  // Makes every rank that waits, now or later, throw.
  void abort();
  // For when no rank is running.
  void reset();

 private:
  std::vector<Offer> offers_;
  alignas(128) std::atomic<int> num_arrived_{0};
  alignas(128) std::atomic<uint64_t> num_meetings_{0};
  std::atomic<bool> aborted_{false};
  Signal all_arrived_;
};

}  // namespace treadle
