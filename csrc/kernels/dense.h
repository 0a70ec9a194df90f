// How the dense (unquantised) weight formats multiply. A format, here or in quantised.h, names:
//   Input    kInputs consecutive values of one row, as stage() writes them
//   Weights  the matching weights of one vector of outputs, held in registers while the rows go by
//   multiply adds their products to the sums of R rows and V vectors, in the order of the inputs
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// Weights hold this many registers, which leaves room for sums on every ISA.
constexpr int kSteps = 8;

// Rows in flight together: enough independent sums to hide the latency of a multiply-add.
constexpr int kMatmulRows = 4;

// sums[row][vector] = step(sums[row][vector], weights of the vector, input word of the row), for Count steps.
template <int First = 0, int Count = kSteps, int R, int V, class Sum, class Weights, class Input, class Step>
TREADLE_INLINE void run_steps(Sum (&sums)[R][V], const Weights* weights, const Input* inputs, Step step) {
  for_each_sum<Count, R>([&](auto s, auto r) TREADLE_LAMBDA {
    const auto input = splat(inputs[r].words[First + s]);
    unroll<V>([&](auto v) TREADLE_LAMBDA { sums[r][v] = step(sums[r][v], weights[v].steps[First + s], input); });
  });
}

template <int R, int V, class Weights, class Input, class Step>
TREADLE_INLINE void continue_sums(float* totals, const Weights* weights, const Input* inputs, Step step) {
  Floats sums[R][V];
  for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA { sums[r][v] = load(totals + r * kPanelRows + v * kLanes); });
  run_steps(sums, weights, inputs, step);
  for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA { store(totals + r * kPanelRows + v * kLanes, sums[r][v]); });
}

// Unquantised weights, widened to float32. Inputs to bf16 weights are rounded to bf16 on every ISA,
// so that all agree with those that have an instruction for it.
template <Format kFormat>
struct Dense {
  static constexpr int kInputs = kSteps;
  static constexpr int kBytes = group_bytes(kFormat) * kInputs / kGroupSize;
  static constexpr int kHeaderBytes = 0;

  struct Input {
    float words[kSteps];
  };

  static TREADLE_INLINE void stage(const float* values, Input* staged, size_t stride) {
    float ordered[kGroupSize];
    for (int index = 0; index < kGroupSize; index += kLanes) {
      const Floats vector = load(values + index);
      store(ordered + index, kFormat == Format::bf16 ? Floats(round_to_bf16(vector)) : vector);
    }
    // The bf16 instruction adds the second input of each pair first, and every ISA must add in its order.
    if constexpr (kFormat == Format::bf16)
      for (int index = 0; index < kGroupSize; index += 2) std::swap(ordered[index], ordered[index + 1]);
    for (int part = 0; part < kGroupSize / kInputs; ++part)
      staged[part * stride] = load<Input>(ordered + part * kInputs);
  }

  struct Weights {
    Floats steps[kSteps];

    TREADLE_INLINE void read(const std::byte* group, const std::byte*, int, int place) {
      unroll<kSteps>([&](auto s) TREADLE_LAMBDA {
        if constexpr (kFormat == Format::f32) {
          steps[s] = load(group + s * kStepBytes + 4 * place);
        } else if constexpr (kFormat == Format::f16) {
          steps[s] = load_f16(group + s * kStepBytes / 2 + 2 * place);
        } else {
          const Words pair = load<Words>(group + s / 2 * kStepBytes + 4 * place);
          steps[s] = Floats(s % 2 ? pair << 16 : pair & 0xffff0000);
        }
      });
    }
  };

  template <int R, int V>
  static TREADLE_INLINE void multiply(const Weights* weights, const Input* inputs, float* totals) {
    const auto step = [](Floats sum, Floats w, Floats x) TREADLE_LAMBDA { return fma(w, x, sum); };
    if constexpr (kFormat == Format::bf16) return continue_sums<R, V>(totals, weights, inputs, step);
    // With unrounded inputs most of the error comes from the additions. Summing a few products apart lessens it.
    Floats sums[R][V] = {};
    run_steps(sums, weights, inputs, step);
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA {
      float* total = totals + r * kPanelRows + v * kLanes;
      store(total, load(total) + sums[r][v]);
    });
  }
};

#ifdef TREADLE_HAS_BF16_DOT
// The same bits, from the instruction that multiplies pairs of bf16.
template <>
struct Dense<Format::bf16> {
  static constexpr int kInputs = 2 * kSteps;
  static constexpr int kBytes = kSteps * kStepBytes;
  static constexpr int kHeaderBytes = 0;
  static_assert(kInputs == kLanes);

  struct Input {
    int32_t words[kSteps];
  };

  static TREADLE_INLINE void stage(const float* values, Input* staged, size_t stride) {
    for (int part = 0; part < kGroupSize / kInputs; ++part) {
      const Words rounded = round_to_bf16(load(values + part * kInputs)) >> 16;
      store(staged + part * stride, __builtin_convertvector(rounded, VectorOf<uint16_t, kLanes>::type));
    }
  }

  struct Weights {
    Ints steps[kSteps];

    TREADLE_INLINE void read(const std::byte* group, const std::byte*, int, int place) {
      unroll<kSteps>([&](auto s) TREADLE_LAMBDA { steps[s] = load<Ints>(group + s * kStepBytes + 4 * place); });
    }
  };

  template <int R, int V>
  static TREADLE_INLINE void multiply(const Weights* weights, const Input* inputs, float* totals) {
    continue_sums<R, V>(totals, weights, inputs,
                        [](Floats sum, Ints w, Ints x) TREADLE_LAMBDA { return bf16_dot(sum, w, x); });
  }
};
#endif

}  // namespace treadle::TREADLE_ISA
