#include "sampling.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace treadle {
namespace {

void require_ids(const std::vector<int>& offsets, const std::vector<int>& ids, size_t num_rows, int width) {
  require(offsets.size() == num_rows + 1 && offsets.front() == 0 && size_t(offsets.back()) == ids.size() &&
              std::ranges::is_sorted(offsets),
          "the sampling offsets do not divide their ids among the rows");
  for (int id : ids) require(id >= 0 && id < width, "a sampling id is outside the vocabulary");
}

size_t total_count(const std::vector<int>& counts, int width) {
  size_t total = 0;
  for (int count : counts) {
    require(count >= 0 && count <= width, "more tokens are asked for than the vocabulary has");
    total += count;
  }
  return total;
}

}  // namespace

Sampling::Sampling(SamplingArrays arrays, size_t num_rows, int width) : SamplingArrays(std::move(arrays)) {
  const auto one_per_row = [&](const auto&... columns) { return ((columns.size() == num_rows) && ...); };
  require(one_per_row(forced_ids, top_k, num_top, num_candidates, mask_rows, prompt_lengths, temperature, top_p, min_p,
                      repetition_penalty, frequency_penalty, presence_penalty, noise_keys),
          "every sampling array needs one entry for each logit row");
  require(vocab_size > 0 && vocab_size <= width, "the vocabulary is wider than the logits");
  require_ids(bias_offsets, bias_ids, num_rows, width);
  require_ids(history_offsets, history_ids, num_rows, width);
  require(bias_values.size() == bias_ids.size(), "every bias needs a value");
  chosen.resize(num_rows);
  top.resize(total_count(num_top, width));
  candidates.resize(total_count(num_candidates, width));

  const size_t mask_words = ceil_div(vocab_size, 32);
  ScoredToken *next_top = top.data(), *next_candidate = candidates.data();
  for (size_t row = 0; row < num_rows; ++row) {
    require(forced_ids[row] < width, "a forced id is outside the vocabulary");
    require(mask_rows[row] < int64_t(masks.size() / mask_words), "a mask is missing");
    require(prompt_lengths[row] >= 0, "a prompt length is negative");
    require(temperature[row] >= 0 && std::isfinite(temperature[row]), "a temperature is out of range");
    rows.push_back({
        .vocab_size = vocab_size,
        .forced_id = forced_ids[row],
        .temperature = temperature[row],
        .top_p = top_p[row],
        .min_p = min_p[row],
        .top_k = top_k[row],
        .noise_key = noise_keys[row],
        .mask = mask_rows[row] < 0 ? nullptr : masks.data() + mask_rows[row] * mask_words,
        .num_biases = bias_offsets[row + 1] - bias_offsets[row],
        .bias_ids = bias_ids.data() + bias_offsets[row],
        .bias_values = bias_values.data() + bias_offsets[row],
        .history_length = history_offsets[row + 1] - history_offsets[row],
        .prompt_length = prompt_lengths[row],
        .history = history_ids.data() + history_offsets[row],
        .repetition_penalty = repetition_penalty[row],
        .frequency_penalty = frequency_penalty[row],
        .presence_penalty = presence_penalty[row],
        .num_top = num_top[row],
        .num_candidates = num_candidates[row],
        .reports_logits = reports_logits,
        .reports_processed = reports_processed,
        .chosen = &chosen[row],
        .top = next_top,
        .candidates = next_candidate,
    });
    next_top += num_top[row];
    next_candidate += num_candidates[row];
  }
}

}  // namespace treadle
