// The gated delta rule on a float32 matrix, which every token rewrites.
#pragma once

#include "delta_tokens.h"

namespace treadle::TREADLE_ISA {

class FloatDeltaMatrix {
 public:
  FloatDeltaMatrix(const DeltaHeadLayout& layout, float* state) : layout_(layout), state_(state) {}

  int room() const { return kMaxPending; }

  // A strip stays in the first-level cache for all the tokens.
  void advance(const DeltaTokens& tokens) {
    float overlaps[kMaxPending];
    for (int token = 0; token < tokens.count; ++token)
      overlaps[token] = dot(tokens.queries[token], tokens.keys[token], layout_.key_size);
    for (int strip = 0; strip < layout_.value_size; strip += kDeltaStrip)
      for (int token = 0; token < tokens.count; ++token)
        for (int first = 0; first < kDeltaStrip; first += kVectors * kLanes)
          step(tokens, token, overlaps[token], state_ + layout_.strip_offset(strip) + first,
               tokens.values[token] + strip + first);
  }

 private:
  static constexpr int kVectors = 2;

  // The output is worked out from the old columns and the change, which saves a pass over the new ones.
  TREADLE_INLINE void step(const DeltaTokens& tokens, int token, float query_dot_key, float* columns, float* values) {
    const float *query = tokens.queries[token], *key = tokens.keys[token];
    const float decay = tokens.decays[token], beta = tokens.betas[token];
    const int size = layout_.key_size;
    // Even and odd keys have sums of their own, which keeps enough multiply-adds in flight.
    Floats by_key[2][kVectors] = {}, by_query[2][kVectors] = {}, change[kVectors];
    for (int index = 0; index < size; index += 2) {
      unroll<2 * kVectors>([&](auto part) TREADLE_LAMBDA {
        constexpr int kOdd = part / kVectors, kVector = part % kVectors;
        const Floats stored = load(columns + (index + kOdd) * kDeltaStrip + kVector * kLanes);
        by_key[kOdd][kVector] = fma(stored, splat(key[index + kOdd]), by_key[kOdd][kVector]);
        by_query[kOdd][kVector] = fma(stored, splat(query[index + kOdd]), by_query[kOdd][kVector]);
      });
    }
    unroll<kVectors>([&](auto v) TREADLE_LAMBDA {
      change[v] = (load(values + v * kLanes) - (by_key[0][v] + by_key[1][v]) * decay) * beta;
      store(values + v * kLanes, fma(change[v], splat(query_dot_key), (by_query[0][v] + by_query[1][v]) * decay));
    });
    for (int index = 0; index < size; ++index) {
      const Floats element = splat(key[index]);
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA {
        float* stored = columns + index * kDeltaStrip + v * kLanes;
        // A decoding step waits for memory, and the next strip follows this one.
        if constexpr (v * kLanes % 16 == 0) prefetch_far(stored + size * kDeltaStrip);
        store(stored, fma(change[v], element, load(stored) * decay));
      });
    }
  }

  DeltaHeadLayout layout_;
  float* state_;
};

}  // namespace treadle::TREADLE_ISA
