// The stored part of the delta rule's quantised matrix: 16-bit codes, with a scale for each column.
#pragma once

#include "delta_tokens.h"

namespace treadle::TREADLE_ISA {

// Vectors of length 1, and factors, are in fixed point.
constexpr int kFractionBits = 14;
constexpr float kFixedOne = 1 << kFractionBits;

// A key or a query in fixed point, in scratch memory.
using Probe = CodePair[kProbeStride];

TREADLE_INLINE Ints pair_of(Ints low, Ints high) { return Ints((Words(low) & 0xffff) | Words(high) << 16); }

class CodeMatrix {
 public:
  // Columns are worked on a tile at a time.
  static constexpr int kVectors = 2, kTileValues = kVectors * kLanes;

  CodeMatrix(const DeltaHeadLayout& layout, float* state)
      : pairs_(layout.pairs()),
        value_size_(layout.value_size),
        scales_(state + layout.scales_offset()),
        lengths_(state + layout.lengths_offset()),
        codes_(reinterpret_cast<CodePair*>(state + layout.strip_offset(0))) {}

  // The products of P probes with a tile of columns.
  template <int P>
  TREADLE_INLINE void multiply(const Probe* probes, int first_value, Floats (&products)[P][kVectors]) const {
    Ints sums[P][kVectors] = {};
    const CodePair* codes = tile(first_value);
    for (int pair = 0; pair < pairs_; ++pair, codes += kDeltaStrip) {
      Ints columns[kVectors];
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA { columns[v] = load<Ints>(codes + v * kLanes); });
      unroll<P>([&](auto p) TREADLE_LAMBDA {
        const Ints probe = splat(probes[p][pair]);
        unroll<kVectors>([&](auto v) TREADLE_LAMBDA { sums[p][v] = dot_shorts(sums[p][v], columns[v], probe); });
      });
    }
    unroll<kVectors>([&](auto v) TREADLE_LAMBDA {
      const Floats scale = load(scales_ + first_value + v * kLanes) / kFixedOne;
      unroll<P>([&](auto p) TREADLE_LAMBDA { products[p][v] = to_floats(sums[p][v]) * scale; });
    });
  }

  // Decays the matrix, and adds each pending token's key times its decayed change. `scratch` takes kMaxPending probes.
  // That is all arithmetic, so there is time to fetch the next head's state, which follows the codes.
  void take_in(const PendingTokens& pending, Probe* scratch, bool fetch_next_head) {
    // Here the sums run over tokens, so each token of the first half is paired with one of the second.
    for (int t = 0; t < kTokenPairs; ++t) {
      for (int pair = 0; pair < pairs_; pair += kLanes) {
        const Ints early = load<Ints>(pending.key(t) + pair), late = load<Ints>(pending.key(kTokenPairs + t) + pair);
        store(scratch[2 * t] + pair, pair_of(early, late));
        store(scratch[2 * t + 1] + pair, pair_of(early >> 16, late >> 16));
      }
    }
    const int fetch_distance = fetch_next_head ? pairs_ * value_size_ : 0;
    for (int value = 0; value < value_size_; value += kTileValues) rewrite(pending, scratch, value, fetch_distance);
  }

 private:
  static constexpr int kTokenPairs = kMaxPending / 2;
  // The greatest length of a column's codes, with room for rounding. So no code and no product can overflow.
  static constexpr float kMaxLength = 32000;
  // Keeps clear of slow subnormal numbers.
  static constexpr float kLeastScale = 0x1p-60f;

  // What turns a vector of columns' old codes into their new ones.
  struct Update {
    Ints kept[2];  // picks the lower or the upper code of a pair, and weighs it
    Ints changes[kTokenPairs];
  };

  CodePair* tile(int first_value) const {
    return codes_ + first_value / kDeltaStrip * kDeltaStrip * pairs_ + first_value % kDeltaStrip;
  }

  // A scale that still suits is kept. Codes would round a slight change of it away, and the matrix would drift.
  static TREADLE_INLINE Floats choose_scale(Floats old, Floats needed) {
    // The old codes' factor must stay below 2 to fit in 16 bits.
    const Floats changed = max(old * 0.51f, needed * 1.1f);
    return ((needed <= old) & (needed > old * 0.8f)) ? old : changed;
  }

  // The new scales come from a bound on the new lengths, so that one pass in integers gives the new codes.
  TREADLE_INLINE Update rescale(const PendingTokens& pending, int value) {
    const auto change = [&](int t)
                            TREADLE_LAMBDA { return load(pending.change(t) + value) * pending.backlog.decays[t]; };
    const Floats old_scale = load(scales_ + value) * pending.backlog.matrix_decay;
    Floats bound = old_scale * load(lengths_ + value);
    for (int t = 0; t < kMaxPending; ++t) bound += max(change(t), -change(t));
    const Floats scale = choose_scale(old_scale, max(splat(kLeastScale), bound * (1 / kMaxLength)));
    store(scales_ + value, scale);

    const Floats inverse = 1.0f / scale;
    const Ints kept = round_to_ints(old_scale * inverse * kFixedOne);
    Update update;
    update.kept[0] = pair_of(kept, Ints{});
    update.kept[1] = pair_of(Ints{}, kept);
    for (int t = 0; t < kTokenPairs; ++t)
      update.changes[t] = pair_of(round_to_ints(change(t) * inverse), round_to_ints(change(kTokenPairs + t) * inverse));
    return update;
  }

  void rewrite(const PendingTokens& pending, const Probe* keys, int first_value, int fetch_distance) {
    Update updates[kVectors];
    unroll<kVectors>([&](auto v) TREADLE_LAMBDA { updates[v] = rescale(pending, first_value + v * kLanes); });
    Ints squares[kVectors] = {};
    CodePair* codes = tile(first_value);
    for (int pair = 0, end = pairs_; pair < end; ++pair, codes += kDeltaStrip) {
      Ints sums[kVectors][2];
      unroll<2 * kVectors>([&](auto i) TREADLE_LAMBDA {
        constexpr int v = i / 2, half = i % 2, kRounding = 1 << (kFractionBits - 1);
        sums[v][half] = dot_shorts(splat(kRounding), load<Ints>(codes + v * kLanes), updates[v].kept[half]);
      });
      unroll<2 * kTokenPairs>([&](auto i) TREADLE_LAMBDA {
        constexpr int t = i / 2, half = i % 2;
        const Ints key = splat(keys[i][pair]);
        unroll<kVectors>([&](auto v)
                             TREADLE_LAMBDA { sums[v][half] = dot_shorts(sums[v][half], updates[v].changes[t], key); });
      });
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA {
        const Ints rounded = pair_of(sums[v][0] >> kFractionBits, sums[v][1] >> kFractionBits);
        store(codes + v * kLanes, rounded);
        if constexpr (v * kLanes % 16 == 0) prefetch_far(codes + v * kLanes + fetch_distance);
        squares[v] = dot_shorts(squares[v], rounded, rounded);
      });
    }
    float* lengths = lengths_ + first_value;
    unroll<kVectors>([&](auto v) TREADLE_LAMBDA { store(lengths + v * kLanes, to_floats(squares[v])); });
    for (int column = 0; column < kTileValues; ++column) lengths[column] = __builtin_sqrtf(lengths[column]);
  }

  int pairs_, value_size_;
  float *scales_, *lengths_;
  CodePair* codes_;
};

}  // namespace treadle::TREADLE_ISA
