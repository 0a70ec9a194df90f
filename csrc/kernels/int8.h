// What products and attention share of 8-bit arithmetic: rounding to int8, and long sums that stay in registers.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

constexpr int kInt8Limit = 127;

// Turns four signed bytes into unsigned codes, which are greater by 128.
constexpr uint32_t add_zero_point(uint32_t bytes) { return bytes ^ 0x80808080; }

// The step between neighbouring codes, if the largest of the values is to get the largest code. A NaN among the values
// makes it NaN, and so reaches the output.
TREADLE_INLINE float int8_scale(const float* values, int count) {
  return max(1e-30f, largest_magnitude(values, count)) * (1.0f / kInt8Limit);
}

// Rounds each value to a multiple of the scale, and gives those multiples to put(index, Ints). Returns their sum.
template <class Put>
TREADLE_INLINE int32_t round_to_scale(const float* values, int count, float scale, Put put) {
  const Floats inverse = splat(1 / scale);
  Words sums{};
  for (int index = 0; index < count; index += kLanes) {
    const Ints codes = round_to_ints(load(values + index) * inverse);
    sums += Words(codes);
    put(index, codes);
  }
  // The codes of NaNs are arbitrary, and must not overflow what is made of the sum. True sums fit in these 20 bits.
  static_assert(max(kMaxHeadSize, kRotatedInputs) * kInt8Limit < 1 << 19);
  return int32_t(reduce(sums, add) << 12) >> 12;
}

// What a sum of CodeDot<Bits> starts from, so that the codes' zero point leaves no trace. `sum` is that of the signed
// operand.
template <int Bits>
TREADLE_INLINE int32_t zero_point_correction(int32_t sum) {
  return CodeDot<Bits>::kNeedsCorrection ? -(1 << (Bits - 1)) * sum : 0;
}

// Adds Steps steps to a tile of sums. In each, the lanes of codes_at(v, step) multiply word_at(r, step), byte by byte.
template <class Dot, int Steps, int R, int V, class CodesAt, class WordAt>
TREADLE_INLINE void add_dots(Ints (&sums)[R][V], CodesAt codes_at, WordAt word_at) {
  // Without an instruction for the dot product, narrow codes let two steps share their widening.
  constexpr int kTogether = requires(Ints two[2]) { Dot::two_steps(Ints{}, two, two); } ? 2 : 1;
#pragma GCC unroll 8
  for (int step = 0; step < Steps; step += kTogether) {
    Ints codes[V][kTogether];
    for_each_sum<V, kTogether>([&](auto v, auto s)
                                   TREADLE_LAMBDA { codes[v][s] = Dot::prepare(codes_at(v, step + s)); });
    unroll<R>([&](auto r) TREADLE_LAMBDA {
      Ints words[kTogether];
      for (int s = 0; s < kTogether; ++s) words[s] = splat(int32_t(word_at(r, step + s)));
      for (int v = 0; v < V; ++v) {
        if constexpr (kTogether == 2)
          sums[r][v] = Dot::two_steps(sums[r][v], codes[v], words);
        else
          sums[r][v] = Dot::step(sums[r][v], codes[v][0], words[0]);
      }
    });
  }
}

}  // namespace treadle::TREADLE_ISA
