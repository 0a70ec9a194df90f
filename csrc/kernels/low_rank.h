// An adapter's update of a product: a row is reduced to the adapter's rank, and that is expanded into the row's totals.
// Lanes own outputs, and each adds its terms in their order, so a row gets the same bits whatever rows are beside it.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// Rows that have the same update go through a strip together, up to this many.
constexpr int kStripRows = 4;
constexpr int kStripVectors = kStripSize / kLanes;

// Calls finish(row, first lane, sums) with the products of R rows and `count` lines of a strip.
template <int R, class InputOf, class Finish>
TREADLE_INLINE void multiply_strip(const LowRankView& update, const std::byte* lines, int count, InputOf input_of,
                                   Finish finish) {
  const float* inputs[R];
  unroll<R>([&](auto r) TREADLE_LAMBDA { inputs[r] = input_of(r); });
  Floats sums[R][kStripVectors] = {};
  const auto add_lines = [&](int value_bytes, auto read) TREADLE_LAMBDA {
    for (int index = 0; index < count; ++index, lines += kStripSize * value_bytes) {
      for_each_sum<R, kStripVectors>([&](auto r, auto v) TREADLE_LAMBDA {
        sums[r][v] = fma(read(lines + v * kLanes * value_bytes), splat(inputs[r][index]), sums[r][v]);
      });
    }
  };
  if (update.is_bf16)
    add_lines(2, [](const std::byte* values) TREADLE_LAMBDA { return load_bf16(values); });
  else
    add_lines(4, [](const std::byte* values) TREADLE_LAMBDA { return load(values); });
  for_each_sum<R, kStripVectors>([&](auto r, auto v) TREADLE_LAMBDA { finish(r, v * kLanes, sums[r][v]); });
}

// Fills one strip of `reduced`, for rows that all have the same update.
inline void reduce_rank(const RowUpdate* rows, int num_rows, int strip) {
  const LowRankView& update = *rows->update;
  for_tiles<kStripRows>(num_rows, [&](int first, auto tile) {
    multiply_strip<tile>(
        update, update.reducing_strip(strip), update.inputs, [&](int row) { return rows[first + row].input; },
        [&](int row, int lane, Floats sums) { store(rows[first + row].reduced + strip * kStripSize + lane, sums); });
  });
}

// Calls visit(update, first row, number of rows) for each run of rows that have the same update.
template <class Visit>
TREADLE_INLINE void for_updates(const RowUpdate* rows, int num_rows, Visit visit) {
  for (int first = 0, end = 0; first < num_rows; first = end) {
    while (end < num_rows && rows[end].update == rows[first].update) ++end;
    if (rows[first].update) visit(*rows[first].update, first, end - first);
  }
}

// Each adapter's strips lie elsewhere, and are too short for a hardware prefetcher to notice.
inline void prefetch_updates(const RowUpdate* rows, int num_rows, int strip) {
  for_updates(rows, num_rows, [&](const LowRankView& update, int, int) {
    prefetch_far(update.expanding_strip(strip), update.strips[strip].num_ranks * update.line_bytes());
  });
}

// Adds one strip of the updates to totals[row][place in the strip], whose rows are a panel wide.
inline void add_updates(const RowUpdate* rows, int num_rows, int strip, float* totals) {
  for_updates(rows, num_rows, [&](const LowRankView& update, int run_start, int run_length) {
    const StripRanks ranks = update.strips[strip];
    if (ranks.num_ranks == 0) return;
    for_tiles<kStripRows>(run_length, [&](int first_in_run, auto tile) {
      const int first = run_start + first_in_run;
      multiply_strip<tile>(
          update, update.expanding_strip(strip), ranks.num_ranks,
          [&](int row) { return rows[first + row].reduced + ranks.first_rank; },
          [&](int row, int lane, Floats sums) {
            float* total = totals + (first + row) * kPanelRows + lane;
            store(total, load(total) + sums);
          });
    });
  });
}

}  // namespace treadle::TREADLE_ISA
