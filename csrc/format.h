// The formats of weights, and all that the rest of the core knows about each. treadle/quant/formats.py has the same
// formats for Python, and a test compares the two tables.
#pragma once

#include <array>
#include <cstddef>
#include <iterator>

namespace treadle {

// Weights are quantised in groups of this many inputs of one row.
constexpr int kGroupSize = 32;
// Some formats have scales for this many groups together, in a header before them.
constexpr int kHeaderGroups = 8;
// A rotated format holds its weights after a Hadamard rotation of each block of this many inputs.
constexpr int kRotatedInputs = kHeaderGroups * kGroupSize;

enum class Format { f32, f16, bf16, q8, q6, q5, q4, q8_0, q4_0, q5_0, q4k, q5k, q6k, mxfp4 };

// One row of the table of formats. Sizes are for one row of a matrix.
struct FormatTraits {
  Format format;
  const char* name;
  int bits;                  // of one weight, without its scale
  int scale_bytes = 0;       // of one group; dense formats have no scales
  int header_bytes = 0;      // of kHeaderGroups groups
  int scales_per_group = 1;  // each for an equal part of the group
  bool has_minimum = false;  // the group's scale bytes also give a value to subtract
  bool from_floats = false;  // otherwise it only comes from checkpoints that are quantised already
  bool is_rotated = false;   // its inputs are rotated too, as they are staged
  int gguf_block_bytes = 0;  // of the quantised GGUF type that has the same values

  constexpr bool is_quantised() const { return scale_bytes + header_bytes > 0; }
  // Each input has a factor, by which it is multiplied before the rotation. The weights that it meets are divided by
  // it.
  constexpr bool is_calibrated() const { return is_rotated && bits < 8; }
  constexpr int groups_per_gguf_block() const { return header_bytes > 0 ? kHeaderGroups : 1; }
  // Codes are stored as two planes: the low bits, then any that remain. Each plane's width divides a byte.
  constexpr int low_bits() const { return bits == 8 ? 8 : 4; }
  constexpr int high_bits() const { return bits - low_bits(); }
};

// clang-format off
inline constexpr FormatTraits kFormats[] = {
    {.format = Format::f32, .name = "f32", .bits = 32, .from_floats = true},
    {.format = Format::f16, .name = "f16", .bits = 16, .from_floats = true},
    {.format = Format::bf16, .name = "bf16", .bits = 16, .from_floats = true},
    // The only scale is the header's bf16.
    {.format = Format::q8, .name = "q8", .bits = 8, .header_bytes = 2, .from_floats = true, .is_rotated = true},
    // kernels/levels.h says what the codes of the next three mean.
    {.format = Format::q6, .name = "q6", .bits = 6, .header_bytes = 2, .from_floats = true, .is_rotated = true},
    // The header also has a bit for each pair of weights.
    {.format = Format::q5, .name = "q5", .bits = 5, .header_bytes = 18, .from_floats = true, .is_rotated = true},
    {.format = Format::q4, .name = "q4", .bits = 4, .header_bytes = 18, .from_floats = true, .is_rotated = true},
    // The scale is an f16.
    {.format = Format::q8_0, .name = "q8_0", .bits = 8, .scale_bytes = 2, .from_floats = true, .gguf_block_bytes = 34},
    {.format = Format::q4_0, .name = "q4_0", .bits = 4, .scale_bytes = 2, .from_floats = true, .gguf_block_bytes = 18},
    {.format = Format::q5_0, .name = "q5_0", .bits = 5, .scale_bytes = 2, .gguf_block_bytes = 22},
    // A byte of scale and a byte of minimum, each times its own f16 of the header.
    {.format = Format::q4k, .name = "q4k", .bits = 4, .scale_bytes = 2, .header_bytes = 4, .has_minimum = true,
     .gguf_block_bytes = 144},
    {.format = Format::q5k, .name = "q5k", .bits = 5, .scale_bytes = 2, .header_bytes = 4, .has_minimum = true,
     .gguf_block_bytes = 176},
    // A signed byte of scale for each half of the group, times the header's f16.
    {.format = Format::q6k, .name = "q6k", .bits = 6, .scale_bytes = 2, .header_bytes = 2, .scales_per_group = 2,
     .gguf_block_bytes = 210},
    // The scale is a byte of exponent, and the codes are 4-bit floats.
    {.format = Format::mxfp4, .name = "mxfp4", .bits = 4, .scale_bytes = 1, .gguf_block_bytes = 17},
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
  }
}

}  // namespace treadle
