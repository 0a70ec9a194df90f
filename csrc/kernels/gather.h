#pragma once

#include "staging.h"

namespace treadle::TREADLE_ISA {

// Fills the one band of `args` with some of the rows of `source`, which has a band for each row and weights of the same
// format. Copying a staged row costs much less than staging it again.
inline void gather_staged(const MatmulArgs& source, const int* rows, const MatmulArgs& args) {
  with_format(args.matrix.format, [&]<class F>(F format) {
    const int length = staged_length(format, args);
    const size_t stride = args.band_rows;
    for (int row = 0; row < args.num_rows; ++row) {
      const auto* from = staged_band<F>(source, rows[row]);
      auto* to = staged_band<F>(args, 0) + row;
      for (int index = 0; index < length; ++index) to[index * stride] = from[index];
    }
  });
}

}  // namespace treadle::TREADLE_ISA
