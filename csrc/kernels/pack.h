// Fills a matrix from floats: reads a group of them, has it quantised if the format is, and packs it.
#pragma once

#include "../packer.h"
#include "quantiser.h"
#include "rotated.h"

namespace treadle::TREADLE_ISA {

TREADLE_INLINE Floats widen(Format format, const uint16_t* halves) {
  return format == Format::f16 ? load_f16(halves) : load_bf16(halves);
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

// The packer's writer for a vector of rows. Several tensors may share a panel, so it writes only its own lanes.
struct LaneWriter {
  int place;   // of the first lane, in its panel
  Ints owned;  // a mask

  template <class Element>
  TREADLE_INLINE void write(std::byte* array, Words words) const {
    using Elements = typename VectorOf<Element, kLanes>::type;
    std::byte* to = array + place * sizeof(Element);
    const Words present = __builtin_convertvector(load<Elements>(to), Words);
    store(to, __builtin_convertvector(owned ? words : present, Elements));
  }

  TREADLE_INLINE void write_f16(std::byte* array, Floats values) const {
    std::byte* to = array + place * sizeof(uint16_t);
    store_saturated_f16(to, owned ? values : load_f16(to));
  }
};

template <Format kFormat>
void pack_dense_group(const Columns& columns, std::byte* to, LaneWriter writer) {
  for (int column = 0; column < kGroupSize; ++column) {
    if constexpr (kFormat == Format::f32) {
      writer.write<uint32_t>(to + column * kStepBytes, Words(columns[column]));
    } else if constexpr (kFormat == Format::f16) {
      writer.write_f16(to + column * kStepBytes / 2, columns[column]);
    } else if (column % 2 == 0) {
      const Words pair = round_to_bf16(columns[column]) >> 16 | round_to_bf16(columns[column + 1]);
      writer.write<uint32_t>(to + column / 2 * kStepBytes, pair);
    }
  }
}

template <Format kFormat>
void pack_floats(const Columns& columns, std::byte* to, LaneWriter writer) {
  constexpr FormatTraits kTraits = traits(kFormat);
  if constexpr (kTraits.is_quantised()) {
    static_assert(kTraits.header_bytes == 0, "the quantiser makes no headers");
    pack_group<kFormat>(quantise<kTraits.bits>(columns), to, nullptr, 0, writer);
  } else {
    pack_dense_group<kFormat>(columns, to, writer);
  }
}

// Calls body(rows, writer) for each vector of a panel's places for which the source has rows. A lane's row is negative
// where it has none.
template <class Args, class Body>
TREADLE_INLINE void for_source_rows(const Args& args, int panel, Body body) {
  for (int place = 0; place < kPanelRows; place += kLanes) {
    int rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = args.matrix.row_at(panel * kPanelRows + place + lane) - args.first_row;
      rows[lane] = row < args.num_rows ? row : -1;
    }
    const Ints owned = load<Ints>(rows) >= 0;
    if (any(owned)) body(rows, LaneWriter{place, owned});
  }
}

inline void pack_groups(const PackArgs& args, int panel) {
  for_source_rows(args, panel, [&](const int* rows, LaneWriter writer) {
    std::byte* group = args.matrix.panel(panel);
    for (int first = 0; first < args.matrix.inputs; first += kGroupSize, group += group_bytes(args.matrix.format)) {
      Columns columns;
      if (args.source_format == Format::f32)
        gather<float>(args, rows, first, columns);
      else
        gather<uint16_t>(args, rows, first, columns);
      with_constant_format(args.matrix.format, [&]<Format kFormat>() {
        if constexpr (traits(kFormat).from_floats && !traits(kFormat).is_rotated())
          pack_floats<kFormat>(columns, group, writer);
      });
    }
  });
}

// Reads the block of one source row that starts at column `first`. Absent columns give zeros.
template <class Element>
void read_block(const PackArgs& args, int row, int first, float* values) {
  Element elements[kRotatedInputs] = {};
  const int count = min(kRotatedInputs, args.matrix.inputs - first);
  const ptrdiff_t step = args.column_stride * ptrdiff_t(sizeof(Element));
  const std::byte* from = args.source + row * args.row_stride * ptrdiff_t(sizeof(Element)) + first * step;
  if (args.column_stride == 1)
    std::memcpy(elements, from, count * sizeof(Element));
  else
    for (int column = 0; column < count; ++column) elements[column] = load<Element>(from + column * step);
  for (int column = 0; column < kRotatedInputs; column += kLanes) {
    if constexpr (std::is_same_v<Element, float>)
      store(values + column, load(elements + column));
    else
      store(values + column, widen(args.source_format, elements + column));
  }
}

// Rounds one row's rotated values to bytes and writes them to its block. Returns their scale.
inline float write_bytes(const float* values, int count, std::byte* block, int place) {
  // The codes are chosen for the scale as it will be stored. That rounding is too little to push one out of range.
  const float scale = Floats(round_to_bf16(splat(int8_scale(values, count))))[0];
  uint32_t words[kRotatedInputs / 4];
  round_to_scale(values, count, scale,
                 [&](int index, Ints codes) TREADLE_LAMBDA { store_int8(words + index / 4, codes); });
  for (int step = 0; step < count / 4; ++step)
    store(block + header_bytes(Format::q8) + step * kStepBytes + 4 * place, add_zero_point(words[step]));
  return scale;
}

template <Format kFormat>
void pack_rotated(const PackArgs& args, int panel) {
  const MatrixView& matrix = args.matrix;
  const std::byte* factors = matrix.input_factors();
  for (int place = 0; place < kPanelRows; ++place) {
    const int row = matrix.row_at(panel * kPanelRows + place) - args.first_row;
    if (row < 0 || row >= args.num_rows) continue;
    for (int group = 0; group < matrix.groups(); group += kHeaderGroups) {
      alignas(kCacheLine) float values[kRotatedInputs];
      if (args.source_format == Format::f32)
        read_block<float>(args, row, group * kGroupSize, values);
      else
        read_block<uint16_t>(args, row, group * kGroupSize, values);
      const int count = min(kHeaderGroups, matrix.groups() - group) * kGroupSize;
      if constexpr (traits(kFormat).is_calibrated())
        for (int index = 0; index < count; index += kLanes)
          store(values + index, load(values + index) / load_factors(factors, group * kGroupSize + index));
      hadamard(values, count, values);
      std::byte* block = matrix.panel(panel) + matrix.header_offset(group);
      float scale;
      if constexpr (Rotated<kFormat>::kHasLevels)
        scale = write_levels<kFormat>(values, count, block, place);
      else
        scale = write_bytes(values, count, block, place);
      store(block + 2 * place, uint16_t(round_to_bf16(splat(scale))[0] >> 16));
    }
  }
}

inline void pack(const PackArgs& args, int panel) {
  with_constant_format(args.matrix.format, [&]<Format kFormat>() {
    if constexpr (traits(kFormat).is_rotated())
      pack_rotated<kFormat>(args, panel);
    else
      pack_groups(args, panel);
  });
}

}  // namespace treadle::TREADLE_ISA
