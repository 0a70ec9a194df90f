// Scores and samples one row of logits. A draw is the argmax of the processed logits plus Gumbel noise
// that depends only on the row's key and the token, so nothing else in the batch can change it.
#pragma once

#include <algorithm>
#include <bit>

#include "math.h"

namespace treadle::TREADLE_ISA {

constexpr float kMaxLogit = 1e30f;

// A row of logits, padded to whole vectors with minus infinity.
struct Logits {
  float* values;
  int size;

  Floats at(int index) const { return load(values + index); }
  float top() const { return greatest(values, size); }

  int count_above(float value) const {
    Ints count{};
    // A comparison of vectors gives -1 where it holds.
    for (int index = 0; index < size; index += kLanes) count -= at(index) > value;
    return reduce(count, add);
  }

  // The sum of exp(logit - shift) over the logits greater than `floor`.
  float mass_above(float floor, float shift = 0) const {
    return ordered_sum(size,
                       [&](int index) TREADLE_LAMBDA { return at(index) > floor ? exp(at(index) - shift) : Floats{}; });
  }

  // Removes the ids from `count` on, and NaN; bounds the rest, so that differences are never NaN.
  void clean(int count) const {
    for (int index = 0; index < size; index += kLanes) {
      const Floats bounded = min(splat(kMaxLogit), max(at(index), splat(-kInfinity)));
      store(values + index, lane_indices() + index < count ? bounded : splat(-kInfinity));
    }
  }
};

// A logit and its token. The best sorts first.
struct Entry {
  float value;
  int id;

  bool operator<(const Entry& other) const { return value > other.value || (value == other.value && id < other.id); }
};

// Puts the best `count` finite logits in `entries` (which has room for a whole row), best first, lower
// ids winning ties. Returns how many there are.
inline int select_best(Logits logits, int count, Entry* entries) {
  if (count == 0) return 0;
  int size = 0;
  float floor = -kInfinity;
  for (int index = 0; index < logits.size; index += kLanes) {
    if (!any(logits.at(index) > floor)) continue;
    for (int id = index; id < index + kLanes; ++id)
      if (logits.values[id] > floor) entries[size++] = {logits.values[id], id};
    if (size >= 2 * count) {
      std::nth_element(entries, entries + count - 1, entries + size);
      size = count;
      floor = entries[count - 1].value;
    }
  }
  std::sort(entries, entries + size);
  return min(size, count);
}

// Gives each of `count` tokens its rank among all logits. It reads the row once, since hundreds of beams have hundreds
// of candidates each. `sorted` and `first_below` are scratch for `count` values.
inline void rank_all(Logits logits, ScoredToken* tokens, int count, Entry* sorted, int* first_below) {
  if (count == 0) return;
  for (int index = 0; index < count; ++index) sorted[index] = {logits.values[tokens[index].id], index};
  std::sort(sorted, sorted + count);
  // For each of the sorted tokens, how many logits are above it and above none before it.
  std::fill_n(first_below, count, 0);
  const float lowest = sorted[count - 1].value;
  for (int index = 0; index < logits.size; index += kLanes) {
    if (!any(logits.at(index) > lowest)) continue;
    for (int id = index; id < index + kLanes; ++id) {
      const float logit = logits.values[id];
      const auto is_not_below = [logit](const Entry& token) { return token.value >= logit; };
      if (logit > lowest) ++first_below[std::partition_point(sorted, sorted + count, is_not_below) - sorted];
    }
  }
  for (int index = 0, rank = 1; index < count; ++index) {
    rank += first_below[index];
    tokens[sorted[index].id].rank = rank;
  }
}

// `seen` is scratch of one integer for each logit.
inline void apply_penalties(const SampleArgs& args, Logits logits, int* seen) {
  const int* history = args.history;
  for (int index = 0; index < args.history_length; ++index) seen[history[index]] = 0;
  for (int index = args.prompt_length; index < args.history_length; ++index) ++seen[history[index]];
  for (int index = 0; index < args.history_length; ++index) {
    const int count = std::exchange(seen[history[index]], -1);
    if (count < 0) continue;
    float& logit = logits.values[history[index]];
    logit = logit > 0 ? logit / args.repetition_penalty : logit * args.repetition_penalty;
    if (count > 0) logit -= args.frequency_penalty * count + args.presence_penalty;
  }
}

inline void apply_rules(const SampleArgs& args, Logits logits, int* scratch) {
  if (args.mask) {
    for (int index = 0; index < args.vocab_size; index += kLanes) {
      const Words allowed = (Words{} + args.mask[index / 32]) >> Words(lane_indices() + index % 32) & 1;
      store(logits.values + index, allowed != 0 ? logits.at(index) : splat(-kInfinity));
    }
  }
  for (int index = 0; index < args.num_biases; ++index) logits.values[args.bias_ids[index]] += args.bias_values[index];
  apply_penalties(args, logits, scratch);
  logits.clean(args.vocab_size);
}

// The finalisers of MurmurHash3, for 64 and 32 bits.
TREADLE_INLINE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 33) * 0xff51afd7ed558ccd;
  x = (x ^ x >> 33) * 0xc4ceb9fe1a85ec53;
  return x ^ x >> 33;
}
TREADLE_INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// It has 23 bits and lies strictly inside (0, 1), which bounds the noise on both sides.
TREADLE_INLINE Floats uniform_of(uint64_t key, Ints ids) {
  const Words bits = mix(mix(Words(ids) + uint32_t(key)) ^ uint32_t(key >> 32));
  return (to_floats(Ints(bits >> 9)) + 0.5f) * 0x1p-23f;
}
constexpr float kNoiseRange = 19.5f;
TREADLE_INLINE Floats gumbel_noise(Floats uniform) { return -log(-log(uniform)); }

// Never less than the noise, and much cheaper. The noise is at most -log(1 - uniform), and a float's bits, read as an
// integer, grow as its logarithm does or a little behind it. The margin is for rounding.
TREADLE_INLINE Floats noise_bound(Floats uniform) {
  constexpr float kLogPerBit = 0.693147181f * 0x1p-23f, kMargin = 0.01f;
  return to_floats(Ints(splat(1.0f)) - Ints(1.0f - uniform)) * kLogPerBit + kMargin;
}

// The id with the greatest logit plus noise, among logits greater than `floor`. The best logit is 0.
inline int noisy_argmax(Logits logits, float floor, uint64_t key) {
  floor = max(floor, -kNoiseRange);
  Entry best{-kInfinity, 0};
  for (int index = 0; index < logits.size; index += kLanes) {
    const Ints eligible = logits.at(index) > floor;
    if (!any(eligible)) continue;
    const Floats uniform = uniform_of(key, lane_indices() + index);
    if (!any(logits.at(index) + noise_bound(uniform) > best.value)) continue;
    const Floats noisy = logits.at(index) + gumbel_noise(uniform);
    for (int lane = 0; lane < kLanes; ++lane)
      if (eligible[lane] && noisy[lane] > best.value) best = {noisy[lane], index + lane};
  }
  return best.id;
}

struct Draw {
  int id;                    // -1 if no token is allowed
  float floor = -kInfinity;  // min-p and top-k kept the logits greater than this
};

// Unless it only has to pick the best, it leaves the logits divided by the temperature, with the best at 0.
inline Draw draw(const SampleArgs& args, Logits logits, Entry* entries) {
  if (select_best(logits, 1, entries) == 0) return {-1};
  if (args.temperature == 0 || args.top_k == 1) return {entries[0].id};

  const float top = entries[0].value, temperature = args.temperature;
  for (int index = 0; index < logits.size; index += kLanes)
    store(logits.values + index, (logits.at(index) - top) / temperature);
  float lowest = args.min_p > 1e-30f ? min(0.0f, log(args.min_p)) : -kInfinity;
  if (args.top_k > 0 && args.top_k < args.vocab_size && select_best(logits, args.top_k, entries) == args.top_k)
    lowest = max(lowest, entries[args.top_k - 1].value);
  const float floor = __builtin_nextafterf(lowest, -kInfinity);

  const uint64_t key = mix(args.noise_key);
  int id = noisy_argmax(logits, floor, key);
  if (args.top_p >= 1) return {id, floor};
  // If the drawn token lies outside the top-p nucleus, so do all less likely ones. The draw is then repeated among the
  // likelier tokens, with the same noise. That ends in a few passes, and needs no sort.
  const float nucleus = args.top_p * logits.mass_above(floor);
  while (logits.values[id] < 0 && logits.mass_above(logits.values[id]) >= nucleus)
    id = noisy_argmax(logits, logits.values[id], key);
  return {id, floor};
}

// The lowest logit that `draw` finds inside the top-p nucleus. Its sums grow with every term, even as they are rounded,
// so a bisection over the bits of a float agrees with it on every token. `masses` is scratch for a row.
inline float lowest_in_nucleus(Logits logits, float floor, float top_p, float* masses) {
  for (int index = 0; index < logits.size; index += kLanes) store(masses + index, exp(logits.at(index)));
  const auto mass_above = [&](float value) {
    return ordered_sum(logits.size, [&](int index) TREADLE_LAMBDA {
      return logits.at(index) > value ? load(masses + index) : Floats{};
    });
  };
  const float nucleus = top_p * mass_above(floor);
  uint32_t inside = 0, outside = std::bit_cast<uint32_t>(kInfinity);
  while (outside - inside > 1) {
    const uint32_t middle = inside + (outside - inside) / 2;
    (mass_above(-std::bit_cast<float>(middle)) < nucleus ? inside : outside) = middle;
  }
  return -std::bit_cast<float>(inside);
}

// After `draw`, removes from its logits those that it could not have taken. `unscaled` has them as they were before.
inline void keep_drawable(const SampleArgs& args, Draw drawn, Logits logits, Logits unscaled, float* scratch) {
  if (drawn.id < 0 || args.temperature == 0) return;
  if (args.top_k == 1) {
    std::fill_n(logits.values, logits.size, -kInfinity);
    logits.values[drawn.id] = args.reports_logits ? unscaled.values[drawn.id] / args.temperature : 0;
    return;
  }
  const float lowest = args.top_p < 1 ? lowest_in_nucleus(logits, drawn.floor, args.top_p, scratch) : -kInfinity;
  for (int index = 0; index < logits.size; index += kLanes) {
    const Ints is_kept = (logits.at(index) > drawn.floor) & (logits.at(index) >= lowest);
    const Floats kept = args.reports_logits ? unscaled.at(index) / args.temperature : logits.at(index);
    store(logits.values + index, is_kept ? kept : splat(-kInfinity));
  }
}

// Turns a row's logits into log-probabilities. One that is made without a row leaves them as they are.
struct Normaliser {
  float top = 0, log_total = 0;

  Normaliser() = default;
  explicit Normaliser(Logits logits)
      : top(max(logits.top(), -kMaxLogit)), log_total(log(max(1.0f, logits.mass_above(-kInfinity, top)))) {}

  template <class T>
  TREADLE_INLINE T operator()(T logit) const {
    return logit - top - log_total;
  }
};

constexpr ScoredToken kNoToken{-1, -kInfinity, 0, -kInfinity};

// Gives the chosen token and the candidates their values and ranks among these logits, and lists the best of those.
inline void report(const SampleArgs& args, Logits logits, Normaliser logprob, int chosen, int num_candidates,
                   Entry* entries, int* scratch) {
  if (args.reports_logits) logprob = {};
  const float* values = logits.values;
  *args.chosen =
      chosen < 0 ? kNoToken : ScoredToken{chosen, logprob(values[chosen]), 1 + logits.count_above(values[chosen]), 0};
  const int num_top = select_best(logits, args.num_top, entries);
  for (int index = 0; index < args.num_top; ++index)
    args.top[index] =
        index < num_top ? ScoredToken{entries[index].id, logprob(entries[index].value), index + 1, 0} : kNoToken;
  for (int index = 0; index < num_candidates; ++index)
    args.candidates[index].logprob = logprob(values[args.candidates[index].id]);
  rank_all(logits, args.candidates, num_candidates, entries, scratch);
}

inline void sample(const SampleArgs& args, float* row, int width, float* scratch) {
  const int size = round_up(width, kGroupSize);
  // The scratch is a row of processed logits, an entry (two floats) for each logit, and then an integer for each.
  const Logits raw{row, size}, processed{scratch, size};
  auto* entries = reinterpret_cast<Entry*>(scratch + size);
  auto* seen = reinterpret_cast<int*>(scratch + 3 * size);

  raw.clean(width);
  const Normaliser logprob(raw);
  // A token that was given went through no rules.
  if (args.forced_id >= 0) return report(args, raw, logprob, args.forced_id, 0, entries, seen);

  // Beam search applies its rules to log-probabilities, as transformers does.
  for (int index = 0; index < size; index += kLanes)
    store(scratch + index, args.num_candidates ? logprob(raw.at(index)) : raw.at(index));
  apply_rules(args, processed, seen);
  const int num_candidates = select_best(processed, args.num_candidates, entries);
  std::fill_n(args.candidates, args.num_candidates, kNoToken);
  for (int index = 0; index < num_candidates; ++index)
    args.candidates[index] = {entries[index].id, 0, 0, entries[index].value};
  if (!args.reports_processed)
    return report(args, raw, logprob, draw(args, processed, entries).id, num_candidates, entries, seen);

  // The model's own logits are of no more use.
  const Logits unscaled = raw;
  std::copy_n(processed.values, size, unscaled.values);
  const Draw drawn = draw(args, processed, entries);
  keep_drawable(args, drawn, processed, unscaled, scratch + size);
  report(args, processed, Normaliser(processed), drawn.id, num_candidates, entries, seen);
}

}  // namespace treadle::TREADLE_ISA
