// Adds up the attention that each cached position receives, which is what eviction goes by. It is a pass of its own,
// so that attention pays nothing for it otherwise. The weights become integers, whose sums are the same in any order.
#pragma once

#include "attention.h"

namespace treadle::TREADLE_ISA {

// A query's record is its normaliser here.
template <int Q, class Element>
void tally_queries(const AttentionArgs& args, const Span<Element>& span, const Query* queries, int64_t* received) {
  alignas(kCacheLine) Scores scores[Q];
  score_all<Q>(span, queries, scores);
  for (int q = 0; q < Q; ++q) {
    const Query& query = queries[q];
    alignas(kCacheLine) int32_t shares[kSpanSize];
    for (int position = 0; position < query.visible; position += kLanes) {
      const Floats weight = exp(load(scores[q] + position) - query.record[0]) * query.record[1];
      store(shares + position, round_to_ints(weight * float(kTallyUnit)));
    }
    int64_t* totals = received + args.first_received[query.row];
    for (int position = 0, end = query.visible; position < end; ++position) totals[position] += shares[position];
  }
}

// For layers without a window, once their rows are finished.
inline void tally(const AttentionArgs& args, const AttentionTask& task, int kv_head, int64_t* received) {
  const int first_head = kv_head * (args.heads / args.cache.heads);
  const int end =
      task.span == kAllSpans ? ceil_div(args.visible[task.rows[task.num_rows - 1]], kSpanSize) : task.span + 1;
  const auto normaliser = [&](int index, int head) { return args.normaliser(task.rows[index], first_head + head); };
  with_element(args.cache.format, [&]<class Element>(Element) {
    for (int index = max(0, task.span); index < end; ++index) {
      for_queries<Element>(args, task, kv_head, index, normaliser, [&](const auto& span, Query* queries, int count) {
        for_tiles<kQueryTile>(
            count, [&](int, auto tile) { tally_queries<tile>(args, span, queries, received + index * kSpanSize); });
      });
    }
  });
}

}  // namespace treadle::TREADLE_ISA
