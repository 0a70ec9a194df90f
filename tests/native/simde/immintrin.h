// Stands in for the compiler's header, so that a CPU without AVX-512 can run that path through SIMDe.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Debian's SIMDe lacks the conversions below, and does not fuse. The kernels use them with every lane set.
typedef _Float16 SimdeHalves __attribute__((vector_size(32)));
typedef int8_t SimdeBytes __attribute__((vector_size(16)));
typedef uint16_t SimdeShorts __attribute__((vector_size(32)));
typedef int32_t SimdeInts __attribute__((vector_size(64)));
#undef _mm512_fmadd_ps

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

inline __m512 _mm512_maskz_cvtph_ps(int, __m256i halves) {
  return __builtin_convertvector(SimdeHalves(halves), __m512);
}

#define _mm512_maskz_cvtepi32_epi8(mask, ints) __builtin_convertvector(SimdeInts(ints), SimdeBytes)
#define _mm512_maskz_cvtepu16_epi32(mask, shorts) __builtin_convertvector(SimdeShorts(shorts), SimdeInts)
#define _mm512_maskz_cvtps_ph(mask, floats, rounding) __builtin_convertvector(floats, SimdeHalves)
