// A model as a flat list of kernel calls over numbered buffers: recorded once, replayed for each step.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "adapter.h"
#include "batch.h"
#include "sampling.h"
#include "storage.h"
#include "team.h"
#include "thread_rooms.h"

namespace treadle {

// The inputs, memory and outputs of one run of a plan.
struct Step {
  const Batch& batch;
  std::vector<std::shared_ptr<Cache>> caches;
  Sampling* sampling;  // if null, whole rows go to `logits`
  std::vector<float>* logits;
  std::vector<std::shared_ptr<State>> states = {};
  std::span<const float> looked_up = {};  // a row for each token, from a table that stays in its file
  std::span<float> handover = {};         // [part][row][width]: comes with the previous stage's rows, leaves with ours
  std::function<void()> poll = {};        // called now and then between kernels; may throw to end the step
  bool shares_cores = false;              // others may be waiting for `poll` to let them in, so it is called more often
  CacheFormat scratch_format = CacheFormat::f32;  // for the layers of attention that have no cache
  std::vector<std::shared_ptr<Adapter>> adapters = {};
};

// Where a plan's time went, by kind of work.
struct Profile {
  std::map<std::string, double> seconds;    // since the plan was made
  std::map<std::string, int> fewest_items;  // the fewest work items that any call had in the last step
  // Since the plan was made, by the name of the weights' format. Padding does not count.
  std::map<std::string, int64_t> multiply_adds;
};

// A matrix and its bias.
struct Projection {
  std::shared_ptr<Matrix> matrix;
  std::shared_ptr<Vector> bias;  // may be null
};

// The weights that some families add to attention. Each may be null.
struct AttentionWeights {
  std::shared_ptr<Vector> query_norm, key_norm, sinks;
};

// What attention without a cache has to know, beside what all attention does.
struct UncachedAttention {
  int kv_heads;
  int window;
  bool is_bidirectional;
  // Both are optional. The table has a row for each bucket and a column for each head. There is a bucket for each
  // distance of a key from its query, with that of 0 in the middle, and the two at the ends serve for all beyond.
  std::shared_ptr<Matrix> bias_table;
  std::vector<int> buckets;
};

// What chooses a token's row in an embedding.
enum class TableIndex { id, position, token_type };

// How the rows of a text become one. treadle.ops.PoolingMode describes them.
enum class PoolingMode { first, last, mean, max, mean_sqrt_length, weighted_mean };

// The weights of a layer of the gated delta rule.
struct DeltaWeights {
  std::shared_ptr<Matrix> taps;
  std::shared_ptr<Vector> log_rates, step_bias, norm;
  float epsilon;
};

// Each method from embed to sample records one call, whose int operands are the numbers of buffers. run replays them.
class Plan {
 public:
  explicit Plan(std::shared_ptr<Device> device, std::shared_ptr<Team> team = nullptr, int rank = 0);

  int add_buffer(int width);
  // The table has the rows from `first_id` on, of `num_ids` in all. Another rank's ids give zeros.
  void embed(std::shared_ptr<Matrix> table, TableIndex index, int first_id, int num_ids, float scale, int output);
  void add_norm(int input, std::optional<int> residual, std::shared_ptr<Vector> weight, std::shared_ptr<Vector> bias,
                float epsilon, float weight_offset, bool centered, int output, int sum);
  // The matrices' outputs lie side by side. There are several if the projections differ in format.
  void linear(int input, std::vector<std::shared_ptr<Matrix>> matrices, std::shared_ptr<Vector> bias,
              Activation activation, int output);
  // Each row goes through the `top_k` experts with the greatest logits, and gets their weighted sum.
  void experts(int input, int logits, std::vector<Projection> ups, std::vector<Projection> downs, Activation activation,
               int top_k, bool normalise, std::shared_ptr<Vector> scales, int output);
  // `axes` has an axis for each frequency, or none. They count in a step that has positions for axes.
  void rotation(std::vector<float> frequencies, std::vector<int> axes, float magnitude, int output);
  void attention(int qkv, std::optional<int> rotation, int cache, int heads, float scale, AttentionWeights weights,
                 AttentionOptions options, int output);
  void uncached_attention(int qkv, std::optional<int> rotation, UncachedAttention layer, int heads, float scale,
                          AttentionWeights weights, AttentionOptions options, int output);
  void gated_convolution(int input, std::shared_ptr<Matrix> taps, std::shared_ptr<Vector> bias, int state, int output);
  void gated_delta(int projected, int gates, DeltaShape shape, DeltaWeights weights, int state, int output);
  // Gives each row the one before it in its sequence. The state holds the last.
  void shift(int input, int state, int output);
  void add(int first, int second, int output);
  // `factors` has one for each value, or one for each row.
  void multiply_rows(int input, int factors, int output);
  void scale(int input, float factor, std::shared_ptr<Vector> learnt, int output);
  void activate(int input, Activation activation, int output);
  // Each bound is one number.
  void clamp(int input, std::shared_ptr<Vector> low, std::shared_ptr<Vector> high, int output);
  // Gives every row the same values.
  void broadcast(std::shared_ptr<Vector> values, int output);
  void take_columns(int input, int first, int output);
  void join_columns(int first, int second, int output);
  // Copies Step::looked_up.
  void take_looked_up(int output);
  // The input, with the batch's vectors in the place of their rows. Without an input, every row needs a vector.
  void place_vectors(std::optional<int> input, float scale, int output);
  // Gives each row the weighted sum of its rows of the table.
  void blend(std::shared_ptr<Matrix> table, int output);
  void all_reduce(int input, int output);
  // Joins the ranks' columns, on the rank that gives an output.
  void gather(int input, std::optional<int> output);
  // Copies a buffer to its part of Step::handover if `sending`, and otherwise from there.
  void hand_over(int part, int buffer, bool sending);
  // The calls from here on make the tail, in which no row reads another. So a step may drop all but its logit rows from
  // these buffers, which are all that the tail and the head take from the body.
  void start_tail(std::vector<int> buffers);
  // The calls from here on make the head. It runs on the batch's logit rows, a bounded number at a time.
  void take_rows(int input, int output);
  // The same, but each logit row is pooled with those before it, from its Batch::pooled_starts on.
  void pool_rows(int input, PoolingMode mode, int output);
  // The same, but each logit row comes at the end of as many rows, side by side, as fill the output.
  void join_rows(int input, int output);
  void sample(int logits);

  int logit_width() const { return logit_width_; }
  void run(const Step& step);
  // The last step's eviction scores, summed over layers and heads.
  std::vector<int64_t> attention_received();
  Profile profile();

 private:
  using Clock = std::chrono::steady_clock;
  // The most rows in a work item of a small op or of staging. A step with no more keeps that work on one thread.
  static constexpr int kItemRows = 4;
  // A job can be long: by another engine's measure in a step with some rows, and by anyone's in one with many. It is
  // then run in slices of so many items for each thread, with a poll before each.
  static constexpr int kSomeRows = 64, kManyRows = 1024, kSliceItems = 48;

  enum Kind { kMatmul, kAttention, kRecurrence, kSmallOps, kSampling, kNumKinds };
  enum Part { kBody, kTail, kHead, kNumParts };
  // Activations: a row of `width` floats for each token.
  struct Buffer {
    int width;
    Pages pages;
  };
  // The rows that a call works on: the batch's in the body, those left in the tail, some logit rows in the head.
  struct Rows {
    int first, count;
    bool are_logit_rows = false;  // if so, `first` is an index into those
  };
  struct Norm;
  using Call = std::function<void(const Step&, Rows)>;

  int width(int buffer) const;
  RowsView view(int buffer) const { return {buffers_[buffer].pages.data<float>(), buffers_[buffer].width}; }
  void record(std::initializer_list<int> buffers, Call call);
  void record_clearing_of_padding(int buffer);
  void drop_rows_without_logits(const Batch& batch);
  NormArgs args_of(const Norm& norm) const;
  // Both choose `args.staged`. If there is a norm, it makes the input.
  void multiply_few_rows(MatmulArgs args, const NormArgs* norm);
  void multiply_many_rows(MatmulArgs args, const NormArgs* norm);
  void count_product(const MatrixView& weights, int num_rows) {
    multiply_adds_[weights.format] += int64_t(num_rows) * weights.rows() * weights.inputs;
  }
  // Null if the row has no adapter, or one that leaves the matrix as it is.
  const LowRank* update_for(const Step& step, Rows rows, int row, const Matrix& matrix, MatrixUse use) const;
  // These three work on `updates_`. The last needs the rows' inputs to be there.
  void list_updates(const Step& step, Rows rows, const Matrix& matrix, RowsView input);
  bool has_updates() const;
  void reduce_rows();
  void add_to_lookup(const LowRank& update, int table_row, RowsView output, int row) const;
  struct Routing;
  void update_routed(const Step& step, Rows rows, const Routing& routing, const std::vector<Projection>& projections,
                     const std::function<const float*(int slot)>& input_of);
  template <class StageBand>
  void multiply_routed(const Routing& routing, const std::vector<Projection>& projections, Activation activation,
                       RowsView input, RowsView output, const StageBand& stage_band);
  struct Recurrence;
  template <class Advance>
  void recur(const Batch& batch, const Recurrence& layer, const Advance& advance);
  void start_head(int input, int output);
  struct Attention;
  void check_operands(const Attention& layer) const;
  void attend(const Step& step, const Attention& layer, const CacheView& kv, const Paging& paging,
              DistanceBiases biases);
  DistanceBiases spread_biases(const UncachedAttention& layer, int heads, int longest_sequence);
  const Paging& paging_for(const Step& step, Visibility visibility, int kv_heads) const;
  void clear_eviction_scores(size_t count);
  void poll_if_due();
  float* thread_scratch(size_t floats_each);
  template <class Work>
  void parallel(Kind kind, int num_items, const Work& work);
  template <class Work>
  void for_rows(int count, const Work& work);
  template <class Work>
  void for_rows(int count, int item_rows, const Work& work);
  template <class Read>
  void read_from_team(RowsView own, int count, const Read& read);

  std::shared_ptr<Device> device_;
  std::shared_ptr<Team> team_;
  int rank_;
  std::vector<Buffer> buffers_;
  std::vector<Call> calls_[kNumParts];
  std::vector<int> body_buffers_, head_buffers_;  // the tail's count as the body's
  std::vector<int> kept_for_tail_;
  Part recording_ = kBody;
  bool has_dropped_rows_ = false;      // in this step
  std::shared_ptr<Norm> latest_norm_;  // if it is the latest call recorded
  int logit_width_ = 0;
  Pages staged_, queries_, partials_, normalisers_, scratch_, scratch_cache_;
  // For values that live within one call.
  Pages first_temporary_, second_temporary_;
  std::vector<RowUpdate> updates_;  // of the product at hand; empty in a step without adapters
  Pages reduced_;
  const Step* step_ = nullptr;  // the one that is running
  Clock::time_point next_poll_;
  ThreadRooms rooms_;
  Pages eviction_scores_;  // [thread][position]
  size_t num_eviction_scores_ = 0;
  double seconds_[kNumKinds] = {};
  double seconds_waiting_ = 0;
  int fewest_items_[kNumKinds] = {};
  std::map<Format, int64_t> multiply_adds_;
  std::atomic<bool> in_use_{false};
};

template <class Work>
void Plan::parallel(Kind kind, int num_items, const Work& work) {
  Pool& pool = device_->pool;
  const bool is_sliced = step_->poll && step_->batch.num_rows() >= (step_->shares_cores ? kSomeRows : kManyRows);
  const int num_slices = is_sliced ? std::max(1, num_items / (kSliceItems * pool.size())) : 1;
  for (int64_t slice = 0; slice < num_slices; ++slice) {
    if (slice > 0) poll_if_due();
    const int first = slice * num_items / num_slices, end = (slice + 1) * num_items / num_slices;
    const auto start = Clock::now();
    const double waited_before = pool.seconds_waited();
    pool.run(end - first, [&work, first](int item, int thread) { work(first + item, thread); });
    const double waited = pool.seconds_waited() - waited_before;
    seconds_[kind] += std::chrono::duration<double>(Clock::now() - start).count() - waited;
    seconds_waiting_ += waited;
  }
  fewest_items_[kind] = std::min(fewest_items_[kind], num_items);
}

template <class Work>
void Plan::for_rows(int count, const Work& work) {
  for_rows(count, count <= kItemRows ? count : std::min(kItemRows, ceil_div(count, device_->pool.size())), work);
}

template <class Work>
void Plan::for_rows(int count, int item_rows, const Work& work) {
  parallel(kSmallOps, ceil_div(count, item_rows), [&](int item, int) {
    for (int row = item * item_rows; row < std::min(count, (item + 1) * item_rows); ++row) work(row);
  });
}

}  // namespace treadle
