// How q8, q6, q5 and q4 multiply. Weights and inputs are rotated in blocks, and one scale covers a whole block of each.
// So the integer sums run for hundreds of inputs without a float operation, and stay in registers while the weights go
// by.
#pragma once

#include "dense.h"
#include "hadamard.h"
#include "int8.h"
#include "levels.h"

namespace treadle::TREADLE_ISA {

TREADLE_INLINE Floats load_factors(const std::byte* factors, int first_input) {
  return Floats((load_uint16(factors + 2 * first_input) + kBf16One) << 16);
}

// A block starts with a bf16 scale for each row. A weight is (code - kZeroPoint) * scale.
template <Format kFormat>
struct Rotated {
  static constexpr int kBytes = group_bytes(kFormat);
  static constexpr int kHeaderBytes = header_bytes(kFormat);
  static constexpr int kBlockBytes = kHeaderBytes + kHeaderGroups * kBytes;
  static constexpr bool kHasLevels = traits(kFormat).bits < 8;
  static constexpr int kCodeBits = kHasLevels ? kLevelBits : 8;
  static constexpr int kZeroPoint = 1 << (kCodeBits - 1);
  static_assert(kCodeBits > 4, "AVX2's sums of 4-bit codes hold only one group");
  using Dot = CodeDot<kCodeBits>;

  struct InputScale {
    float scale;
    int32_t start;  // of the block's sums
  };

  // A row is staged as lines, each with the codes of kLineGroups groups.
#ifdef TREADLE_HAS_AMX
  // AMX reads whole cache lines of codes, so the first line of a row's block holds only its InputScale.
  static constexpr int kLineGroups = 2, kFirstCodeLine = 1;
  union Input {
    int32_t words[kLineGroups][kSteps];
    InputScale block;
  };
#else
  // Only the first line of a row's block has its InputScale.
  static constexpr int kLineGroups = 1, kFirstCodeLine = 0;
  struct Input {
    int32_t words[kLineGroups][kSteps];
    InputScale block;
  };
#endif
  static constexpr int kLineInputs = kLineGroups * kGroupSize;
  static constexpr int kBlockLines = kFirstCodeLine + kRotatedInputs / kLineInputs;

  static constexpr int staged_length(int count) {
    return kFirstCodeLine * ceil_div(count, kRotatedInputs) + ceil_div(count, kLineInputs);
  }

  // `factors` are those of the block's inputs, if the format has any.
  static TREADLE_INLINE void stage_block(const float* values, const std::byte* factors, int count, Input* staged,
                                         size_t stride) {
    alignas(kCacheLine) float rotated[kRotatedInputs];
    // A later block, perhaps of the next row. Another core may well have written it.
    for (int index = 0; index < count; index += kCacheLine / sizeof(float))
      __builtin_prefetch(values + 2 * kRotatedInputs + index);
    if constexpr (traits(kFormat).is_calibrated()) {
      for (int index = 0; index < count; index += kLanes)
        store(rotated + index, load(values + index) * load_factors(factors, index));
      values = rotated;
    }
    hadamard(values, count, rotated);
    const float scale = int8_scale(rotated, count);
    const int32_t sum = round_to_scale(rotated, count, scale, [&](unsigned index, Ints codes) TREADLE_LAMBDA {
      store_int8(
          reinterpret_cast<std::byte*>(staged + (kFirstCodeLine + index / kLineInputs) * stride) + index % kLineInputs,
          codes);
    });
    staged->block = {scale, zero_point_correction<kCodeBits>(sum)};
  }

  static TREADLE_INLINE Floats read_scales(const std::byte* block, int place) { return load_bf16(block + 2 * place); }

  // The codes of four inputs, for a vector of rows.
  static TREADLE_INLINE Words read_codes(const std::byte* block, int group, int step, int place) {
    if constexpr (kHasLevels) return Levels{block}.read(group, step, place);
    return Bytes{block + kHeaderBytes}.read(group, step, place);
  }

  // One block of a panel, and the inputs that go with it.
  struct Block {
    const std::byte* data;
    int num_groups;
    const Input* inputs;
    size_t stride;  // from one line of a row to its next
    bool is_first;  // so the totals hold nothing yet
  };

  // Adds the block's products to totals[row][place in the panel], for kPlaces places.
  template <int kPlaces>
  static TREADLE_INLINE void multiply(const Block& block, int num_rows, int first_place, float* totals) {
    constexpr int kVectors = min(2, kPlaces / kLanes), kTilePlaces = kVectors * kLanes;
    // Several tiles pass over the block, and each prefetches its share of a later one.
    const int num_tiles = ceil_div(num_rows, kLongSumRows) * (kPlaces / kTilePlaces);
    Prefetcher prefetcher{block.data + kFarAhead,
                          ceil_div(kBytes + kHeaderBytes / kHeaderGroups, kCacheLine * num_tiles)};
    for (int place = first_place; place < first_place + kPlaces; place += kTilePlaces) {
      const auto multiply_from = [&](int first_row, auto codes) TREADLE_LAMBDA {
        for_tiles<kLongSumRows>(num_rows - first_row, [&](int row, auto rows) TREADLE_LAMBDA {
          multiply_tile<rows, kVectors>(block, codes, first_row + row, place, totals, prefetcher);
        });
      };
      if constexpr (!kHasLevels) {
        multiply_from(0, Bytes{block.data + kHeaderBytes});
      } else if (num_rows <= kLongSumRows) {
        multiply_from(0, Levels{block.data});
      } else {
        alignas(kCacheLine) std::byte levels[kHeaderGroups * kSteps * kStepBytes];
        multiply_tile<kLongSumRows, kVectors>(block, KeptLevels{block.data, levels}, 0, place, totals, prefetcher);
        multiply_from(kLongSumRows, Bytes{levels});
      }
    }
  }

 private:
  alignas(kCacheLine) static constexpr float kZeros[kLongSumRows * kPanelRows] = {};

  static constexpr size_t byte_offset(size_t group, int step, size_t place) {
    return (group * kSteps + step) * kStepBytes + 4 * place;
  }

  // The forms in which a tile finds its codes.
  struct Bytes {
    const std::byte* steps;
    TREADLE_INLINE Words read(size_t group, int step, size_t place) const {
      return load<Words>(steps + byte_offset(group, step, place));
    }
  };
  struct Levels {
    const std::byte* block;
    TREADLE_INLINE Words read(int group, int step, int place) const {
      return read_levels<kFormat>(block, group, step, place);
    }
  };
  // The first of several tiles looks the levels up, and leaves them as Bytes for the others.
  struct KeptLevels {
    const std::byte* block;
    std::byte* __restrict kept;
    TREADLE_INLINE Words read(int group, int step, int place) const {
      const Words levels = read_levels<kFormat>(block, group, step, place);
      store(kept + byte_offset(group, step, place), levels);
      return levels;
    }
  };

  struct Prefetcher {
    const std::byte* next;
    int lines_per_group;
  };

  template <int R, int V, class Codes>
  static __attribute__((noinline)) void multiply_tile(const Block& block, Codes codes, int first_row, int place,
                                                      float* totals, Prefetcher& prefetcher) {
    const Input* inputs = block.inputs + first_row;
    Ints sums[R][V];
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA { sums[r][v] = splat(inputs[r].block.start); });
    const std::byte* ahead = prefetcher.next;
    for (unsigned group = 0; group < unsigned(block.num_groups); ++group) {
      for (int line = 0; line < prefetcher.lines_per_group; ++line, ahead += kCacheLine) prefetch_far(ahead);
      add_group(sums, inputs + (kFirstCodeLine + group / kLineGroups) * block.stride, group % kLineGroups,
                [&](int v, int step) TREADLE_LAMBDA { return codes.read(group, step, size_t(place) + v * kLanes); });
    }
    prefetcher.next = ahead;
    Floats scales[V];
    for (int v = 0; v < V; ++v) scales[v] = read_scales(block.data, place + v * kLanes);
    totals += first_row * kPanelRows + place;
    const float* earlier = block.is_first ? kZeros : totals;
    for_each_sum<R, V>([&](auto r, auto v) TREADLE_LAMBDA {
      const int index = r * kPanelRows + v * kLanes;
      store(totals + index, fma(to_floats(sums[r][v]), scales[v] * inputs[r].block.scale, load(earlier + index)));
    });
  }

  template <int R, int V, class CodesAt>
  static TREADLE_INLINE void add_group(Ints (&sums)[R][V], const Input* lines, size_t part, CodesAt codes_at) {
#ifdef TREADLE_HAS_PAIR_DOT
    if constexpr (R % 2 == 0) {
      return unroll<V>([&](auto v) TREADLE_LAMBDA {
        Ints weights[kSteps];
        unroll<kSteps>([&](auto step) TREADLE_LAMBDA { weights[step] = Dot::prepare(codes_at(v, step)); });
        unroll<R / 2>([&](auto pair) TREADLE_LAMBDA {
          constexpr int kFirst = 2 * pair, kSecond = kFirst + 1;
          pair_dot(weights, lines[kFirst].words[part], lines[kSecond].words[part], sums[kFirst][v], sums[kSecond][v]);
        });
      });
    }
#endif
    add_dots<Dot, kSteps>(sums, codes_at, [&](int r, int step) TREADLE_LAMBDA { return lines[r].words[part][step]; });
  }
};

}  // namespace treadle::TREADLE_ISA
