#include "batch.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "require.h"

namespace treadle {
namespace {

// A sequence with no more new rows than this has too little work to share out by rows: its spans
// become tasks of their own.
constexpr int kMaxSplitRows = 8;
// Bounds the memory for those tasks' partial results. This many tasks are enough to keep any machine busy.
constexpr int kMaxPartials = 2048;
// With fewer rows, a task would spend most of its time in reading keys and values.
constexpr int kMinTaskRows = 4;

constexpr int first_in_window(int visible, int window) { return window > 0 && visible > window ? visible - window : 0; }

// One span of a row whose spans are separate tasks.
struct RowSpan {
  int span, first_tile, last_tile, row, sequence;

  auto key() const { return std::tie(span, first_tile, last_tile, row); }
};

}  // namespace

Batch::Batch(BatchArrays arrays) : BatchArrays(std::move(arrays)) {
  const size_t rows = token_ids.size();
  const size_t sequences = past_lengths.size();
  require(rows > 0 && rows <= kMaxDimension, "a batch needs at least one token");
  const bool has_cache = table_width > 0;
  require(positions.size() == rows && slots.size() == (has_cache ? rows : 0),
          "every token needs a position and a slot");
  require(token_types.empty() || token_types.size() == rows, "every token needs a type, or none");
  require(row_offsets.size() == sequences + 1 && row_offsets.front() == 0 && row_offsets.back() == int(rows) &&
              std::ranges::is_sorted(row_offsets),
          "the offsets do not divide the tokens among the sequences");
  require(block_size > 0 && block_size <= kMaxDimension && block_size % kTileSize == 0,
          "the block size is a multiple of 16");
  require(block_tables.size() == sequences * table_width, "every sequence needs a block table");
  require(logit_rows.size() <= kMaxDimension, "too many logit rows");
  for (int row : logit_rows) require(row >= 0 && row < int(rows), "a logit row is outside the batch");
  require(pooled_starts.empty() || pooled_starts.size() == logit_rows.size(), "every logit row needs a start, or none");
  for (size_t index = 0; index < pooled_starts.size(); ++index)
    require(pooled_starts[index] >= sequence_start(logit_rows[index]) && pooled_starts[index] <= logit_rows[index],
            "pooled rows start outside their sequence");
  require(window_tables.empty() || window_tables.size() == block_tables.size(), "the two block tables differ in shape");
  require(state_slots.empty() || (state_slots.size() == rows && past_state_slots.size() == sequences &&
                                  std::ranges::min(state_slots) >= 0 && std::ranges::min(past_state_slots) >= -1),
          "every token and every sequence needs a state slot");
  if (!state_slots.empty())
    states_needed = int64_t(std::max(std::ranges::max(state_slots), std::ranges::max(past_state_slots))) + 1;
  for (size_t sequence = 0; sequence < sequences; ++sequence) {
    const int past = past_lengths[sequence];
    const int new_rows = row_offsets[sequence + 1] - row_offsets[sequence];
    require(
        past >= 0 && past <= kMaxDimension && past + (has_cache ? new_rows : 0) <= int64_t(table_width) * block_size,
        "a sequence is longer than its block table");
    if (wants_eviction_scores) {
      first_eviction_score.insert(first_eviction_score.end(), new_rows, num_eviction_scores);
      num_eviction_scores += past + new_rows;
    }
  }
  require(adapter_indices.empty() || adapter_indices.size() == rows, "every token needs an adapter, or none");
  check_drafts();
  check_images();
}

void Batch::check_images() const {
  const size_t rows = num_rows();
  require(images.rows.empty() || (images.rows.front() >= 0 && images.rows.back() < num_rows() &&
                                  std::ranges::adjacent_find(images.rows, std::greater_equal()) == images.rows.end()),
          "the rows of images are out of order, or outside the batch");
  require(images.axis_positions.size() % rows == 0 && images.table_rows.size() % rows == 0 &&
              images.table_weights.size() == images.table_rows.size(),
          "the positions of images do not fit the batch");
  require(images.lookaheads.empty() || images.lookaheads.size() == rows, "every token needs a lookahead, or none");
  for (size_t sequence = 0; sequence < past_lengths.size() && !images.lookaheads.empty(); ++sequence) {
    const int end = row_offsets[sequence + 1];
    // Tasks count on each row's seeing at least as far as the one before.
    for (int row = row_offsets[sequence], least = 0; row < end; ++row) {
      const int lookahead = images.lookaheads[row];
      require(lookahead >= least && lookahead < end - row, "a lookahead ends early, or outside its sequence");
      least = std::max(0, lookahead - 1);
    }
  }
}

int Batch::sequence_start(int row) const { return *std::prev(std::ranges::upper_bound(row_offsets, row)); }

void Batch::check_drafts() {
  require(draft_places.empty() || int(draft_places.size()) == num_rows(), "every token needs a draft place, or none");
  for (size_t sequence = 0; sequence < past_lengths.size() && !draft_places.empty(); ++sequence) {
    for (int row = row_offsets[sequence]; row < row_offsets[sequence + 1]; ++row) {
      require(draft_places[row] >= -1 && draft_places[row] < kDraftPlaces, "a draft place is out of range");
      require(is_draft(row) || row == row_offsets[sequence] || !is_draft(row - 1), "drafts end their sequence");
      if (is_draft(row)) draft_rows.push_back(row);
    }
  }
  std::ranges::sort(kept_drafts, {}, &KeptDrafts::slot);
  require(std::ranges::adjacent_find(kept_drafts, {}, &KeptDrafts::slot) == kept_drafts.end(),
          "a state slot keeps drafts twice");
  for (const auto& [slot, first_place, count] : kept_drafts) {
    require(slot >= 0, "a state slot is outside the cache");
    require(first_place >= 0 && count > 0 && count <= kDraftPlaces - first_place, "a draft place is out of range");
    states_needed = std::max(states_needed, int64_t(slot) + 1);
  }
}

Paging::Paging(const BatchArrays& batch, Visibility visibility, int wanted_tasks) : visibility_(visibility) {
  require(!visibility.is_cached || batch.table_width > 0, "a layer with a cache needs block tables");
  if (visibility.is_cached) slots = batch.slots;
  for (size_t sequence = 0; sequence < batch.past_lengths.size(); ++sequence)
    visibility.is_cached ? list_tiles(batch, sequence) : allot_tiles(batch, sequence);
  for (int slot : slots) {
    require(slot >= 0 && slot < kMaxCacheSlots, "a slot is outside the cache");
    slots_needed = std::max(slots_needed, slot + 1);
  }
  int task_rows = kMaxTaskRows;
  while (task_rows > kMinTaskRows && ceil_div(slots.size(), task_rows) < wanted_tasks) task_rows /= 2;
  make_tasks(batch, task_rows);
  std::ranges::stable_sort(tasks, std::greater(), [&](const AttentionTask& task) { return cost(task); });
}

// About how many scores the task makes for one head.
int64_t Paging::cost(const AttentionTask& task) const {
  const int last_row = task.rows[task.num_rows - 1], end = visible[last_row];
  const int positions =
      task.span == kAllSpans ? end - window_starts[last_row] : std::min(kSpanSize, end - task.span * kSpanSize);
  return int64_t(task.num_rows) * positions;
}

void Paging::list_tiles(const BatchArrays& batch, int sequence) {
  const int past = batch.past_lengths[sequence];
  const int first_row = batch.row_offsets[sequence];
  const int new_rows = batch.row_offsets[sequence + 1] - first_row;
  const int block_size = batch.block_size;
  const bool has_own_blocks = visibility_.window > 0 && !batch.window_tables.empty();
  const int* table =
      (has_own_blocks ? batch.window_tables : batch.block_tables).data() + size_t(sequence) * batch.table_width;
  // The blocks before the window may have been given up, and are never read.
  const int skipped = first_in_window(past + 1, visibility_.window) / kTileSize;
  first_tile_.push_back(tiles_.size());
  tiles_.resize(tiles_.size() + skipped);
  for (int position = skipped * kTileSize; position < past + new_rows; position += kTileSize) {
    const int64_t slot = int64_t(table[position / block_size]) * block_size + position % block_size;
    require(slot >= 0 && slot < kMaxCacheSlots, "a block is outside the cache");
    slots_needed = std::max<int>(slots_needed, slot + kTileSize);
    tiles_.push_back(slot / kTileSize);
  }
  for (int position = past; position < past + new_rows; ++position) {
    const int row = first_row + position - past;
    window_starts.push_back(first_in_window(position + 1, visibility_.window));
    visible.push_back(position + 1 + (visibility_.sees_whole_images ? batch.images.lookaheads[row] : 0));
    if (has_own_blocks) slots[row] = tiles_of(sequence)[position / kTileSize] * kTileSize + position % kTileSize;
  }
}

// Without a cache, a sequence takes the next tiles of a scratch one.
void Paging::allot_tiles(const BatchArrays& batch, int sequence) {
  require(batch.past_lengths[sequence] == 0, "a layer without a cache needs whole sequences");
  const int length = batch.row_offsets[sequence + 1] - batch.row_offsets[sequence];
  const int first_tile = tiles_.size(), window = visibility_.window;
  first_tile_.push_back(first_tile);
  for (int tile = 0; tile < ceil_div(length, kTileSize); ++tile) tiles_.push_back(first_tile + tile);
  slots_needed = tiles_.size() * kTileSize;
  for (int position = 0; position < length; ++position) {
    slots.push_back(first_tile * kTileSize + position);
    window_starts.push_back(first_in_window(position + 1, window));
    const int end_of_window = window > 0 ? std::min(length, position + window) : length;
    visible.push_back(visibility_.is_bidirectional ? end_of_window : position + 1);
  }
}

void Paging::make_tasks(const BatchArrays& batch, int task_rows) {
  // Tasks point into this, so it must never move.
  task_rows_.reserve(visible.size() + kMaxPartials);
  const auto start_task = [&](int sequence, int span) {
    tasks.push_back({task_rows_.data() + task_rows_.size(), 0, tiles_of(sequence), span});
  };
  const auto add_row = [&](int row) {
    task_rows_.push_back(row);
    ++tasks.back().num_rows;
  };

  const auto first_span = [&](int row) { return window_starts[row] / kSpanSize; };

  first_partial.resize(visible.size());
  std::vector<RowSpan> row_spans;
  for (int sequence = 0; sequence < int(batch.past_lengths.size()); ++sequence) {
    const int first = batch.row_offsets[sequence];
    const int count = batch.row_offsets[sequence + 1] - first;
    const int spans = count ? ceil_div(visible[first + count - 1], kSpanSize) - first_span(first) : 0;
    const bool split = count <= kMaxSplitRows && spans > 1 && num_partials + count * spans <= kMaxPartials;
    for (int row = first; row < first + count; ++row) {
      if (!split) {
        if ((row - first) % task_rows == 0) start_task(sequence, kAllSpans);
        add_row(row);
        continue;
      }
      split_rows.push_back(row);
      first_partial[row] = num_partials;
      const int* tiles = tiles_of(sequence);
      for (int span = first_span(row); span * kSpanSize < visible[row]; ++span, ++num_partials) {
        const int last = std::min((span + 1) * kSpanSize, visible[row]) - 1;
        row_spans.push_back({span, tiles[span * kSpanTiles], tiles[last / kTileSize], row, sequence});
      }
    }
  }

  // Rows that see the same tiles in a span share one pass over them: a common prefix is read once.
  const auto tiles_seen = [&](const RowSpan& entry) {
    const int* tiles = tiles_of(entry.sequence);
    const int end = std::min((entry.span + 1) * kSpanTiles, ceil_div(visible[entry.row], kTileSize));
    return std::span(tiles + entry.span * kSpanTiles, tiles + end);
  };
  std::ranges::sort(row_spans, {}, &RowSpan::key);
  const RowSpan* first_in_task = nullptr;
  for (const RowSpan& entry : row_spans) {
    const bool joins = first_in_task && first_in_task->span == entry.span && tasks.back().num_rows < kMaxTaskRows &&
                       std::ranges::equal(tiles_seen(*first_in_task), tiles_seen(entry));
    if (!joins) {
      first_in_task = &entry;
      start_task(entry.sequence, entry.span);
    }
    add_row(entry.row);
  }
}

}  // namespace treadle
