// How the formats with a scale for each group multiply. They are one template, since they differ only in how a group is
// read.
#pragma once

#include "dense.h"
#include "group_scales.h"
#include "int8.h"

namespace treadle::TREADLE_ISA {

// The least power of two that is not below a positive value. It is infinite for NaN, which makes the sums NaN in their
// turn.
TREADLE_INLINE float next_power_of_two(float value) {
  constexpr uint32_t kMantissa = 0x7fffff, kInfinityBits = 0x7f800000;
  return std::bit_cast<float>(min(std::bit_cast<uint32_t>(value) + kMantissa, kInfinityBits) & ~kMantissa);
}

// Twice the values of 4-bit floats, as codes with a zero point of 16.
constexpr uint8_t kFp4Codes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
// The values of GGUF's IQ4 types, with a zero point of 128.
constexpr uint8_t kIq4Codes[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

// A weight is (code - kZeroPoint) * scale + offset. Inputs become int8 with a scale for each group.
// An integer sum under one scale is exact in any order; such sums are added in order.
template <Format kFormat>
struct Quantised {
  static constexpr int kInputs = kGroupSize;
  static constexpr int kBytes = group_bytes(kFormat);
  static constexpr int kHeaderBytes = header_bytes(kFormat);
  static constexpr int kCodeBytes = code_bytes(kFormat);
  static constexpr int kLowBits = traits(kFormat).low_bits();
  static constexpr int kHighBits = traits(kFormat).high_bits();
  static constexpr bool kIsIq4 = kFormat == Format::iq4_nl || kFormat == Format::iq4_xs;
  // Of the codes that are multiplied, which may be a table's.
  static constexpr int kCodeBits = kFormat == Format::mxfp4 ? 5 : kIsIq4 ? 8 : traits(kFormat).bits;
  static constexpr int kZeroPoint = 1 << (kCodeBits - 1);
  // The parts of a group that have a scale each.
  static constexpr int kParts = traits(kFormat).scales_per_group;
  static constexpr bool kHasOffset = traits(kFormat).has_offset();
  using Dot = CodeDot<kCodeBits>;

  // Applying the inputs' scale takes an instruction in ten, unless it is a power of two. That coarser scale costs the
  // inputs half a bit, which shows only beside weights that are as fine as they are.
  static constexpr bool kScalesByExponent = kCodeBits < 8;

  // An integer sum starts from the bits of the float `origin`, whose last bit is worth the inputs' scale. Its final
  // bits, read as a float, are therefore origin + scale * sum. Inputs beyond 2e33 overflow the origin, and give NaN.
  struct ExponentInput {
    int32_t words[kSteps];
    float origin;
    float scaled_sums[kParts];  // of the inputs, for the offsets
    int32_t starts[kParts];
  };
  struct FactorInput {
    int32_t words[kSteps];
    float scale;
    int32_t starts[kParts];
  };
  using Input = std::conditional_t<kScalesByExponent, ExponentInput, FactorInput>;

  static TREADLE_INLINE void stage(const float* values, Input* staged, size_t) {
    constexpr int kPartSize = kGroupSize / kParts;
    float scale = int8_scale(values, kGroupSize);
    int32_t origin_bits = 0;
    if constexpr (kScalesByExponent) {
      scale = next_power_of_two(scale);
      staged->origin = scale * kRounder;
      origin_bits = std::bit_cast<int32_t>(staged->origin);
    } else {
      staged->scale = scale;
    }
    for (int part = 0; part < kParts; ++part) {
      int32_t* words = staged->words + part * kPartSize / 4;
      const int32_t sum =
          round_to_scale(values + part * kPartSize, kPartSize, scale,
                         [&](int index, Ints codes) TREADLE_LAMBDA { store_int8(words + index / 4, codes); });
      staged->starts[part] = uint32_t(origin_bits) + zero_point_correction<kCodeBits>(sum);
      if constexpr (kHasOffset) staged->scaled_sums[part] = sum * scale;
    }
  }

  // A byte of a plane holds `Bits` bits for each of several steps, the earliest lowest. They are moved to bit `To`.
  template <int Bits, int Step, int To>
  static TREADLE_INLINE Words read_plane(const std::byte* plane, int place) {
    constexpr int kFrom = Step * Bits % 8;
    const Words word = load<Words>(plane + Step * Bits / 8 * kStepBytes + 4 * place);
    return (word >> max(0, kFrom - To) << max(0, To - kFrom)) & 0x01010101u * (((1 << Bits) - 1) << To);
  }

  template <int Step>
  static TREADLE_INLINE Words read_codes(const std::byte* group, int place) {
    const Words low = read_plane<kLowBits, Step, 0>(group, place);
    if constexpr (kHighBits > 0)
      return low | read_plane<kHighBits, Step, kLowBits>(group + kLowBits * kStepBytes, place);
    if constexpr (kIsIq4) return look_up(kIq4Codes, low);
    return kFormat == Format::mxfp4 ? look_up(kFp4Codes, low) : low;
  }

  struct Weights : GroupScales<kFormat, kZeroPoint> {
    Ints steps[kSteps];

    TREADLE_INLINE void read(const std::byte* group, const std::byte* header, int index, int place) {
      unroll<kSteps>([&](auto s) TREADLE_LAMBDA { steps[s] = Dot::prepare(read_codes<s>(group, place)); });
      GroupScales<kFormat, kZeroPoint>::read(group, header, index, place);
    }
  };

  template <int Part, int R, int V>
  static TREADLE_INLINE void sum_part(Ints (&sums)[R][V], const Weights* weights, const Input* inputs) {
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA { sums[r][v] = Dot::start(inputs[r].starts[Part]); });
#ifdef TREADLE_HAS_PAIR_DOT
    if constexpr (R % 2 == 0 && kParts == 1) {
      return for_each_sum<R / 2, V>([&](auto pair, auto v) TREADLE_LAMBDA {
        pair_dot(weights[v].steps, inputs[2 * pair].words, inputs[2 * pair + 1].words, sums[2 * pair][v],
                 sums[2 * pair + 1][v]);
      });
    }
#endif
    run_steps<Part * kSteps / kParts, kSteps / kParts>(
        sums, weights, inputs, [](Ints sum, Ints w, Ints x) TREADLE_LAMBDA { return Dot::step(sum, w, x); });
  }

  template <int R, int V>
  static TREADLE_INLINE void multiply(const Weights* weights, const Input* inputs, float* totals) {
    // Each part has sums of its own, so fewer rows fit in the registers.
    if constexpr (R * kParts > kMatmulRows) {
      multiply<R / 2, V>(weights, inputs, totals);
      return multiply<R - R / 2, V>(weights, inputs + R / 2, totals + R / 2 * kPanelRows);
    }
    Ints sums[kParts][R][V];
    unroll<kParts>([&](auto part) TREADLE_LAMBDA { sum_part<part>(sums[part], weights, inputs); });
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA {
      Floats total = load(totals + r * kPanelRows + v * kLanes);
      unroll<kParts>([&](auto part) TREADLE_LAMBDA {
        if constexpr (kHasOffset) total = fma(weights[v].offsets[part], splat(inputs[r].scaled_sums[part]), total);
        const Ints sum = Dot::finish(sums[part][r][v], inputs[r].starts[part]);
        if constexpr (kScalesByExponent)
          total = fma(Floats(sum) - inputs[r].origin, weights[v].scales[part], total);
        else
          total = fma(to_floats(sum), weights[v].scales[part] * inputs[r].scale, total);
      });
      store(totals + r * kPanelRows + v * kLanes, total);
    });
  }
};

}  // namespace treadle::TREADLE_ISA
