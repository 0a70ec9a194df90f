// The codes of q4, q5 and q6. Each weight is an index into a table of levels. After a rotation every block of weights
// looks Gaussian, so one table suits them all, and the half bit that a scale for each group would take is better spent
// otherwise: in q4 and q5 each pair of weights has a bit that mirrors the table. The mirrored levels fall between the
// others. The squared errors are 0.46%, 0.15% and 0.08% of the weights' variance.
#pragma once

#include <array>

#include "../packer.h"
#include "math.h"

namespace treadle::TREADLE_ISA {

// Levels are codes of six bits, with which AVX2 can add four products in an int16.
constexpr int kLevelBits = 6;
constexpr int kLevelsZeroPoint = 1 << (kLevelBits - 1);
// A level's mirror image is level ^ kMirror.
constexpr uint8_t kMirror = 63;

// These were found by descent on Gaussian values with the root mean square below.
constexpr uint8_t kQ4Levels[16] = {1, 10, 15, 19, 23, 26, 28, 30, 32, 34, 36, 39, 42, 46, 50, 57};
constexpr float kQ4LevelsRms = 9.8f;
// q5 has every other level and q6 has all. They err least if a block's largest weight lies this far from the zero
// point.
constexpr float kEvenLevelsReach = 32.3f;

constexpr bool has_mirror(Format format) { return traits(format).bits < kLevelBits; }

constexpr int level_at(Format format, int index) {
  return format == Format::q4 ? kQ4Levels[index] : index << (kLevelBits - traits(format).bits);
}

// A byte holds the low four bits of a pair: two inputs that lie four apart, the first in its lower half. The header has
// the scales and then, for every two groups, a step of bytes whose bits go with that byte in each of their eight steps.
constexpr int kPairSteps = kGroupSize / 8;
constexpr size_t mirror_offset(int group) { return kPanelRows * sizeof(uint16_t) + group / 2 * kStepBytes; }
constexpr int first_mirror_bit(int group) { return group % 2 * kPairSteps; }

// By step and by a group's four bits: what to XOR the step's levels with.
constexpr auto kMirrorsByStep = [] {
  std::array<std::array<uint8_t, 16>, kPairSteps> tables{};
  for (int step = 0; step < kPairSteps; ++step)
    for (int bits = 0; bits < 16; ++bits) tables[step][bits] = bits >> step & 1 ? kMirror : 0;
  return tables;
}();

// In each byte, moves `Count` bits from one position to another, and clears the rest.
template <int Count>
TREADLE_INLINE Words move_bits(Words bytes, int from, int to) {
  return (from < to ? bytes << (to - from) : bytes >> (from - to)) & kLowBitOfEachByte * ((1 << Count) - 1) << to;
}

// The levels of four inputs for a vector of rows. `step` counts those fours within a group of the block.
template <Format kFormat>
TREADLE_INLINE Words read_levels(const std::byte* block, int group, int step, int place) {
  constexpr int kHighBits = traits(kFormat).high_bits();
  const std::byte* codes = block + header_bytes(kFormat) + group * group_bytes(kFormat) + 4 * place;
  const Words pairs = load<Words>(codes + step / 2 * kStepBytes);
  Words levels;
  if constexpr (kFormat == Format::q4) {
    levels = look_up(kQ4Levels, move_bits<4>(pairs, step % 2 * 4, 0));
  } else {
    constexpr int kLowestBit = kLevelBits - traits(kFormat).bits;
    const Words high = load<Words>(codes + (kPairSteps + step * kHighBits / 8) * kStepBytes);
    levels = move_bits<4>(pairs, step % 2 * 4, kLowestBit);
    levels |= move_bits<kHighBits>(high, step * kHighBits % 8, kLowestBit + 4);
  }
  if constexpr (has_mirror(kFormat)) {
    const Words bits = move_bits<4>(load<Words>(block + mirror_offset(group) + 4 * place), first_mirror_bit(group), 0);
    levels ^= look_up(kMirrorsByStep[step / 2].data(), bits);
  }
  return levels;
}

// For a value: the nearest level of the table and of its mirror image, and how much less the latter's squared error is.
struct NearestLevels {
  uint8_t index[2];
  int16_t mirrored_gain;
};

// Values are looked up by the part of a level's unit that they lie in. The first part starts half a unit below level 0.
constexpr int kPartsPerLevel = 8;
constexpr int kNumParts = kPartsPerLevel << kLevelBits;

template <Format kFormat>
constexpr auto kNearestLevels = [] {
  // To the middle of the part, in half parts.
  const auto error = [](int index, int part) {
    const int distance = (2 * level_at(kFormat, index) + 1) * kPartsPerLevel - (2 * part + 1);
    return distance * distance;
  };
  std::array<NearestLevels, kNumParts> table{};
  for (int part = 0, index = 0; part < kNumParts; ++part) {
    if (index + 1 < 1 << traits(kFormat).bits && error(index + 1, part) < error(index, part)) ++index;
    NearestLevels &plain = table[part], &mirrored = table[kNumParts - 1 - part];
    plain.index[0] = mirrored.index[1] = index;
    plain.mirrored_gain += error(index, part);
    mirrored.mirrored_gain -= error(index, part);
  }
  return table;
}();

// Chooses the levels of one row's rotated values and writes them to its block. Returns the scale that fits them.
template <Format kFormat>
float write_levels(const float* values, int count, std::byte* block, int place) {
  // Dividing by the largest first keeps the squares within range.
  const float largest = largest_magnitude(values, count), unit = 1 / max(1e-30f, largest);
  const auto relative = [&](int index) TREADLE_LAMBDA { return load(values + index) * unit; };
  const float squares = ordered_sum(count, [&](int index) TREADLE_LAMBDA { return relative(index) * relative(index); });
  const float to_levels = kFormat == Format::q4 ? kQ4LevelsRms / __builtin_sqrtf(squares / count) : kEvenLevelsReach;
  constexpr float kPartOfZero = (kLevelsZeroPoint + 0.5f) * kPartsPerLevel - 0.5f;
  alignas(kCacheLine) int32_t parts[kRotatedInputs];
  for (int index = 0; index < count; index += kLanes) {
    // NaN, from a block of zeros or of NaNs, becomes the first part. The scale will say what the block is.
    const Floats part = max(relative(index) * (to_levels * kPartsPerLevel) + kPartOfZero, Floats{});
    store(parts + index, round_to_ints(min(part, splat(kNumParts - 1.0f))));
  }

  alignas(kCacheLine) int32_t levels[kRotatedInputs];
  uint32_t mirror_bits = 0;
  for (int group = 0; group < count / kGroupSize; ++group) {
    if (first_mirror_bit(group) == 0) mirror_bits = 0;
    QuantisedGroup<uint32_t> indices{};
    for_each_sum<kPairSteps, 4>([&](auto step, auto byte) TREADLE_LAMBDA {
      const int input = group * kGroupSize + 8 * step + byte;
      const NearestLevels pair[2] = {kNearestLevels<kFormat>[parts[input]], kNearestLevels<kFormat>[parts[input + 4]]};
      const bool mirrored = has_mirror(kFormat) && pair[0].mirrored_gain + pair[1].mirrored_gain > 0;
      mirror_bits |= uint32_t(mirrored) << (8 * byte + first_mirror_bit(group) + step);
      for (int half = 0; half < 2; ++half) {
        const uint32_t index = kNearestLevels<kFormat>[parts[input + 4 * half]].index[mirrored];
        indices.codes[2 * step + half] |= index << 8 * byte;
        levels[input + 4 * half] = (level_at(kFormat, index) ^ mirrored * kMirror) - kLevelsZeroPoint;
      }
    });
    pack_codes<kFormat>(indices, block + header_bytes(kFormat) + group * group_bytes(kFormat), RowWriter{place});
    if constexpr (has_mirror(kFormat)) store(block + mirror_offset(group) + 4 * place, mirror_bits);
  }
  // This scale leaves the error at right angles to the weights. Least squares would shrink them a little.
  const float overlap = ordered_sum(
      count, [&](int index) TREADLE_LAMBDA { return relative(index) * to_floats(load<Ints>(levels + index)); });
  return squares == 0 ? 0 : squares / overlap * largest;
}

}  // namespace treadle::TREADLE_ISA
