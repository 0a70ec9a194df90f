// Element-wise functions and reductions that give the same bits at every vector width.
#pragma once

#include <limits>

#include TREADLE_ISA_HEADER

namespace treadle::TREADLE_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kCacheLine = 64;

// Into the second-level cache, which allows more reads in flight than the first.
TREADLE_INLINE void prefetch_far(const void* first, size_t bytes = kCacheLine) {
  for (size_t offset = 0; offset < bytes; offset += kCacheLine)
    __builtin_prefetch(static_cast<const std::byte*>(first) + offset, 0, 2);
}

// Where either is NaN, these give `b`.
constexpr auto max = [](auto a, auto b) TREADLE_LAMBDA { return a > b ? a : b; };
constexpr auto min = [](auto a, auto b) TREADLE_LAMBDA { return a < b ? a : b; };
constexpr auto add = [](auto a, auto b) TREADLE_LAMBDA { return a + b; };

// NaN stays NaN.
TREADLE_INLINE Floats clamp(Floats value, float low, float high) { return min(splat(high), max(splat(low), value)); }

// Folds the upper half of the lanes onto the lower until one is left.
template <class V, class Combine>
TREADLE_INLINE auto reduce(V value, Combine combine) {
  using Lane = std::remove_cvref_t<decltype(value[0])>;
  constexpr int kCount = sizeof(V) / sizeof(Lane);
  if constexpr (kCount == 2) {
    return combine(Lane(value[0]), Lane(value[1]));
  } else {
    typename VectorOf<Lane, kCount / 2>::type halves[2];
    std::memcpy(halves, &value, sizeof value);
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

// Sums terms(index) over [0, count) rounded up to 16: in 16 logical lanes, then by one fixed tree.
template <class Terms>
TREADLE_INLINE float ordered_sum(int count, Terms&& terms) {
  constexpr int kVectors = 16 / kLanes;
  Floats sums[kVectors] = {};
  for (int index = 0; index < count; index += 16)
    unroll<kVectors>([&](auto v) TREADLE_LAMBDA { sums[v] += terms(index + v * kLanes); });
  for (int half = kVectors / 2; half > 0; half /= 2)
    for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
  return reduce(sums[0], add);
}

TREADLE_INLINE float greatest(const float* values, int padded_count) {
  Floats best = splat(-kInfinity);
  for (int index = 0; index < padded_count; index += kLanes) best = max(load(values + index), best);
  return reduce(best, max);
}

// Compared as integers, so that a NaN wins.
TREADLE_INLINE float largest_magnitude(const float* values, int padded_count) {
  Ints magnitudes{};
  for (int index = 0; index < padded_count; index += kLanes)
    magnitudes = max(magnitudes, load<Ints>(values + index) & 0x7fffffff);
  return std::bit_cast<float>(reduce(magnitudes, max));
}

// Adding this leaves the nearest integer, ties to even, in the low bits of the mantissa.
constexpr float kRounder = 0x1.8p23f;
TREADLE_INLINE Floats round(Floats value) { return value + kRounder - kRounder; }
TREADLE_INLINE Ints round_to_ints(Floats value) { return Ints(Words(value + kRounder) - Words(splat(kRounder))); }

// To the nearest bfloat16, in the upper half of each lane. Subnormals become zero, as in vdpbf16ps.
TREADLE_INLINE Words round_to_bf16(Floats value) {
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  constexpr uint32_t kExponentBits = 0x7f800000, kQuietNan = 0x7fc00000;
  const Words flushed = (bits & kExponentBits) == 0 ? Words{} : rounded;
  return value != value ? Words{} + kQuietNan : flushed;
}

TREADLE_INLINE Floats load_bf16(const void* from) { return Floats(load_uint16(from) << 16); }

constexpr float kMaxF16 = 65504;
TREADLE_INLINE void store_saturated_f16(void* to, Floats value) { store_f16(to, clamp(value, -kMaxF16, kMaxF16)); }

// exp of anything much greater would overflow.
constexpr float kMaxExponent = 88;

// For x <= kMaxExponent. Exactly 1 at 0 and exactly 0 below -87; the relative error is under 3e-7.
TREADLE_INLINE Floats exp(Floats x) {
  // x = power * log(2) + rest, with log(2) in two parts for precision. A polynomial gives exp(rest).
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  const Floats rest = fma(power, splat(-1.42860677e-6f), fma(power, splat(-0.693145752f), x));
  Floats series = splat(8.2903146e-3f);
  for (float coefficient : {4.1897930e-2f, 0.16667636f, 0.49999150f, 0.99999970f, 1.0f})
    series = fma(series, rest, splat(coefficient));
  return x < -87.0f ? Floats{} : series * Floats((Words(shifted) << 23) + 0x3f800000);
}

// For positive normal x, by the series of 2 atanh((m - 1) / (m + 1)) on a mantissa m near 1.
TREADLE_INLINE Floats log(Floats x) {
  // Subtracting the bits of sqrt(1/2) leaves the mantissa between that and sqrt(2).
  const Ints power = (Ints(x) - 0x3f3504f3) >> 23;
  const Floats mantissa = Floats(Words(x) - (Words(power) << 23));
  const Floats ratio = (mantissa - 1.0f) / (mantissa + 1.0f), square = ratio * ratio;
  Floats series = splat(2.0f / 9);
  for (float coefficient : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, square, splat(coefficient));
  return fma(to_floats(power), splat(0.693147181f), series * ratio);
}

// `factor` times exp(x), for x <= 0, within 0.18%: enough for what will be rounded to a byte. Exactly 0 below -88.
TREADLE_INLINE Floats rough_exp(Floats x, float factor) {
  // x / log(2) = power + rest. The rounder also adds the bias of a float's exponent.
  constexpr float kLog2E = 1.44269504f, kBiasedRounder = kRounder + 127;
  x = max(splat(-88.0f), x);
  const Floats shifted = fma(x, splat(kLog2E), splat(kBiasedRounder));
  const Floats rest = fma(x, splat(kLog2E), kBiasedRounder - shifted);
  Floats series = splat(0.238429f * factor);
  for (float coefficient : {0.703448f, 1.000443f}) series = fma(series, rest, splat(coefficient * factor));
  return series * Floats(Words(shifted) << 23);
}

TREADLE_INLINE float exp(float x) { return exp(splat(x))[0]; }
TREADLE_INLINE float log(float x) { return log(splat(x))[0]; }

// The constants of gpt-oss's clamped SwiGLU.
constexpr float kSwigluLimit = 7, kSwigluSlope = 1.702f;

// x times the normal distribution's share below x, within 2e-7 but for the last rounding. That is relu(x) less |x|
// times the share beyond |x|, whose logarithm is close to a polynomial.
TREADLE_INLINE Floats gelu(Floats x) {
  const Floats distance = min(Floats(Ints(x) & 0x7fffffff), splat(6.0f));
  Floats log_share = splat(2.28984318e-5f);
  for (float coefficient :
       {-5.32813719e-4f, 5.59982518e-3f, -3.70202474e-2f, -0.317997664f, -0.797951519f, -0.693142474f})
    log_share = fma(log_share, distance, splat(coefficient));
  return fma(-distance, exp(log_share), max(Floats{}, x));
}

// Most activations are made of a sigmoid: tanh(y) = 2 sigmoid(2y) - 1.
TREADLE_INLINE Floats activate(Activation activation, Floats x) {
  if (activation == Activation::none) return x;
  if (activation == Activation::gelu) return gelu(x);
  if (activation == Activation::relu) return max(Floats{}, x);
  if (activation == Activation::sigmoid) return 1.0f / (1.0f + exp(min(splat(kMaxExponent), -x)));
  if (activation == Activation::tanh) return 2.0f / (1.0f + exp(min(splat(kMaxExponent), -2.0f * x))) - 1.0f;
  Floats gate = x;
  // 2 sqrt(2 / pi) (x + 0.044715 x^3)
  if (activation == Activation::gelu_tanh) gate = x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  if (activation == Activation::clamped_swiglu) {
    x = min(splat(kSwigluLimit), x);
    gate = x * kSwigluSlope;
  }
  return x / (1.0f + exp(min(splat(kMaxExponent), -gate)));
}

// The up projection, as it multiplies the activated gate.
TREADLE_INLINE Floats up_factor(Activation activation, Floats up) {
  return activation == Activation::clamped_swiglu ? clamp(up, -kSwigluLimit, kSwigluLimit) + 1.0f : up;
}

}  // namespace treadle::TREADLE_ISA
