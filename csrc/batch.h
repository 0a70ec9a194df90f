// One step's tokens, checked, and their attention cut into tasks.
#pragma once

#include <vector>

#include "kernels.h"

namespace treadle {

// Private copies of the caller's arrays, so that nothing can change them once they are checked.
struct BatchArrays {
  std::vector<int> token_ids, positions, slots;  // for each row
  std::vector<int> row_offsets, past_lengths;    // for each sequence
  std::vector<int> block_tables;                 // [sequence][table_width]
  int table_width, block_size;
  std::vector<int> logit_rows;
};

class Batch : public BatchArrays {
 public:
  explicit Batch(BatchArrays arrays);
  Batch(const Batch&) = delete;

  int num_rows() const { return token_ids.size(); }

  int slots_needed = 0;  // one past the highest cache slot that the step touches
  std::vector<int> visible;
  std::vector<AttentionTask> tasks;
  std::vector<int> split_rows, first_partial;
  int num_partials = 0;

 private:
  void list_tiles(int sequence);
  void make_tasks();
  const int* tiles_of(int sequence) const { return tiles_.data() + first_tile_[sequence]; }

  std::vector<int> tiles_, task_rows_;
  std::vector<size_t> first_tile_;
};

}  // namespace treadle
