// 64-bit Arm with the dot-product extension, and the same with the int8 matrix product.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kMatmulVectors = 2;
constexpr int kAttentionVectors = 4;
constexpr int kLongSumRows = 8;

TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TREADLE_INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }
TREADLE_INLINE Floats load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
TREADLE_INLINE void store_f16(void* to, Floats value) { store(to, vcvt_f16_f32(value)); }
TREADLE_INLINE Words load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
TREADLE_INLINE void store_int8(void* to, Ints value) {
  const int16x4_t shorts = vmovn_s32(value);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}
TREADLE_INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}
TREADLE_INLINE Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  return vusdotq_s32(sum, uint8x16_t(unsigned_bytes), int8x16_t(signed_bytes));
#else
  // Adding 128 makes the signed bytes unsigned, and what that adds to the sum is taken off again.
  const uint8x16_t bytes = uint8x16_t(unsigned_bytes), offset = vdupq_n_u8(128);
  const uint32x4_t excess = vdotq_u32(uint32x4_t{}, bytes, offset);
  return Ints(vdotq_u32(uint32x4_t(sum) - excess, bytes, uint8x16_t(signed_bytes) ^ offset));
#endif
}

TREADLE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  const int32x4_t low = vmull_s16(vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
  return vaddq_s32(sum, vpaddq_s32(low, vmull_high_s16(int16x8_t(a), int16x8_t(b))));
}

// Arm multiplies signed by signed, so the zero point comes off the codes and needs no correction.
template <int Bits>
struct CodeDot {
  static constexpr bool kNeedsCorrection = false;
  static TREADLE_INLINE Ints prepare(Words codes) {
    return Ints(vsubq_u8(uint8x16_t(codes), vdupq_n_u8(1 << (Bits - 1))));
  }
  static TREADLE_INLINE Ints start(int32_t first) { return splat(first); }
  static TREADLE_INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return vdotq_s32(sum, int8x16_t(weights), int8x16_t(inputs));
  }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t) { return sum; }
};

#ifdef __ARM_FEATURE_MATMUL_INT8
#define TREADLE_HAS_PAIR_DOT
// CodeDot's steps for two rows at once. smmla multiplies two rows by two outputs, over eight inputs.
template <int Steps>
TREADLE_INLINE void pair_dot(const Ints (&weights)[Steps], const int32_t* first, const int32_t* second,
                             Ints& first_sums, Ints& second_sums) {
  int32x4_t low{}, high{};
  unroll<Steps / 2>([&](auto pair) TREADLE_LAMBDA {
    const int8x16_t inputs = vcombine_s8(load<int8x8_t>(first + 2 * pair), load<int8x8_t>(second + 2 * pair));
    low = vmmlaq_s32(low, inputs, int8x16_t(vzip1q_s32(weights[2 * pair], weights[2 * pair + 1])));
    high = vmmlaq_s32(high, inputs, int8x16_t(vzip2q_s32(weights[2 * pair], weights[2 * pair + 1])));
  });
  first_sums += Ints(vzip1q_s64(int64x2_t(low), int64x2_t(high)));
  second_sums += Ints(vzip2q_s64(int64x2_t(low), int64x2_t(high)));
}
#endif

}  // namespace treadle::TREADLE_ISA
