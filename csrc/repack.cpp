#include "repack.h"

#include <bit>
#include <cstring>

#include "packer.h"

namespace treadle {
namespace {

// GGUF's bytes are read as words, the first byte lowest.
static_assert(std::endian::native == std::endian::little);

using Group = QuantisedGroup<uint32_t>;
constexpr int kF16Bytes = 2;

uint8_t* code_bytes_of(Group& group) { return reinterpret_cast<uint8_t*>(group.codes); }

uint16_t read_two_bytes(const uint8_t* from) {
  uint16_t value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// For one word of codes: `Bits` bits, from bit `first` on, of each of its four inputs' bytes.
template <int Bits>
uint32_t read_bits(const uint8_t* bytes, int word, int first) {
  uint32_t four_bytes;
  std::memcpy(&four_bytes, bytes + 4 * word, sizeof four_bytes);
  return four_bytes >> first & kLowBitOfEachByte * ((1 << Bits) - 1);
}

// Byte i holds the codes of inputs i and i + 16.
void read_nibbles(const uint8_t* bytes, Group& group) {
  uint8_t* codes = code_bytes_of(group);
  for (int index = 0; index < kGroupSize / 2; ++index) {
    codes[index] = bytes[index] & 15;
    codes[index + kGroupSize / 2] = bytes[index] >> 4;
  }
}

// Byte i holds the codes of inputs 2i and 2i + 1.
void read_paired_nibbles(const uint8_t* bytes, Group& group) {
  uint8_t* codes = code_bytes_of(group);
  for (int index = 0; index < kGroupSize / 2; ++index) {
    codes[2 * index] = bytes[index] & 15;
    codes[2 * index + 1] = bytes[index] >> 4;
  }
}

// Q8_0: an f16 scale, then signed bytes. Flipping their top bit adds the zero point.
void read_q8_0(const uint8_t* gguf_block, Group& group) {
  group.scale = read_two_bytes(gguf_block);
  uint8_t* codes = code_bytes_of(group);
  for (int input = 0; input < kGroupSize; ++input) codes[input] = gguf_block[kF16Bytes + input] ^ 0x80;
}

// Q4_0: an f16 scale, then the nibbles.
void read_q4_0(const uint8_t* gguf_block, Group& group) {
  group.scale = read_two_bytes(gguf_block);
  read_nibbles(gguf_block + kF16Bytes, group);
}

// Q5_0: an f16 scale, the fifth bit of every code, then the nibbles.
void read_q5_0(const uint8_t* gguf_block, Group& group) {
  const uint8_t* fifth_bits = gguf_block + kF16Bytes;
  group.scale = read_two_bytes(gguf_block);
  read_nibbles(fifth_bits + kGroupSize / 8, group);
  // Multiplying by this moves bit i of a nibble to the lowest bit of byte i.
  constexpr uint32_t kSpread = 1 | 1 << 7 | 1 << 14 | 1 << 21;
  for (int word = 0; word < kCodeWords; ++word) {
    const uint32_t four_bits = fifth_bits[word / 2] >> (word % 2 * 4) & 15;
    group.codes[word] |= (four_bits * kSpread & kLowBitOfEachByte) << 4;
  }
}

// Q4_K and Q5_K keep eight 6-bit scales and eight minima in 12 bytes. Those of groups 0 to 3 are the low bits of the
// first eight bytes. Those of groups 4 to 7 are a nibble of the last four bytes, under the top two bits of the first
// eight. `field` is 0 for the scale and 1 for the minimum.
uint32_t read_six_bit_field(const uint8_t* fields, int index, int field) {
  const uint8_t byte = fields[index % 4 + 4 * field];
  if (index < 4) return byte & 63;
  const int nibble = fields[index + 4] >> (4 * field) & 15;
  return nibble | (byte >> 6) << 4;
}

// Q4_K and Q5_K: two f16, the scales and minima, any fifth bits, then the nibbles. Group `index` has bit `index` of
// each byte of fifth bits, and shares its bytes of nibbles with a neighbour.
template <bool kHasFifthBit>
void read_q4_k_or_q5_k(const uint8_t* gguf_block, int index, Group& group) {
  const uint8_t* fields = gguf_block + 2 * kF16Bytes;
  const uint8_t* fifth_bits = fields + 12;
  const uint8_t* all_nibbles = kHasFifthBit ? fifth_bits + kGroupSize : fifth_bits;
  const uint8_t* nibbles = all_nibbles + index / 2 * kGroupSize;
  group.header[0] = read_two_bytes(gguf_block);
  group.header[1] = read_two_bytes(gguf_block + kF16Bytes);
  group.scale = read_six_bit_field(fields, index, 0) | read_six_bit_field(fields, index, 1) << 8;
  for (int word = 0; word < kCodeWords; ++word) {
    group.codes[word] = read_bits<4>(nibbles, word, index % 2 * 4);
    if constexpr (kHasFifthBit) group.codes[word] |= read_bits<1>(fifth_bits, word, index) << 4;
  }
}

// Q6_K: the nibbles, the upper two bits, two signed scales for each group, then an f16. Each half of the GGUF block
// has four groups, which share their bytes of upper bits. Groups 0 and 2 of a half share nibbles, as do 1 and 3.
void read_q6_k(const uint8_t* gguf_block, int index, Group& group) {
  constexpr int kWeights = kHeaderGroups * kGroupSize;
  constexpr int kUpperBitsStart = kWeights / 2;
  constexpr int kScalesStart = kUpperBitsStart + kWeights / 4;
  constexpr int kHeaderStart = kScalesStart + 2 * kHeaderGroups;
  const int half = index / 4;
  const int index_in_half = index % 4;
  const uint8_t* nibbles = gguf_block + (2 * half + index % 2) * kGroupSize;
  const uint8_t* upper_bits = gguf_block + kUpperBitsStart + half * kGroupSize;
  group.scale = read_two_bytes(gguf_block + kScalesStart + 2 * index);
  group.header[0] = read_two_bytes(gguf_block + kHeaderStart);
  uint8_t* codes = code_bytes_of(group);
  for (int input = 0; input < kGroupSize; ++input) {
    const int low = nibbles[input] >> (index_in_half / 2 * 4) & 15;
    const int high = upper_bits[input] >> (index_in_half * 2) & 3;
    codes[input] = low | high << 4;
  }
}

// MXFP4: a byte of exponent, then the nibbles.
void read_mxfp4(const uint8_t* gguf_block, bool paired_nibbles, Group& group) {
  group.scale = gguf_block[0];
  if (paired_nibbles)
    read_paired_nibbles(gguf_block + 1, group);
  else
    read_nibbles(gguf_block + 1, group);
}

// `index` counts the groups within the GGUF block.
template <Format kFormat>
Group read_group(const uint8_t* gguf_block, int index, bool paired_nibbles) {
  Group group{};
  if constexpr (kFormat == Format::q8_0) {
    read_q8_0(gguf_block, group);
  } else if constexpr (kFormat == Format::q4_0) {
    read_q4_0(gguf_block, group);
  } else if constexpr (kFormat == Format::q5_0) {
    read_q5_0(gguf_block, group);
  } else if constexpr (kFormat == Format::q4k || kFormat == Format::q5k) {
    read_q4_k_or_q5_k<kFormat == Format::q5k>(gguf_block, index, group);
  } else if constexpr (kFormat == Format::q6k) {
    read_q6_k(gguf_block, index, group);
  } else {
    static_assert(kFormat == Format::mxfp4, "a format with GGUF blocks needs a reader");
    read_mxfp4(gguf_block, paired_nibbles, group);
  }
  return group;
}

template <Format kFormat>
__attribute__((flatten)) void repack_as(MatrixView matrix, int place, const uint8_t* row, bool paired_nibbles) {
  constexpr int kGroupsPerGgufBlock = traits(kFormat).groups_per_gguf_block();
  // It has this value already. Saying so lets the compiler work out the offsets' factors.
  matrix.format = kFormat;
  std::byte* panel = matrix.panel(place / kPanelRows);
  const RowWriter writer{place % kPanelRows};
  for (int index = 0; index < matrix.groups(); ++index) {
    const int stored_index = matrix.first_group + index;
    const uint8_t* gguf_block = row + size_t(stored_index / kGroupsPerGgufBlock) * traits(kFormat).gguf_block_bytes;
    const Group group = read_group<kFormat>(gguf_block, stored_index % kGroupsPerGgufBlock, paired_nibbles);
    pack_group<kFormat>(group, panel + matrix.group_offset(index), panel + matrix.header_offset(index), writer);
  }
}

}  // namespace

int64_t stored_row_bytes(const MatrixView& matrix) {
  const FormatTraits& format = traits(matrix.format);
  const int num_gguf_blocks = ceil_div(matrix.first_group + matrix.groups(), format.groups_per_gguf_block());
  return int64_t(num_gguf_blocks) * format.gguf_block_bytes;
}

void repack_row(const MatrixView& matrix, int place, const uint8_t* row, bool paired_nibbles) {
  with_constant_format(matrix.format, [&]<Format kFormat>() {
    if constexpr (traits(kFormat).gguf_block_bytes > 0) repack_as<kFormat>(matrix, place, row, paired_nibbles);
  });
}

}  // namespace treadle
