// AVX-512, and AMX's products of matrices of bytes.
#pragma once

#include "avx512.h"

#define TREADLE_HAS_AMX

namespace treadle::TREADLE_ISA {

// AMX's eight registers, for as long as this object lives. Each holds kRows vectors. Other libraries may use them on
// the same thread, so they are configured every time.
//
// GCC's intrinsics take no constant expression for a register, and do not tell the compiler that they read memory.
class Amx {
 public:
  static constexpr int kRows = 16;
  // The first of four registers for sums, of two for left operands, and of two for right ones.
  static constexpr int kSums = 0, kLeft = 4, kRight = 6;

  Amx() {
    struct alignas(64) Configuration {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
  }
  Amx(const Amx&) = delete;
  ~Amx() { asm volatile("tilerelease"); }

  template <int Register>
  TREADLE_INLINE void zero() const {
    asm volatile("tilezero %%tmm%c0" : : "i"(Register));
  }

  template <int Register>
  TREADLE_INLINE void load(const void* from, size_t stride) const {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Register) : "memory");
  }

  // A load of what need not stay in the first-level cache.
  template <int Register>
  TREADLE_INLINE void stream(const void* from, size_t stride) const {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Register) : "memory");
  }

  template <int Register>
  TREADLE_INLINE void store(void* to, size_t stride) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(Register) : "memory");
  }

  // For every row and step: Sums[row] += the dot_bytes of Right[step] and word `step` of Left[row]. The bytes of one
  // operand are signed, and those of the other are not.
  template <int Sums, int Left, int Right, bool kLeftIsSigned = true>
  TREADLE_INLINE void multiply() const {
    if constexpr (kLeftIsSigned)
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    else
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
};

}  // namespace treadle::TREADLE_ISA
