// The calls of attention: rope's angles, attention itself, and the scores that eviction goes by.
#include "plan.h"
#include "require.h"
#include "sine.h"

namespace treadle {

void Plan::rotation(std::vector<float> frequencies, std::vector<int> axes, float magnitude, int output) {
  require(recording_ == kBody && size_t(width(output)) == 2 * frequencies.size(), "a rotation does not fit its buffer");
  require(axes.empty() || (axes.size() == frequencies.size() && std::ranges::min(axes) >= 0),
          "every frequency needs an axis, or none");
  record({output}, [=, this](const Step& step, Rows rows) {
    const std::vector<int>& axis_positions = step.batch.images.axis_positions;
    const int num_axes = axes.empty() ? 0 : axis_positions.size() / rows.count;
    require(num_axes == 0 || std::ranges::max(axes) < num_axes, "the positions lack an axis");
    for_rows(rows.count, [&](int row) {
      float *cosines = view(output)[row], *sines = cosines + frequencies.size();
      for (size_t index = 0; index < frequencies.size(); ++index) {
        const int position =
            num_axes ? axis_positions[size_t(row) * num_axes + axes[index]] : step.batch.positions[row];
        // The angle is rounded to float32, as it was when the model was trained.
        const auto [sine, cosine] = sine_and_cosine(float(position) * frequencies[index]);
        cosines[index] = cosine * magnitude;
        sines[index] = sine * magnitude;
      }
    });
  });
}

// The arguments that attention has with a cache and without.
struct Plan::Attention {
  int qkv;
  std::optional<int> rotation;
  int heads;
  float scale;
  AttentionWeights weights;
  AttentionOptions options;
  int output;
};

// A work item is a task for one KV head.
const Paging& Plan::paging_for(const Step& step, Visibility visibility, int kv_heads) const {
  return step.batch.paging(visibility, ceil_div(kEnoughItemsPerThread * device_->pool.size(), kv_heads));
}

void Plan::check_operands(const Attention& layer) const {
  require(recording_ == kBody && layer.heads > 0 && width(layer.qkv) > 0 && width(layer.output) % layer.heads == 0,
          "attention's heads do not fit its operands");
  const int head_size = width(layer.output) / layer.heads;
  require(!layer.rotation || width(*layer.rotation) <= head_size, "attention's heads do not fit its operands");
  const int rope_parts = layer.options.rope_parts;
  require(rope_parts > 0 && (!layer.rotation || width(*layer.rotation) / 2 % rope_parts == 0),
          "a rotation does not divide into its parts");
  require(layer.options.query_scaling_period > 0 && (!layer.options.gated || head_size % kTileSize == 0),
          "attention's options do not fit its heads");
  require(absent_or_fits(layer.weights.query_norm, head_size) && absent_or_fits(layer.weights.key_norm, head_size) &&
              absent_or_fits(layer.weights.sinks, layer.heads),
          "a norm or the sinks do not fit attention's heads");
}

void Plan::attention(int qkv, std::optional<int> rotation, int cache, int heads, float scale, AttentionWeights weights,
                     AttentionOptions options, int output) {
  const Attention layer{qkv, rotation, heads, scale, weights, options, output};
  check_operands(layer);
  record({qkv, rotation.value_or(qkv), output}, [=, this](const Step& step, Rows) {
    require(cache >= 0 && cache < int(step.caches.size()) && step.caches[cache], "a layer has no cache");
    const CacheView& kv = step.caches[cache]->view();
    const bool looks_ahead = options.sees_whole_images && !step.batch.images.lookaheads.empty();
    const Paging& paging = paging_for(step, {.window = kv.window, .sees_whole_images = looks_ahead}, kv.heads);
    require(paging.slots_needed <= step.caches[cache]->num_slots(), "a block or a slot is outside the cache");
    attend(step, layer, kv, paging, {});
  });
}

// All such layers share one scratch cache, which is as large as a step.
void Plan::uncached_attention(int qkv, std::optional<int> rotation, UncachedAttention uncached, int heads, float scale,
                              AttentionWeights weights, AttentionOptions options, int output) {
  const Attention layer{qkv, rotation, heads, scale, weights, options, output};
  check_operands(layer);
  const int head_size = width(output) / heads;
  require(uncached.kv_heads > 0 && uncached.kv_heads <= heads && head_size <= kMaxHeadSize && uncached.window >= 0 &&
              uncached.window <= kMaxDimension && width(qkv) > width(output) * options.vectors_per_query(),
          "attention without a cache needs keys of its own");
  if (const auto& table = uncached.bias_table) {
    require(table->view().inputs == heads && uncached.buckets.size() % 2 == 1 &&
                std::ranges::min(uncached.buckets) >= 0 && std::ranges::max(uncached.buckets) < table->view().rows(),
            "the biases of distances do not fit attention's heads");
  }
  record({qkv, rotation.value_or(qkv), output}, [=, this](const Step& step, Rows) {
    const Visibility visibility{uncached.window, false, uncached.is_bidirectional};
    const Paging& paging = paging_for(step, visibility, uncached.kv_heads);
    CacheView kv{nullptr, step.scratch_format, uncached.kv_heads, head_size, uncached.window};
    scratch_cache_.reserve(kv.run_offset(round_up(paging.slots_needed / kTileSize, kSpanTiles), 0));
    kv.data = scratch_cache_.data();
    const DistanceBiases biases =
        uncached.bias_table ? spread_biases(uncached, heads, std::ranges::max(paging.visible)) : DistanceBiases{};
    attend(step, layer, kv, paging, biases);
  });
}

// Gives every distance its own entry, so that the biases of a query's keys lie in a row.
DistanceBiases Plan::spread_biases(const UncachedAttention& layer, int heads, int longest_sequence) {
  const MatrixView& packed = layer.bias_table->view();
  RowsView table{nullptr, heads};
  first_temporary_.reserve(table.bytes(packed.rows()));
  table.data = first_temporary_.data<float>();
  for (int bucket = 0; bucket < packed.rows(); ++bucket) device_->kernels.unpack_row(packed, bucket, table[bucket]);

  DistanceBiases biases{{nullptr, 2 * longest_sequence + kTileSize}, longest_sequence};
  second_temporary_.reserve(biases.rows.bytes(heads));
  biases.rows.data = second_temporary_.data<float>();
  const int middle = layer.buckets.size() / 2;
  for (int index = 0; index < biases.rows.width; ++index) {
    const int bucket = layer.buckets[std::clamp(middle + index - biases.reach, 0, 2 * middle)];
    for (int head = 0; head < heads; ++head) biases.rows[head][index] = table[bucket][head];
  }
  return biases;
}

void Plan::attend(const Step& step, const Attention& layer, const CacheView& kv, const Paging& paging,
                  DistanceBiases biases) {
  const Kernels& kernels = device_->kernels;
  const int num_rows = step.batch.num_rows(), heads = layer.heads;
  const int kv_width = kv.heads * kv.head_size;
  const int beyond_queries = width(layer.qkv) - width(layer.output) * layer.options.vectors_per_query();
  require(heads % kv.heads == 0 && kv.head_size == width(layer.output) / heads &&
              (beyond_queries == 0 || beyond_queries == kv_width || beyond_queries == 2 * kv_width),
          "a cache does not fit its layer");

  AttentionArgs args{
      .cache = kv,
      .heads = heads,
      .scale = layer.scale,
      .query_norm = data_or_null(layer.weights.query_norm),
      .key_norm = data_or_null(layer.weights.key_norm),
      .sinks = data_or_null(layer.weights.sinks),
      .options = layer.options,
      .qkv = view(layer.qkv),
      .rotation = layer.rotation ? view(*layer.rotation) : RowsView{},
      .queries = {nullptr, heads * kv.padded_head_size()},
      .output = view(layer.output),
      .positions = step.batch.positions.data(),
      .slots = paging.slots.data(),
      .window_starts = paging.window_starts.data(),
      .visible = paging.visible.data(),
      .first_partial = paging.first_partial.data(),
      .partials = nullptr,
      .biases = biases,
  };
  queries_.reserve(args.queries.bytes(num_rows));
  partials_.reserve(size_t(paging.num_partials) * heads * args.accumulator_size() * sizeof(float));
  args.queries.data = queries_.data<float>();
  args.partials = partials_.data<float>();
  if (step.batch.wants_eviction_scores) {
    require(kv.window == 0, "a layer with a window has no eviction scores");
    normalisers_.reserve(2 * size_t(num_rows) * heads * sizeof(float));
    args.normalisers = normalisers_.data<float>();
    args.first_eviction_score = step.batch.first_eviction_score.data();
  }
  float* scratch = thread_scratch(args.scratch_floats());

  for_rows(num_rows, [&](int row) { kernels.rotate_and_cache(args, row); });
  if (layer.options.only_caches) return;
  const int num_tasks = paging.tasks.size();
  const int num_split = paging.split_rows.size();
  parallel(kAttention, kv.heads * num_tasks, [&](int item, int thread) {
    kernels.attend(args, paging.tasks[item % num_tasks], item / num_tasks, scratch + thread * args.scratch_floats());
  });
  parallel(kSmallOps, kv.heads * num_split,
           [&](int item, int) { kernels.merge_spans(args, paging.split_rows[item % num_split], item / num_split); });
  if (!step.batch.wants_eviction_scores) return;
  parallel(kAttention, kv.heads * num_tasks, [&](int item, int thread) {
    kernels.add_eviction_scores(args, paging.tasks[item % num_tasks], item / num_tasks,
                                eviction_scores_.data<int64_t>() + thread * num_eviction_scores_);
  });
}

void Plan::clear_eviction_scores(size_t count) {
  const int num_threads = device_->pool.size();
  eviction_scores_.reserve(count * num_threads * sizeof(int64_t));
  num_eviction_scores_ = count;
  if (count == 0) return;
  parallel(kSmallOps, num_threads,
           [&](int thread, int) { std::fill_n(eviction_scores_.data<int64_t>() + thread * count, count, 0); });
}

std::vector<int64_t> Plan::attention_received() {
  const ExclusiveUse guard(in_use_);
  const size_t count = num_eviction_scores_;
  const int num_threads = device_->pool.size();
  std::vector<int64_t> totals(count);
  device_->pool.run(count > 0 ? num_threads : 0, [&](int part, int) {
    const size_t first = count * part / num_threads, end = count * (part + 1) / num_threads;
    for (int thread = 0; thread < num_threads; ++thread) {
      const int64_t* scores = eviction_scores_.data<int64_t>() + thread * count;
      for (size_t position = first; position < end; ++position) totals[position] += scores[position];
    }
  });
  return totals;
}

}  // namespace treadle
