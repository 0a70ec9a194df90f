// The gated delta rule on a matrix of 16-bit codes, which is rewritten only for every 8 tokens of its sequence.
//
// In between, the true matrix is the stored one plus, for each pending token, its key times its change, all decayed.
// So what a key or a query recalls is its product with the stored matrix, plus the pending changes, weighted by its
// overlaps with their keys. The state counts the pending tokens, so it does not matter where a step ends.
#pragma once

#include "delta_codes.h"

namespace treadle::TREADLE_ISA {

class QuantisedDeltaMatrix {
 public:
  QuantisedDeltaMatrix(const DeltaHeadLayout& layout, float* state, float* scratch)
      : pairs_(layout.pairs()),
        stored_(layout, state),
        pending_(layout, state),
        probes_(reinterpret_cast<Probe*>(scratch)) {
    // These arrive during the convolution.
    const int end = layout.pending_offset(pending_.backlog.count + 1);
    for (int offset = layout.scales_offset(); offset < end; offset += kCacheLine / sizeof(float))
      prefetch_far(state + offset);
  }

  int room() const { return kMaxPending - pending_.backlog.count; }

  void advance(const DeltaTokens& tokens) {
    const int first_place = pending_.backlog.count;
    for (int token = 0; token < tokens.count; ++token) {
      encode(tokens.keys[token], probes_[2 * token]);
      encode(tokens.queries[token], probes_[2 * token + 1]);
    }
    for (int token = 0; token < tokens.count; ++token) enqueue(token, tokens.decays[token]);
    for (int value = 0; value < tokens.values.width; value += CodeMatrix::kTileValues)
      for_tiles<kTileTokens>(tokens.count, [&](int first, auto size) TREADLE_LAMBDA {
        recall<size>(tokens, first, first_place + first, value);
      });
    if (room() == 0) {
      // In a prompt, another thread is likely to be working on the next head.
      stored_.take_in(pending_, probes_, tokens.count < kMaxPending);
      pending_.backlog = {.decays = {}, .matrix_decay = 1, .count = 0};
    }
  }

 private:
  static constexpr int kVectors = CodeMatrix::kVectors;
  // AVX2 has half as many registers.
  static constexpr int kTileTokens = kLanes == 8 ? 2 : 4;

  // Tiny decays count as 0, which keeps clear of slow subnormal numbers.
  static TREADLE_INLINE float flushed(float decay) { return decay < 0x1p-40f ? 0 : decay; }

  TREADLE_INLINE void encode(const float* vector, Probe& probe) const {
    const auto codes = [&](int index) TREADLE_LAMBDA { return round_to_ints(load(vector + index) * kFixedOne); };
    for (int pair = 0; pair < pairs_; pair += kLanes) store(probe + pair, pair_of(codes(pair), codes(pairs_ + pair)));
  }

  // Makes a token pending, and works out how much the matrix and each pending change count for its two probes.
  void enqueue(int token, float decay) {
    Backlog& backlog = pending_.backlog;
    decay = flushed(decay);
    matrix_weights_[token] = backlog.matrix_decay = flushed(backlog.matrix_decay * decay);
    for (int place = 0; place < backlog.count; ++place) backlog.decays[place] = flushed(backlog.decays[place] * decay);
    for (int pair = 0; pair < pairs_; pair += kLanes)
      store(pending_.key(backlog.count) + pair, load<Ints>(probes_[2 * token] + pair));
    backlog.decays[backlog.count++] = 1;

    for (int place = 0; place < backlog.count; ++place) {
      Ints overlaps[2] = {};
      for (int pair = 0; pair < pairs_; pair += kLanes) {
        const Ints key = load<Ints>(pending_.key(place) + pair);
        for (int p : {0, 1}) overlaps[p] = dot_shorts(overlaps[p], key, load<Ints>(probes_[2 * token + p] + pair));
      }
      for (int p : {0, 1})
        change_weights_[2 * token + p][place] =
            int32_t(reduce(Words(overlaps[p]), add)) * (backlog.decays[place] / (kFixedOne * kFixedOne));
    }
  }

  // Gives T tokens their changes and their outputs, for a tile of values. Every sum takes its terms oldest first.
  template <int T>
  void recall(const DeltaTokens& tokens, int first_token, int first_place, int first_value) {
    Floats sums[2 * T][kVectors], change[kVectors];
    stored_.multiply(probes_ + 2 * first_token, first_value, sums);
    unroll<2 * T>([&](auto p) TREADLE_LAMBDA {
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA { sums[p][v] *= matrix_weights_[first_token + p / 2]; });
    });

    const auto add_change = [&](int place, auto p) TREADLE_LAMBDA {
      const Floats weight = splat(change_weights_[2 * first_token + p][place]);
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA { sums[p][v] = fma(weight, change[v], sums[p][v]); });
    };
    for (int place = 0; place < first_place; ++place) {
      unroll<kVectors>([&](auto v)
                           TREADLE_LAMBDA { change[v] = load(pending_.change(place) + first_value + v * kLanes); });
      unroll<2 * T>([&](auto p) TREADLE_LAMBDA { add_change(place, p); });
    }
    unroll<T>([&](auto t) TREADLE_LAMBDA {
      float* values = tokens.values[first_token + t] + first_value;
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA {
        change[v] = (load(values + v * kLanes) - sums[2 * t][v]) * tokens.betas[first_token + t];
        store(pending_.change(first_place + t) + first_value + v * kLanes, change[v]);
      });
      // The token's own query sees its change, and so do the later tokens.
      unroll<2 * T>([&](auto p) TREADLE_LAMBDA {
        if (p > 2 * t) add_change(first_place + t, p);
      });
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA { store(values + v * kLanes, sums[2 * t + 1][v]); });
    });
  }

  int pairs_;
  CodeMatrix stored_;
  PendingTokens pending_;
  // For the tokens at hand. Probe 2 * token is a token's key, and the next its query.
  Probe* probes_;
  float matrix_weights_[kMaxPending];
  float change_weights_[2 * kMaxPending][kMaxPending];
};

}  // namespace treadle::TREADLE_ISA
