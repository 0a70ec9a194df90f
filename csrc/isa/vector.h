// Vector types of the ISA's own width, and the operations that the compiler provides for all of them.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "../kernels.h"

#define TREADLE_INLINE inline __attribute__((always_inline))
#define TREADLE_LAMBDA __attribute__((always_inline))

namespace treadle::TREADLE_ISA {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

constexpr int kLanes = TREADLE_LANES;
using Floats = VectorOf<float, kLanes>::type;
using Ints = VectorOf<int32_t, kLanes>::type;
using Words = VectorOf<uint32_t, kLanes>::type;

template <class V = Floats>
TREADLE_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
TREADLE_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

TREADLE_INLINE Floats splat(float value) { return value - Floats{}; }
TREADLE_INLINE Ints splat(int32_t value) { return value - Ints{}; }
TREADLE_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

TREADLE_INLINE Ints lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices);
}

// Lane i of the result is lane source(i) of the two vectors, counted through both.
template <class V, class Source>
TREADLE_INLINE V shuffle(V first, V second, Source) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) TREADLE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(first, second, Source{}(Lane)...);
#else
    using Indices = decltype(first < second);
    return __builtin_shuffle(first, second, Indices{Source{}(Lane)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(first[0])>{});
}

// Each level of calls costs GCC another pass over all that is inlined into it, so these two have only one.
template <class Indices, int kColumns = 0>
struct Unrolled;

template <int... I, int kColumns>
struct Unrolled<std::integer_sequence<int, I...>, kColumns> {
  template <class Body>
  TREADLE_INLINE void operator()(Body&& body) const {
    if constexpr (kColumns == 0)
      (body(std::integral_constant<int, I>{}), ...);
    else
      (body(std::integral_constant<int, I / kColumns>{}, std::integral_constant<int, I % kColumns>{}), ...);
  }
};

// unroll<N>(body) calls body(0) ... body(N - 1) with constant indices, so that small arrays live in registers.
template <int N>
constexpr Unrolled<std::make_integer_sequence<int, N>> unroll;

// The same over a register tile of R rows and V vectors.
template <int R, int V>
constexpr Unrolled<std::make_integer_sequence<int, R * V>, V> for_each_sum;

// Covers [0, count) with body(first, size), in tiles of N and at most one smaller; `size` is a constant.
template <int N, class Body>
TREADLE_INLINE void for_tiles(int count, Body&& body) {
  int first = 0;
  for (; first + N <= count; first += N) body(first, std::integral_constant<int, N>{});
  unroll<N - 1>([&](auto i) TREADLE_LAMBDA {
    if (count - first == i + 1) body(first, std::integral_constant<int, i + 1>{});
  });
}

}  // namespace treadle::TREADLE_ISA
