// The kernels' arguments, and the table through which one ISA's build of them is called.
// A call does one work item; items never share an output, so threads need no locks.
#pragma once

#include <string>
#include <vector>

#include "layout.h"

namespace treadle {

enum class Activation { none, silu, gelu_tanh, clamped_swiglu, sigmoid, tanh };

struct PackArgs {
  MatrixView matrix;
  int first_row, num_rows;
  const std::byte* source;
  Format source_format;
  ptrdiff_t row_stride, column_stride;  // in elements
};

// Rows meet the weights in blocks small enough that their sums stay in the first-level cache.
constexpr int kMaxBlockRows = 64;
// The most that any format needs to stage one input value.
constexpr int kStagedBytesPerInput = 4;

struct MatmulArgs {
  MatrixView matrix;
  const float* bias;  // may be null
  Activation activation;
  RowsView input, output;
  int num_rows, block_rows;
  std::byte* staged;                // the input as the format wants it: [block][group of inputs][row]
  const int* input_rows = nullptr;  // which rows of the input to take, if not the first
};

struct ExpertChoice {
  int expert;
  float weight;
};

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
// What a tally counts for all of one query's attention.
constexpr int kTallyUnit = 1 << 21;

constexpr int first_in_window(int visible, int window) { return window > 0 && visible > window ? visible - window : 0; }

// What some families add to attention, beside weights. treadle.ops.AttentionSpec describes them.
struct AttentionOptions {
  float norm_epsilon = 0, norm_offset = 0;
  bool value_norm = false, gated = false;
  float growth = 0;
  int growth_period = 1;
};

struct AttentionArgs {
  CacheView cache;
  int heads;
  float scale;
  const float *query_norm, *key_norm, *sinks;  // each may be null
  AttentionOptions options;
  RowsView qkv, rotation, queries, output;  // a rotation row is cosines, then sines; its width may be 0
  const int *positions, *slots;
  const int* visible;        // one past the last position that each row attends to
  const int* first_partial;  // where the spans of each split row start in `partials`
  float* partials;           // [span of a row][head][record]
  // For a tally: each query's greatest score and the inverse of its total, and where each row's sequence starts in it.
  float* normalisers = nullptr;
  const size_t* first_received = nullptr;

  // `qkv` has each head's query and perhaps its gate, then the keys, then the values. It may end early.
  constexpr int query_stride() const { return cache.head_size * (1 + options.gated); }
  // A record is a weighted sum of values, then the greatest score and the sum of the weights.
  constexpr int record_size() const { return cache.padded_head_size() + 16; }
  constexpr int first_visible(int row) const { return first_in_window(visible[row], cache.window); }
  constexpr int first_span(int row) const { return first_visible(row) / kSpanSize; }
  constexpr float* partial(int row, int span, int head) const {
    return partials + (size_t(first_partial[row] + span - first_span(row)) * heads + head) * record_size();
  }
  constexpr float* normaliser(int row, int head) const { return normalisers + 2 * (size_t(row) * heads + head); }
  constexpr size_t scratch_floats() const { return 2 * size_t(kMaxTaskRows) * (heads / cache.heads) * record_size(); }
};

// A sequence's rows start from the state in one slot, or from zeros for -1. Each row leaves the state in a slot.
struct Runs {
  const int *offsets, *past_slots, *slots;
};

constexpr int kMaxTaps = 8;
constexpr int kConvolutionStrip = 256;

struct ConvolutionArgs {
  Runs runs;
  StateView state;
  MatrixView taps;
  const float* bias;  // may be null
  bool gated;         // the input is B, C and x, and the output C * conv(B * x). Otherwise it is silu(conv(input))
  RowsView input, output;
};

constexpr int kDeltaStrip = 32;

struct DeltaShape {
  int key_heads, value_heads, key_size, value_size;
  bool tiled;  // neighbouring value heads have different key heads
};

struct DeltaFactors {
  float decay, strength, overlap;  // the last is the query times the key
};

struct DeltaArgs {
  Runs runs;
  StateView state;
  DeltaShape shape;
  const float *log_rates, *step_bias, *norm;
  float epsilon;
  RowsView projected, gates, mixed, output;  // `mixed` is the queries, keys and values after their convolution
  DeltaFactors* factors;

  constexpr const float* query(int row, int head) const {
    const int key_head = shape.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    return mixed[row] + key_head * shape.key_size;
  }
  constexpr const float* key(int row, int head) const { return query(row, head) + shape.key_heads * shape.key_size; }
  constexpr const float* values(int row) const { return mixed[row] + 2 * shape.key_heads * shape.key_size; }
};

struct ScoredToken {
  int id;
  float logprob;
  int rank;
  float score;  // of a beam candidate: its log-probability after masks, biases and penalties
};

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
  ScoredToken *chosen, *top, *candidates;
};
// Scratch floats that sampling needs for each logit of a padded row.
constexpr int kSampleScratchPerLogit = 4;

struct Kernels {
  void (*pack)(const PackArgs&, int panel);
  void (*unpack_row)(const MatrixView&, int row, float* output);
  void (*stage)(const MatmulArgs&, int row);
  void (*matmul)(const MatmulArgs&, int block, int first_place, int num_places);
  void (*add_norm)(const NormArgs&, int row);
  void (*rotate_and_cache)(const AttentionArgs&, int row);
  void (*attend)(const AttentionArgs&, const AttentionTask&, int kv_head, float* scratch);
  void (*merge_spans)(const AttentionArgs&, int row, int kv_head);
  void (*tally)(const AttentionArgs&, const AttentionTask&, int kv_head, int64_t* received);
  void (*convolve)(const ConvolutionArgs&, int sequence, int first_channel);
  void (*prepare_delta)(const DeltaArgs&, int row);
  void (*apply_delta)(const DeltaArgs&, int sequence, int head);
  void (*route)(const float* logits, int num_experts, int top_k, bool normalise, ExpertChoice*);
  void (*sample)(const SampleArgs&, float* logits, int width, float* scratch);
  void (*read_memory)(const std::byte* data, size_t bytes);
  int64_t (*multiply_idly)(Format, int rounds);
};

// The ISAs that this build has and this CPU runs, slowest first.
std::vector<std::string> supported_isas();
const Kernels& kernels_for(const std::string& isa);

}  // namespace treadle
