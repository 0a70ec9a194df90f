// Reads the codes and scales of weights that a checkpoint has quantised already. Lanes own rows, and no value changes.
#pragma once

#include "../packer.h"
#include "math.h"

namespace treadle::TREADLE_ISA {

// Stored bytes are read as words, the first byte lowest.
static_assert(std::endian::native == std::endian::little);

using StoredGroup = QuantisedGroup<Words>;
constexpr int kF16Bytes = 2;

// A place in the stored bytes of a vector of rows.
struct StoredBytes {
  const Words* words;
  int offset = 0;

  TREADLE_INLINE StoredBytes operator+(int bytes) const { return {words, offset + bytes}; }

  TREADLE_INLINE Words word(int index = 0) const {
    const Words* first = words + offset / 4 + index;
    const int shift = offset % 4 * 8;
    return shift == 0 ? first[0] : first[0] >> shift | first[1] << (32 - shift);
  }
  TREADLE_INLINE Words two_bytes() const { return word() & 0xffff; }
  TREADLE_INLINE Words byte(int index) const { return words[(offset + index) / 4] >> (offset + index) % 4 * 8 & 0xff; }
};

// Sets `Bits` bits of every code, from bit `To` on. Input i has them in byte i, from bit `from` on.
template <int Bits, int To>
TREADLE_INLINE void read_bits(StoredBytes bytes, int from, StoredGroup& group) {
  unroll<kCodeWords>([&](auto word) TREADLE_LAMBDA {
    group.codes[word] |= (bytes.word(word) >> from & kLowBitOfEachByte * ((1 << Bits) - 1)) << To;
  });
}

// Byte i holds the codes of inputs i and i + 16.
TREADLE_INLINE void read_nibbles(StoredBytes bytes, StoredGroup& group) {
  unroll<kCodeWords / 2>([&](auto word) TREADLE_LAMBDA {
    group.codes[word] = bytes.word(word) & 0x0f0f0f0f;
    group.codes[word + kCodeWords / 2] = bytes.word(word) >> 4 & 0x0f0f0f0f;
  });
}

// Byte i holds the codes of inputs 2i and 2i + 1.
TREADLE_INLINE void read_paired_nibbles(StoredBytes bytes, StoredGroup& group) {
  unroll<kCodeWords>([&](auto word) TREADLE_LAMBDA {
    const Words four_nibbles = bytes.word(word / 2) >> word % 2 * 16 & 0xffff;
    const Words two_pairs = (four_nibbles | four_nibbles << 8) & 0x00ff00ff;
    group.codes[word] = (two_pairs | two_pairs << 4) & 0x0f0f0f0f;
  });
}

// Q5_0 and Q5_1 have a word with the fifth bit of every code, and then the nibbles.
TREADLE_INLINE void read_five_bit_codes(StoredBytes bytes, StoredGroup& group) {
  read_nibbles(bytes + 4, group);
  // Multiplying by this moves bit i of a nibble to the lowest bit of byte i.
  constexpr uint32_t kSpread = 1 | 1 << 7 | 1 << 14 | 1 << 21;
  unroll<kCodeWords>([&](auto word) TREADLE_LAMBDA {
    group.codes[word] |= ((bytes.word() >> 4 * word & 15) * kSpread & kLowBitOfEachByte) << 4;
  });
}

// The blocks of one group have its scale bytes, and then its codes.
template <Format kFormat>
TREADLE_INLINE void read_small_block(StoredBytes block, bool paired_nibbles, StoredGroup& group) {
  constexpr FormatTraits kTraits = traits(kFormat);
  const StoredBytes codes = block + kTraits.scale_bytes;
  // The packer takes only as many bytes as the scale has.
  group.scale = block.word();
  if constexpr (kTraits.bits == 8) {
    // They are signed. Flipping their top bit adds the zero point.
    unroll<kCodeWords>([&](auto word) TREADLE_LAMBDA { group.codes[word] = codes.word(word) ^ 0x80808080; });
  } else if constexpr (kTraits.bits == 5) {
    read_five_bit_codes(codes, group);
  } else if (paired_nibbles) {
    read_paired_nibbles(codes, group);
  } else {
    read_nibbles(codes, group);
  }
}

// In the readers of larger blocks, `index` is that of the group within its block.

// Q2_K: a byte for each half of a group, the codes, then two f16. Four groups share their bytes of codes.
TREADLE_INLINE void read_q2_k(StoredBytes block, int index, StoredGroup& group) {
  const StoredBytes codes = block + 2 * kHeaderGroups, header = codes + 2 * kGroupSize;
  group.scale = (block + 2 * index).two_bytes();
  group.header = header.word();
  read_bits<2, 0>(codes + index / 4 * kGroupSize, index % 4 * 2, group);
}

// Q3_K: the third bits, the low bits as in Q2_K, sixteen 6-bit scales that are greater by 32, then an f16. The scales
// have their low nibbles in eight bytes, and their top two bits in four more.
TREADLE_INLINE void read_q3_k(StoredBytes block, int index, StoredGroup& group) {
  const StoredBytes low_bits = block + kGroupSize, scales = low_bits + 2 * kGroupSize;
  for (int half = 0; half < 2; ++half) {
    const int field = 2 * index + half;
    const Words low = scales.byte(field % 8) >> field / 8 * 4 & 15;
    const Words high = scales.byte(8 + field % 4) >> field / 4 * 2 & 3;
    group.scale |= (((low | high << 4) - 32) & 0xff) << 8 * half;
  }
  group.header = (scales + 12).two_bytes();
  read_bits<2, 0>(low_bits + index / 4 * kGroupSize, index % 4 * 2, group);
  read_bits<1, 2>(block, index, group);
}

// Q4_K and Q5_K keep eight 6-bit scales and eight minima in 12 bytes. Those of groups 0 to 3 are the low bits of the
// first eight bytes. Those of groups 4 to 7 are a nibble of the last four bytes, under the top two bits of the first
// eight. `field` is 0 for the scale and 1 for the minimum.
TREADLE_INLINE Words read_six_bit_field(StoredBytes fields, int index, int field) {
  const Words byte = fields.byte(index % 4 + 4 * field);
  if (index < 4) return byte & 63;
  const Words nibble = fields.byte(index + 4) >> 4 * field & 15;
  return nibble | (byte >> 6) << 4;
}

// Q4_K and Q5_K: two f16, the scales and minima, any fifth bits, then the nibbles. Group `index` has bit `index` of
// each byte of fifth bits, and shares its bytes of nibbles with a neighbour.
template <bool kHasFifthBit>
TREADLE_INLINE void read_q4_k_or_q5_k(StoredBytes block, int index, StoredGroup& group) {
  const StoredBytes fields = block + 2 * kF16Bytes, fifth_bits = fields + 12;
  const StoredBytes nibbles = kHasFifthBit ? fifth_bits + kGroupSize : fifth_bits;
  group.header = block.word();
  group.scale = read_six_bit_field(fields, index, 0) | read_six_bit_field(fields, index, 1) << 8;
  read_bits<4, 0>(nibbles + index / 2 * kGroupSize, index % 2 * 4, group);
  if constexpr (kHasFifthBit) read_bits<1, 4>(fifth_bits, index, group);
}

// Q6_K: the nibbles, the upper two bits, two signed scales for each group, then an f16. Each half of the block has
// four groups, which share their bytes of upper bits. Groups 0 and 2 of a half share nibbles, as do 1 and 3.
TREADLE_INLINE void read_q6_k(StoredBytes block, int index, StoredGroup& group) {
  const StoredBytes upper_bits = block + 4 * kGroupSize, scales = upper_bits + 2 * kGroupSize;
  const int half = index / 4, index_in_half = index % 4;
  group.scale = (scales + 2 * index).two_bytes();
  group.header = (scales + 2 * kHeaderGroups).two_bytes();
  read_bits<4, 0>(block + (2 * half + index % 2) * kGroupSize, index_in_half / 2 * 4, group);
  read_bits<2, 4>(upper_bits + half * kGroupSize, index_in_half * 2, group);
}

// IQ4_XS: an f16, eight 6-bit scales that are greater by 32, then each group's nibbles. The scales have their top two
// bits in two bytes, and their low nibbles in four more.
TREADLE_INLINE void read_iq4_xs(StoredBytes block, int index, StoredGroup& group) {
  const StoredBytes top_bits = block + kF16Bytes, low_nibbles = top_bits + 2, codes = low_nibbles + 4;
  group.header = block.two_bytes();
  group.scale = ((low_nibbles.word() >> 4 * index & 15) | (top_bits.word() >> 2 * index & 3) << 4) - 32;
  read_nibbles(codes + index * kGroupSize / 2, group);
}

// Codes with a zero point: a float32 scale, a byte of zero point, then paired nibbles.
TREADLE_INLINE void read_with_zero_point(StoredBytes block, int index, StoredGroup& group) {
  constexpr uint32_t kHalfOfLastBit = 1 << (8 + kZeroPointBits - 1), kZeroPointMask = (1 << kZeroPointBits) - 1;
  const Words rounded = block.word() + kHalfOfLastBit;
  const Words last_byte = (rounded >> 8 & 0xff & ~kZeroPointMask) | (block.byte(4) & kZeroPointMask);
  group.scale = rounded >> 16 | last_byte << 16;
  read_paired_nibbles(block + 5 + index * kGroupSize / 2, group);
}

template <Format kFormat>
TREADLE_INLINE StoredGroup read_stored_group(StoredBytes block, int index, bool paired_nibbles) {
  StoredGroup group{};
  if constexpr (traits(kFormat).scales == Scales::with_zero_point) {
    read_with_zero_point(block, index, group);
  } else if constexpr (traits(kFormat).stored_block_groups == 1) {
    read_small_block<kFormat>(block, paired_nibbles, group);
  } else if constexpr (kFormat == Format::q2k) {
    read_q2_k(block, index, group);
  } else if constexpr (kFormat == Format::q3k) {
    read_q3_k(block, index, group);
  } else if constexpr (kFormat == Format::q4k || kFormat == Format::q5k) {
    read_q4_k_or_q5_k<kFormat == Format::q5k>(block, index, group);
  } else if constexpr (kFormat == Format::q6k) {
    read_q6_k(block, index, group);
  } else {
    static_assert(kFormat == Format::iq4_xs, "a format with stored blocks needs a reader");
    read_iq4_xs(block, index, group);
  }
  return group;
}

}  // namespace treadle::TREADLE_ISA
