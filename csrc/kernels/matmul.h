// The matrix product, for one row or many. Weights are read from memory once for a band of rows, at an even pace.
// Lanes own outputs, and each output adds its terms in the order of the inputs, whatever the batch.
#pragma once

#include "low_rank.h"
#include "rotated_amx.h"
#include "staging.h"

namespace treadle::TREADLE_ISA {

template <int kBytes>
TREADLE_INLINE void prefetch_weights(const std::byte* group, int num_rows) {
  constexpr int kFewRows = 24, kLines = ceil_div(kBytes, kCacheLine);
  if (num_rows <= kFewRows)
    unroll<kLines>([&](auto line) TREADLE_LAMBDA { __builtin_prefetch(group + kFarAhead + line * kCacheLine, 0, 2); });
  else
    unroll<kLines>([&](auto line) TREADLE_LAMBDA { __builtin_prefetch(group + kNearAhead + line * kCacheLine, 0, 3); });
}

// Puts the products for kPlaces outputs of a panel in totals[row][place in the panel]. A group's weights stay in
// registers for all the rows, so unpacking them costs little.
template <int kPlaces, class F>
void sum_panel(F, const MatmulArgs& args, int band, int num_rows, int first_place, float* __restrict totals) {
  constexpr int kVectors = min(kMatmulVectors, kPlaces / kLanes);
  const std::byte* group = args.matrix.panel(first_place / kPanelRows);
  const std::byte* header = nullptr;
  std::memset(totals, 0, num_rows * kPanelRows * sizeof(float));
  const auto* inputs = staged_band<F>(args, band);
  const int band_rows = args.band_rows, offset = kPlaces == kPanelRows ? 0 : first_place % kPanelRows;
  for (int index = 0, end = staged_length(F{}, args); index < end; ++index, group += F::kBytes, inputs += band_rows) {
    const int index_in_header = unsigned(args.matrix.first_group + index) % kHeaderGroups;
    if constexpr (F::kHeaderBytes > 0) {
      if (index == 0 || index_in_header == 0) {
        prefetch_weights<F::kHeaderBytes>(group, num_rows);
        header = std::exchange(group, group + F::kHeaderBytes);
      }
    }
    prefetch_weights<F::kBytes>(group, num_rows);
    for (int place = offset; place < offset + kPlaces; place += kVectors * kLanes) {
      typename F::Weights weights[kVectors];
      unroll<kVectors>([&](auto v)
                           TREADLE_LAMBDA { weights[v].read(group, header, index_in_header, place + v * kLanes); });
      for_tiles<kMatmulRows>(num_rows, [&](int row, auto rows) TREADLE_LAMBDA {
        F::template multiply<rows, kVectors>(weights, inputs + row, totals + row * kPanelRows + place);
      });
    }
  }
}

template <class F, class Visit>
TREADLE_INLINE void for_each_block(const MatmulArgs& args, int band, int first_place, Visit visit) {
  const std::byte* data = args.matrix.panel(first_place / kPanelRows);
  const auto* inputs = staged_band<F>(args, band);
  for (int left = args.matrix.groups(); left > 0; left -= kHeaderGroups) {
    const bool is_first = left == args.matrix.groups();
    visit(typename F::Block{data, min(left, kHeaderGroups), inputs, size_t(args.band_rows), is_first});
    data += F::kBlockBytes;
    inputs += F::kBlockLines * args.band_rows;
  }
}

// Rotated formats sum a panel a block at a time.
template <int kPlaces, Format kFormat>
void sum_panel(Rotated<kFormat>, const MatmulArgs& args, int band, int num_rows, int first_place, float* totals) {
  using F = Rotated<kFormat>;
  const int offset = first_place % kPanelRows;
#ifdef TREADLE_HAS_AMX
  // The vector units keep up with memory for a few rows, and for a whole tile if AMX would have to unpack the codes.
  if (num_rows > (F::kHasLevels ? kLongSumRows : kLongSumRows / 2)) {
    RotatedOnAmx<kFormat, kPlaces> product(num_rows, offset, totals);
    for_each_block<F>(args, band, first_place, [&](const auto& block) TREADLE_LAMBDA { product.multiply(block); });
    return product.finish();
  }
#endif
  for_each_block<F>(args, band, first_place, [&](const auto& block) TREADLE_LAMBDA {
    F::template multiply<kPlaces>(block, num_rows, offset, totals);
  });
}

// Turns the totals of a vector of places into outputs, in place. An activation is a long chain of instructions, so
// those of several rows are interleaved.
template <bool kGated>
TREADLE_INLINE void activate_rows(Activation activation, const float* bias, int num_rows, float* totals) {
  const Floats own_bias = bias ? load(bias) : Floats{}, up_bias = bias && kGated ? load(bias + kHalfPanel) : Floats{};
#pragma GCC unroll 4
  for (int row = 0; row < num_rows; ++row, totals += kPanelRows) {
    const Floats value = activate(activation, load(totals) + own_bias);
    store(totals, kGated ? value * up_factor(activation, load(totals + kHalfPanel) + up_bias) : value);
  }
}

// For values that something has changed since their product.
inline void activate_row(Activation activation, const float* input, int padded_width, float* output) {
  for (int index = 0; index < padded_width; index += kLanes)
    store(output + index, activate(activation, load(input + index)));
}

// Computes a whole panel or, unless the matrix is gated, half of one.
inline void matmul(const MatmulArgs& args, int band, int first_place, int num_places) {
  const int first_row = band * args.band_rows, num_rows = min(args.band_rows, args.num_rows - first_row);
  const bool gated = args.matrix.gated;
  const int num_outputs = gated ? kHalfPanel : num_places;
  const RowsView output{args.output[first_row] + (gated ? first_place / 2 : first_place), args.output.width};
  // The outputs of different rows lie far apart, where no hardware prefetcher looks.
  for (int row = 0; row < num_rows; ++row) prefetch_far(output[row], num_outputs * sizeof(float));
  const int first_strip = first_place / kStripSize, num_strips = args.updates ? num_places / kStripSize : 0;
  for (int strip = 0; strip < num_strips; ++strip)
    prefetch_updates(args.updates + first_row, num_rows, first_strip + strip);

  alignas(kCacheLine) float totals[kMaxBandRows * kPanelRows];
  with_format(args.matrix.format, [&](auto format) {
    if (num_places == kPanelRows) return sum_panel<kPanelRows>(format, args, band, num_rows, first_place, totals);
    sum_panel<kHalfPanel>(format, args, band, num_rows, first_place, totals);
  });

  float* results = totals + first_place % kPanelRows;
  for (int strip = 0; strip < num_strips; ++strip)
    add_updates(args.updates + first_row, num_rows, first_strip + strip, results + strip * kStripSize);
  for (int lane = 0; lane < num_outputs; lane += kLanes) {
    const float* bias = args.bias ? args.bias + first_place + lane : nullptr;
    // The usual cases get loops of their own, without branches.
    if (gated && args.activation == Activation::silu)
      activate_rows<true>(Activation::silu, bias, num_rows, results + lane);
    else if (gated)
      activate_rows<true>(args.activation, bias, num_rows, results + lane);
    else if (args.activation == Activation::gelu)
      activate_rows<false>(Activation::gelu, bias, num_rows, results + lane);
    else if (args.activation != Activation::none)
      activate_rows<false>(args.activation, bias, num_rows, results + lane);
    else if (bias)
      activate_rows<false>(Activation::none, bias, num_rows, results + lane);
  }
  for (int row = 0; row < num_rows; ++row)
    unroll<kPanelRows / kLanes>([&](auto v) TREADLE_LAMBDA {
      if (v * kLanes < num_outputs) store(output[row] + v * kLanes, load(results + row * kPanelRows + v * kLanes));
    });
}

}  // namespace treadle::TREADLE_ISA
