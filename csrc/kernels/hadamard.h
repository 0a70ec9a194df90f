// A Hadamard rotation with fixed random signs. It spreads a few huge values over all their neighbours, so that one
// scale suits hundreds of them. Rotating both sides of a dot product leaves the product as it was.
#pragma once

#include <array>

#include "math.h"

namespace treadle::TREADLE_ISA {

// Random signs, times the factor that makes the transform of N values keep their length.
template <int N>
alignas(kCacheLine) constexpr auto kHadamardFactors = [] {
  constexpr int kStages = std::countr_zero(unsigned(N));
  constexpr float kInverseRoot = (kStages % 2 ? 0.707106781f : 1.0f) / (1 << kStages / 2);
  std::array<float, N> factors{};
  uint32_t random = 1;
  for (float& factor : factors) {
    random = random * 1664525 + 1013904223;
    factor = random >> 31 ? -kInverseRoot : kInverseRoot;
  }
  return factors;
}();

// Each pair of lanes that lie kDistance apart becomes its sum and its difference.
template <int kDistance>
TREADLE_INLINE Floats butterfly(Floats value) {
  const Floats signs = (lane_indices() & kDistance) != 0 ? splat(-1.0f) : splat(1.0f);
  return fma(value, signs, shuffle(value, value, [](int lane) { return lane ^ kDistance; }));
}

// The stages go from the nearest pairs to the farthest, whether those lie in one vector or in two.
template <int N, bool kInverse>
void hadamard_piece(const float* from, float* to) {
  constexpr int kVectors = N / kLanes;
  const float* factors = kHadamardFactors<N>.data();
  Floats vectors[kVectors];
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) {
    Floats value = kInverse ? load(from + v * kLanes) : load(from + v * kLanes) * load(factors + v * kLanes);
    unroll<std::countr_zero(unsigned(kLanes))>([&](auto stage)
                                                   TREADLE_LAMBDA { value = butterfly<1 << stage>(value); });
    vectors[v] = value;
  }
  unroll<std::countr_zero(unsigned(kVectors))>([&](auto stage) TREADLE_LAMBDA {
    constexpr int kDistance = 1 << stage;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      if (v & kDistance) continue;
      const Floats low = vectors[v], high = vectors[v + kDistance];
      vectors[v] = low + high;
      vectors[v + kDistance] = low - high;
    }
  });
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v)
    store(to + v * kLanes, kInverse ? vectors[v] * load(factors + v * kLanes) : vectors[v]);
}

// `count` is a multiple of 16. It is covered with pieces of a power of two, the longest first. `to` may be `from`.
template <bool kInverse = false, int kLongest = kRotatedInputs>
TREADLE_INLINE void hadamard(const float* from, int count, float* to) {
  for (; count >= kLongest; count -= kLongest, from += kLongest, to += kLongest)
    hadamard_piece<kLongest, kInverse>(from, to);
  if constexpr (kLongest > 16) hadamard<kInverse, kLongest / 2>(from, count, to);
}

TREADLE_INLINE void undo_hadamard(float* values, int count) { hadamard<true>(values, count, values); }

}  // namespace treadle::TREADLE_ISA
