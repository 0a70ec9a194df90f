// Attention in 8-bit integers. Queries, keys and values are rotated, so that one scale suits a whole head.
//
// A value's scale is folded into its softmax weight: its logarithm is added to the score. The weights then become bytes
// under one scale for the span. Integer sums are exact in any order, so every tiling gives the same bits.
//
// Some models have a few huge channels in their keys, beside which a byte cannot resolve the rest. Wherever the scales
// of a query and a key say that their score would be too coarse, it is refined from a second byte of each.
#pragma once

#include <cmath>
#include <new>

#include "hadamard.h"
#include "int8.h"
#include "span.h"

namespace treadle::TREADLE_ISA {

class Int8Span {
 public:
  static constexpr int kQueryTile = kLongSumRows;

  static void stage_query(const CacheView& cache, float* query, float* staged) {
    const int size = cache.padded_head_size();
    auto* codes = reinterpret_cast<std::byte*>(staged) + sizeof(QueryHeader);
    const auto put_from = [&](int first) {
      return [=](int index, Ints bytes) TREADLE_LAMBDA { store_int8(codes + first + index, bytes); };
    };
    hadamard(query, size, query);
    const float scale = int8_scale(query, size);
    auto& header = *new (staged) QueryHeader;
    header.scale = scale;
    header.corrections[kCodes] = zero_point_correction<8>(round_to_scale(query, size, scale, put_from(0)));
    if (cache.residual_bytes() > 0)
      header.corrections[kResiduals] = zero_point_correction<8>(round_residuals(query, size, scale, put_from(size)));
  }

  static void write(const CacheView& cache, int slot, int head, float* key, float* value) {
    const int tile = slot / kTileSize, position = slot % kTileSize, size = cache.padded_head_size();
    std::byte *keys = cache.keys(tile, head), *values = cache.values(tile, head);
    const size_t scale_offset = cache.tile_elements() + position * sizeof(float);
    const auto put_key_in = [&](std::byte* plane) {
      return [=](int first, Ints bytes) TREADLE_LAMBDA {
        uint32_t words[kLanes / 4];
        store_int8(words, bytes);
        for (int word = 0; word < kLanes / 4; ++word)
          store(plane + (first + 4 * word) * kTileSize + 4 * position, add_zero_point(words[word]));
      };
    };
    hadamard(key, size, key);
    const float key_scale = int8_scale(key, size);
    store(keys + scale_offset, key_scale);
    round_to_scale(key, size, key_scale, put_key_in(keys));
    if (cache.residual_bytes() > 0) round_residuals(key, size, key_scale, put_key_in(cache.residuals(tile, head)));

    hadamard(value, size, value);
    const float value_scale = max(kLeastValueScale, int8_scale(value, size));
    store(values + scale_offset, std::isfinite(value_scale) ? log(value_scale) : NAN);
    // A byte at a time, since other threads may be writing the rest of each word.
    std::byte* column = values + position / 4 * 4 * size + position % 4;
    round_to_scale(value, size, value_scale, [&](int first, Ints bytes) TREADLE_LAMBDA {
      for (int lane = 0; lane < kLanes; ++lane) column[4 * (first + lane)] = std::byte(bytes[lane]);
    });
  }

  Int8Span(const CacheView& cache, const int* tiles, int count, int head)
      : size_(cache.padded_head_size()), planes_(cache, tiles, count, head) {
    // The passes prefetch planes as they go. This prefetches what they miss: the scales, and the first planes.
    for (int tile = 0; tile < count; ++tile) {
      __builtin_prefetch(planes_.keys(tile) + cache.tile_elements());
      __builtin_prefetch(planes_.values(tile) + cache.tile_elements());
    }
    for (int plane = 0; plane < min(kPlanesAhead, 2 * count); ++plane)
      prefetch_far(planes_.in_order(plane), cache.tile_elements());
    Floats largest{};
    for (int position = 0; position < round_up(count * kTileSize, kTilePositions); position += kLanes) {
      // The positions of a register tile may run past the span's. Those repeat its last tile, and no query sees them.
      const int tile = min(position / kTileSize, count - 1);
      const size_t offset = cache.tile_elements() + position % kTileSize * sizeof(float);
      const Floats key_scales = load(planes_.keys(tile) + offset), logs = load(planes_.values(tile) + offset);
      store(key_scales_ + position, key_scales);
      store(log_value_scales_ + position, logs);
      // Finite even where the cache holds rubbish, so that a weight of zero stays zero.
      store(inverse_value_scales_ + position, exp(min(-logs, splat(kMaxExponent))));
      largest = max(key_scales, largest);
      key_planes_[kCodes][position / kTileSize] = planes_.keys(tile);
      key_planes_[kResiduals][position / kTileSize] = cache.residuals(tiles[tile], head);
    }
    largest_key_scale_ = reduce(largest, max);
    max_scale_product_ =
        cache.residual_bytes() > 0 ? kMaxScoreError / (kScoreErrorPerScale * __builtin_sqrtf(size_)) : kInfinity;
  }

  template <int Q>
  void score(const Query* queries, Scores* scores) const {
    alignas(kCacheLine) static constexpr Scores kZeros = {};
    score_with_offsets<Q>(queries, kZeros, scores);
  }

  template <int Q>
  void fill_accumulators(const Query* queries) const {
    alignas(kCacheLine) Scores scores[Q];
    score_with_offsets<Q>(queries, log_value_scales_, scores);
    for (int q = 0; q < Q; ++q) queries[q].accumulator[size_] = mask_scores(scores[q], queries[q]);
    const int num_tiles = ceil_div(seen_by_any<Q>(queries), kTileSize);
    alignas(kCacheLine) Weights weights[Q];
    for (int q = 0; q < Q; ++q) exponentiate(scores[q], queries[q], num_tiles, weights[q]);
    for_tiles<kTileVectors>(size_ / kLanes, [&](int first, auto vectors) TREADLE_LAMBDA {
      sum_values<Q, vectors>(queries, weights, num_tiles, first * kLanes);
    });
  }

 protected:
  // A register tile is kQueryTile queries by this many vectors.
  static constexpr int kTileVectors = 2;
  static constexpr int kTilePositions = kTileVectors * kLanes;
  static constexpr int kPlanesAhead = 8;
  // A residual is at most half a step of its code, so it has this many steps to one of those.
  static constexpr float kResidualSteps = 2 * kInt8Limit;
  // Rounding to bytes gives a score a standard error of about this, times both scales and the root of the head's size.
  static constexpr float kScoreErrorPerScale = 20;
  // A score whose error would be greater is refined. SmolLM2 has few such, and refining all would gain it 0.0002 of KL.
  static constexpr float kMaxScoreError = 0.1f;
  // What the greatest weight of a span becomes. It leaves room in a byte for the dither.
  static constexpr float kWeightLimit = 254;
  // Added to the weights of a tile before they are rounded. Without it, many weights that are small and alike would all
  // round the same way, and their errors would add up. Neighbours differ much, so that a few average out.
  static constexpr auto kDither = [] {
    std::array<float, kTileSize> offsets{};
    for (int position = 0; position < kTileSize; ++position)
      offsets[position] = (position * 7 % kTileSize + 0.5f) / kTileSize - 0.5f;
    return offsets;
  }();
  // Keeps the inverses of values' scales, and their sums, far from overflow.
  static constexpr float kLeastValueScale = 1e-12f;

  // The two bytes of a query's or a key's element.
  enum Part { kCodes, kResiduals };
  // A staged query is this, then its codes, then its residuals.
  struct QueryHeader {
    float scale;
    int32_t corrections[2];  // for each part
  };
  using Weights = uint8_t[kSpanSize];

  static const QueryHeader& header_of(const Query& query) {
    return *reinterpret_cast<const QueryHeader*>(query.vector);
  }

  const std::byte* codes_of(const Query& query, Part part) const {
    return reinterpret_cast<const std::byte*>(query.vector) + sizeof(QueryHeader) + part * size_;
  }

  // Rounds what round_to_scale left over, in the same way. It overwrites the values.
  template <class Put>
  static TREADLE_INLINE int32_t round_residuals(float* values, int count, float scale, Put put) {
    for (int index = 0; index < count; index += kLanes) {
      const Floats steps = load(values + index) * (1 / scale);
      store(values + index, steps - round(steps));
    }
    return round_to_scale(values, count, 1 / kResidualSteps, put);
  }

  // Adds the products of one part of the queries and one part of the keys, for a register tile of positions.
  template <int Q>
  TREADLE_INLINE void multiply_keys(Ints (&sums)[Q][kTileVectors], const Query* queries, Part query_part, Part key_part,
                                    int first_position) const {
    const std::byte *keys[kTileVectors], *ahead[kTileVectors], *codes[Q];
    unroll<kTileVectors>([&](auto v) TREADLE_LAMBDA {
      const unsigned position = first_position + v * kLanes;
      keys[v] = key_planes_[key_part][position / kTileSize] + 4 * (position % kTileSize);
      ahead[v] = planes_.ahead_of_keys(position / kTileSize);
    });
    unroll<Q>([&](auto q) TREADLE_LAMBDA {
      codes[q] = codes_of(queries[q], query_part);
      for (Ints& sum : sums[q]) sum += header_of(queries[q]).corrections[query_part];
    });
    for (size_t dimension = 0; dimension < size_t(size_); dimension += 16) {
      const auto keys_at = [&](int v, int step) TREADLE_LAMBDA {
        const size_t offset = (dimension + 4 * step) * kTileSize;
        if (v * kLanes % kTileSize == 0) prefetch_far(ahead[v] + offset);
        return load<Words>(keys[v] + offset);
      };
      add_dots<CodeDot<8>, 4>(sums, keys_at, [&](int q, int step) TREADLE_LAMBDA {
        return load<int32_t>(codes[q] + dimension + 4 * step);
      });
    }
  }

  template <int Q>
  TREADLE_INLINE void score_with_offsets(const Query* queries, const float* offsets, Scores* scores) const {
    const int end = seen_by_any<Q>(queries);
    for (int first = 0; first < round_up(end, kTileSize); first += kTilePositions) {
      Ints sums[Q][kTileVectors] = {};
      multiply_keys<Q>(sums, queries, kCodes, kCodes, first);
      for_each_sum<Q, kTileVectors>([&](auto q, auto v) TREADLE_LAMBDA {
        const int position = first + v * kLanes;
        store(scores[q] + position, scale_sums(sums[q][v], position, header_of(queries[q]).scale, offsets));
      });
    }
    refine_if_coarse<Q>(queries, scores);
  }

  TREADLE_INLINE Floats scale_sums(Ints sums, int position, float query_scale, const float* offsets) const {
    return fma(to_floats(sums) * load(key_scales_ + position), splat(query_scale), load(offsets + position));
  }

  template <int Q>
  TREADLE_INLINE void refine_if_coarse(const Query* queries, Scores* scores) const {
    float largest_query_scale = 0;
    for (int q = 0; q < Q; ++q) largest_query_scale = max(header_of(queries[q]).scale, largest_query_scale);
    if (largest_query_scale * largest_key_scale_ > max_scale_product_) refine<Q>(queries, largest_query_scale, scores);
  }

  // Whether a score is refined depends on its own query and key alone. The largest scales only say where none will be.
  template <int Q>
  __attribute__((noinline)) void refine(const Query* queries, float largest_query_scale, Scores* scores) const {
    for (int first = 0, end = seen_by_any<Q>(queries); first < end; first += kTilePositions) {
      const auto scales_at = [&](int v, float scale)
                                 TREADLE_LAMBDA { return load(key_scales_ + first + v * kLanes) * scale; };
      Ints may_be_coarse{};
      for (int v = 0; v < kTileVectors; ++v) may_be_coarse |= scales_at(v, largest_query_scale) > max_scale_product_;
      if (!any(may_be_coarse)) continue;
      Ints sums[Q][kTileVectors] = {};
      multiply_keys<Q>(sums, queries, kResiduals, kCodes, first);
      multiply_keys<Q>(sums, queries, kCodes, kResiduals, first);
      for_each_sum<Q, kTileVectors>([&](auto q, auto v) TREADLE_LAMBDA {
        float* score = scores[q] + first + v * kLanes;
        const Floats scales = scales_at(v, header_of(queries[q]).scale);
        const Floats refined = fma(to_floats(sums[q][v]), scales * (1 / kResidualSteps), load(score));
        store(score, scales > max_scale_product_ ? refined : load(score));
      });
    }
  }

  // The sum of the weights is taken before they are rounded, so that the many that round to zero still count in it.
  TREADLE_INLINE void exponentiate(const float* scores, const Query& query, int num_tiles, Weights& weights) const {
    float* statistics = query.accumulator + size_;
    const float top = statistics[0];
    statistics[1] =
        (1 / kWeightLimit) * ordered_sum(query.visible, [&](int index) TREADLE_LAMBDA {
          const Floats weight = rough_exp(load(scores + index) - top, kWeightLimit);
          store_int8(weights + index, Ints(weight + load(kDither.data() + unsigned(index) % kTileSize) + kRounder));
          return weight * load(inverse_value_scales_ + index);
        });
    for (int tile = ceil_div(query.visible, kTileSize); tile < num_tiles; ++tile)
      std::memset(weights + tile * kTileSize, 0, kTileSize);
  }

  // The weighted sums of V vectors of dimensions.
  template <int Q, int V>
  TREADLE_INLINE void sum_values(const Query* queries, const Weights* weights, int num_tiles,
                                 int first_dimension) const {
    Ints sums[Q][V] = {};
    for (int tile = 0; tile < num_tiles; ++tile) {
      const std::byte *values = planes_.values(tile), *ahead = planes_.ahead_of_values(tile);
      const auto values_at = [&](int v, int step) TREADLE_LAMBDA {
        const size_t offset = 4 * (size_t(step) * size_ + first_dimension + v * kLanes);
        if (4 * v * kLanes % kCacheLine == 0) prefetch_far(ahead + offset);
        return load<Words>(values + offset);
      };
      add_dots<WeightDot, kTileSize / 4>(sums, values_at, [&](int q, int step) TREADLE_LAMBDA {
        return load<int32_t>(weights[q] + tile * kTileSize + 4 * step);
      });
    }
    for_each_sum<Q, V>([&](auto q, auto v)
                           TREADLE_LAMBDA { write_values(queries[q], first_dimension + v * kLanes, sums[q][v]); });
  }

  static TREADLE_INLINE void write_values(const Query& query, int dimension, Ints sums) {
    store(query.accumulator + dimension, to_floats(sums) * (1 / kWeightLimit));
  }

  // For add_dots. Here the vector has the signed bytes.
  struct WeightDot {
    static TREADLE_INLINE Ints prepare(Words values) { return Ints(values); }
    static TREADLE_INLINE Ints step(Ints sum, Ints values, Ints weights) { return dot_bytes(sum, weights, values); }
  };

  int size_;
  Planes<std::byte, kPlanesAhead> planes_;
  const std::byte* key_planes_[2][kSpanTiles];  // for each part
  alignas(kCacheLine) Scores key_scales_, log_value_scales_, inverse_value_scales_;
  float largest_key_scale_;
  float max_scale_product_;  // of a query and a key, beyond which their score is refined
};

}  // namespace treadle::TREADLE_ISA
