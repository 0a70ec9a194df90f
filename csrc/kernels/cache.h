// Prepares a row for attention: norms and rotates its queries and keys, and writes keys and values to the cache.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// A cache's elements are float, or uint16_t for f16.
TREADLE_INLINE Floats load_cached(const float* from) { return load(from); }
TREADLE_INLINE Floats load_cached(const uint16_t* from) { return load_f16(from); }
TREADLE_INLINE void store_cached(float* to, Floats value) { store(to, value); }
TREADLE_INLINE void store_cached(uint16_t* to, Floats value) { store_saturated_f16(to, value); }

// Turns dimensions i and i + half together. `rotation` holds `half` cosines, then as many sines.
TREADLE_INLINE void rotate(float* __restrict head, const float* __restrict rotation, int half) {
  for (int index = 0; index < half; ++index) {
    const float low = head[index], high = head[index + half];
    head[index] = low * rotation[index] - high * rotation[index + half];
    head[index + half] = high * rotation[index] + low * rotation[index + half];
  }
}

template <class Element>
void write_cache(const CacheView& cache, int slot, int head, const float* key, const float* value) {
  const int tile = slot / kTileSize, position = slot % kTileSize;
  auto* keys = reinterpret_cast<Element*>(cache.keys(tile, head)) + position;
  auto* values = reinterpret_cast<Element*>(cache.values(tile, head)) + position * cache.padded_head_size();
  for (int first = 0; first < cache.padded_head_size(); first += kLanes) {
    Element narrowed[kLanes];
    store_cached(narrowed, load(key + first));
    for (int lane = 0; lane < kLanes; ++lane) keys[(first + lane) * kTileSize] = narrowed[lane];
    store_cached(values + first, load(value + first));
  }
}

// RMSNorm of a head that is padded with zeros.
TREADLE_INLINE void normalise(const AttentionArgs& args, const float* weight, float* head) {
  const int size = args.cache.head_size;
  const float squares =
      ordered_sum(size, [&](int index) TREADLE_LAMBDA { return load(head + index) * load(head + index); });
  const float scale = 1 / __builtin_sqrtf(squares / size + args.norm_epsilon);
  for (int index = 0; index < size; ++index) head[index] = head[index] * scale * (weight[index] + args.norm_offset);
}

inline void rotate_and_cache(const AttentionArgs& args, int row) {
  const int size = args.cache.head_size, half = args.rotation.width / 2, width = args.heads * size;
  const float *qkv = args.qkv[row], *rotation = args.rotation[row], scale = args.scale;
  float key[kMaxHeadSize], value[kMaxHeadSize];
  for (int index = size; index < args.cache.padded_head_size(); ++index) key[index] = value[index] = 0;

  for (int head = 0; head < args.heads; ++head) {
    const float* projected = qkv + head * size;
    if (args.query_norm) {
      std::memcpy(key, projected, size * sizeof(float));
      normalise(args, args.query_norm, key);
      projected = key;
    }
    float* __restrict query = args.queries[row] + head * size;
    for (int index = 0; index < size; ++index) query[index] = projected[index] * scale;
    rotate(query, rotation, half);
  }
  for (int head = 0; head < args.cache.heads; ++head) {
    std::memcpy(key, qkv + width + head * size, size * sizeof(float));
    std::memcpy(value, qkv + width + (args.cache.heads + head) * size, size * sizeof(float));
    if (args.key_norm) normalise(args, args.key_norm, key);
    rotate(key, rotation, half);
    if (args.cache.format == Format::f32)
      write_cache<float>(args.cache, args.slots[row], head, key, value);
    else
      write_cache<uint16_t>(args.cache, args.slots[row], head, key, value);
  }
  for (int index = width; index < args.output.stride(); ++index) args.output[row][index] = 0;
}

}  // namespace treadle::TREADLE_ISA
