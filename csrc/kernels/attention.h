// Paged attention with grouped queries. Each span of positions gives a query one accumulator (weighted
// values, greatest score, sum of weights), and accumulators merge in order. The result is therefore the same
// whether a thread takes one span or all, and whichever other queries share the pass.
#pragma once

#include "cache.h"

namespace treadle::TREADLE_ISA {

// Calls visit(span, queries, their number) for the queries that see the span, a tile of them at a time. Each gets the
// accumulator that accumulator_for(index of its row in the task, head in the group) names.
template <class Span, class AccumulatorFor, class Visit>
void for_queries(const AttentionArgs& args, const AttentionTask& task, int kv_head, int span_index,
                 AccumulatorFor accumulator_for, Visit visit) {
  const int group = args.heads / args.cache.heads, span_start = span_index * kSpanSize;
  int start = span_start + kSpanSize;
  int end = 0;
  int num_queries = 0;
  for (int index = 0; index < task.num_rows; ++index) {
    start = min(start, args.first_visible(task.rows[index]));
    end = max(end, args.visible[task.rows[index]]);
  }
  // Whole tiles before the window are left out, which moves no position to another lane.
  start = max(span_start, start / kTileSize * kTileSize);
  end = min(end, span_start + kSpanSize);
  const Span span(args.cache, task.tiles + start / kTileSize, ceil_div(end - start, kTileSize), kv_head);
  Query queries[Span::kQueryTile];
  for (int index = 0; index < task.num_rows; ++index) {
    const int row = task.rows[index], first = max(start, args.first_visible(row)),
              visible = min(end, args.visible[row]);
    if (visible <= first) continue;
    for (int head = 0; head < group; ++head) {
      const int query_head = kv_head * group + head;
      // A layer with biases has no cache, so a sequence's slots lie together.
      const float* biases = args.biases.rows.data
                                ? args.biases.seen_from(args.slots[row] - task.tiles[0] * kTileSize, query_head) + start
                                : nullptr;
      queries[num_queries++] = {args.query(row, query_head),  first - start, visible - start,
                                accumulator_for(index, head), row,           biases};
      if (num_queries == Span::kQueryTile) visit(span, queries, std::exchange(num_queries, 0));
    }
  }
  visit(span, queries, num_queries);
}

template <class Span, class AccumulatorFor>
void attend_span(const AttentionArgs& args, const AttentionTask& task, int kv_head, int span_index,
                 AccumulatorFor accumulator_for) {
  for_queries<Span>(args, task, kv_head, span_index, accumulator_for, [](const auto& span, Query* queries, int count) {
    for_tiles<Span::kQueryTile>(count, [&](int, auto tile) { span.template fill_accumulators<tile>(queries); });
  });
}

// The step of an online softmax: rescales both to their common greatest score, and adds them.
TREADLE_INLINE void merge_accumulator(float* total, const float* next, int size) {
  const float top = max(total[size], next[size]);
  const Floats old_share = exp(splat(total[size] - top)), new_share = exp(splat(next[size] - top));
  for (int index = 0; index < size; index += kLanes)
    store(total + index, fma(load(next + index), new_share, load(total + index) * old_share));
  total[size] = top;
  total[size + 1] = total[size + 1] * old_share[0] + next[size + 1] * new_share[0];
}

TREADLE_INLINE void write_output(const AttentionArgs& args, int row, int head, float* __restrict accumulator) {
  if (args.cache.is_integer()) undo_hadamard(accumulator, args.cache.padded_head_size());
  const int size = args.cache.head_size;
  const float top = accumulator[args.cache.padded_head_size()], total = accumulator[args.cache.padded_head_size() + 1];
  // A sink joins the softmax's denominator, but adds no value.
  const float inverse = 1 / (args.sinks ? total + exp(min(args.sinks[head] - top, kMaxExponent)) : total);
  if (args.normalisers) {
    args.normaliser(row, head)[0] = top;
    args.normaliser(row, head)[1] = inverse;
  }
  float* __restrict output = args.output[row] + head * size;
  for (int index = 0; index < size; ++index) output[index] = accumulator[index] * inverse;
  for (int index = 0; index < size && args.options.gated; index += kLanes) {
    const float* gate = args.qkv[row] + head * args.query_stride() + size;
    store(output + index, load(output + index) * activate(Activation::sigmoid, load(gate + index)));
  }
}

template <class Span>
void run_task(const AttentionArgs& args, const AttentionTask& task, int kv_head, float* scratch) {
  const int group = args.heads / args.cache.heads, first_head = kv_head * group;
  if (task.span != kAllSpans) {
    return attend_span<Span>(args, task, kv_head, task.span, [&](int index, int head) {
      return args.partial(task.rows[index], task.span, first_head + head);
    });
  }
  // Other threads wrote the queries, and the rows lie too far apart for a hardware prefetcher.
  const size_t group_bytes = sizeof(float) * group * args.cache.head_size;
  for (int index = 0; index < task.num_rows; ++index) {
    prefetch_far(args.query(task.rows[index], first_head), group_bytes);
    prefetch_far(args.output[task.rows[index]] + first_head * args.cache.head_size, group_bytes);
  }
  const int accumulator_size = args.accumulator_size();
  const auto total = [&](int index, int head) { return scratch + size_t(index * group + head) * accumulator_size; };
  const auto next = [&](int index, int head) { return total(kMaxTaskRows + index, head); };
  for (int span = args.first_span(task.rows[0]); span * kSpanSize < args.visible[task.rows[task.num_rows - 1]];
       ++span) {
    const auto continues = [&](int index) { return span > args.first_span(task.rows[index]); };
    attend_span<Span>(args, task, kv_head, span,
                      [&](int index, int head) { return continues(index) ? next(index, head) : total(index, head); });
    for (int index = 0; index < task.num_rows; ++index)
      if (continues(index) && span * kSpanSize < args.visible[task.rows[index]])
        for (int head = 0; head < group; ++head)
          merge_accumulator(total(index, head), next(index, head), args.cache.padded_head_size());
  }
  for (int index = 0; index < task.num_rows; ++index)
    for (int head = 0; head < group; ++head)
      write_output(args, task.rows[index], first_head + head, total(index, head));
}

inline void attend(const AttentionArgs& args, const AttentionTask& task, int kv_head, float* scratch) {
  with_span_type(args.cache, [&]<class Span>() { run_task<Span>(args, task, kv_head, scratch); });
}

// Finishes a row whose spans were separate tasks.
inline void merge_spans(const AttentionArgs& args, int row, int kv_head) {
  const int group = args.heads / args.cache.heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    float* total = args.partial(row, args.first_span(row), head);
    for (int span = args.first_span(row) + 1; span * kSpanSize < args.visible[row]; ++span)
      merge_accumulator(total, args.partial(row, span, head), args.cache.padded_head_size());
    write_output(args, row, head, total);
  }
}

}  // namespace treadle::TREADLE_ISA
