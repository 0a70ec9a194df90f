// The path that any CPU runs. It also documents what every ISA header provides.
#pragma once

#include <cmath>

#define TREADLE_LANES 4
#include "vector.h"

namespace treadle::TREADLE_ISA {

// Register tiles: vectors of outputs in a matrix product, vectors beside six queries in float attention, and rows
// beside two vectors in a long integer sum.
constexpr int kMatmulVectors = 1;
constexpr int kAttentionVectors = 2;
constexpr int kLongSumRows = 2;

#ifdef __x86_64__
// One rounding, as the hardware paths have. The CPU may lack the instruction, and MinGW's std::fma rounds more often.
// A product of floats is exact in a double. The sum is rounded to odd, which leaves the rounding to a float unspoilt.
__attribute__((noinline)) inline Floats fma(Floats a, Floats b, Floats c) {
  using Doubles = VectorOf<double, kLanes>::type;
  using Bits = VectorOf<uint64_t, kLanes>::type;
  const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
  const Doubles term = __builtin_convertvector(c, Doubles), sum = product + term;
  const Doubles added = sum - product, error = (product - (sum - added)) + (term - added);
  // The error counts if it lies between zero and infinity. It is a NaN if the sum is not finite.
  constexpr uint64_t kInfinityBits = uint64_t{0x7ff} << 52;
  const Bits magnitude = Bits(error) << 1 >> 1, is_inexact = (-magnitude & (magnitude - kInfinityBits)) >> 63;
  const Bits went_outwards = (Bits(error) ^ Bits(sum)) >> 63 & is_inexact;
  return __builtin_convertvector(Doubles((Bits(sum) - went_outwards) | is_inexact), Floats);
}
#else
// One rounding, as the other paths have.
TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}
#endif

TREADLE_INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

TREADLE_INLINE Words load_uint16(const void* from) {
  return __builtin_convertvector(load<VectorOf<uint16_t, kLanes>::type>(from), Words);
}

TREADLE_INLINE Floats load_f16(const void* from) {
  const Words half = load_uint16(from);
  const Words magnitude = (half & 0x7fff) << 13;
  // The product moves the exponent's bias, and normalises subnormals on the way.
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

// Rounds to nearest, ties to even. The value is NaN or within f16's range.
TREADLE_INLINE void store_f16(void* to, Floats value) {
  const Words magnitude = Words(value) & 0x7fffffff;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  constexpr uint32_t kLeastNormalF16 = 0x38800000, kInfinityBits = 0x7f800000, kF16Nan = 0x7e00;
  const Words finite = magnitude < kLeastNormalF16 ? subnormal : normal;
  const Words half = magnitude > kInfinityBits ? Words{} + kF16Nan : finite;
  store(to, __builtin_convertvector(half | (Words(value) >> 16 & 0x8000), VectorOf<uint16_t, kLanes>::type));
}

// The lowest byte of each lane.
TREADLE_INLINE void store_int8(void* to, Ints value) {
  store(to, __builtin_convertvector(value, VectorOf<int8_t, kLanes>::type));
}

// Replaces each byte, which is below 16, with its entry in the table.
TREADLE_INLINE Words look_up(const uint8_t* table, Words indices) {
  auto bytes = VectorOf<uint8_t, 4 * kLanes>::type(indices);
  for (int index = 0; index < 4 * kLanes; ++index) bytes[index] = table[bytes[index]];
  return Words(bytes);
}

// Adds to each lane the four products of its bytes.
TREADLE_INLINE Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  using Shorts = VectorOf<int16_t, 2 * kLanes>::type;
  const Ints even = Ints((Shorts(unsigned_bytes) & 0xff) * (Shorts(Words(signed_bytes) << 8) >> 8));
  const Ints odd = Ints((Shorts(unsigned_bytes) >> 8 & 0xff) * (Shorts(signed_bytes) >> 8));
  return sum + (even >> 16) + (Ints(Words(even) << 16) >> 16) + (odd >> 16) + (Ints(Words(odd) << 16) >> 16);
}

// Adds to each lane the products of its two signed 16-bit halves in `a` and `b`. The sum wraps around.
TREADLE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  const Ints low = (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16), high = (a >> 16) * (b >> 16);
  return Ints(Words(sum) + Words(low) + Words(high));
}

// Sums a group's products of unsigned weight codes and signed inputs, four in each lane at a step.
// The sum starts from `first`, which start or finish adds. If prepare leaves the zero point on the codes, the caller
// corrects for that in `first`.
template <int Bits>
struct CodeDot {
  static constexpr bool kNeedsCorrection = true;
  static TREADLE_INLINE Ints prepare(Words codes) { return Ints(codes); }
  static TREADLE_INLINE Ints start(int32_t first) { return splat(first); }
  static TREADLE_INLINE Ints step(Ints sum, Ints codes, Ints inputs) { return dot_bytes(sum, codes, inputs); }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t) { return sum; }
};

}  // namespace treadle::TREADLE_ISA
