// Reads the scales of one group of weights, for a vector of rows. format.h says what each kind of Scales stores.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// A weight is (code - kZeroPoint) * scale + offset. Each equal part of the group has its own scale and offset.
template <Format kFormat, int kZeroPoint>
struct GroupScales {
  static constexpr Scales kKind = traits(kFormat).scales;
  static constexpr int kParts = traits(kFormat).scales_per_group;

  Floats scales[kParts], offsets[kParts];

  // `index` is that of the group among those that its header serves.
  TREADLE_INLINE void read(const std::byte* group, const std::byte* header, int index, int place) {
    const std::byte* stored = group + code_bytes(kFormat);
    if constexpr (kKind == Scales::f16) {
      scales[0] = f16_at(stored, 0, place);
    } else if constexpr (kKind == Scales::f16_and_least) {
      scales[0] = f16_at(stored, 0, place);
      offsets[0] = scales[0] * float(kZeroPoint) + f16_at(stored, 1, place);
    } else if constexpr (kKind == Scales::signed_bytes) {
      const Words bytes = kParts == 2 ? load_uint16(stored + 2 * place) : load_uint8(stored + place);
      unroll<kParts>([&](auto part) TREADLE_LAMBDA {
        scales[part] = f16_at(header, 0, place) * to_floats(Ints(bytes << (24 - 8 * part)) >> 24);
      });
    } else if constexpr (kKind == Scales::with_minimum) {
      constexpr int kBits = 8 / kParts, kMask = (1 << kBits) - 1;
      const Ints fields = Ints(load_uint16(stored + 2 * place));
      unroll<kParts>([&](auto part) TREADLE_LAMBDA {
        const Ints pair = fields >> 8 * part;
        const Ints minimum = part + 1 == kParts ? pair >> kBits : pair >> kBits & kMask;
        scales[part] = f16_at(header, 0, place) * to_floats(pair & kMask);
        offsets[part] = scales[part] * float(kZeroPoint) - f16_at(header, 1, place) * to_floats(minimum);
      });
    } else if constexpr (kKind == Scales::with_zero_point) {
      constexpr uint32_t kMask = (1 << kZeroPointBits) - 1;
      if constexpr (header_bytes(kFormat) > 0) stored = header + shared_scale_offset(kFormat, index);
      const Words last_byte = load_uint8(stored + 2 * kPanelRows + place);
      scales[0] = Floats(load_uint16(stored + 2 * place) << 16 | (last_byte & ~kMask) << 8);
      offsets[0] = scales[0] * to_floats(kZeroPoint - Ints(last_byte & kMask));
    } else {
      static_assert(kKind == Scales::exponent);
      // The half undoes the doubling of MXFP4's codes.
      scales[0] = Floats(load_uint8(stored + place) << 23) * 0.5f;
    }
  }

 private:
  static TREADLE_INLINE Floats f16_at(const std::byte* arrays, int array, int place) {
    return load_f16(arrays + 2 * (array * kPanelRows + place));
  }

  // GCC would go through the lanes one by one, if it were to widen them in one step.
  static TREADLE_INLINE Words load_uint8(const std::byte* from) {
    const auto bytes = load<VectorOf<uint8_t, kLanes>::type>(from);
    return __builtin_convertvector(__builtin_convertvector(bytes, VectorOf<uint16_t, kLanes>::type), Words);
  }
};

}  // namespace treadle::TREADLE_ISA
