// What the two kinds of attention share. A kind, in span_floats.h or span_int8.h, is a class for one KV head's part of
// one span of positions. It has:
//   stage_query, write  to put a query, and a key and a value, in the form that it multiplies
//   score               to give the scores of up to kQueryTile queries
//   fill_accumulators   to give their weighted sums of values
#pragma once

#include <algorithm>

#include "math.h"

namespace treadle::TREADLE_ISA {

// One head of one row, within one span.
struct Query {
  const float* vector;  // as stage_query wrote it
  int first, visible;   // it sees the span's positions [first, visible)
  float* accumulator;
  int row;
  const float* biases;  // to add to its scores; may be null
};

using Scores = float[kSpanSize];

// A pass reads a span's planes of keys and then its planes of values, and prefetches kAhead planes ahead.
template <class Element, int kAhead>
class Planes {
 public:
  Planes(const CacheView& cache, const int* tiles, int count, int head) : num_tiles_(count) {
    for (int tile = 0; tile < count; ++tile) {
      planes_[tile] = reinterpret_cast<const Element*>(cache.keys(tiles[tile], head));
      planes_[count + tile] = reinterpret_cast<const Element*>(cache.values(tiles[tile], head));
    }
    for (int index = 0; index < kAhead; ++index) planes_[2 * count + index] = planes_[index];
  }

  const Element* in_order(int index) const { return planes_[index]; }
  const Element* keys(int tile) const { return planes_[tile]; }
  const Element* values(int tile) const { return planes_[num_tiles_ + tile]; }
  const Element* ahead_of_keys(int tile) const { return keys(tile + kAhead); }
  const Element* ahead_of_values(int tile) const { return values(tile + kAhead); }

 private:
  int num_tiles_;
  // In the order of reading. The last few repeat the first, so that they are prefetched for the next queries.
  const Element* planes_[2 * kSpanTiles + kAhead];
};

// One past the last position that any of the queries sees.
template <int Q>
TREADLE_INLINE int seen_by_any(const Query* queries) {
  int end = 0;
  for (int q = 0; q < Q; ++q) end = max(end, queries[q].visible);
  return end;
}

// Adds any biases, and returns the greatest score that the query sees. The others in its tiles may be NaN, so they are
// overwritten with minus infinity rather than multiplied by zero.
TREADLE_INLINE float mask_scores(float* scores, const Query& query) {
  const int padded = round_up(query.visible, kTileSize);
  for (int first = 0; first < padded && query.biases; first += kLanes)
    store(scores + first, load(scores + first) + load(query.biases + first));
  for (int first = padded - kTileSize; first < padded && padded > query.visible; first += kLanes)
    store(scores + first, lane_indices() + first < query.visible ? load(scores + first) : splat(-kInfinity));
  std::fill_n(scores, query.first, -kInfinity);
  return greatest(scores, padded);
}

}  // namespace treadle::TREADLE_ISA
