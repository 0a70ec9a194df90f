#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// sum = input + residual; output = RMSNorm or LayerNorm of the sum.
inline void add_norm(const NormArgs& args, int row) {
  const int width = args.input.width, stride = args.input.stride();
  const float *input = args.input[row], *residual = args.residual.data ? args.residual[row] : nullptr;
  float *sum = args.sum[row], *output = args.output[row];

  const float total = ordered_sum(stride, [&](int index) TREADLE_LAMBDA {
    const Floats value = residual ? load(input + index) + load(residual + index) : load(input + index);
    store(sum + index, value);
    return value;
  });
  const float mean = args.centered ? total / width : 0;
  const auto deviation = [&](int index) TREADLE_LAMBDA {
    return lane_indices() + index < width ? load(sum + index) - mean : Floats{};
  };
  const float squares =
      ordered_sum(stride, [&](int index) TREADLE_LAMBDA { return deviation(index) * deviation(index); });
  const float scale = 1 / __builtin_sqrtf(squares / width + args.epsilon);

  const float *weight = args.weight, *bias = args.bias;
  for (int index = 0; index < stride; index += kLanes) {
    const Floats value = deviation(index) * scale * (load(weight + index) + args.weight_offset);
    store(output + index, bias ? value + load(bias + index) : value);
  }
}

}  // namespace treadle::TREADLE_ISA
