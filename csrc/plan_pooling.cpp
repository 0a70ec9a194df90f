// The call that makes one row of each text's rows. Every column is summed in the order of the rows.
#include <cmath>

#include "plan.h"
#include "require.h"

namespace treadle {
namespace {

// Rows from `first` to `last`, of a sequence whose own first row is `origin`.
struct PooledRows {
  int origin, first, last;
};

void pool(PoolingMode mode, RowsView input, PooledRows rows, float* __restrict output) {
  const int size = input.stride();
  if (mode == PoolingMode::first || mode == PoolingMode::last || mode == PoolingMode::max) {
    std::copy_n(input[mode == PoolingMode::last ? rows.last : rows.first], size, output);
    for (int row = rows.first + 1; row <= rows.last && mode == PoolingMode::max; ++row)
      std::transform(output, output + size, input[row], output, [](float a, float b) { return std::max(a, b); });
    return;
  }
  std::fill_n(output, size, 0);
  float total_weight = 0;
  for (int row = rows.first; row <= rows.last; ++row) {
    const float weight = mode == PoolingMode::weighted_mean ? row - rows.origin + 1 : 1;
    const float* values = input[row];
    for (int column = 0; column < size; ++column) output[column] += weight * values[column];
    total_weight += weight;
  }
  const float divisor = mode == PoolingMode::mean_sqrt_length ? std::sqrt(total_weight) : total_weight;
  for (int column = 0; column < size; ++column) output[column] /= divisor;
}

}  // namespace

void Plan::pool_rows(int input, PoolingMode mode, int output) {
  require(calls_[kTail].empty(), "pooling needs the rows that a tail drops");
  start_head(input, output);
  record({output}, [=, this](const Step& step, Rows rows) {
    const Batch& batch = step.batch;
    require(!batch.pooled_starts.empty(), "the model needs to know which rows to pool");
    for_rows(rows.count, 1, [&](int row) {
      const int last = batch.logit_rows[rows.first + row];
      pool(mode, view(input), {batch.sequence_start(last), batch.pooled_starts[rows.first + row], last},
           view(output)[row]);
    });
  });
}

}  // namespace treadle
