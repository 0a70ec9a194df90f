// AVX2 with FMA and F16C, and the same with AVX-VNNI's integer dot product.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kMatmulVectors = 1;
constexpr int kAttentionVectors = 2;

TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TREADLE_INLINE bool any(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }
TREADLE_INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TREADLE_INLINE void store_f16(void* to, Floats value) { store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
TREADLE_INLINE Words load_uint16(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
TREADLE_INLINE void store_int8(void* to, Ints value) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
TREADLE_INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

#ifdef __AVXVNNI__

constexpr int kLongSumRows = 6;

TREADLE_INLINE Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(unsigned_bytes), __m256i(signed_bytes)));
}

TREADLE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

template <int Bits>
struct CodeDot {
  static constexpr bool kNeedsCorrection = true;
  static TREADLE_INLINE Ints prepare(Words codes) { return Ints(codes); }
  static TREADLE_INLINE Ints start(int32_t first) { return splat(first); }
  static TREADLE_INLINE Ints step(Ints sum, Ints codes, Ints inputs) { return dot_bytes(sum, codes, inputs); }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t) { return sum; }
};

#else

constexpr int kLongSumRows = 4;

TREADLE_INLINE Ints widen_pairs(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

// Stops the compiler from turning a chain of additions into a tree, for which there are too few registers.
TREADLE_INLINE Ints in_order(Ints sum) {
  asm("" : "+x"(sum));
  return sum;
}

// Two products of whole bytes would saturate maddubs, so the bytes are widened first.
TREADLE_INLINE Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  const __m256i signed_even = _mm256_srai_epi16(_mm256_slli_epi16(__m256i(signed_bytes), 8), 8);
  const __m256i signed_odd = _mm256_srai_epi16(__m256i(signed_bytes), 8);
  sum = in_order(sum + Ints(_mm256_madd_epi16(__m256i(unsigned_bytes & 0x00ff00ff), signed_even)));
  return in_order(sum + Ints(_mm256_madd_epi16(_mm256_srli_epi16(__m256i(unsigned_bytes), 8), signed_odd)));
}

TREADLE_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return in_order(Ints(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(a), __m256i(b)))));
}

template <int Bits>
struct CodeDot {
  static_assert(4 * ((1 << Bits) - 1) * 127 <= INT16_MAX);
  static constexpr bool kNeedsCorrection = true;
  static TREADLE_INLINE Ints prepare(Words codes) { return Ints(codes); }
  static TREADLE_INLINE Ints start(int32_t first) { return splat(first); }
  static TREADLE_INLINE Ints step(Ints sum, Ints codes, Ints inputs) {
    return in_order(sum + widen_pairs(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs))));
  }
  static TREADLE_INLINE Ints two_steps(Ints sum, const Ints* codes, const Ints* inputs) {
    const __m256i first = _mm256_maddubs_epi16(__m256i(codes[0]), __m256i(inputs[0]));
    const __m256i second = _mm256_maddubs_epi16(__m256i(codes[1]), __m256i(inputs[1]));
    return in_order(sum + widen_pairs(_mm256_add_epi16(first, second)));
  }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t) { return sum; }
};

// A whole group of codes of up to four bits fits in int16, so it is widened once.
template <int Bits>
  requires(Bits <= 4)
struct CodeDot<Bits> {
  static_assert(kGroupSize / 2 * 15 * 127 <= INT16_MAX);
  static constexpr bool kNeedsCorrection = true;
  static TREADLE_INLINE Ints prepare(Words codes) { return Ints(codes); }
  static TREADLE_INLINE Ints start(int32_t) { return Ints{}; }
  static TREADLE_INLINE Ints step(Ints sum, Ints codes, Ints inputs) {
    return in_order(Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)))));
  }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t first) { return widen_pairs(__m256i(sum)) + first; }
};

// Two products of 8-bit unsigned codes would saturate int16, so the weight's sign moves to the input.
template <>
struct CodeDot<8> {
  static constexpr bool kNeedsCorrection = false;
  static TREADLE_INLINE Ints prepare(Words codes) { return Ints(codes ^ 0x80808080); }
  static TREADLE_INLINE Ints start(int32_t first) { return splat(first); }
  static TREADLE_INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
    const __m256i flipped = _mm256_sign_epi8(__m256i(inputs), __m256i(weights));
    return in_order(sum + widen_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), flipped)));
  }
  static TREADLE_INLINE Ints finish(Ints sum, int32_t) { return sum; }
};

#endif

}  // namespace treadle::TREADLE_ISA
