// 64-bit Arm with the dot-product extension.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kMatmulVectors = 2;
constexpr int kAttentionVectors = 4;

TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TREADLE_INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }
TREADLE_INLINE Floats load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
TREADLE_INLINE void store_f16(void* to, Floats value) { store(to, vcvt_f16_f32(value)); }
TREADLE_INLINE void store_int8(void* to, Ints value) {
  const int16x4_t shorts = vmovn_s32(value);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

// Arm multiplies signed by signed, so the zero point comes off the codes and needs no correction.
template <int Bits>
struct CodeDot {
  static TREADLE_INLINE Ints prepare(Words codes) {
    return Ints(vsubq_u8(uint8x16_t(codes), vdupq_n_u8(1 << (Bits - 1))));
  }
  static TREADLE_INLINE Ints start(int32_t) { return Ints{}; }
  static TREADLE_INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    return vdotq_s32(sum, int8x16_t(weights), int8x16_t(inputs));
  }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t) { return sum; }
};

}  // namespace treadle::TREADLE_ISA
