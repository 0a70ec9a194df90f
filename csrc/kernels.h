// The kernels' arguments, and the table through which one ISA's build of them is called.
// A call does one work item; items never share an output, so threads need no locks.
#pragma once

#include <string>
#include <vector>

#include "layout.h"
#include "state_layout.h"

namespace treadle {

enum class Activation { none, silu, gelu_tanh, clamped_swiglu, sigmoid, tanh, gelu, relu };

// Rows of floats that go into a matrix, from its row `first_row` on.
struct PackArgs {
  MatrixView matrix;
  int first_row, num_rows;
  const std::byte* source;
  Format source_format;
  ptrdiff_t row_stride, column_stride;  // in elements
};

// The same for rows of stored blocks in the matrix's own format.
struct RepackArgs {
  MatrixView matrix;
  int first_row, num_rows;
  const std::byte* source;
  ptrdiff_t row_stride;  // in bytes
  bool paired_nibbles;   // a byte of MXFP4 holds two neighbours, as in safetensors, and not inputs i and i + 16
};

// A product takes its input rows a band at a time. A band is small enough that its sums stay in the first-level cache.
constexpr int kMaxBandRows = 128;
// To stage an input is to convert it to what the weights' format multiplies with. No format needs more room than this.
constexpr int kStagedBytesPerInput = 4;
// AMX reads 16 rows at a time, and so up to this far past the last.
constexpr int kStagedSlackBytes = 1024;
constexpr size_t staged_bytes(RowsView input, int num_rows) {
  return size_t(num_rows) * input.stride() * kStagedBytesPerInput + kStagedSlackBytes;
}

// A product with few rows is bound by memory, so it prefetches into the second-level cache, which allows more reads in
// flight. With many rows there is time to prefetch into the first. The distances are in bytes.
constexpr int kFarAhead = 12288, kNearAhead = 6144;

// What one row of a product gets from its adapter.
struct RowUpdate {
  const LowRankView* update;  // null if it gets nothing
  const float* input;
  float* reduced = nullptr;
};

// output = activation(input times the matrix + update + bias)
struct MatmulArgs {
  MatrixView matrix;
  const float* bias;  // may be null
  Activation activation;
  RowsView input, output;
  int num_rows, band_rows;
  std::byte* staged;                   // the input as the format wants it: [band][part of a row][row]
  const RowUpdate* updates = nullptr;  // for each row, if any row has an adapter
};

// One of the experts that a row goes through, and the weight of its output.
struct ExpertChoice {
  int expert;
  float weight;
};

// sum = input + residual, and output = norm(sum)
struct NormArgs {
  RowsView input, residual, output, sum;  // residual.data may be null
  const float* weight;
  const float* bias;  // may be null
  float epsilon, weight_offset;
  bool centered;  // LayerNorm rather than RMSNorm
};

// Query rows that read the same tiles, for one span or for all of them.
struct AttentionTask {
  const int* rows;
  int num_rows;
  const int* tiles;
  int span;  // kAllSpans finishes the rows; a single span leaves partial results to be merged
};
constexpr int kAllSpans = -1;
constexpr int kMaxTaskRows = 16;
// Eviction scores are in fixed point. This stands for 1, the whole attention of one query.
constexpr int kEvictionScoreUnit = 1 << 21;

// What some families add to attention, beside weights. treadle.ops.AttentionSpec describes them.
struct AttentionOptions {
  float norm_epsilon = 0, norm_offset = 0;
  bool value_norm = false, gated = false;
  float query_scaling = 0;
  int query_scaling_period = 1;
  bool hides_first = false;
  bool only_caches = false;  // it writes the keys and values, and gives no output
  int rope_parts = 1;
  bool sees_whole_images = false;

  // A gated query is followed by its gate.
  constexpr int vectors_per_query() const { return gated ? 2 : 1; }
};

// What is added to a score for the distance of its key from its query. It has a row for each head.
struct DistanceBiases {
  RowsView rows = {};  // `data` is null in a layer without them
  int reach = 0;       // a row starts with the bias of a key that lies so far before its query

  // One for each position from the first on, as the query at this position sees them.
  constexpr const float* seen_from(int position, int head) const { return rows[head] + reach - position; }
};

// One layer's attention over all the rows of a step.
struct AttentionArgs {
  CacheView cache;
  int heads;
  float scale;
  const float *query_norm, *key_norm, *sinks;  // each may be null
  AttentionOptions options;
  RowsView qkv, rotation, queries, output;  // a rotation row is cosines, then sines; its width may be 0
  const int *positions, *slots;
  const int* window_starts;  // the first position in each row's window
  const int* visible;        // one past the last position that each row attends to
  const int* first_partial;  // where the spans of each split row start in `partials`
  float* partials;           // [span of a row][head], an accumulator each
  DistanceBiases biases = {};
  // These two are set only if the step wants eviction scores.
  float* normalisers = nullptr;                  // for each query, its greatest score and 1 over the sum of its weights
  const size_t* first_eviction_score = nullptr;  // for each row, where the scores of its sequence start

  // `qkv` has each head's query and perhaps its gate, then the keys, then the values. It may lack the last or both.
  constexpr int query_stride() const { return cache.head_size * options.vectors_per_query(); }
  // Each head has this many floats of `queries`, which is room for its padded values in any cache's arithmetic.
  constexpr float* query(int row, int head) const { return queries[row] + head * cache.padded_head_size(); }
  // An accumulator is a weighted sum of values, then a score and the sum of the weights, padded to 16. The weights are
  // relative to that score's, which is about the greatest.
  constexpr int accumulator_size() const { return cache.padded_head_size() + 16; }
  constexpr int first_visible(int row) const {
    const int first = window_starts[row];
    return first == 0 && options.hides_first && visible[row] > 1 ? 1 : first;
  }
  constexpr int first_span(int row) const { return first_visible(row) / kSpanSize; }
  constexpr float* partial(int row, int span, int head) const {
    return partials + (size_t(first_partial[row] + span - first_span(row)) * heads + head) * accumulator_size();
  }
  constexpr float* normaliser(int row, int head) const { return normalisers + 2 * (size_t(row) * heads + head); }
  // Each query of a task has two accumulators: one for its spans so far, and one for the next.
  constexpr size_t scratch_floats() const {
    return 2 * size_t(kMaxTaskRows) * (heads / cache.heads) * accumulator_size();
  }
};

// What a recurrent layer reads and writes for each token. Only the delta rule has gates.
struct RecurrentRows {
  RowsView input, gates, output;
};

// Consecutive tokens of one sequence, which advance one part of its state: a strip of channels, or a head.
struct StateRun {
  int part;
  float* state;  // that part alone
  RecurrentRows rows;
  int first_row, end_row;
};

constexpr int kMaxTaps = 8;
// The channels in one work item.
constexpr int kConvolutionStrip = 128;

// The input is B, C and x side by side, and the output C * conv(B * x).
struct ConvolutionArgs {
  MatrixView taps;
  const float* bias;  // may be null
};

// The heads of a layer of the gated delta rule. treadle.ops.DeltaSpec describes them.
struct DeltaShape {
  int key_heads, value_heads, key_size, value_size;
  bool tiled;  // neighbouring value heads have different key heads

  // Where a value head's vectors start in a projected row. All but the gates go through the convolution.
  constexpr int query_channel(int head) const {
    return (tiled ? head % key_heads : head / (value_heads / key_heads)) * key_size;
  }
  constexpr int key_channel(int head) const { return key_heads * key_size + query_channel(head); }
  constexpr int value_channel(int head) const { return 2 * key_heads * key_size + head * value_size; }
  constexpr int gate_channel(int head) const { return value_channel(value_heads + head); }

  constexpr DeltaHeadLayout head_layout(int taps, bool quantised) const {
    return {key_size, value_size, taps, quantised};
  }
  constexpr size_t slot_floats(int taps, bool quantised) const {
    return value_heads * head_layout(taps, quantised).size();
  }
};

// Keys and queries in codes lie this many pairs apart. A constant saves registers, and the padding spreads them over
// the cache's sets.
constexpr int kProbeStride = kMaxHeadSize / 2 + 80;

// One layer of the gated delta rule.
struct DeltaArgs {
  DeltaShape shape;
  bool quantised;
  MatrixView taps;
  const float *log_rates, *step_bias, *norm;
  float epsilon;

  constexpr DeltaHeadLayout layout() const { return shape.head_layout(taps.inputs, quantised); }
  // The queries, keys and values of the tokens at hand, and then the first two again as codes.
  constexpr size_t scratch_floats() const { return kMaxPending * (layout().channels() + 2 * kProbeStride); }
};

// A token in the results of sampling. treadle.ops.SCORED_TOKEN has the same fields.
struct ScoredToken {
  int id;
  float logprob;
  int rank;
  float score;  // of a beam candidate: its log-probability after masks, biases and penalties
};

// What to do with one row of logits, and where its results go.
struct SampleArgs {
  int vocab_size;  // ids from here on are never chosen
  int forced_id;   // scored in place of a draw, unless negative
  float temperature, top_p, min_p;
  int top_k;
  uint64_t noise_key;
  const uint32_t* mask;  // may be null
  int num_biases;
  const int* bias_ids;
  const float* bias_values;
  int history_length, prompt_length;
  const int* history;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int num_top, num_candidates;
  // What `logprob` and `rank` are of: logits in place of log-probabilities; those drawn from in place of the model's.
  bool reports_logits, reports_processed;
  ScoredToken *chosen, *top, *candidates;
};
// Scratch floats that sampling needs for each logit of a padded row.
constexpr int kSampleScratchPerLogit = 4;

// The kernels of one ISA.
struct Kernels {
  void (*pack)(const PackArgs&, int panel);
  void (*repack)(const RepackArgs&, int panel);
  void (*unpack_row)(const MatrixView&, int row, float* output);
  void (*stage)(const MatmulArgs&, int row);
  void (*gather_staged)(const MatmulArgs& source, const int* rows, const MatmulArgs&);
  void (*matmul)(const MatmulArgs&, int band, int first_place, int num_places);
  void (*reduce_rank)(const RowUpdate* rows, int num_rows, int strip);
  void (*add_updates)(const RowUpdate* rows, int num_rows, int strip, float* totals);
  void (*activate_row)(Activation, const float* input, int padded_width, float* output);
  void (*add_norm)(const NormArgs&, int row);
  void (*rotate_and_cache)(const AttentionArgs&, int row);
  void (*attend)(const AttentionArgs&, const AttentionTask&, int kv_head, float* scratch);
  void (*merge_spans)(const AttentionArgs&, int row, int kv_head);
  void (*add_eviction_scores)(const AttentionArgs&, const AttentionTask&, int kv_head, int64_t* eviction_scores);
  void (*gated_convolution)(const ConvolutionArgs&, const StateRun&);
  void (*gated_delta)(const DeltaArgs&, const StateRun&, float* scratch);
  void (*route)(const float* logits, int num_experts, int top_k, bool normalise, ExpertChoice*);
  void (*sample)(const SampleArgs&, float* logits, int width, float* scratch);
  void (*read_memory)(const std::byte* data, size_t bytes);
  int64_t (*multiply_at_peak)(Format, int rounds);
};

// The ISAs that this build has and this CPU runs, slowest first.
std::vector<std::string> supported_isas();
const Kernels& kernels_for(const std::string& isa);

}  // namespace treadle
