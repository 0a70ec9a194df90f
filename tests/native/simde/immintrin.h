// Stands in for the compiler's header, so that a CPU without AVX-512 can run that path through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

#define __AVX512BF16__ 1
#define __m512bh simde__m512bh

// SIMDe has these two only at half the width. The kernels use them with every lane set.
inline __m512 _mm512_maskz_cvtph_ps(int, __m256i halves) {
  __m128i parts[2];
  std::memcpy(parts, &halves, sizeof parts);
  const __m256 floats[] = {_mm256_cvtph_ps(parts[0]), _mm256_cvtph_ps(parts[1])};
  return _mm512_loadu_ps(floats);
}

inline __m256i _mm512_maskz_cvtps_ph(int, __m512 floats, int) {
  __m256 parts[2];
  std::memcpy(parts, &floats, sizeof parts);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], 0), _mm256_cvtps_ph(parts[0], 0));
}
