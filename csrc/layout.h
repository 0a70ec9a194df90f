// How weights, activations and the KV cache lie in memory. The layouts are the same on every ISA.
#pragma once

#include <cstddef>
#include <cstdint>

#include "format.h"

namespace treadle {

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// No dimension may exceed this, which keeps index arithmetic far from overflow.
constexpr int kMaxDimension = 1 << 24;

// A matrix is stored as panels of 32 rows (outputs). A panel is a run of steps, and a step holds one
// 32-bit word of consecutive inputs for each row: one f32, two bf16, four 8-bit or eight 4-bit codes
// (f16 takes half a word). In a gated matrix a panel has 16 rows of the gate, then the same 16 of the up projection.
// A row's "place" is its position in the panels, counted through all of them.
//
// Quantised panels go by groups of 32 inputs: the codes' low bits, then any bits above those,
// then a scale for each row. A header stands before the groups that it serves. Rotated formats have
// their only scale there. format.h has the sizes.
//
// After its panels, a calibrated matrix has the factor of each input: a bf16, less the bits of 1. So zeros mean no
// scaling. A format with an order of inputs has 64 bytes there, the first of which says whether the order is used, and
// then for each column the input that it multiplies, as an int32.
//
// Packed matrices are kept on disk. A change to their bytes needs a new LAYOUT_VERSION in executor/weight_cache.py.
constexpr uint16_t kBf16One = 0x3f80;
constexpr int kPanelRows = 32;
constexpr int kHalfPanel = kPanelRows / 2;
constexpr int kOrderStart = 64;
constexpr int kStepBytes = 4 * kPanelRows;

// The bytes that one group takes in a panel, without its scales and with them, and those of a header.
constexpr int code_bytes(Format format) { return kPanelRows * kGroupSize / 8 * traits(format).bits; }
constexpr int group_bytes(Format format) { return code_bytes(format) + kPanelRows * traits(format).scale_bytes; }
constexpr int header_bytes(Format format) { return kPanelRows * traits(format).header_bytes; }
// Where a header has the scale and zero point for one of the groups that it serves.
constexpr int shared_scale_offset(Format format, unsigned index) {
  return index / traits(format).stored_block_groups * 3 * kPanelRows;
}

// A packed matrix: its shape, and where each part of it lies.
struct MatrixView {
  std::byte* data;
  Format format;
  int outputs;  // of the product: a gated matrix has twice as many rows
  int inputs;
  bool gated;
  int first_group = 0;  // of the whole matrix, if this is a rank's share of its columns

  constexpr int rows() const { return gated ? 2 * outputs : outputs; }
  constexpr int panels() const { return ceil_div(outputs, kPanelRows) * (gated ? 2 : 1); }
  constexpr int groups() const { return ceil_div(inputs, kGroupSize); }
  constexpr size_t panel_bytes() const { return group_offset(groups() - 1) + group_bytes(format); }
  constexpr size_t trailer_bytes() const {
    if (traits(format).has_input_order()) return kOrderStart + 4 * groups() * kGroupSize;
    return traits(format).is_calibrated() ? 2 * groups() * kGroupSize : 0;
  }
  constexpr size_t bytes() const { return panels() * panel_bytes() + trailer_bytes(); }
  constexpr std::byte* panel(int index) const { return data + index * panel_bytes(); }
  constexpr std::byte* trailer() const { return panel(panels()); }
  constexpr std::byte* input_factors() const { return trailer(); }
  // Null if each column multiplies the input of its own number.
  constexpr std::byte* input_order() const {
    return traits(format).has_input_order() && *trailer() != std::byte{} ? trailer() + kOrderStart : nullptr;
  }
  // How many bytes of a row of stored blocks the matrix is filled from.
  constexpr int64_t stored_row_bytes() const {
    const int num_blocks = ceil_div(first_group + groups(), traits(format).stored_block_groups);
    return int64_t(num_blocks) * traits(format).stored_block_bytes;
  }

  constexpr size_t group_offset(int group) const {
    const size_t headers = (first_group % kHeaderGroups + group) / kHeaderGroups + 1;
    return size_t(group) * group_bytes(format) + headers * header_bytes(format);
  }
  constexpr size_t header_offset(int group) const {
    // A rank's share may begin among the groups that one header serves.
    const int first_served = group - (first_group + group) % kHeaderGroups;
    return group_offset(first_served > 0 ? first_served : 0) - header_bytes(format);
  }

  // The row at a place in the panels, or -1 for padding. All gate rows count before the up rows.
  constexpr int row_at(int place) const {
    if (!gated) return place < outputs ? place : -1;
    const int output = place / kPanelRows * kHalfPanel + place % kHalfPanel;
    return output < outputs ? output + place / kHalfPanel % 2 * outputs : -1;
  }
  constexpr int place_of(int row) const {
    if (!gated) return row;
    const int output = row % outputs;
    return output / kHalfPanel * kPanelRows + row / outputs * kHalfPanel + output % kHalfPanel;
  }
};

// An adapter's update of a matrix is the product of two thin ones. The first reduces a row of inputs to `rank` values,
// and the second expands those to the matrix's places. Both lie in strips of 16 outputs, with a line for each input.
constexpr int kStripSize = kHalfPanel;
// A matrix that holds several projections has the sum of their ranks.
constexpr int kMaxRank = 4096;

// The ranks that a strip of places draws on. Those of the matrix's other projections would give it only zeros.
struct StripRanks {
  int first_rank, num_ranks;
  size_t offset;  // of its lines, in bytes
};

struct LowRankView {
  int inputs, rank;
  bool is_bf16;  // or else float32
  const std::byte *reducing = nullptr, *expanding = nullptr;
  const StripRanks* strips = nullptr;

  constexpr size_t value_bytes() const { return is_bf16 ? 2 : 4; }
  constexpr size_t line_bytes() const { return kStripSize * value_bytes(); }
  constexpr int num_reducing_strips() const { return ceil_div(rank, kStripSize); }
  constexpr const std::byte* reducing_strip(int strip) const { return reducing + line_bytes() * inputs * strip; }
  constexpr const std::byte* expanding_strip(int strip) const { return expanding + strips[strip].offset; }
};

// Float32 activations, a row per token. Between the calls of a plan, a row is zero from `width` up to the stride.
struct RowsView {
  float* data;
  int width;

  constexpr int stride() const { return round_up(width, kGroupSize); }
  constexpr size_t bytes(int num_rows) const { return size_t(num_rows) * stride() * sizeof(float); }
  constexpr float* operator[](int row) const { return data + size_t(row) * stride(); }
};

// How a cache holds keys and values. Attention over the last two works in integers.
enum class CacheFormat { f32, f16, q8, q8r };

// One layer's cache is made of tiles of 16 positions. For each KV head a tile holds a plane of keys, then one of
// values. In floats, keys are [dimension][position], so that lanes own positions, and values are [position][dimension].
// In bytes, a lane holds four of what a product sums over: keys are [dimension / 4][position][dimension % 4], and
// values are [position / 4][dimension][position % 4]. Those planes end with a float32 for each position's scale.
// q8r has a third plane, laid out as the keys are, with what their rounding left over.
constexpr int kTileSize = 16;
// Attention is defined over spans of this many positions, merged in order.
constexpr int kSpanSize = 256;
constexpr int kSpanTiles = kSpanSize / kTileSize;
constexpr int kMaxHeadSize = 1024;
// A slot is the room for one position. The limit keeps their numbers within an int.
constexpr int kMaxCacheSlots = 1 << 30;

// One layer's keys and values: their shape, and where each tile lies.
struct CacheView {
  std::byte* data;
  CacheFormat format;
  int heads;
  int head_size;
  int window;  // the most positions that a query sees, its own included; 0 is no limit

  constexpr bool is_integer() const { return format == CacheFormat::q8 || format == CacheFormat::q8r; }
  constexpr int padded_head_size() const { return round_up(head_size, 16); }
  constexpr size_t tile_elements() const { return size_t(kTileSize) * padded_head_size(); }
  constexpr size_t plane_bytes() const {
    if (is_integer()) return tile_elements() + kTileSize * sizeof(float);
    return tile_elements() * (format == CacheFormat::f32 ? 4 : 2);
  }
  constexpr size_t residual_bytes() const { return format == CacheFormat::q8r ? tile_elements() : 0; }
  // A head's neighbouring tiles lie together, which suits prefetchers and spreads over cache sets. Residuals are seldom
  // read, so they come after such a run of tiles.
  constexpr size_t run_offset(int tile, int head) const {
    return (size_t(tile / kSpanTiles) * heads + head) * kSpanTiles * (2 * plane_bytes() + residual_bytes());
  }
  constexpr std::byte* keys(int tile, int head) const {
    return data + run_offset(tile, head) + tile % kSpanTiles * 2 * plane_bytes();
  }
  constexpr std::byte* values(int tile, int head) const { return keys(tile, head) + plane_bytes(); }
  constexpr std::byte* residuals(int tile, int head) const {
    return data + run_offset(tile, head) + kSpanTiles * 2 * plane_bytes() + tile % kSpanTiles * residual_bytes();
  }
};

}  // namespace treadle
