// Runs a small random network on every ISA that this CPU (or emulator) has, and prints a digest of the
// logits and the sampled tokens for each. All must agree, on any architecture. It needs no Python.
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "plan.h"
#include "require.h"

using namespace treadle;

namespace {

constexpr int kWidth = 72, kInner = 300, kHeads = 6, kKvHeads = 2, kVocabulary = 211, kSlots = 320;
constexpr DeltaShape kDeltaShape{1, 2, 32, 64, false};

// The standard library's distributions differ between implementations.
struct Numbers {
  uint64_t state = 1;

  std::vector<float> take(size_t count, float scale) {
    std::vector<float> values(count);
    for (float& value : values) {
      state = state * 6364136223846793005 + 1442695040888963407;
      value = (int(state >> 48) - 32768) * scale / 32768;
    }
    return values;
  }
};

void record(Plan& plan, Device& device, Format format, int head_size) {
  Numbers numbers;
  const auto arena = std::make_shared<Arena>(1 << 22);
  const auto matrix = [&](int outputs, int inputs, bool gated = false) {
    auto made =
        std::make_shared<Matrix>(arena, traits(format).from_floats ? format : Format::q4, outputs, inputs, gated);
    const int rows = made->view().rows();
    if (traits(made->view().format).is_calibrated()) {
      // Experts must agree on these, so they depend on the width alone.
      std::vector<float> factors = Numbers().take(inputs, 0.7f);
      for (float& factor : factors) factor += 1;
      made->set_input_factors(factors);
    }
    made->pack(device, 0, numbers.take(rows * inputs, 0.3f).data(), Format::f32, rows, inputs, inputs, 1);
    return made;
  };
  // With these bits clear, any two bytes are a small f16. The exponents of larger floats are set apart.
  const auto repacked = [&](int outputs, int inputs) {
    if (traits(format).from_floats) return matrix(outputs, inputs);
    auto made = std::make_shared<Matrix>(arena, format, outputs, inputs, false);
    std::vector<uint8_t> bytes;
    for (float value : numbers.take(outputs * 272, 128)) {
      const int in_block = bytes.size() % 272 % traits(format).stored_block_bytes;
      bytes.push_back(int(value) & 0x9f);
      if (format == Format::mxfp4 && in_block == 0) bytes.back() = 122;
      if (traits(format).scales == Scales::with_zero_point && in_block == 3) bytes.back() = 0x3b;
    }
    made->repack(device, 0, bytes.data(), outputs, 272, 272, false);
    if (traits(format).has_input_order()) {
      std::vector<int32_t> backwards(inputs);
      std::iota(backwards.rbegin(), backwards.rend(), 0);
      made->set_input_order(backwards);
    }
    return made;
  };
  const auto vector = [&](int size) {
    auto made = std::make_shared<Vector>(size, false);
    made->write(0, numbers.take(size, 1));
    return made;
  };
  const auto linear = [&](int input, int inputs, int outputs, Activation activation = Activation::none) {
    const int output = plan.add_buffer(outputs);
    plan.linear(input, {matrix(outputs, inputs, activation == Activation::silu)}, nullptr, activation, output);
    return output;
  };

  const int embedded = plan.add_buffer(kWidth), normed = plan.add_buffer(kWidth), sum = plan.add_buffer(kWidth);
  const int rotation = plan.add_buffer(8), attended = plan.add_buffer(kHeads * head_size),
            kept = plan.add_buffer(kWidth);
  plan.embed(matrix(kVocabulary, kWidth), TableIndex::id, 0, kVocabulary, 1.5f, embedded);
  plan.add_norm(embedded, {}, vector(kWidth), nullptr, 1e-5f, 1, false, normed, sum);
  plan.rotation({1, 0.1f, 0.01f, 0.001f}, {}, 1, rotation);
  const AttentionWeights extras{vector(head_size), vector(head_size), vector(kHeads)};
  // The scale is so large that q8r refines some of the scores.
  plan.attention(linear(normed, kWidth, (kHeads + 2 * kKvHeads) * head_size), rotation, 0, kHeads, 4.0f, extras,
                 {1e-6f, 1, true, false, 0.1f, 50}, attended);
  const int mixed = linear(attended, kHeads * head_size, kWidth);
  const auto weight = vector(kWidth), bias = vector(kWidth);
  plan.add_norm(mixed, embedded, weight, bias, 1e-5f, 0, true, normed, sum);
  std::vector<Projection> ups, downs;
  for (int expert = 0; expert < 3; ++expert) {
    ups.push_back({matrix(256, kWidth, true), nullptr});
    downs.push_back({repacked(kWidth, 256), vector(kWidth)});
  }
  // No call has two arguments that draw numbers: their order differs between architectures.
  const int routed = linear(normed, kWidth, 3);
  plan.experts(normed, routed, ups, downs, Activation::clamped_swiglu, 2, false, vector(3), sum);
  const auto taps = [&](int channels) {
    auto made = std::make_shared<Matrix>(arena, Format::f32, channels, 3, false);
    made->pack(device, 0, numbers.take(3 * channels, 1).data(), Format::f32, channels, 3, 3, 1);
    return made;
  };
  const int convolved = plan.add_buffer(32), recalled = plan.add_buffer(128);
  const int tripled = linear(normed, kWidth, 96, Activation::tanh), gates = linear(normed, kWidth, 4);
  const auto short_taps = taps(32);
  plan.gated_convolution(tripled, short_taps, vector(32), 0, convolved);
  const DeltaWeights delta{taps(192), vector(2), vector(2), vector(64), 1e-6f};
  plan.gated_delta(linear(convolved, 32, 320), gates, kDeltaShape, delta, 1, recalled);
  plan.add(sum, linear(recalled, 128, kWidth), sum);
  plan.add(sum, linear(sum, kWidth, kWidth, Activation::gelu), sum);
  plan.take_rows(linear(linear(sum, kWidth, kInner, Activation::silu), kInner, kWidth, Activation::gelu_tanh), kept);
  plan.sample(linear(kept, kWidth, kVocabulary));
}

BatchArrays chunk(int start, int count, bool wants_eviction_scores) {
  BatchArrays arrays{};
  arrays.row_offsets = {0, count};
  arrays.past_lengths = {start};
  arrays.block_size = 16;
  arrays.table_width = kSlots / arrays.block_size;
  arrays.wants_eviction_scores = wants_eviction_scores;
  arrays.past_state_slots = {start ? 0 : -1};
  arrays.state_slots.resize(count);
  arrays.block_tables.resize(arrays.table_width);
  std::iota(arrays.block_tables.begin(), arrays.block_tables.end(), 0);
  for (int row = 0; row < count; ++row) {
    arrays.token_ids.push_back((start + row) * 37 % kVocabulary);
    arrays.positions.push_back(start + row);
    arrays.slots.push_back(start + row);
    arrays.logit_rows.push_back(row);
  }
  return arrays;
}

SamplingArrays draws(int rows) {
  SamplingArrays arrays{};
  arrays.vocab_size = kVocabulary;
  arrays.forced_ids = arrays.mask_rows = std::vector(rows, -1);
  arrays.num_top = arrays.num_candidates = arrays.prompt_lengths = std::vector(rows, 0);
  arrays.top_k = std::vector(rows, 50);
  arrays.temperature = arrays.top_p = arrays.repetition_penalty = std::vector(rows, 0.9f);
  arrays.min_p = arrays.frequency_penalty = arrays.presence_penalty = std::vector(rows, 0.001f);
  arrays.bias_offsets = arrays.history_offsets = std::vector(rows + 1, 0);
  arrays.noise_keys.resize(rows);
  std::iota(arrays.noise_keys.begin(), arrays.noise_keys.end(), 0);
  return arrays;
}

// The vectors of two texts, from attention in both directions with biases, and a mean.
std::vector<float> pooled(const std::shared_ptr<Device>& device, CacheFormat format) {
  constexpr int kSize = 64, kRows = 300, kBuckets = 3;
  Numbers numbers;
  const auto arena = std::make_shared<Arena>(1 << 20);
  const auto table = [&](int rows, int columns) {
    auto made = std::make_shared<Matrix>(arena, Format::f32, rows, columns, false);
    made->pack(*device, 0, numbers.take(rows * columns, 1).data(), Format::f32, rows, columns, columns, 1);
    return made;
  };
  Plan plan(device);
  const int qkv = plan.add_buffer(3 * kSize), attended = plan.add_buffer(kSize), mean = plan.add_buffer(kSize);
  plan.embed(table(kRows, 3 * kSize), TableIndex::id, 0, kRows, 1, qkv);
  plan.uncached_attention(qkv, {}, {2, 0, true, table(kBuckets, 2), {0, 1, 2, 1, 1}}, 2, 1, {}, {}, attended);
  plan.pool_rows(attended, PoolingMode::mean, mean);
  plan.sample(mean);

  BatchArrays arrays{};
  arrays.token_ids.resize(kRows);
  std::iota(arrays.token_ids.begin(), arrays.token_ids.end(), 0);
  arrays.positions = arrays.token_ids;
  arrays.row_offsets = {0, 21, kRows};
  arrays.past_lengths = {0, 0};
  arrays.block_size = 16;
  arrays.pooled_starts = {0, 21};
  arrays.logit_rows = {20, kRows - 1};
  std::vector<float> vectors;
  plan.run({.batch = Batch(arrays), .caches = {}, .sampling = nullptr, .logits = &vectors, .scratch_format = format});
  return vectors;
}

// A product whose rows have one of two adapters or none, between the calls of a vision tower.
std::vector<float> adapted(const std::shared_ptr<Device>& device) {
  constexpr int kSize = 40, kRows = 14, kRank = 19;
  Numbers numbers;
  const auto arena = std::make_shared<Arena>(1 << 20);
  const auto table = std::make_shared<Matrix>(arena, Format::f32, kRows, kSize, false);
  table->pack(*device, 0, numbers.take(kRows * kSize, 1).data(), Format::f32, kRows, kSize, kSize, 1);
  const auto matrix = std::make_shared<Matrix>(arena, Format::q8, kSize, kSize, true);
  matrix->pack(*device, 0, numbers.take(2 * kSize * kSize, 1).data(), Format::f32, 2 * kSize, kSize, kSize, 1);
  std::vector<std::shared_ptr<Adapter>> adapters;
  for (bool as_bf16 : {false, true}) {
    const auto reducing = numbers.take(kRank * kSize, 1), expanding = numbers.take(2 * kSize * kRank, 1);
    adapters.push_back(std::make_shared<Adapter>());
    adapters.back()->add(matrix, MatrixUse::product, reducing, expanding, as_bf16);
  }
  Plan plan(device);
  const int blended = plan.add_buffer(kSize), product = plan.add_buffer(kSize), joined = plan.add_buffer(2 * kSize);
  plan.blend(table, blended);
  plan.linear(blended, {matrix}, nullptr, Activation::silu, product);
  plan.activate(product, Activation::gelu_tanh, blended);
  plan.join_rows(blended, joined);
  plan.sample(joined);

  BatchArrays arrays{};
  arrays.token_ids = arrays.positions = std::vector(kRows, 0);
  arrays.row_offsets = {0, kRows};
  arrays.past_lengths = {0};
  arrays.block_size = 16;
  arrays.logit_rows = {1, 3, 5, 7, 9, 11, 13};
  arrays.adapter_indices = {0, 0, 0, 0, 0, 0, -1, 1, 0, 1, 1, 1, 1, 1};
  for (int term = 0; term < 2 * kRows; ++term) arrays.images.table_rows.push_back(term * 5 % kRows);
  arrays.images.table_weights = numbers.take(2 * kRows, 1);
  std::vector<float> vectors;
  plan.run({.batch = Batch(arrays), .caches = {}, .sampling = nullptr, .logits = &vectors, .adapters = adapters});
  return vectors;
}

uint64_t digest_of(const std::string& isa) {
  uint64_t digest = 0;
  const auto add = [&](const auto& values) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
    for (size_t index = 0; index < values.size() * sizeof(values[0]); ++index)
      digest = (digest ^ bytes[index]) * 0x100000001b3;
  };
  const auto device = std::make_shared<Device>(isa, 3);
  for (size_t number = 0; number < std::size(kFormats); ++number) {
    const Format format = kFormats[number].format;
    Plan plan(device);
    // AMX attends only with large heads.
    const int head_size = number / 4 % 2 ? 120 : 20;
    record(plan, *device, format, head_size);
    // Over the formats, each kind of cache comes with a window and without.
    const auto cache =
        std::make_shared<Cache>(CacheFormat(number % 4), kSlots, kKvHeads, head_size, number % 3 == 1 ? 21 : 0);
    const bool quantised = number % 2;
    const std::vector states{std::make_shared<State>(1, 2 * 32, false),
                             std::make_shared<State>(1, kDeltaShape.slot_floats(3, quantised), quantised)};
    for (int start = 0; int count : {1, 270, 1, 2, 3, 7, 13}) {
      const Batch batch(chunk(start, count, cache->view().window == 0));
      std::vector<float> logits;
      Sampling sampling(draws(count), count, kVocabulary);
      plan.run({batch, {cache}, nullptr, &logits, states});
      plan.run({batch, {cache}, &sampling, nullptr, states});
      for (float logit : logits) require(std::isfinite(logit), "a logit is not finite, which would hide differences");
      add(logits);
      add(sampling.chosen);
      add(plan.attention_received());
      start += count;
    }
  }
  for (CacheFormat format : {CacheFormat::f32, CacheFormat::q8r}) add(pooled(device, format));
  add(adapted(device));
  return digest;
}

}  // namespace

int main() {
  for (const std::string& isa : supported_isas())
    std::printf("%016llx %s\n", static_cast<unsigned long long>(digest_of(isa)), isa.c_str());
}
