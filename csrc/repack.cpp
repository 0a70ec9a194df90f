#include "repack.h"

#include <cstring>

namespace treadle {
namespace {

constexpr int groups_in_block(Format format) { return header_bytes(format) ? kHeaderGroups : 1; }

constexpr int block_bytes(Format format) {
  constexpr int kBytes[] = {34, 18, 22, 144, 176, 210, 17};
  return kBytes[int(format) - int(Format::q8)];
}

// One row's part of a group, and of that group's header.
struct Group {
  uint8_t codes[kGroupSize];
  uint8_t scale[2], header[4];
};

void read_halves(const uint8_t* bytes, Group& group) {
  for (int index = 0; index < 16; ++index)
    group.codes[index] = bytes[index] & 15, group.codes[index + 16] = bytes[index] >> 4;
}

// Q4_K and Q5_K: two f16, eight scales and eight minima of 6 bits each in 12 bytes, any fifth bits, then the nibbles.
void read_with_minimum(const uint8_t* block, int index, bool has_fifth_bit, Group& group) {
  const uint8_t *packed = block + 4, *fifth = block + 16, *nibbles = fifth + 32 * has_fifth_bit + index / 2 * 32;
  std::memcpy(group.header, block, 4);
  for (int which = 0; which < 2; ++which) {
    const uint8_t byte = packed[index % 4 + 4 * which];
    group.scale[which] = index < 4 ? byte & 63 : (packed[index + 4] >> 4 * which & 15) | byte >> 6 << 4;
  }
  for (int column = 0; column < kGroupSize; ++column)
    group.codes[column] = (nibbles[column] >> index % 2 * 4 & 15) | (fifth[column] >> index & has_fifth_bit) << 4;
}

// Q6_K: the nibbles, the upper two bits, sixteen signed scales, then an f16.
void read_six_bits(const uint8_t* block, int index, Group& group) {
  const uint8_t *nibbles = block + index / 4 * 64 + index % 2 * 32, *upper = block + 128 + index / 4 * 32;
  std::memcpy(group.scale, block + 192 + 2 * index, 2);
  std::memcpy(group.header, block + 208, 2);
  for (int column = 0; column < kGroupSize; ++column)
    group.codes[column] = (nibbles[column] >> index % 4 / 2 * 4 & 15) | (upper[column] >> index % 4 * 2 & 3) << 4;
}

template <Format kFormat>
Group read_group(const uint8_t* block, int index, bool paired_nibbles) {
  Group group{{}, {block[0], block[1]}, {}};
  if constexpr (kFormat == Format::q8) {
    for (int column = 0; column < kGroupSize; ++column) group.codes[column] = block[2 + column] ^ 0x80;
  } else if constexpr (kFormat == Format::q4) {
    read_halves(block + 2, group);
  } else if constexpr (kFormat == Format::q5) {
    read_halves(block + 6, group);
    for (int step = 0; step < kGroupSize / 4; ++step) {
      uint32_t word;
      std::memcpy(&word, group.codes + 4 * step, 4);
      // The product puts each of four bits into a byte of its own.
      word |= ((block[2 + step / 2] >> step % 2 * 4 & 15) * 0x00204081u & 0x01010101) << 4;
      std::memcpy(group.codes + 4 * step, &word, 4);
    }
  } else if constexpr (kFormat == Format::q6k) {
    read_six_bits(block, index, group);
  } else if constexpr (kFormat != Format::mxfp4) {
    read_with_minimum(block, index, kFormat == Format::q5k, group);
  } else if (paired_nibbles) {
    for (int pair = 0; pair < 16; ++pair)
      group.codes[2 * pair] = block[1 + pair] & 15, group.codes[2 * pair + 1] = block[1 + pair] >> 4;
  } else {
    read_halves(block + 1, group);
  }
  return group;
}

// Writes `Bits` bits of every code, from bit `From` on.
template <int Bits, int From>
void write_plane(const Group& group, std::byte* plane) {
  for (int word = 0; word < Bits; ++word) {
    uint32_t packed = 0, codes;
    for (int shift = 0; shift < 8; shift += Bits) {
      std::memcpy(&codes, group.codes + 4 * ((8 * word + shift) / Bits), 4);
      packed |= (codes >> From & 0x01010101u * ((1 << Bits) - 1)) << shift;
    }
    std::memcpy(plane + word * kStepBytes, &packed, 4);
  }
}

template <Format kFormat>
void repack_as(MatrixView matrix, int place, const uint8_t* row, bool paired_nibbles) {
  constexpr int kBits = weight_bits(kFormat), kLowBits = kBits == 8 ? 8 : 4;
  constexpr int kScaleBytes = (group_bytes(kFormat) - code_bytes(kFormat)) / kPanelRows;
  matrix.format = kFormat;
  std::byte* panel = matrix.panel(place / kPanelRows);
  place %= kPanelRows;
  for (int index = 0; index < matrix.groups(); ++index) {
    const int stored = matrix.first_group + index;
    const uint8_t* block = row + size_t(stored / groups_in_block(kFormat)) * block_bytes(kFormat);
    const Group group = read_group<kFormat>(block, stored % groups_in_block(kFormat), paired_nibbles);
    std::byte* to = panel + matrix.group_offset(index);
    write_plane<kLowBits, 0>(group, to + 4 * place);
    if constexpr (kBits > kLowBits)
      write_plane<kBits - kLowBits, kLowBits>(group, to + kLowBits * kStepBytes + 4 * place);
    std::memcpy(to + code_bytes(kFormat) + kScaleBytes * place, group.scale, kScaleBytes);
    for (int half = 0; half < header_bytes(kFormat) / (2 * kPanelRows); ++half)
      std::memcpy(panel + matrix.header_offset(index) + 2 * (half * kPanelRows + place), group.header + 2 * half, 2);
  }
}

}  // namespace

int64_t stored_row_bytes(const MatrixView& matrix) {
  return int64_t(ceil_div(matrix.first_group + matrix.groups(), groups_in_block(matrix.format))) *
         block_bytes(matrix.format);
}

void repack_row(const MatrixView& matrix, int place, const uint8_t* row, bool paired_nibbles) {
  using enum Format;
  constexpr decltype(&repack_as<q8>) kByFormat[] = {repack_as<q8>,  repack_as<q4>,  repack_as<q5>,   repack_as<q4k>,
                                                    repack_as<q5k>, repack_as<q6k>, repack_as<mxfp4>};
  kByFormat[int(matrix.format) - int(q8)](matrix, place, row, paired_nibbles);
}

}  // namespace treadle
