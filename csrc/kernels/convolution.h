// Short causal convolutions, in which each channel has taps of its own.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// Takes `count` channels through a few rows, a vector at a time, with its taps and its window in registers.
// input(row, index) and output(row, index, sum) count rows and channels from 0.
template <int Taps, class Input, class Output>
TREADLE_INLINE void convolve_with(const MatrixView& weights, const float* bias, int first_channel, int count,
                                  float* windows, int num_rows, Input&& input, Output&& output) {
  const size_t panel_bytes = weights.panel_bytes();
  for (int index = 0; index < count; index += kLanes) {
    const int channel = first_channel + index;
    const std::byte* stored_taps = weights.data + channel / kPanelRows * panel_bytes + 4 * (channel % kPanelRows);
    float* stored_window = windows + index / kWindowGroup * kWindowGroup * (Taps - 1) + index % kWindowGroup;
    const Floats start = bias ? load(bias + channel) : Floats{};
    Floats taps[Taps], window[Taps];
    unroll<Taps>([&](auto tap) TREADLE_LAMBDA { taps[tap] = load(stored_taps + tap * kStepBytes); });
    unroll<Taps - 1>([&](auto tap) TREADLE_LAMBDA { window[tap] = load(stored_window + tap * kWindowGroup); });
    for (int row = 0; row < num_rows; ++row) {
      window[Taps - 1] = input(row, index);
      Floats sum = start;
      unroll<Taps>([&](auto tap) TREADLE_LAMBDA { sum = fma(taps[tap], window[tap], sum); });
      unroll<Taps - 1>([&](auto tap) TREADLE_LAMBDA { window[tap] = window[tap + 1]; });
      output(row, index, sum);
    }
    unroll<Taps - 1>([&](auto tap) TREADLE_LAMBDA { store(stored_window + tap * kWindowGroup, window[tap]); });
  }
}

template <class... Rest>
TREADLE_INLINE void convolve(const MatrixView& weights, Rest&&... rest) {
  unroll<kMaxTaps>([&](auto past) TREADLE_LAMBDA {
    if (weights.inputs == past + 1) convolve_with<past + 1>(weights, rest...);
  });
}

inline void gated_convolution(const ConvolutionArgs& args, const StateRun& run) {
  // Few enough for the hardware's prefetchers to follow them all.
  constexpr int kRowsAtOnce = 4;
  const int channels = args.taps.outputs, first_channel = run.part * kConvolutionStrip;
  const int count = min(kConvolutionStrip, channels - first_channel);
  for (int first = run.first_row; first < run.end_row; first += kRowsAtOnce) {
    const RowsView inputs{run.rows.input[first] + first_channel, run.rows.input.width};
    const RowsView outputs{run.rows.output[first] + first_channel, run.rows.output.width};
    convolve(
        args.taps, args.bias, first_channel, count, run.state, min(kRowsAtOnce, run.end_row - first),
        [&](int row, int index)
            TREADLE_LAMBDA { return load(inputs[row] + index) * load(inputs[row] + 2 * channels + index); },
        [&](int row, int index, Floats sum)
            TREADLE_LAMBDA { store(outputs[row] + index, sum * load(inputs[row] + channels + index)); });
  }
}

}  // namespace treadle::TREADLE_ISA
