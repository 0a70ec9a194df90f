#pragma once

#include "matmul.h"

namespace treadle::TREADLE_ISA {

// Fills the one band of `args` with some of the rows of `source`, which has a band for each row and weights of the same
// format. Copying a staged row costs much less than staging it again.
inline void gather_staged(const MatmulArgs& source, const int* rows, const MatmulArgs& args) {
  with_format(args.matrix.format, [&]<class F>(F) {
    const int num_groups = staged_groups<F>(args);
    const size_t stride = args.band_rows;
    for (int row = 0; row < args.num_rows; ++row) {
      const auto* from = staged_band<F>(source, rows[row]);
      auto* to = staged_band<F>(args, 0) + row;
      for (int group = 0; group < num_groups; ++group) to[group * stride] = from[group];
    }
  });
}

}  // namespace treadle::TREADLE_ISA
