// How the states of recurrent layers lie in memory. The layouts are the same on every ISA.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

// One recurrent layer's states: a slot for each sequence or snapshot. A state of all zeros has seen no token.
struct StateView {
  float* data;
  size_t slot_floats;
  bool quantised;  // whether the delta rule keeps its matrices in 16 bits

  constexpr float* operator[](int slot) const { return data + slot * slot_floats; }
};

// A draft leaves the states as they are. Each layer remembers its inputs, in one of this many places.
constexpr int kDraftPlaces = 64;

// A convolution's window is the last taps - 1 inputs: [group of channels][input, oldest first][channel].
constexpr int kWindowGroup = 16;

// The delta rule's matrix of keys by values is kept in strips of this many values.
constexpr int kDeltaStrip = 32;
// A quantised matrix takes in this many tokens at a time. Until there are as many, they are pending.
constexpr int kMaxPending = 8;

// Two 16-bit codes. A key or a column pairs each element of its first half with the same one of its second.
using CodePair = int32_t;

// What has happened since a quantised matrix was written.
struct alignas(64) Backlog {
  float decays[kMaxPending];  // how far each pending token's change has decayed
  float matrix_decay;
  int count;
};

// One value head's part of a slot. It starts with the window of the head's query, key and values, so heads share
// nothing. In float32 the matrix follows, as [strip][key][value]. A quantised head goes on with:
// - the Backlog;
// - each column's scale, and then the Euclidean length of each one's codes;
// - for each pending token, its key in codes and then its change, which the key writes to the matrix;
// - the matrix's codes, as [strip][pair][value].
// That is the order in which decoding reads them, so the hardware's prefetchers see one stream.
struct DeltaHeadLayout {
  int key_size, value_size, taps;
  bool quantised;

  constexpr int channels() const { return 2 * key_size + value_size; }
  constexpr int pairs() const { return key_size / 2; }

  // All of these count floats.
  constexpr int window_size() const { return channels() * (taps - 1); }
  constexpr int scales_offset() const { return window_size() + sizeof(Backlog) / sizeof(float); }
  constexpr int lengths_offset() const { return scales_offset() + value_size; }
  constexpr int pending_size() const { return pairs() + value_size; }
  constexpr int pending_offset(int place) const { return lengths_offset() + value_size + place * pending_size(); }
  constexpr int strip_offset(int first_value) const {
    return quantised ? pending_offset(kMaxPending) + first_value * pairs() : window_size() + first_value * key_size;
  }
  constexpr size_t size() const { return strip_offset(value_size); }
};

// The tokens that a quantised head has yet to write to its matrix.
struct PendingTokens {
  PendingTokens(const DeltaHeadLayout& layout, float* state)
      : backlog(*reinterpret_cast<Backlog*>(state + layout.window_size())),
        first(state + layout.pending_offset(0)),
        pairs(layout.pairs()),
        stride(layout.pending_size()) {}

  CodePair* key(int place) const { return reinterpret_cast<CodePair*>(first + place * stride); }
  float* change(int place) const { return first + place * stride + pairs; }

  Backlog& backlog;
  float* first;
  int pairs, stride;
};

}  // namespace treadle
