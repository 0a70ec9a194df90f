// A cached position's eviction score is the sum of the attention weights that it receives. This is a separate pass, so
// that steps without eviction pay nothing. The weights become integers, whose sums are the same in any order.
#pragma once

#include "attention.h"

namespace treadle::TREADLE_ISA {

// In place of an accumulator, each query points to its pair of AttentionArgs::normalisers.
template <int Q, class Span>
void add_scores_of_queries(const AttentionArgs& args, const Span& span, const Query* queries,
                           int64_t* eviction_scores) {
  alignas(kCacheLine) Scores scores[Q];
  span.template score<Q>(queries, scores);
  for (int q = 0; q < Q; ++q) {
    const Query& query = queries[q];
    alignas(kCacheLine) int32_t shares[kSpanSize];
    for (int position = 0; position < query.visible; position += kLanes) {
      const Floats weight = exp(load(scores[q] + position) - query.accumulator[0]) * query.accumulator[1];
      store(shares + position, round_to_ints(weight * float(kEvictionScoreUnit)));
    }
    int64_t* totals = eviction_scores + args.first_eviction_score[query.row];
    for (int position = 0, end = query.visible; position < end; ++position) totals[position] += shares[position];
  }
}

// For layers without a window, once their rows are finished.
inline void add_eviction_scores(const AttentionArgs& args, const AttentionTask& task, int kv_head,
                                int64_t* eviction_scores) {
  const int first_head = kv_head * (args.heads / args.cache.heads);
  const int end =
      task.span == kAllSpans ? ceil_div(args.visible[task.rows[task.num_rows - 1]], kSpanSize) : task.span + 1;
  const auto normaliser = [&](int index, int head) { return args.normaliser(task.rows[index], first_head + head); };
  with_span_type(args.cache, [&]<class Span>() {
    for (int index = max(0, task.span); index < end; ++index) {
      for_queries<Span>(args, task, kv_head, index, normaliser, [&](const auto& span, Query* queries, int count) {
        for_tiles<Span::kQueryTile>(count, [&](int, auto tile) {
          add_scores_of_queries<tile>(args, span, queries, eviction_scores + index * kSpanSize);
        });
      });
    }
  });
}

}  // namespace treadle::TREADLE_ISA
