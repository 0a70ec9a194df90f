#include "plan.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstring>

#include "float_mode.h"
#include "require.h"

namespace treadle {
namespace {

constexpr auto poll_interval(const Step& step) { return std::chrono::milliseconds(step.shares_cores ? 20 : 50); }

// The head runs on this many logit rows at a time, which bounds the buffer of logits. Each run reads its weights again.
constexpr int kHeadRows = 64;

}  // namespace

Plan::Plan(std::shared_ptr<Device> device, std::shared_ptr<Team> team, int rank)
    : device_(std::move(device)), team_(std::move(team)), rank_(rank), rooms_(device_->pool.size()) {
  require(rank >= 0 && rank < (team_ ? team_->size() : 1), "the team has no such rank");
}

float* Plan::thread_scratch(size_t floats_each) {
  scratch_.reserve(floats_each * device_->pool.size() * sizeof(float));
  return scratch_.data<float>();
}

int Plan::add_buffer(int width) {
  const ExclusiveUse guard(in_use_);
  require(width > 0 && width <= kMaxDimension, "a buffer's width is out of range");
  buffers_.push_back({width, {}});
  return buffers_.size() - 1;
}

int Plan::width(int buffer) const {
  require(buffer >= 0 && buffer < int(buffers_.size()), "no such buffer");
  return buffers_[buffer].width;
}

void Plan::record(std::initializer_list<int> buffers, Call call) {
  const ExclusiveUse guard(in_use_);
  require(logit_width_ == 0, "the plan has ended");
  std::vector<int>& used = recording_ == kHead ? head_buffers_ : body_buffers_;
  for (int buffer : buffers)
    if (std::ranges::find(used, buffer) == used.end()) used.push_back(buffer);
  calls_[recording_].push_back(std::move(call));
  for (int buffer : buffers)
    if (width(buffer) % kGroupSize != 0) record_clearing_of_padding(buffer);
  latest_norm_.reset();
}

// Buffers are reused, so a row of NaN could otherwise leave NaN in its padding for another request's row to read.
void Plan::record_clearing_of_padding(int buffer) {
  calls_[recording_].push_back([=, this](const Step&, Rows rows) {
    const RowsView padded = view(buffer);
    for (int row = 0; row < rows.count; ++row) std::fill(padded[row] + padded.width, padded[row] + padded.stride(), 0);
  });
}

void Plan::embed(std::shared_ptr<Matrix> table, TableIndex index, int first_id, int num_ids, float scale, int output) {
  require(recording_ == kBody && first_id >= 0 && width(output) == table->view().inputs,
          "the embedding does not fit its buffer");
  record({output}, [=, this](const Step& step, Rows rows) {
    const Batch& batch = step.batch;
    const std::vector<int>& ids = index == TableIndex::id         ? batch.token_ids
                                  : index == TableIndex::position ? batch.positions
                                                                  : batch.token_types;
    require(!ids.empty(), "the model needs the type of every token");
    for (int id : ids) require(id >= 0 && id < num_ids, "an id or a position is outside its embedding");
    for_rows(rows.count, [&](int row) {
      if (const int own = ids[row] - first_id; own >= 0 && own < table->view().rows()) {
        device_->kernels.unpack_row(table->view(), own, view(output)[row]);
        if (const LowRank* update =
                batch.has_adapters() ? update_for(step, rows, row, *table, MatrixUse::lookup) : nullptr)
          add_to_lookup(*update, own, view(output), row);
      } else {
        std::memset(view(output)[row], 0, view(output).bytes(1));
      }
      if (scale != 1)
        for (float& value : std::span(view(output)[row], width(output))) value *= scale;
    });
  });
}

void Plan::start_tail(std::vector<int> buffers) {
  const ExclusiveUse guard(in_use_);
  require(recording_ == kBody, "the tail comes after the body");
  for (int buffer : buffers) require(std::ranges::count(body_buffers_, buffer), "the body has no such buffer");
  kept_for_tail_ = std::move(buffers);
  recording_ = kTail;
  latest_norm_.reset();
}

// Rows move within their buffers, which needs them in order. The engine's always are.
void Plan::drop_rows_without_logits(const Batch& batch) {
  const std::vector<int>& kept = batch.logit_rows;
  has_dropped_rows_ = !calls_[kTail].empty() && int(kept.size()) < batch.num_rows() &&
                      std::ranges::adjacent_find(kept, std::greater_equal()) == kept.end();
  if (!has_dropped_rows_) return;
  for (int buffer : kept_for_tail_)
    for (size_t row = 0; row < kept.size(); ++row)
      std::memmove(view(buffer)[row], view(buffer)[kept[row]], view(buffer).bytes(1));
}

void Plan::start_head(int input, int output) {
  require(width(input) == width(output) && std::ranges::find(body_buffers_, input) != body_buffers_.end(),
          "rows are taken from a buffer of the body, into one as wide");
  recording_ = kHead;
}

void Plan::take_rows(int input, int output) {
  start_head(input, output);
  record({output}, [=, this](const Step& step, Rows rows) {
    for_rows(rows.count, [&](int row) {
      const int index = rows.first + row;
      std::memmove(view(output)[row], view(input)[has_dropped_rows_ ? index : step.batch.logit_rows[index]],
                   view(input).bytes(1));
    });
  });
}

void Plan::sample(int logits) {
  const int size = width(logits);
  require(recording_ == kHead, "sampling belongs to the head");
  record({logits}, [=, this](const Step& step, Rows rows) {
    const size_t floats = size_t(view(logits).stride()) * kSampleScratchPerLogit;
    float* scratch = thread_scratch(floats);
    parallel(kSampling, rows.count, [&](int row, int thread) {
      if (step.sampling)
        device_->kernels.sample(step.sampling->rows[rows.first + row], view(logits)[row], size,
                                scratch + thread * floats);
      else
        std::copy_n(view(logits)[row], size, step.logits->data() + size_t(rows.first + row) * size);
    });
  });
  logit_width_ = size;
}

void Plan::poll_if_due() {
  if (!step_->poll || Clock::now() < next_poll_) return;
  step_->poll();
  next_poll_ = Clock::now() + poll_interval(*step_);
}

void Plan::run(const Step& step) {
  const ExclusiveUse guard(in_use_);
  for (int index : step.batch.adapter_indices)
    require(index == -1 || (index >= 0 && index < int(step.adapters.size()) && step.adapters[index]),
            "a token's adapter is not loaded");
  step_ = &step;
  next_poll_ = Clock::now() + poll_interval(*step_);
  updates_.clear();
  const DefaultFloatMode float_mode;
  const int num_rows = step.batch.num_rows();
  const int num_logit_rows = step.batch.logit_rows.size();
  // Buffers grow to the largest step so far, so a warm engine never allocates them.
  for (int buffer : body_buffers_) buffers_[buffer].pages.reserve(view(buffer).bytes(num_rows));
  for (int buffer : head_buffers_)
    buffers_[buffer].pages.reserve(view(buffer).bytes(std::min(num_logit_rows, kHeadRows)));
  if (!step.sampling) step.logits->resize(size_t(num_logit_rows) * logit_width_);
  std::ranges::fill(fewest_items_, INT_MAX);
  clear_eviction_scores(step.batch.num_eviction_scores);

  struct CacheWrite {
    Cache* cache;
    const Paging* paging;
  };
  std::vector<CacheWrite> writes;
  for (const auto& cache : step.caches)
    if (cache) writes.push_back({cache.get(), &paging_for(step, {cache->view().window}, cache->view().heads)});
  // Faults in the cache's new pages now, a layer to a thread. In attention all threads would wait for one page.
  if (num_rows >= kTileSize) {
    parallel(kSmallOps, writes.size(), [&](int layer, int) {
      for (int slot : writes[layer].paging->slots) writes[layer].cache->touch(slot);
    });
  }

  const auto replay = [&](const std::vector<Call>& calls, Rows rows) {
    for (const Call& call : calls) {
      call(step, rows);
      poll_if_due();
    }
  };
  replay(calls_[kBody], {0, num_rows});
  drop_rows_without_logits(step.batch);
  if (num_logit_rows > 0) replay(calls_[kTail], {0, has_dropped_rows_ ? num_logit_rows : num_rows, has_dropped_rows_});
  for (int first = 0; first < num_logit_rows; first += kHeadRows)
    replay(calls_[kHead], {first, std::min(kHeadRows, num_logit_rows - first), true});
}

Profile Plan::profile() {
  const ExclusiveUse guard(in_use_);
  Profile profile{{{"barriers", seconds_waiting_}}, {}, {}};
  const char* names[kNumKinds] = {"matmul", "attention", "recurrence", "small ops", "sampling"};
  for (int kind = 0; kind < kNumKinds; ++kind) {
    profile.seconds[names[kind]] = seconds_[kind];
    profile.fewest_items[names[kind]] = fewest_items_[kind];
  }
  for (const auto& [format, count] : multiply_adds_) profile.multiply_adds[traits(format).name] = count;
  return profile;
}

}  // namespace treadle
