// What the gated delta rule's two kinds of matrix share.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// A few consecutive tokens, as one head sees them.
struct DeltaTokens {
  int count;
  RowsView queries, keys;  // of length 1
  RowsView values;         // each is replaced by what the token's query recalls
  // Padded to whole vectors.
  float decays[round_up(kMaxPending, kLanes)];
  float betas[round_up(kMaxPending, kLanes)];  // how strongly each value is written to the matrix
};

TREADLE_INLINE float dot(const float* first, const float* second, int size) {
  return ordered_sum(size, [&](int index) TREADLE_LAMBDA { return load(first + index) * load(second + index); });
}

}  // namespace treadle::TREADLE_ISA
