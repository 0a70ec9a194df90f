// How weights, activations and the KV cache lie in memory. The layouts are the same on every ISA.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// No dimension may exceed this, which keeps index arithmetic far from overflow.
constexpr int kMaxDimension = 1 << 24;

// A matrix is stored as panels of 32 rows (outputs). A panel is a run of steps, and a step holds one
// 32-bit word of consecutive inputs for each row: one f32, two bf16, four 8-bit or eight 4-bit codes
// (f16 takes half a word). Quantised panels follow each group of 32 inputs with 32 f16 scales.
// In a gated matrix a panel has 16 rows of the gate, then the same 16 rows of the up projection.
enum class Format { f32, f16, bf16, q8, q4 };
constexpr int kPanelRows = 32;
constexpr int kHalfPanel = kPanelRows / 2;
constexpr int kStepBytes = 4 * kPanelRows;
constexpr int kGroupSize = 32;

// The bytes that kGroupSize inputs take in one panel.
constexpr int group_bytes(Format format) {
  constexpr int kWeights = kPanelRows * kGroupSize, kScaleBytes = 2 * kPanelRows;
  switch (format) {
    case Format::f32: return 4 * kWeights;
    case Format::q8: return kWeights + kScaleBytes;
    case Format::q4: return kWeights / 2 + kScaleBytes;
    default: return 2 * kWeights;
  }
}

struct MatrixView {
  std::byte* data;
  Format format;
  int outputs;  // of the product: a gated matrix has twice as many rows
  int inputs;
  bool gated;

  constexpr int rows() const { return gated ? 2 * outputs : outputs; }
  constexpr int panels() const { return ceil_div(outputs, kPanelRows) * (gated ? 2 : 1); }
  constexpr size_t panel_bytes() const { return size_t(ceil_div(inputs, kGroupSize)) * group_bytes(format); }
  constexpr size_t bytes() const { return panels() * panel_bytes(); }
  constexpr std::byte* panel(int index) const { return data + index * panel_bytes(); }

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

// Float32 activations, a row per token. Every op writes zeros from `width` up to the stride.
struct RowsView {
  float* data;
  int width;

  constexpr int stride() const { return round_up(width, kGroupSize); }
  constexpr float* operator[](int row) const { return data + size_t(row) * stride(); }
};

// One layer's cache is made of tiles of 16 positions. For each KV head a tile holds the keys
// transposed ([dimension][position], so that lanes own positions), then the values.
constexpr int kTileSize = 16;
// Attention is defined over spans of this many positions, merged in order.
constexpr int kSpanSize = 256;
constexpr int kSpanTiles = kSpanSize / kTileSize;
constexpr int kMaxHeadSize = 1024;

struct CacheView {
  std::byte* data;
  Format format;  // f32 or f16
  int heads;
  int head_size;

  constexpr int padded_head_size() const { return round_up(head_size, 16); }
  constexpr size_t plane_bytes() const {
    return size_t(kTileSize) * padded_head_size() * (format == Format::f32 ? 4 : 2);
  }
  // A head's neighbouring tiles lie together, which suits prefetchers and spreads over cache sets.
  constexpr size_t key_offset(int tile, int head) const {
    return ((size_t(tile / kSpanTiles) * heads + head) * kSpanTiles + tile % kSpanTiles) * 2 * plane_bytes();
  }
  constexpr std::byte* keys(int tile, int head) const { return data + key_offset(tile, head); }
  constexpr std::byte* values(int tile, int head) const { return keys(tile, head) + plane_bytes(); }
};

}  // namespace treadle
