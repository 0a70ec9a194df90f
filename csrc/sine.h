// Sines and cosines with the same bits everywhere, which those of the C libraries do not have.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <numbers>

namespace treadle {

struct SineAndCosine {
  float sine, cosine;
};

// 1 - square / (N * (N + 1)) * (1 - ...), until the terms are too small for a double.
template <int N>
double alternating_series(double square) {
  if constexpr (N > 16)
    return 1;
  else
    return 1 - square * (1.0 / (N * (N + 1))) * alternating_series<N + 2>(square);
}

// Worked out in doubles and rounded once, for angles up to 2^32.
inline SineAndCosine sine_and_cosine(float angle) {
  // angle = quarters * pi / 2 + rest. The first parts of pi / 2 are so short that their products are exact.
  constexpr double kRounder = 0x1.8p52;
  const double shifted = angle * (2 / std::numbers::pi) + kRounder, quarters = shifted - kRounder;
  double rest = angle;
  for (double part : {0x1.921fbp0, 0x1.5110bp-22, 0x1.1846ap-44, -0x1.d9cceba3f91f2p-66}) rest -= quarters * part;

  const float sine = rest * alternating_series<2>(rest * rest), cosine = alternating_series<1>(rest * rest);
  const float by_quarter[] = {sine, cosine, -sine, -cosine};
  const auto quarter = std::bit_cast<uint64_t>(shifted);
  return {by_quarter[quarter % 4], by_quarter[(quarter + 1) % 4]};
}

}  // namespace treadle
