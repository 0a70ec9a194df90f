// Packing: puts codes and scales where layout.h says that they lie, and changes no value. Every producer of quantised
// weights ends here: kernels/quantiser.h makes them from floats, and kernels/stored_blocks.h reads a checkpoint's.
#pragma once

#include <cstring>

#include "layout.h"

namespace treadle {

// Four codes fit in a 32-bit word while each still has a byte.
constexpr int kCodeWords = kGroupSize / 4;
constexpr uint32_t kLowBitOfEachByte = 0x01010101;

// One group of weights that is quantised but not yet packed. `Word` is uint32_t for one row, or a vector of them for
// neighbouring rows of a panel.
template <class Word>
struct QuantisedGroup {
  Word codes[kCodeWords];  // an unsigned byte for each input, the first input in the lowest byte
  Word scale;              // the format's scale_bytes, from the lowest byte on
  Word header;             // the same for the one or two f16 of the header that serves the group
};

// The writer for one row of a panel.
struct RowWriter {
  int place;

  template <class Element>
  inline __attribute__((always_inline)) void write(std::byte* array, uint32_t word) const {
    const Element element = word;
    std::memcpy(array + place * sizeof element, &element, sizeof element);
  }
};

// Writes `Bits` bits of every code, from bit `From` on. A byte of the plane takes them from several words of codes,
// the earliest lowest.
template <int Bits, int From, class Word, class Writer>
inline __attribute__((always_inline)) void pack_plane(const QuantisedGroup<Word>& group, std::byte* plane,
                                                      const Writer& writer) {
  constexpr int kCodesPerByte = 8 / Bits;
  constexpr uint32_t kMask = kLowBitOfEachByte * ((1 << Bits) - 1);
#pragma GCC unroll 8
  for (int step = 0; step < kCodeWords / kCodesPerByte; ++step) {
    Word packed{};
#pragma GCC unroll 8
    for (int index = 0; index < kCodesPerByte; ++index)
      packed |= (group.codes[step * kCodesPerByte + index] >> From & kMask) << (index * Bits);
    writer.template write<uint32_t>(plane + step * kStepBytes, packed);
  }
}

template <Format kFormat, class Word, class Writer>
inline __attribute__((always_inline)) void pack_codes(const QuantisedGroup<Word>& group, std::byte* to,
                                                      const Writer& writer) {
  constexpr FormatTraits kTraits = traits(kFormat);
  pack_plane<kTraits.low_bits(), 0>(group, to, writer);
  if constexpr (kTraits.high_bits() > 0)
    pack_plane<kTraits.high_bits(), kTraits.low_bits()>(group, to + kTraits.low_bits() * kStepBytes, writer);
}

// Each two bytes of a scale make an array, and so does a byte that is left over.
template <int Bytes, class Word, class Writer>
inline __attribute__((always_inline)) void pack_scale(Word scale, std::byte* to, const Writer& writer) {
  if constexpr (Bytes == 1) {
    writer.template write<uint8_t>(to, scale);
  } else if constexpr (Bytes > 1) {
    writer.template write<uint16_t>(to, scale);
    pack_scale<Bytes - 2>(scale >> 16, to + 2 * kPanelRows, writer);
  }
}

// `to` and `header` are where the group and its header start in a panel, and `index` is the group's among those that
// the header serves. Each of their fields is an array with an element for each row. The writer knows which rows it has:
// writer.write<Element>(array, word) stores theirs.
template <Format kFormat, class Word, class Writer>
inline __attribute__((always_inline)) void pack_group(const QuantisedGroup<Word>& group, std::byte* to,
                                                      std::byte* header, int index, const Writer& writer) {
  constexpr FormatTraits kTraits = traits(kFormat);
  pack_codes<kFormat>(group, to, writer);
  pack_scale<kTraits.scale_bytes>(group.scale, to + code_bytes(kFormat), writer);
  if constexpr (kTraits.scales == Scales::with_zero_point && kTraits.header_bytes > 0)
    pack_scale<3>(group.scale, header + shared_scale_offset(kFormat, index), writer);
  else
    pack_scale<kTraits.header_bytes>(group.header, header, writer);
}

}  // namespace treadle
