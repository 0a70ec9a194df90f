// One step's tokens, checked, and their attention cut into tasks.
#pragma once

#include <compare>
#include <map>
#include <vector>

#include "kernels.h"

namespace treadle {

// Drafts of an earlier step that were right, and the slot that is to take them in.
struct KeptDrafts {
  int slot, first_place, count;
};

// treadle.ops.ImageInputs describes these. Any may be empty.
struct ImageArrays {
  std::vector<int> rows = {};
  std::vector<float> vectors = {};
  std::vector<int> axis_positions = {}, lookaheads = {}, table_rows = {};
  std::vector<float> table_weights = {};
};

// Private copies of the caller's arrays, so that nothing can change them once they are checked.
struct BatchArrays {
  std::vector<int> token_ids, positions, slots;  // for each row; a model without a cache needs no slots
  std::vector<int> row_offsets, past_lengths;    // for each sequence
  std::vector<int> block_tables;                 // [sequence][table_width]
  int table_width, block_size;
  std::vector<int> logit_rows;
  std::vector<int> window_tables = {};  // like block_tables, if layers with a window have blocks of their own
  bool wants_eviction_scores = false;
  std::vector<int> past_state_slots = {}, state_slots = {};  // for each sequence and each row, if layers are recurrent
  std::vector<int> draft_places = {};                        // for each row, or none; -1 is a row that is no draft
  std::vector<KeptDrafts> kept_drafts = {};
  std::vector<int> token_types = {};    // for each row, or none
  std::vector<int> pooled_starts = {};  // for each logit row, the first of the rows that are pooled with it; or none
  ImageArrays images = {};
  std::vector<int> adapter_indices = {};  // for each row, which of the step's adapters it has, or -1; or none
};

// Which positions the rows of a layer see.
struct Visibility {
  int window = 0;  // the most on one side of a row, its own included; 0 is no limit
  // Otherwise a step brings its sequences whole, and their keys and values last only while the layer runs.
  bool is_cached = true;
  bool is_bidirectional = false;
  bool sees_whole_images = false;  // a row also sees its lookahead, which the batch must then have

  auto operator<=>(const Visibility&) const = default;
};

// Where a step's keys and values lie, and its attention tasks, for the layers with one Visibility.
// The tasks come longest first, so that a job ends on short ones.
class Paging {
 public:
  // Tasks get fewer rows if they would otherwise be fewer than `wanted_tasks`.
  Paging(const BatchArrays& batch, Visibility visibility, int wanted_tasks);
  Paging(const Paging&) = delete;

  int slots_needed = 0;            // one past the highest cache slot that the step touches
  std::vector<int> slots;          // for each row, where its key and value go
  std::vector<int> window_starts;  // for each row, the first position in its window
  std::vector<int> visible;        // for each row, one past the last position that it attends to
  std::vector<AttentionTask> tasks;
  std::vector<int> split_rows;     // the rows whose spans are separate tasks
  std::vector<int> first_partial;  // for each of those rows, where its spans' partial results start
  int num_partials = 0;

 private:
  void list_tiles(const BatchArrays& batch, int sequence);
  void allot_tiles(const BatchArrays& batch, int sequence);
  void make_tasks(const BatchArrays& batch, int task_rows);
  int64_t cost(const AttentionTask& task) const;
  const int* tiles_of(int sequence) const { return tiles_.data() + first_tile_[sequence]; }

  Visibility visibility_;
  std::vector<int> tiles_, task_rows_;
  std::vector<size_t> first_tile_;
};

// One step's checked arrays. Full attention, sliding windows and recurrent layers each have their own, so a model may
// combine them.
class Batch : public BatchArrays {
 public:
  explicit Batch(BatchArrays arrays);

  int num_rows() const { return token_ids.size(); }
  // The first row of the sequence that has this one.
  int sequence_start(int row) const;
  const Paging& paging(Visibility visibility, int wanted_tasks) const {
    return pagings_.try_emplace({visibility, wanted_tasks}, *this, visibility, wanted_tasks).first->second;
  }
  bool has_adapters() const { return !adapter_indices.empty(); }
  bool is_draft(int row) const { return !draft_places.empty() && draft_places[row] >= 0; }

  int64_t states_needed = 0;  // one past the highest state slot
  std::vector<int> draft_rows;
  // If they are wanted, every position of every sequence has an eviction score.
  size_t num_eviction_scores = 0;
  std::vector<size_t> first_eviction_score;  // for each row, where those of its sequence start

 private:
  void check_drafts();
  void check_images() const;

  mutable std::map<std::pair<Visibility, int>, Paging> pagings_;
};

}  // namespace treadle
