// The calls of attention: rope's angles, attention itself, and the scores that eviction goes by.
#include <cmath>

#include "plan.h"
#include "require.h"

namespace treadle {

void Plan::rotation(std::vector<float> frequencies, float magnitude, int output) {
  require(recording_ == kBody && size_t(width(output)) == 2 * frequencies.size(), "a rotation does not fit its buffer");
  record({output}, [=, this](const Step& step, Rows rows) {
    for_rows(rows.count, [&](int row) {
      float *cosines = view(output)[row], *sines = cosines + frequencies.size();
      for (size_t index = 0; index < frequencies.size(); ++index) {
        // The angle is rounded to float32, as it was when the model was trained.
        const double angle = float(step.batch.positions[row]) * frequencies[index];
        cosines[index] = float(std::cos(angle)) * magnitude;
        sines[index] = float(std::sin(angle)) * magnitude;
      }
    });
  });
}

// A work item is a task for one KV head.
const Paging& Plan::paging_for(const Step& step, const CacheView& cache) const {
  return step.batch.paging(cache.window, ceil_div(kEnoughItemsPerThread * device_->pool.size(), cache.heads));
}

void Plan::attention(int qkv, std::optional<int> rotation, int cache, int heads, float scale, AttentionWeights weights,
                     AttentionOptions options, int output) {
  const int qkv_width = width(qkv);
  const int output_width = width(output);
  const int rotation_width = rotation ? width(*rotation) : 0;
  require(recording_ == kBody && heads > 0 && output_width % heads == 0 && rotation_width <= output_width / heads,
          "attention's heads do not fit its operands");
  require(options.query_scaling_period > 0 && (!options.gated || output_width / heads % kTileSize == 0),
          "attention's options do not fit its heads");
  require(absent_or_fits(weights.query_norm, output_width / heads) &&
              absent_or_fits(weights.key_norm, output_width / heads) && absent_or_fits(weights.sinks, heads),
          "a norm or the sinks do not fit attention's heads");
  record({qkv, rotation.value_or(qkv), output}, [=, this](const Step& step, Rows rows) {
    const Kernels& kernels = device_->kernels;
    require(cache >= 0 && cache < int(step.caches.size()) && step.caches[cache], "a layer has no cache");
    const CacheView& kv = step.caches[cache]->view();
    const Paging& paging = paging_for(step, kv);
    const int kv_width = kv.heads * kv.head_size;
    const int beyond_queries = qkv_width - output_width * options.vectors_per_query();
    require(heads % kv.heads == 0 && kv.head_size == output_width / heads &&
                (beyond_queries == 0 || beyond_queries == kv_width || beyond_queries == 2 * kv_width),
            "a cache does not fit its layer");
    require(paging.slots_needed <= step.caches[cache]->num_slots(), "a block or a slot is outside the cache");

    AttentionArgs args{
        .cache = kv,
        .heads = heads,
        .scale = scale,
        .query_norm = data_or_null(weights.query_norm),
        .key_norm = data_or_null(weights.key_norm),
        .sinks = data_or_null(weights.sinks),
        .options = options,
        .qkv = view(qkv),
        .rotation = rotation ? view(*rotation) : RowsView{},
        .queries = {nullptr, heads * kv.padded_head_size()},
        .output = view(output),
        .positions = step.batch.positions.data(),
        .slots = paging.slots.data(),
        .visible = paging.visible.data(),
        .first_partial = paging.first_partial.data(),
        .partials = nullptr,
    };
    queries_.reserve(args.queries.bytes(rows.count));
    partials_.reserve(size_t(paging.num_partials) * heads * args.accumulator_size() * sizeof(float));
    args.queries.data = queries_.data<float>();
    args.partials = partials_.data<float>();
    if (step.batch.wants_eviction_scores) {
      require(kv.window == 0, "a layer with a window has no eviction scores");
      normalisers_.reserve(2 * size_t(rows.count) * heads * sizeof(float));
      args.normalisers = normalisers_.data<float>();
      args.first_eviction_score = step.batch.first_eviction_score.data();
    }
    float* scratch = thread_scratch(args.scratch_floats());

    for_rows(rows.count, [&](int row) { kernels.rotate_and_cache(args, row); });
    if (options.only_caches) return;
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
