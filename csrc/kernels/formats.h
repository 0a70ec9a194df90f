// How each weight format multiplies. A format names:
//   Input    kInputs consecutive values of one row, as stage() writes them
//   Weights  the matching weights of one vector of outputs, held in registers while the rows go by
//   multiply adds their products to the sums of R rows and V vectors, in the order of the inputs
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// Weights hold this many registers, which leaves room for sums on every ISA.
constexpr int kSteps = 8;

// sums[row][vector] = step(sums[row][vector], weights of the vector, input word of the row), kSteps times.
template <int R, int V, class Sum, class Weights, class Input, class Step>
TREADLE_INLINE void run_steps(Sum (&sums)[R][V], const Weights* weights, const Input* inputs, Step step) {
  unroll<kSteps>([&](auto s) TREADLE_LAMBDA {
    unroll<R>([&](auto r) TREADLE_LAMBDA {
      const auto input = splat(inputs[r].words[s]);
      unroll<V>([&](auto v) TREADLE_LAMBDA { sums[r][v] = step(sums[r][v], weights[v].steps[s], input); });
    });
  });
}

template <int R, int V, class Body>
TREADLE_INLINE void for_each_sum(Body&& body) {
  unroll<R>([&](auto r) TREADLE_LAMBDA { unroll<V>([&](auto v) TREADLE_LAMBDA { body(r, v); }); });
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

  struct Input {
    float words[kSteps];
  };

  static TREADLE_INLINE void stage(const float* values, Input* staged, size_t stride) {
    float ordered[kGroupSize];
    for (int index = 0; index < kGroupSize; index += kLanes) {
      const Floats vector = load(values + index);
      store(ordered + index, kFormat == Format::bf16 ? Floats(round_to_bf16(vector)) : vector);
    }
    if constexpr (kFormat == Format::bf16)
      for (int index = 0; index < kGroupSize; index += 2) std::swap(ordered[index], ordered[index + 1]);
    for (int part = 0; part < kGroupSize / kInputs; ++part)
      staged[part * stride] = load<Input>(ordered + part * kInputs);
  }

  struct Weights {
    Floats steps[kSteps];

    TREADLE_INLINE void read(const std::byte* group, int place) {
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
    // Where the inputs are not rounded, the additions are the main error. Short sums of their own lessen it.
    Floats sums[R][V] = {};
    run_steps(sums, weights, inputs, step);
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA {
      float* total = totals + r * kPanelRows + v * kLanes;
      store(total, load(total) + sums[r][v]);
    });
  }
};

#ifdef TREADLE_HAS_BF16_DOT
template <>
struct Dense<Format::bf16> {
  static constexpr int kInputs = 2 * kSteps;
  static constexpr int kBytes = kSteps * kStepBytes;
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

    TREADLE_INLINE void read(const std::byte* group, int place) {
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

// A weight is (code - kZeroPoint) * scale. Inputs become int8 with a float32 scale for each group.
// A group's integer sum is exact in any order; groups are added in order.
template <int Bits>
struct Quantised {
  static constexpr int kInputs = kGroupSize;
  static constexpr int kZeroPoint = 1 << (Bits - 1);
  // A byte holds the codes of this many steps, the earlier in its low bits.
  static constexpr int kStepsPerWord = 8 / Bits;
  static constexpr int kCodeBytes = kSteps / kStepsPerWord * kStepBytes;
  static constexpr int kBytes = kCodeBytes + 2 * kPanelRows;

  struct Input {
    int32_t words[kSteps];
    float scale;
    int32_t correction;
  };

  static TREADLE_INLINE void stage(const float* values, Input* staged, size_t) {
    // Compared as integers, so that a NaN wins and reaches the output through the scale.
    Ints magnitudes{};
    for (int index = 0; index < kGroupSize; index += kLanes)
      magnitudes = max(magnitudes, load<Ints>(values + index) & 0x7fffffff);
    const float largest = std::bit_cast<float>(reduce(magnitudes, max));
    const Floats inverse = splat(127 / max(largest, 1e-30f));
    Words sum{};
    for (int index = 0; index < kGroupSize; index += kLanes) {
      const Ints codes = round_to_ints(load(values + index) * inverse);
      sum += Words(codes);
      store_int8(staged->words + index / 4, codes);
    }
    staged->scale = largest * (1.0f / 127);
    staged->correction = -kZeroPoint * int16_t(reduce(sum, add));
  }

  struct Weights {
    Ints steps[kSteps];
    Floats scales;

    TREADLE_INLINE void read(const std::byte* group, int place) {
      constexpr uint32_t kCodeMask = 0x01010101u * ((1 << Bits) - 1);
      unroll<kSteps>([&](auto s) TREADLE_LAMBDA {
        const Words word = load<Words>(group + s / kStepsPerWord * kStepBytes + 4 * place);
        steps[s] = CodeDot<Bits>::prepare(word >> (s % kStepsPerWord * Bits) & kCodeMask);
      });
      scales = load_f16(group + kCodeBytes + 2 * place);
    }
  };

  using Dot = CodeDot<Bits>;

  template <int R, int V>
  static TREADLE_INLINE void sum_group(Ints (&sums)[R][V], const Weights* weights, const Input* inputs) {
#ifdef TREADLE_HAS_PAIR_DOT
    if constexpr (R % 2 == 0) {
      return for_each_sum<R / 2, V>([&](auto pair, auto v) TREADLE_LAMBDA {
        pair_dot(weights[v].steps, inputs[2 * pair].words, inputs[2 * pair + 1].words, sums[2 * pair][v],
                 sums[2 * pair + 1][v]);
      });
    }
#endif
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA { sums[r][v] = Dot::start(inputs[r].correction); });
    run_steps(sums, weights, inputs, [](Ints sum, Ints w, Ints x) TREADLE_LAMBDA { return Dot::step(sum, w, x); });
  }

  template <int R, int V>
  static TREADLE_INLINE void multiply(const Weights* weights, const Input* inputs, float* totals) {
    Ints sums[R][V];
    sum_group(sums, weights, inputs);
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA {
      float* total = totals + r * kPanelRows + v * kLanes;
      const Floats sum = to_floats(Dot::finish(sums[r][v], inputs[r].correction));
      store(total, fma(sum, weights[v].scales * inputs[r].scale, load(total)));
    });
  }
};

template <class Body>
TREADLE_INLINE void with_format(Format format, Body&& body) {
  switch (format) {
    case Format::f32: return body(Dense<Format::f32>{});
    case Format::f16: return body(Dense<Format::f16>{});
    case Format::bf16: return body(Dense<Format::bf16>{});
    case Format::q8: return body(Quantised<8>{});
    case Format::q4: return body(Quantised<4>{});
  }
}

}  // namespace treadle::TREADLE_ISA
