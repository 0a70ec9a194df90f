// One head of the gated delta rule, from its projections to its output. It takes a few rows at a time through all the
// stages, so nothing in between leaves the core's caches. A head's parts of the rows lie too far apart for the
// hardware's prefetchers, so the loops that wait for arithmetic fetch those of later rows.
#pragma once

#include "convolution.h"
#include "delta_float.h"
#include "delta_quantised.h"

namespace treadle::TREADLE_ISA {

TREADLE_INLINE Floats softplus(Floats x) {
  const Floats power = exp(min(splat(20.0f), x));
  // Adding 1 would round most of a small power away, so that case takes the series of log(1 + power).
  const Floats series = power * (1.0f - power * (0.5f - power / 3.0f));
  return x > 20.0f ? x : power < 1e-2f ? series : log(1.0f + power);
}

// Gives the tokens their queries, keys and values.
inline void convolve_head(const DeltaArgs& args, const StateRun& run, int first_row, const DeltaTokens& tokens) {
  const DeltaShape& shape = args.shape;
  const int head = run.part;
  float* windows = run.state;
  const struct {
    RowsView vectors;
    int first_channel;
  } parts[] = {{tokens.queries, shape.query_channel(head)},
               {tokens.keys, shape.key_channel(head)},
               {tokens.values, shape.value_channel(head)}};
  for (const auto& part : parts) {
    const RowsView inputs{run.rows.input[first_row] + part.first_channel, run.rows.input.width}, outputs = part.vectors;
    convolve(
        args.taps, nullptr, part.first_channel, outputs.width, windows, tokens.count,
        [&](int row, int index) TREADLE_LAMBDA { return load(inputs[row] + index); },
        [&](int row, int index, Floats sum) TREADLE_LAMBDA { store(outputs[row] + index, sum); });
    windows += outputs.width * (args.taps.inputs - 1);
    for (int row = 0; row < tokens.count; ++row) {
      const float* later_input = inputs[row + tokens.count];
      float* vector = outputs[row];
      for (int index = 0; index < outputs.width; index += kLanes) {
        prefetch_far(later_input + index);
        store(vector + index, activate(Activation::silu, load(vector + index)));
      }
    }
  }
}

// A vector that is not finite makes its token's beta NaN. So it reaches the output even through integers.
inline void scale_to_unit_length(RowsView vectors, int count, float* betas) {
  float scales[kMaxPending];
  for (int row = 0; row < count; ++row) {
    const float squares = dot(vectors[row], vectors[row], vectors.width);
    scales[row] = 1 / __builtin_sqrtf(squares + 1e-6f);
    if (!(squares < kInfinity)) betas[row] = std::numeric_limits<float>::quiet_NaN();
  }
  for (int row = 0; row < count; ++row)
    for (int index = 0; index < vectors.width; index += kLanes)
      store(vectors[row] + index, load(vectors[row] + index) * scales[row]);
}

// Gives the tokens their decays and betas.
inline void read_gates(const DeltaArgs& args, const StateRun& run, int first_row, DeltaTokens& tokens) {
  const int head = run.part;
  for (int token = 0; token < tokens.count; ++token) {
    tokens.betas[token] = run.rows.gates[first_row + token][head];
    tokens.decays[token] = run.rows.gates[first_row + token][args.shape.value_heads + head];
  }
  const float rate = exp(min(kMaxExponent, args.log_rates[head]));
  for (int token = 0; token < tokens.count; token += kLanes) {
    store(tokens.betas + token, activate(Activation::sigmoid, load(tokens.betas + token)));
    store(tokens.decays + token, exp(-rate * softplus(load(tokens.decays + token) + args.step_bias[head])));
  }
}

// Normalises what was recalled, and gates it. The queries' factor of 1 / sqrt(key_size) comes in here.
inline void write_outputs(const DeltaArgs& args, const StateRun& run, int first_row, const DeltaTokens& tokens) {
  const int head = run.part, size = args.shape.value_size, key_size = args.shape.key_size;
  float scales[kMaxPending];
  for (int token = 0; token < tokens.count; ++token)
    scales[token] =
        1 / __builtin_sqrtf(dot(tokens.values[token], tokens.values[token], size) / size + args.epsilon * key_size);
  for (int token = 0; token < tokens.count; ++token) {
    const float *recalled = tokens.values[token], *norm = args.norm;
    const float* gate = run.rows.input[first_row + token] + args.shape.gate_channel(head);
    float* output = run.rows.output[first_row + token] + head * size;
    const float* later_gate = gate + tokens.count * run.rows.input.stride();
    const float* later_output = output + tokens.count * run.rows.output.stride();
    for (int index = 0; index < size; index += kLanes) {
      prefetch_far(later_gate + index);
      prefetch_far(later_output + index);
      store(output + index, load(recalled + index) * scales[token] * load(norm + index) *
                                activate(Activation::silu, load(gate + index)));
    }
  }
}

inline void gated_delta(const DeltaArgs& args, const StateRun& run, float* scratch) {
  const DeltaHeadLayout layout = args.layout();
  DeltaTokens tokens{};
  tokens.queries = {scratch, layout.key_size};
  tokens.keys = {tokens.queries[kMaxPending], layout.key_size};
  tokens.values = {tokens.keys[kMaxPending], layout.value_size};
  const auto advance = [&](auto matrix) {
    for (int row = run.first_row; row < run.end_row; row += tokens.count) {
      tokens.count = min(matrix.room(), run.end_row - row);
      read_gates(args, run, row, tokens);
      convolve_head(args, run, row, tokens);
      scale_to_unit_length(tokens.queries, tokens.count, tokens.betas);
      scale_to_unit_length(tokens.keys, tokens.count, tokens.betas);
      matrix.advance(tokens);
      write_outputs(args, run, row, tokens);
    }
  };
  if (layout.quantised)
    advance(QuantisedDeltaMatrix(layout, run.state, tokens.values[kMaxPending]));
  else
    advance(FloatDeltaMatrix(layout, run.state));
}

}  // namespace treadle::TREADLE_ISA
