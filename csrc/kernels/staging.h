// Converts the input rows of a product to what its format multiplies with. A row becomes a run of the format's Inputs,
// and those of a band's rows are interleaved.
#pragma once

#include "formats.h"

namespace treadle::TREADLE_ISA {

// The number of Inputs in a row.
template <class F>
int staged_length(F, const MatmulArgs& args) {
  static_assert(sizeof(typename F::Input) <= F::kInputs * kStagedBytesPerInput);
  return args.input.stride() / F::kInputs;
}

template <Format kFormat, class F = Rotated<kFormat>>
int staged_length(Rotated<kFormat>, const MatmulArgs& args) {
  // A single group wastes the most.
  static_assert(F::staged_length(kGroupSize) * sizeof(typename F::Input) <= kGroupSize * kStagedBytesPerInput);
  return F::staged_length(args.input.stride());
}

template <class F>
typename F::Input* staged_band(const MatmulArgs& args, int band) {
  return reinterpret_cast<typename F::Input*>(args.staged) + size_t(band) * staged_length(F{}, args) * args.band_rows;
}

template <class F>
void stage_row(F, const MatrixView& matrix, const float* values, int count, typename F::Input* staged, size_t stride) {
  const std::byte* order = matrix.input_order();
  for (int first = 0; first < count; first += kGroupSize) {
    float reordered[kGroupSize];
    if (order)
      for (int index = 0; index < kGroupSize; ++index)
        reordered[index] = values[load<int32_t>(order + 4 * (first + index))];
    F::stage(order ? reordered : values + first, staged + first / F::kInputs * stride, stride);
  }
}

template <Format kFormat, class F = Rotated<kFormat>>
void stage_row(Rotated<kFormat>, const MatrixView& matrix, const float* values, int count, typename F::Input* staged,
               size_t stride) {
  const std::byte* factors = matrix.input_factors();
  for (int index = 0; index < count; index += kRotatedInputs, staged += F::kBlockLines * stride)
    F::stage_block(values + index, factors + 2 * index, min(kRotatedInputs, count - index), staged, stride);
}

inline void stage(const MatmulArgs& args, int row) {
  const float* values = args.input[row];
  with_format(args.matrix.format, [&]<class F>(F format) {
    auto* staged = staged_band<F>(args, row / args.band_rows) + row % args.band_rows;
    stage_row(format, args.matrix, values, args.input.stride(), staged, args.band_rows);
  });
}

}  // namespace treadle::TREADLE_ISA
