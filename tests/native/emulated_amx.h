// Stands in for csrc/isa/amx.h, so that a CPU without AMX can run its kernels, and a sanitizer can see what they read.
#pragma once

#include "../../csrc/isa/avx512.h"

#define TREADLE_HAS_AMX

namespace treadle::TREADLE_ISA {

class Amx {
 public:
  static constexpr int kRows = 16;
  static constexpr int kSums = 0, kLeft = 4, kRight = 6;

  Amx() {}

  template <int Register>
  void zero() const {
    for (Ints& row : registers_[Register]) row = Ints{};
  }

  template <int Register>
  void load(const void* from, size_t stride) const {
    for (int row = 0; row < kRows; ++row)
      std::memcpy(&registers_[Register][row], static_cast<const std::byte*>(from) + row * stride, sizeof(Ints));
  }

  template <int Register>
  void stream(const void* from, size_t stride) const {
    load<Register>(from, stride);
  }

  template <int Register>
  void store(void* to, size_t stride) const {
    for (int row = 0; row < kRows; ++row)
      std::memcpy(static_cast<std::byte*>(to) + row * stride, &registers_[Register][row], sizeof(Ints));
  }

  template <int Sums, int Left, int Right, bool kLeftIsSigned = true>
  void multiply() const {
    for (int row = 0; row < kRows; ++row) {
      Ints sums = registers_[Sums][row];
      for (int step = 0; step < kRows; ++step) {
        const Ints left = splat(registers_[Left][row][step]), right = registers_[Right][step];
        sums = kLeftIsSigned ? dot_bytes(sums, right, left) : dot_bytes(sums, left, right);
      }
      registers_[Sums][row] = sums;
    }
  }

 private:
  mutable Ints registers_[8][kRows];
};

}  // namespace treadle::TREADLE_ISA
