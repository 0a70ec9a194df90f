// The codes of q4. After a rotation every block of weights looks Gaussian, so one table of levels suits them all, and
// the half bit that a scale for each group would take is better spent otherwise: each pair of weights has a bit that
// mirrors the table. The mirrored levels fall between the others. The squared error is 0.46% of the weights' variance.
#pragma once

#include <array>

#include "math.h"

namespace treadle::TREADLE_ISA {

// Levels are codes of six bits, with which AVX2 can add four products in an int16. They were found by descent on
// Gaussian values with the root mean square below.
constexpr int kLevelBits = 6;
constexpr uint8_t kLevels[16] = {1, 10, 15, 19, 23, 26, 28, 30, 32, 34, 36, 39, 42, 46, 50, 57};
constexpr float kLevelsRms = 9.8f;
constexpr int kLevelsZeroPoint = 1 << (kLevelBits - 1);
// A level's mirror image is level ^ kMirror.
constexpr uint8_t kMirror = 63;

// A byte holds the indices of a pair: two inputs that lie four apart, the first in its lower half. The header has the
// scales and then, for every two groups, a step of bytes whose bits go with that byte in each of their eight steps.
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

// The levels of four inputs for a vector of rows. `step` counts those fours within a group of the block.
TREADLE_INLINE Words read_levels(const std::byte* block, int group, int step, int place) {
  constexpr uint32_t kLowHalves = 0x0f0f0f0f;
  const std::byte* pairs = block + header_bytes(Format::q4) + group * group_bytes(Format::q4) + step / 2 * kStepBytes;
  const Words indices = load<Words>(pairs + 4 * place) >> step % 2 * 4 & kLowHalves;
  const Words bits = load<Words>(block + mirror_offset(group) + 4 * place) >> first_mirror_bit(group) & kLowHalves;
  return look_up(kLevels, indices) ^ look_up(kMirrorsByStep[step / 2].data(), bits);
}

// For a value: the nearest level of the table and of its mirror image, and how much less the latter's squared error is.
struct NearestLevels {
  uint8_t index[2];
  int16_t mirrored_gain;
};

// Values are looked up in this many parts of a level's unit.
constexpr int kPartsPerLevel = 8;
constexpr int kNumParts = kPartsPerLevel << kLevelBits;

constexpr int level_at(int index, bool mirrored) { return kLevels[index] ^ (mirrored ? kMirror : 0); }

constexpr auto kNearestLevels = [] {
  std::array<NearestLevels, kNumParts> table{};
  for (int part = 0; part < kNumParts; ++part) {
    const auto error = [&](int index, bool mirrored) {
      const int distance = level_at(index, mirrored) * kPartsPerLevel - part;
      return distance * distance;
    };
    NearestLevels& nearest = table[part];
    for (bool mirrored : {false, true})
      for (int index = 0; index < 16; ++index)
        if (error(index, mirrored) < error(nearest.index[mirrored], mirrored)) nearest.index[mirrored] = index;
    nearest.mirrored_gain = error(nearest.index[0], false) - error(nearest.index[1], true);
  }
  return table;
}();

// Chooses the levels of one row's rotated values and writes them to its block. Returns the scale that fits them.
inline float write_levels(const float* values, int count, std::byte* block, int place) {
  // Dividing by the largest first keeps the squares within range.
  const float largest = largest_magnitude(values, count), unit = 1 / max(1e-30f, largest);
  const auto relative = [&](int index) TREADLE_LAMBDA { return load(values + index) * unit; };
  const float squares = ordered_sum(count, [&](int index) TREADLE_LAMBDA { return relative(index) * relative(index); });
  const float to_parts = kLevelsRms * kPartsPerLevel / __builtin_sqrtf(squares / count);
  alignas(kCacheLine) int32_t parts[kRotatedInputs];
  for (int index = 0; index < count; index += kLanes) {
    // NaN, from a block of zeros or of NaNs, becomes the first part. The scale will say what the block is.
    const Floats part = max(relative(index) * to_parts + float(kLevelsZeroPoint * kPartsPerLevel), Floats{});
    store(parts + index, round_to_ints(min(part, splat(kNumParts - 1.0f))));
  }

  alignas(kCacheLine) int32_t levels[kRotatedInputs];
  uint32_t mirror_bits = 0;
  for (int step = 0; step < count / 8; ++step) {
    const int group = step / kPairSteps;
    if (step % 8 == 0) mirror_bits = 0;
    uint32_t pairs = 0;
    for (int byte = 0; byte < 4; ++byte) {
      const int input = 8 * step + byte;
      const NearestLevels &first = kNearestLevels[parts[input]], &second = kNearestLevels[parts[input + 4]];
      const bool mirrored = first.mirrored_gain + second.mirrored_gain > 0;
      pairs |= uint32_t(first.index[mirrored] | second.index[mirrored] << 4) << 8 * byte;
      mirror_bits |= uint32_t(mirrored) << (8 * byte + step % 8);
      levels[input] = level_at(first.index[mirrored], mirrored) - kLevelsZeroPoint;
      levels[input + 4] = level_at(second.index[mirrored], mirrored) - kLevelsZeroPoint;
    }
    store(block + header_bytes(Format::q4) + step * kStepBytes + 4 * place, pairs);
    store(block + mirror_offset(group) + 4 * place, mirror_bits);
  }
  // This scale leaves the error at right angles to the weights. Least squares would shrink them a little.
  const float overlap = ordered_sum(
      count, [&](int index) TREADLE_LAMBDA { return relative(index) * to_floats(load<Ints>(levels + index)); });
  return squares == 0 ? 0 : squares / overlap * largest;
}

}  // namespace treadle::TREADLE_ISA
