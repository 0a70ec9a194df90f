#include "team.h"

#include "require.h"

namespace treadle {
namespace {

constexpr int kMaxRanks = 1024;
// Ranks with uneven shares wait this long at every layer, and waking from sleep would add to it.
constexpr std::chrono::microseconds kSpinForRanks{2000};

}  // namespace

Team::Team(int size) {
  require(size >= 1 && size <= kMaxRanks, "a team has from 1 to 1024 ranks");
  offers_.resize(size);
}

std::span<const Team::Offer> Team::exchange(int rank, Offer offer) {
  offers_[rank] = offer;
  meet();
  for (const Offer& other : offers_) require(other.num_rows == offer.num_rows, "the ranks were given different steps");
  return offers_;
}

void Team::meet() {
  const uint64_t meeting = num_meetings_;
  if (++num_arrived_ == size()) {
    num_arrived_ = 0;
    ++num_meetings_;
    all_arrived_.notify();
  } else {
    all_arrived_.wait(kSpinForRanks, [&] { return num_meetings_ != meeting || aborted_; });
  }
  if (aborted_) throw std::runtime_error("the step was abandoned");
}

void Team::abort() {
  aborted_ = true;
  all_arrived_.notify();
}

void Team::reset() {
  num_arrived_ = 0;
  aborted_ = false;
}

}  // namespace treadle
