// The formats of weights, and all that the rest of the core knows about each. treadle/quant/formats.py has the same
// formats for Python, and a test compares the two tables.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <iterator>

namespace treadle {

// Weights are quantised in groups of this many inputs of one row.
constexpr int kGroupSize = 32;
// Some formats have scales for this many groups together, in a header before them.
constexpr int kHeaderGroups = 8;
// A rotated format holds its weights after a Hadamard rotation of each block of this many inputs.
constexpr int kRotatedInputs = kHeaderGroups * kGroupSize;

// clang-format off
enum class Format {
  f32, f16, bf16, q8, q6, q5, q4,
  q8_0, q4_0, q5_0, q4k, q5k, q6k, mxfp4, q4_1, q5_1, q2k, q3k, iq4_nl, iq4_xs,
  int4_32, int4_64, int4_128,
};
// clang-format on

// What a quantised format stores for each row beside its codes.
enum class Scales {
  none,
  rotated,          // a bf16 in the header
  f16,              // one for each group
  f16_and_least,    // the same, and another f16 for the weight whose code is 0
  signed_bytes,     // one for each part of a group, times the header's f16
  with_minimum,     // for each part a scale and a minimum, in two bytes in all, each times its own f16 of the header
  exponent,         // that of a float32, for each group
  with_zero_point,  // three bytes for each stored block, in the header if that block has several groups
};
// Those three bytes are the upper ones of a float32, but for so many bits at their end, which are the zero point. What
// remains holds any f16 or bf16.
constexpr int kZeroPointBits = 5;

// One row of the table of formats. Sizes are for one row of a matrix.
struct FormatTraits {
  Format format;
  const char* name;
  int bits;  // of one weight, without its scale
  Scales scales = Scales::none;
  int scale_bytes = 0;          // of one group
  int header_bytes = 0;         // of kHeaderGroups groups
  int scales_per_group = 1;     // each for an equal part of the group
  bool from_floats = false;     // otherwise it only comes from checkpoints that are quantised already
  int stored_block_bytes = 0;   // of the blocks in which checkpoints have the same values
  int stored_block_groups = 1;  // in each of those

  constexpr bool is_quantised() const { return scales != Scales::none; }
  // Its inputs are rotated too, as they are staged.
  constexpr bool is_rotated() const { return scales == Scales::rotated; }
  // Each input has a factor, by which it is multiplied before the rotation. The weights that it meets are divided by
  // it.
  constexpr bool is_calibrated() const { return is_rotated() && bits < 8; }
  constexpr bool has_offset() const {
    return scales == Scales::f16_and_least || scales == Scales::with_minimum || scales == Scales::with_zero_point;
  }
  // GPTQ may put inputs under one scale that are not neighbours, so the columns can have an order of their own.
  constexpr bool has_input_order() const { return scales == Scales::with_zero_point; }
  // Codes are stored as two planes: the low bits, then any that remain. Each plane's width divides a byte.
  constexpr int low_bits() const { return std::bit_floor(unsigned(bits)); }
  constexpr int high_bits() const { return bits - low_bits(); }
};

// clang-format off
inline constexpr FormatTraits kFormats[] = {
    {.format = Format::f32, .name = "f32", .bits = 32, .from_floats = true},
    {.format = Format::f16, .name = "f16", .bits = 16, .from_floats = true},
    {.format = Format::bf16, .name = "bf16", .bits = 16, .from_floats = true},
    {.format = Format::q8, .name = "q8", .bits = 8, .scales = Scales::rotated, .header_bytes = 2, .from_floats = true},
    // kernels/levels.h says what the codes of the next three mean.
    {.format = Format::q6, .name = "q6", .bits = 6, .scales = Scales::rotated, .header_bytes = 2, .from_floats = true},
    // The header also has a bit for each pair of weights.
    {.format = Format::q5, .name = "q5", .bits = 5, .scales = Scales::rotated, .header_bytes = 18, .from_floats = true},
    {.format = Format::q4, .name = "q4", .bits = 4, .scales = Scales::rotated, .header_bytes = 18, .from_floats = true},

    // GGUF's types. The codes of MXFP4 and of the IQ types stand for the entries of a table in kernels/quantised.h.
    {.format = Format::q8_0, .name = "q8_0", .bits = 8, .scales = Scales::f16, .scale_bytes = 2,
     .from_floats = true, .stored_block_bytes = 34},
    {.format = Format::q4_0, .name = "q4_0", .bits = 4, .scales = Scales::f16, .scale_bytes = 2,
     .from_floats = true, .stored_block_bytes = 18},
    {.format = Format::q5_0, .name = "q5_0", .bits = 5, .scales = Scales::f16, .scale_bytes = 2,
     .stored_block_bytes = 22},
    {.format = Format::q4k, .name = "q4k", .bits = 4, .scales = Scales::with_minimum, .scale_bytes = 2,
     .header_bytes = 4, .stored_block_bytes = 144, .stored_block_groups = 8},
    {.format = Format::q5k, .name = "q5k", .bits = 5, .scales = Scales::with_minimum, .scale_bytes = 2,
     .header_bytes = 4, .stored_block_bytes = 176, .stored_block_groups = 8},
    {.format = Format::q6k, .name = "q6k", .bits = 6, .scales = Scales::signed_bytes, .scale_bytes = 2,
     .header_bytes = 2, .scales_per_group = 2, .stored_block_bytes = 210, .stored_block_groups = 8},
    {.format = Format::mxfp4, .name = "mxfp4", .bits = 4, .scales = Scales::exponent, .scale_bytes = 1,
     .stored_block_bytes = 17},
    {.format = Format::q4_1, .name = "q4_1", .bits = 4, .scales = Scales::f16_and_least, .scale_bytes = 4,
     .stored_block_bytes = 20},
    {.format = Format::q5_1, .name = "q5_1", .bits = 5, .scales = Scales::f16_and_least, .scale_bytes = 4,
     .stored_block_bytes = 24},
    {.format = Format::q2k, .name = "q2k", .bits = 2, .scales = Scales::with_minimum, .scale_bytes = 2,
     .header_bytes = 4, .scales_per_group = 2, .stored_block_bytes = 84, .stored_block_groups = 8},
    {.format = Format::q3k, .name = "q3k", .bits = 3, .scales = Scales::signed_bytes, .scale_bytes = 2,
     .header_bytes = 2, .scales_per_group = 2, .stored_block_bytes = 110, .stored_block_groups = 8},
    {.format = Format::iq4_nl, .name = "iq4_nl", .bits = 4, .scales = Scales::f16, .scale_bytes = 2,
     .stored_block_bytes = 18},
    {.format = Format::iq4_xs, .name = "iq4_xs", .bits = 4, .scales = Scales::signed_bytes, .scale_bytes = 1,
     .header_bytes = 2, .stored_block_bytes = 136, .stored_block_groups = 8},

    // AWQ, GPTQ and compressed-tensors, with so many inputs under one scale.
    {.format = Format::int4_32, .name = "int4_32", .bits = 4, .scales = Scales::with_zero_point, .scale_bytes = 3,
     .stored_block_bytes = 21},
    {.format = Format::int4_64, .name = "int4_64", .bits = 4, .scales = Scales::with_zero_point, .header_bytes = 12,
     .stored_block_bytes = 37, .stored_block_groups = 2},
    {.format = Format::int4_128, .name = "int4_128", .bits = 4, .scales = Scales::with_zero_point, .header_bytes = 6,
     .stored_block_bytes = 69, .stored_block_groups = 4},
};
// clang-format on

// Kernels look traits up as they run, so the table is indexed, whatever the order of its rows.
inline constexpr auto kTraitsByFormat = [] {
  std::array<FormatTraits, std::size(kFormats)> indexed{};
  for (const FormatTraits& row : kFormats) indexed[size_t(row.format)] = row;
  return indexed;
}();

constexpr const FormatTraits& traits(Format format) { return kTraitsByFormat[size_t(format)]; }

// Calls body.operator()<format>(), so that the body has the format as a constant.
template <class Body>
inline __attribute__((always_inline)) void with_constant_format(Format format, Body&& body) {
  switch (format) {
    case Format::f32: return body.template operator()<Format::f32>();
    case Format::f16: return body.template operator()<Format::f16>();
    case Format::bf16: return body.template operator()<Format::bf16>();
    case Format::q8: return body.template operator()<Format::q8>();
    case Format::q6: return body.template operator()<Format::q6>();
    case Format::q5: return body.template operator()<Format::q5>();
    case Format::q4: return body.template operator()<Format::q4>();
    case Format::q8_0: return body.template operator()<Format::q8_0>();
    case Format::q4_0: return body.template operator()<Format::q4_0>();
    case Format::q5_0: return body.template operator()<Format::q5_0>();
    case Format::q4k: return body.template operator()<Format::q4k>();
    case Format::q5k: return body.template operator()<Format::q5k>();
    case Format::q6k: return body.template operator()<Format::q6k>();
    case Format::mxfp4: return body.template operator()<Format::mxfp4>();
    case Format::q4_1: return body.template operator()<Format::q4_1>();
    case Format::q5_1: return body.template operator()<Format::q5_1>();
    case Format::q2k: return body.template operator()<Format::q2k>();
    case Format::q3k: return body.template operator()<Format::q3k>();
    case Format::iq4_nl: return body.template operator()<Format::iq4_nl>();
    case Format::iq4_xs: return body.template operator()<Format::iq4_xs>();
    case Format::int4_32: return body.template operator()<Format::int4_32>();
    case Format::int4_64: return body.template operator()<Format::int4_64>();
    case Format::int4_128: return body.template operator()<Format::int4_128>();
  }
}

}  // namespace treadle
