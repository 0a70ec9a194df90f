// AVX-512 with VNNI, and the same with the bfloat16 dot product.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 16
#include "vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kMatmulVectors = 2;
constexpr int kAttentionVectors = 4;
constexpr int kLongSumRows = 8;

TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TREADLE_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
TREADLE_INLINE Floats load_f16(const void* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
TREADLE_INLINE void store_f16(void* to, Floats value) {
  store(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}
TREADLE_INLINE Words load_uint16(const void* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
}
TREADLE_INLINE void store_int8(void* to, Ints value) { store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(value))); }
TREADLE_INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), __m512i(indices)));
}
TREADLE_INLINE Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}

TREADLE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

template <int Bits>
struct CodeDot {
  static constexpr bool kNeedsCorrection = true;
  static TREADLE_INLINE Ints prepare(Words codes) { return Ints(codes); }
  static TREADLE_INLINE Ints start(int32_t first) { return splat(first); }
  static TREADLE_INLINE Ints step(Ints sum, Ints codes, Ints inputs) { return dot_bytes(sum, codes, inputs); }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t) { return sum; }
};

#ifdef __AVX512BF16__
#define TREADLE_HAS_BF16_DOT
// Two multiply-adds in each lane, the upper halves first.
TREADLE_INLINE Floats bf16_dot(Floats sum, Ints weights, Ints inputs) {
  return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(inputs));
}
#endif

}  // namespace treadle::TREADLE_ISA
