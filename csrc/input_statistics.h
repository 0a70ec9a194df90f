// What calibration learns about the inputs of one matrix.
#pragma once

#include <vector>

#include "layout.h"

namespace treadle {

// Rows are added in their order and on one thread, so the sums have the same bits on every machine.
struct InputStatistics {
  std::vector<double> squares;  // the sum for each input
  int64_t num_rows = 0;

  void add(RowsView rows, int count) {
    for (int row = 0; row < count; ++row)
      for (size_t input = 0; input < squares.size(); ++input)
        squares[input] += double(rows[row][input]) * rows[row][input];
    num_rows += count;
  }
};

}  // namespace treadle
