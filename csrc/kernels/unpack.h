// Reads one row of a packed matrix back as floats, for embeddings and for state_dict.
#pragma once

#include <algorithm>

#include "formats.h"

namespace treadle::TREADLE_ISA {

TREADLE_INLINE float read_f16(const std::byte* from) {
  const uint16_t halves[kLanes] = {load<uint16_t>(from)};
  return load_f16(halves)[0];
}

template <Format kFormat>
void unpack_group(Dense<kFormat>, const std::byte* group, const std::byte*, int, int place, float* output) {
  for (int column = 0; column < kGroupSize; ++column) {
    if constexpr (kFormat == Format::f32) {
      output[column] = load<float>(group + column * kStepBytes + 4 * place);
    } else if constexpr (kFormat == Format::f16) {
      output[column] = read_f16(group + column * kStepBytes / 2 + 2 * place);
    } else {
      const uint32_t half = load<uint16_t>(group + column / 2 * kStepBytes + 4 * place + column % 2 * 2);
      output[column] = std::bit_cast<float>(half << 16);
    }
  }
}

template <Format kFormat>
void unpack_group(Quantised<kFormat>, const std::byte* group, const std::byte* header, int index, int place,
                  float* output) {
  using F = Quantised<kFormat>;
  const int lane = place % kLanes;
  typename F::Weights weights;
  weights.read(group, header, index, place - lane);
  unroll<kSteps>([&](auto step) TREADLE_LAMBDA {
    const uint32_t codes = F::template read_codes<step>(group, place - lane)[lane];
    constexpr int kPart = step * F::kParts / kSteps;
    for (int byte = 0; byte < 4; ++byte) {
      float& value = output[4 * step + byte];
      value = (int(codes >> 8 * byte & 0xff) - F::kZeroPoint) * weights.scales[kPart][lane];
      if constexpr (F::kHasOffset) value += weights.offsets[kPart][lane];
    }
  });
}

template <class F>
void unpack_groups(F format, const MatrixView& matrix, const std::byte* panel, int place, float* output) {
  const std::byte* order = matrix.input_order();
  for (int group = 0; group < matrix.groups(); ++group) {
    float values[kGroupSize];
    unpack_group(format, panel + matrix.group_offset(group), panel + matrix.header_offset(group),
                 (matrix.first_group + group) % kHeaderGroups, place, values);
    for (int column = group * kGroupSize; const float value : values) {
      output[order ? load<int32_t>(order + 4 * column) : column] = value;
      ++column;
    }
  }
}

template <Format kFormat>
void unpack_groups(Rotated<kFormat>, const MatrixView& matrix, const std::byte* panel, int place, float* output) {
  using F = Rotated<kFormat>;
  const int lane = place % kLanes, padded = matrix.groups() * kGroupSize;
  for (int group = 0; group < matrix.groups(); ++group) {
    const std::byte* block = panel + matrix.header_offset(group);
    const float scale = F::read_scales(block, place - lane)[lane];
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t codes = F::read_codes(block, group % kHeaderGroups, step, place - lane)[lane];
      for (int byte = 0; byte < 4; ++byte)
        output[group * kGroupSize + 4 * step + byte] = (int(codes >> 8 * byte & 0xff) - F::kZeroPoint) * scale;
    }
  }
  undo_hadamard(output, padded);
  if constexpr (traits(kFormat).is_calibrated())
    for (int index = 0; index < padded; index += kLanes)
      store(output + index, load(output + index) * load_factors(matrix.input_factors(), index));
  std::fill(output + matrix.inputs, output + padded, 0.0f);
}

// Writes whole groups, so `output` is a padded row.
inline void unpack_row(const MatrixView& matrix, int row, float* output) {
  const int place = matrix.place_of(row);
  const std::byte* panel = matrix.panel(place / kPanelRows);
  with_format(matrix.format, [&](auto format) { unpack_groups(format, matrix, panel, place % kPanelRows, output); });
}

}  // namespace treadle::TREADLE_ISA
