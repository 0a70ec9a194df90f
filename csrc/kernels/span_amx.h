// The attention of span_int8.h for many queries, with its two products on AMX. The bits are the same.
#pragma once

#include "span_int8.h"

#ifdef TREADLE_HAS_AMX
namespace treadle::TREADLE_ISA {

class AmxSpan : Int8Span {
 public:
  static constexpr int kQueryTile = Amx::kRows;

  // With smaller heads the softmax takes most of the time, and AMX gains nothing. Fewer queries would not repay the
  // copy of the values.
  static bool suits(const CacheView& cache, int num_queries) {
    const int size = cache.padded_head_size();
    return cache.is_integer() && size % kDepth == 0 && size >= 128 && size <= kMaxSize && num_queries >= 2 * kQueryTile;
  }

  AmxSpan(const CacheView& cache, const int* tiles, int count, int head) : Int8Span(cache, tiles, count, head) {
    // One register holds the values of four tiles, which must lie at an even stride.
    const size_t plane_bytes = cache.tile_elements();
    for (int tile = 0; tile < count; ++tile)
      for (size_t offset = 0; offset < plane_bytes; offset += kCacheLine) {
        prefetch_far(planes_.keys(tile) + offset);
        prefetch_far(planes_.ahead_of_values(tile) + offset);
        store(values_ + tile * plane_bytes + offset, load<Words>(planes_.values(tile) + offset));
      }
  }

  template <int Q>
  void fill_accumulators(const Query* queries) const {
    fill_accumulators(queries, Q, seen_by_any<Q>(queries));
  }

 private:
  static constexpr int kMaxSize = 256;
  // The terms that one instruction adds to each sum, and the registers that hold sums.
  static constexpr int kDepth = 4 * Amx::kRows, kSumRegisters = 4;

  __attribute__((noinline)) void fill_accumulators(const Query* queries, int count, int end) const {
    alignas(kCacheLine) Scores scores[kQueryTile];
    multiply_keys_on_amx(queries, count, ceil_div(end, kTileSize), scores);
    for (int q = 0; q < count; ++q) {
      const QueryHeader header = header_of(queries[q]);
      for (int position = 0; position < round_up(end, kTilePositions); position += kLanes) {
        const Ints sums = load<Ints>(scores[q] + position) + header.corrections[kCodes];
        store(scores[q] + position, scale_sums(sums, position, header.scale, log_value_scales_));
      }
    }
    for_tiles<Int8Span::kQueryTile>(
        count, [&](int first, auto tile) TREADLE_LAMBDA { refine_if_coarse<tile>(queries + first, scores + first); });
    for (int q = 0; q < count; ++q) queries[q].accumulator[size_] = mask_scores(scores[q], queries[q]);
    const int num_positions = round_up(end, kDepth);
    alignas(kCacheLine) Weights weights[kQueryTile];
    for (int q = 0; q < count; ++q) exponentiate(scores[q], queries[q], num_positions / kTileSize, weights[q]);
    for_tiles<kSumRegisters>(size_ / kLanes, [&](int first, auto vectors) TREADLE_LAMBDA {
      sum_values_on_amx<vectors>(queries, count, weights, num_positions, first * kLanes);
    });
  }

  // Leaves the bits of integer sums in `sums`, for whole register tiles of positions. Rows past `count` are rubbish.
  TREADLE_INLINE void multiply_keys_on_amx(const Query* queries, int count, int num_tiles, Scores* sums) const {
    alignas(kCacheLine) std::byte codes[kQueryTile][kMaxSize];
    for (int q = 0; q < count; ++q)
      for (int dimension = 0; dimension < size_; dimension += kDepth)
        store(codes[q] + dimension, load<Words>(codes_of(queries[q], kCodes) + dimension));
    const int padded_tiles = round_up(num_tiles, kTilePositions / kTileSize);
    for_tiles<kSumRegisters>(padded_tiles, [&](int first, auto tiles) TREADLE_LAMBDA {
      unroll<tiles>([&](auto t) TREADLE_LAMBDA { amx_.zero<Amx::kSums + t>(); });
      for (int dimension = 0; dimension < size_; dimension += kDepth) {
        amx_.load<Amx::kLeft>(codes[0] + dimension, sizeof codes[0]);
        unroll<tiles>([&](auto t) TREADLE_LAMBDA {
          amx_.stream<Amx::kRight + t % 2>(key_planes_[kCodes][first + t] + dimension * kTileSize, 4 * kTileSize);
          amx_.multiply<Amx::kSums + t, Amx::kLeft, Amx::kRight + t % 2>();
        });
      }
      unroll<tiles>([&](auto t) TREADLE_LAMBDA {
        amx_.store<Amx::kSums + t>(sums[0] + (first + t) * kTileSize, sizeof(Scores));
      });
    });
  }

  // The weighted sums of V vectors of dimensions.
  template <int V>
  TREADLE_INLINE void sum_values_on_amx(const Query* queries, int count, const Weights* weights, int num_positions,
                                        int first_dimension) const {
    unroll<V>([&](auto v) TREADLE_LAMBDA { amx_.zero<Amx::kSums + v>(); });
    for (int position = 0; position < num_positions; position += kDepth) {
      amx_.load<Amx::kLeft>(weights[0] + position, sizeof(Weights));
      unroll<V>([&](auto v) TREADLE_LAMBDA {
        amx_.stream<Amx::kRight + v % 2>(values_ + position * size_ + 4 * (first_dimension + v * kLanes), 4 * size_);
        amx_.multiply<Amx::kSums + v, Amx::kLeft, Amx::kRight + v % 2, /*kLeftIsSigned=*/false>();
      });
    }
    Ints sums[kQueryTile][V];
    unroll<V>([&](auto v) TREADLE_LAMBDA { amx_.store<Amx::kSums + v>(&sums[0][v], sizeof sums[0]); });
    for (int q = 0; q < count; ++q)
      for (int v = 0; v < V; ++v) write_values(queries[q], first_dimension + v * kLanes, sums[q][v]);
  }

  const Amx amx_;
  // Too large for the stack, since the caller's thread runs items too. Whatever lies past the span meets zero weights.
  alignas(kCacheLine) static inline thread_local std::byte threads_values_[kSpanSize * kMaxSize];
  std::byte* const values_ = threads_values_;
};

}  // namespace treadle::TREADLE_ISA
#endif
