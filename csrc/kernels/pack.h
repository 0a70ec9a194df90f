// Moves weights into the packed layout, quantising them on the way, and reads rows back out.
#pragma once

#include "quantised.h"

namespace treadle::TREADLE_ISA {

// One group of inputs for a vector of rows: lanes own rows, as they do in the product.
using Columns = Floats[kGroupSize];

TREADLE_INLINE Floats widen(Format format, const uint16_t* halves) {
  if (format == Format::f16) return load_f16(halves);
  return Floats(__builtin_convertvector(load<VectorOf<uint16_t, kLanes>::type>(halves), Words) << 16);
}

// Reads columns [first, first + kGroupSize) of the source rows. Absent rows and columns give zeros.
template <class Element>
void gather(const PackArgs& args, const int* rows, int first, Columns& columns) {
  Element elements[kGroupSize][kLanes] = {};
  const int count = min(kGroupSize, args.matrix.inputs - first);
  const ptrdiff_t step = args.column_stride * ptrdiff_t(sizeof(Element));
  for (int lane = 0; lane < kLanes; ++lane) {
    if (rows[lane] < 0) continue;
    const std::byte* from = args.source + rows[lane] * args.row_stride * ptrdiff_t(sizeof(Element)) + first * step;
#pragma GCC unroll 8
    for (int column = 0; column < count; ++column) elements[column][lane] = load<Element>(from + column * step);
  }
  for (int column = 0; column < kGroupSize; ++column) {
    if constexpr (std::is_same_v<Element, float>)
      columns[column] = load(elements[column]);
    else
      columns[column] = widen(args.source_format, elements[column]);
  }
}

// Several tensors may share a panel, so each writes only the lanes that it owns.
TREADLE_INLINE void store_owned(std::byte* to, Words words, Ints owned) { store(to, owned ? words : load<Words>(to)); }
TREADLE_INLINE void store_owned_f16(std::byte* to, Floats values, Ints owned) {
  store_saturated_f16(to, owned ? values : load_f16(to));
}

template <Format kFormat>
void encode(Dense<kFormat>, const Columns& columns, std::byte* group, int place, Ints owned) {
  for (int column = 0; column < kGroupSize; ++column) {
    if constexpr (kFormat == Format::f32) {
      store_owned(group + column * kStepBytes + 4 * place, Words(columns[column]), owned);
    } else if constexpr (kFormat == Format::f16) {
      store_owned_f16(group + column * kStepBytes / 2 + 2 * place, columns[column], owned);
    } else if (column % 2 == 0) {
      const Words pair = round_to_bf16(columns[column]) >> 16 | round_to_bf16(columns[column + 1]);
      store_owned(group + column / 2 * kStepBytes + 4 * place, pair, owned);
    }
  }
}

TREADLE_INLINE Floats reciprocal_or_zero(Floats value) { return value * value > 1e-36f ? 1.0f / value : Floats{}; }

template <int Bits>
TREADLE_INLINE Floats nearest_level(Floats scaled) {
  constexpr float kZeroPoint = 1 << (Bits - 1);
  return round(clamp(scaled, -kZeroPoint, kZeroPoint - 1));
}

// Tries a few scales that put the group's extreme weight near the lowest level, refits each by least
// squares, and keeps the one with the least error. Errors count by the square of their weight: an even
// count shrinks the large weights, and that costs a model more than it saves.
template <int Bits>
Floats choose_scale(const Columns& columns) {
  Floats extreme{};
  for (const Floats& weight : columns) extreme = weight * weight > extreme * extreme ? weight : extreme;
  const Floats unit = -reciprocal_or_zero(extreme);
  Floats best_scale{}, best_fit{};
  for (float shift : {0.0f, -0.3f, 0.3f, -0.6f, 0.6f, -1.0f}) {
    const Floats inverse = unit * ((1 << (Bits - 1)) + shift);
    Floats correlation{}, energy{};
    for (const Floats& weight : columns) {
      const Floats level = nearest_level<Bits>(weight * inverse);
      const Floats stressed = level * (weight * unit) * (weight * unit);
      correlation = fma(stressed, weight, correlation);
      energy = fma(stressed, level, energy);
    }
    // The squared error is a constant less `fit`.
    const Floats scale = correlation * reciprocal_or_zero(energy), fit = scale * correlation;
    best_scale = fit <= best_fit ? best_scale : scale;
    best_fit = max(fit, best_fit);
  }
  return best_scale;
}

// The other quantised formats are only ever repacked.
template <Format kFormat>
void encode(Quantised<kFormat>, const Columns& columns, std::byte* group, int place, Ints owned) {
  if constexpr (kFormat == Format::q8 || kFormat == Format::q4) {
    constexpr int kBits = weight_bits(kFormat);
    std::byte* scales = group + code_bytes(kFormat) + 2 * place;
    store_owned_f16(scales, choose_scale<kBits>(columns), owned);
    const Floats inverse = reciprocal_or_zero(load_f16(scales));
    Words words[kBits] = {};
    unroll<kGroupSize>([&](auto column) TREADLE_LAMBDA {
      constexpr int kBit = column / 4 * kBits;
      const Ints level = round_to_ints(nearest_level<kBits>(columns[column] * inverse));
      words[kBit / 8] |= (Words(level) + Quantised<kFormat>::kZeroPoint) << (column % 4 * 8 + kBit % 8);
    });
    for (int word = 0; word < kBits; ++word) store_owned(group + word * kStepBytes + 4 * place, words[word], owned);
  }
}

inline void pack(const PackArgs& args, int panel) {
  for (int place = 0; place < kPanelRows; place += kLanes) {
    int rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = args.matrix.row_at(panel * kPanelRows + place + lane) - args.first_row;
      rows[lane] = row < args.num_rows ? row : -1;
    }
    const Ints owned = load<Ints>(rows) >= 0;
    if (!any(owned)) continue;
    std::byte* group = args.matrix.panel(panel);
    for (int first = 0; first < args.matrix.inputs; first += kGroupSize, group += group_bytes(args.matrix.format)) {
      Columns columns;
      if (args.source_format == Format::f32)
        gather<float>(args, rows, first, columns);
      else
        gather<uint16_t>(args, rows, first, columns);
      with_format(args.matrix.format, [&](auto format) { encode(format, columns, group, place, owned); });
    }
  }
}

TREADLE_INLINE float read_f16(const std::byte* from) {
  const uint16_t halves[kLanes] = {load<uint16_t>(from)};
  return load_f16(halves)[0];
}

template <Format kFormat>
void decode(Dense<kFormat>, const std::byte* group, const std::byte*, int place, float* output) {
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
void decode(Quantised<kFormat>, const std::byte* group, const std::byte* header, int place, float* output) {
  using F = Quantised<kFormat>;
  const int lane = place % kLanes;
  typename F::Weights weights;
  weights.read(group, header, place - lane);
  unroll<kSteps>([&](auto step) TREADLE_LAMBDA {
    const uint32_t codes = F::template read_codes<step>(group, place - lane)[lane];
    for (int byte = 0; byte < 4; ++byte) {
      float& value = output[4 * step + byte];
      value = (int(codes >> 8 * byte & 0xff) - F::kZeroPoint) * weights.scales[step * F::kParts / kSteps][lane];
      if constexpr (F::kHasOffset) value += weights.offsets[lane];
    }
  });
}

// Writes whole groups, so `output` is a padded row.
inline void unpack_row(const MatrixView& matrix, int row, float* output) {
  const int place = matrix.place_of(row);
  const std::byte* panel = matrix.panel(place / kPanelRows);
  with_format(matrix.format, [&](auto format) {
    for (int group = 0; group < matrix.groups(); ++group)
      decode(format, panel + matrix.group_offset(group), panel + matrix.header_offset(group), place % kPanelRows,
             output + group * kGroupSize);
  });
}

}  // namespace treadle::TREADLE_ISA
