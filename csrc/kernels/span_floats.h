// Attention in float32, over a cache of float32 or float16.
#pragma once

#include "span.h"

namespace treadle::TREADLE_ISA {

TREADLE_INLINE Floats load_cached(const float* from) { return load(from); }
TREADLE_INLINE Floats load_cached(const uint16_t* from) { return load_f16(from); }
TREADLE_INLINE void store_cached(float* to, Floats value) { store(to, value); }
TREADLE_INLINE void store_cached(uint16_t* to, Floats value) { store_saturated_f16(to, value); }

// An element is a float, or a uint16_t for float16.
template <class Element>
class FloatSpan {
 public:
  static constexpr int kQueryTile = 6;

  static void stage_query(const CacheView& cache, float* query, float* staged) {
    std::copy_n(query, cache.head_size, staged);
  }

  static void write(const CacheView& cache, int slot, int head, float* key, float* value) {
    const int tile = slot / kTileSize, position = slot % kTileSize, size = cache.padded_head_size();
    auto* keys = reinterpret_cast<Element*>(cache.keys(tile, head));
    auto* values = reinterpret_cast<Element*>(cache.values(tile, head));
    for (int first = 0; first < size; first += kLanes) {
      Element narrowed[kLanes];
      store_cached(narrowed, load(key + first));
      for (int lane = 0; lane < kLanes; ++lane) keys[(first + lane) * kTileSize + position] = narrowed[lane];
      store_cached(values + position * size + first, load(value + first));
    }
  }

  FloatSpan(const CacheView& cache, const int* tiles, int count, int head)
      : head_size_(cache.head_size), padded_size_(cache.padded_head_size()), planes_(cache, tiles, count, head) {}

  template <int Q>
  TREADLE_INLINE void score(const Query* queries, Scores* scores) const {
    for_tiles<kAttentionVectors>(ceil_div(seen_by_any<Q>(queries), kLanes),
                                 [&](int first, auto vectors)
                                     TREADLE_LAMBDA { score_positions<Q, vectors>(queries, first * kLanes, scores); });
  }

  template <int Q>
  void fill_accumulators(const Query* queries) const {
    int shared = 0, shared_end = kSpanSize;
    for (int q = 0; q < Q; ++q) {
      shared = max(shared, queries[q].first);
      shared_end = min(shared_end, queries[q].visible);
    }
    alignas(kCacheLine) Scores scores[Q];
    score<Q>(queries, scores);
    for (int q = 0; q < Q; ++q) exponentiate(scores[q], queries[q]);
    for_tiles<kAttentionVectors>(padded_size_ / kLanes, [&](int first, auto vectors) TREADLE_LAMBDA {
      sum_values<Q, vectors>(queries, shared, max(shared, shared_end), scores, first * kLanes);
    });
  }

 private:
  // scores[query][position] for V vectors of positions, each a sum in the order of the dimensions.
  template <int Q, int V>
  TREADLE_INLINE void score_positions(const Query* queries, int first_position, Scores* scores) const {
    const Element *keys[V], *ahead[V];
    unroll<V>([&](auto v) TREADLE_LAMBDA {
      const int position = first_position + v * kLanes;
      keys[v] = planes_.keys(position / kTileSize) + position % kTileSize;
      ahead[v] = planes_.ahead_of_keys(position / kTileSize);
    });
    Floats sums[Q][V] = {};
    for (int dimension = 0; dimension < head_size_; ++dimension) {
      Floats key[V];
      unroll<V>([&](auto v) TREADLE_LAMBDA {
        key[v] = load_cached(keys[v] + dimension * kTileSize);
        if constexpr (v * kLanes % kTileSize == 0) __builtin_prefetch(ahead[v] + dimension * kTileSize);
      });
      unroll<Q>([&](auto q) TREADLE_LAMBDA {
        const Floats query = splat(queries[q].vector[dimension]);
        unroll<V>([&](auto v) TREADLE_LAMBDA { sums[q][v] = fma(query, key[v], sums[q][v]); });
      });
    }
    for_each_sum<Q, V>([&](auto q, auto v)
                           TREADLE_LAMBDA { store(scores[q] + first_position + v * kLanes, sums[q][v]); });
  }

  // Turns scores into softmax weights.
  TREADLE_INLINE void exponentiate(float* scores, const Query& query) const {
    float* statistics = query.accumulator + padded_size_;
    const float top = mask_scores(scores, query);
    statistics[0] = top;
    statistics[1] = ordered_sum(query.visible, [&](int index) TREADLE_LAMBDA {
      const Floats weight = exp(load(scores + index) - top);
      store(scores + index, weight);
      return weight;
    });
  }

  // The weighted sums of V vectors of dimensions, each in the order of the positions. The positions from `shared` to
  // `shared_end` are seen by all Q queries, so their values are loaded once.
  template <int Q, int V>
  TREADLE_INLINE void sum_values(const Query* queries, int shared, int shared_end, const Scores* weights,
                                 int first_dimension) const {
    Floats sums[Q][V] = {};
    const auto add_alone = [&](auto q, int from, int to) TREADLE_LAMBDA {
      for (int position = from; position < min(to, queries[q].visible); ++position) {
        const Element* values =
            planes_.values(position / kTileSize) + position % kTileSize * padded_size_ + first_dimension;
        const Floats weight = splat(weights[q][position]);
        unroll<V>([&](auto v)
                      TREADLE_LAMBDA { sums[q][v] = fma(weight, load_cached(values + v * kLanes), sums[q][v]); });
      }
    };
    if (shared > 0) unroll<Q>([&](auto q) TREADLE_LAMBDA { add_alone(q, queries[q].first, shared); });
    for (int position = shared; position < shared_end;) {
      const Element *values = planes_.values(position / kTileSize),
                    *ahead = planes_.ahead_of_values(position / kTileSize);
      const int end = min(shared_end, (position / kTileSize + 1) * kTileSize);
      ptrdiff_t offset = position % kTileSize * padded_size_ + first_dimension;
      for (; position < end; ++position, offset += padded_size_) {
        Floats value[V];
        unroll<V>([&](auto v) TREADLE_LAMBDA {
          value[v] = load_cached(values + offset + v * kLanes);
          if constexpr (v * kLanes * sizeof(Element) % kCacheLine == 0) __builtin_prefetch(ahead + offset + v * kLanes);
        });
        unroll<Q>([&](auto q) TREADLE_LAMBDA {
          const Floats weight = splat(weights[q][position]);
          unroll<V>([&](auto v) TREADLE_LAMBDA { sums[q][v] = fma(weight, value[v], sums[q][v]); });
        });
      }
    }
    unroll<Q>([&](auto q) TREADLE_LAMBDA {
      add_alone(q, shared_end, kSpanSize);
      unroll<V>([&](auto v)
                    TREADLE_LAMBDA { store(queries[q].accumulator + first_dimension + v * kLanes, sums[q][v]); });
    });
  }

  int head_size_, padded_size_;
  Planes<Element, 4> planes_;
};

}  // namespace treadle::TREADLE_ISA
