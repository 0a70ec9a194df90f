// What to do with each logit row of a step, checked, and the room for its results.
#pragma once

#include <vector>

#include "kernels.h"

namespace treadle {

// Private copies of the fields of treadle.ops.SamplingInputs, which describes them.
struct SamplingArrays {
  int vocab_size;
  bool reports_logits, reports_processed;
  std::vector<int> forced_ids, top_k, num_top, num_candidates, mask_rows, prompt_lengths;
  std::vector<float> temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
  std::vector<uint64_t> noise_keys;
  std::vector<uint32_t> masks;
  std::vector<int> bias_offsets, bias_ids, history_offsets, history_ids;
  std::vector<float> bias_values;
};

// The checked arrays, as the kernel's arguments for each row, and the results that it writes.
class Sampling : private SamplingArrays {
 public:
  // `width` is that of a logit row.
  Sampling(SamplingArrays arrays, size_t num_rows, int width);
  Sampling(const Sampling&) = delete;

  std::vector<SampleArgs> rows;
  std::vector<ScoredToken> chosen, top, candidates;
};

}  // namespace treadle
