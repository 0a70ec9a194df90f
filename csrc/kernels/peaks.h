// Loops that do nothing but read memory or multiply, to show what the machine could do at best.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// Stops the compiler from dropping the work that made a value.
template <class V>
TREADLE_INLINE void keep(V value) {
  asm volatile("" : : "m"(value));
}

inline void read_memory(const std::byte* data, size_t bytes) {
  Words seen{};
  for (size_t line = 0; line < bytes; line += kCacheLine) {
    __builtin_prefetch(data + line + 4096);
    unroll<kCacheLine / sizeof(Words)>([&](auto v)
                                           TREADLE_LAMBDA { seen |= load<Words>(data + line + v * sizeof(Words)); });
  }
  keep(seen);
}

// Each sum feeds its own next product, so that the compiler can hoist nothing.
template <class Sum, class Step>
int64_t repeat_steps(int rounds, int products_per_lane, Step step) {
  constexpr int kChains = 12;
  Sum sums[kChains] = {};
  asm volatile("" : "+m"(sums));
  Sum held[kChains];
  unroll<kChains>([&](auto chain) TREADLE_LAMBDA { held[chain] = sums[chain]; });
  for (int round = 0; round < rounds; ++round)
    unroll<kChains>([&](auto chain) TREADLE_LAMBDA { held[chain] = step(held[chain]); });
  unroll<kChains>([&](auto chain) TREADLE_LAMBDA { keep(held[chain]); });
  return int64_t(rounds) * kChains * kLanes * products_per_lane;
}

#ifdef TREADLE_HAS_AMX
// The operands are not zeros, which would take less power and so allow a faster clock.
inline int64_t repeat_on_amx(int rounds) {
  Words operand[Amx::kRows];
  for (int row = 0; row < Amx::kRows; ++row) operand[row] = Words(lane_indices() + row * kLanes) * 0x9e3779b1;
  const Amx amx;
  amx.load<Amx::kLeft>(operand, sizeof(Words));
  amx.load<Amx::kRight>(operand, sizeof(Words));
  constexpr int kChains = 4;
  unroll<kChains>([&](auto chain) TREADLE_LAMBDA { amx.zero<Amx::kSums + chain>(); });
  for (int round = 0; round < rounds; ++round)
    unroll<kChains>([&](auto chain) TREADLE_LAMBDA { amx.multiply<Amx::kSums + chain, Amx::kLeft, Amx::kRight>(); });
  return int64_t(rounds) * kChains * Amx::kRows * Amx::kRows * sizeof(Words);
}
#endif

// Returns how many multiply-adds it did, with the fastest instructions for codes or floats of the format's kind.
inline int64_t multiply_at_peak(Format format, int rounds) {
#ifdef TREADLE_HAS_AMX
  // A round on AMX takes about ten times as long.
  if (traits(format).is_rotated()) return repeat_on_amx(rounds / 10);
#endif
  const Ints weights = lane_indices();
  if (traits(format).bits == 8)
    return repeat_steps<Ints>(rounds, 4, [=](Ints sum) { return CodeDot<8>::step(sum, weights, sum); });
  if (traits(format).is_quantised())
    return repeat_steps<Ints>(rounds, 4, [=](Ints sum) { return CodeDot<4>::step(sum, weights, sum); });
#ifdef TREADLE_HAS_BF16_DOT
  if (format == Format::bf16)
    return repeat_steps<Floats>(rounds, 2, [=](Floats sum) { return bf16_dot(sum, weights, Ints(sum)); });
#endif
  return repeat_steps<Floats>(rounds, 1, [](Floats sum) { return fma(sum, sum, sum); });
}

}  // namespace treadle::TREADLE_ISA
