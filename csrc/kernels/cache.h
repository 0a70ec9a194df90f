// Prepares a row for attention: norms and rotates its queries and keys, and writes keys and values to the cache.
#pragma once

#include "span_floats.h"
#include "span_int8.h"

namespace treadle::TREADLE_ISA {

// Calls body.operator()<Span>() with the kind of attention that goes with the cache.
template <class Body>
TREADLE_INLINE void with_span_type(const CacheView& cache, Body&& body) {
  if (cache.is_integer())
    body.template operator()<Int8Span>();
  else if (cache.format == CacheFormat::f16)
    body.template operator()<FloatSpan<uint16_t>>();
  else
    body.template operator()<FloatSpan<float>>();
}

// In each part of a head, turns dimensions i and i + half together. `rotation` has the cosines of all the parts, and
// then their sines.
TREADLE_INLINE void rotate(float* __restrict head, const float* __restrict rotation, int num_parts, int half) {
  const float *cosines = rotation, *sines = rotation + num_parts * half;
  for (int part = 0; part < num_parts; ++part, head += 2 * half, cosines += half, sines += half) {
    for (int index = 0; index < half; ++index) {
      const float low = head[index], high = head[index + half];
      head[index] = low * cosines[index] - high * sines[index];
      head[index + half] = high * cosines[index] + low * sines[index];
    }
  }
}

// RMSNorm of a head that is padded with zeros. The weight may be null.
TREADLE_INLINE void normalise(const AttentionArgs& args, const float* weight, float* head, int size) {
  const float squares =
      ordered_sum(size, [&](int index) TREADLE_LAMBDA { return load(head + index) * load(head + index); });
  const float scale = 1 / __builtin_sqrtf(squares / size + args.options.norm_epsilon);
  for (int index = 0; index < size; ++index)
    head[index] = weight ? head[index] * scale * (weight[index] + args.options.norm_offset) : head[index] * scale;
}

// If kHeadSize is not 0, it is the heads' size, of which rope turns kTurned. A head can then stay in registers.
template <class Span, int kHeadSize = 0, int kTurned = kHeadSize>
__attribute__((flatten)) void prepare_row(const AttentionArgs& args, int row) {
  CacheView cache = args.cache;
  if (kHeadSize > 0) cache.head_size = kHeadSize;
  const int size = cache.head_size, kv_width = cache.heads * size;
  const int rope_parts = kHeadSize > 0 ? 1 : args.options.rope_parts;
  const int half = (kHeadSize > 0 ? kTurned : args.rotation.width) / rope_parts / 2;
  const float *qkv = args.qkv[row], *rotation = args.rotation[row];
  const float periods = args.positions[row] / args.options.query_scaling_period;
  const float scale =
      args.options.query_scaling ? args.scale * (1 + args.options.query_scaling * log(1 + periods)) : args.scale;
  constexpr int kRoom = kHeadSize > 0 ? kHeadSize : kMaxHeadSize;
  alignas(kCacheLine) float query[kRoom], key[kRoom], value[kRoom];
  const auto copy_padded = [&](float* head, const float* projected) TREADLE_LAMBDA {
    int index = 0;
    for (; index + kLanes <= size; index += kLanes) {
      prefetch_far(projected + args.qkv.stride() + index);  // for the next row
      store(head + index, load(projected + index));
    }
    for (; index < cache.padded_head_size(); ++index) head[index] = index < size ? projected[index] : 0;
  };

  for (int head = 0; head < args.heads; ++head) {
    copy_padded(query, qkv + head * args.query_stride());
    if (args.query_norm) normalise(args, args.query_norm, query, size);
    for (int index = 0; index < size; index += kLanes) store(query + index, load(query + index) * scale);
    rotate(query, rotation, rope_parts, half);
    Span::stage_query(cache, query, args.query(row, head));
  }
  // Without keys the layer reads another's cache. Without values, the keys' projection serves for both.
  const int first_key = args.heads * args.query_stride(), first_value = args.qkv.width - kv_width;
  for (int head = 0; head < args.cache.heads && first_key < args.qkv.width; ++head) {
    copy_padded(key, qkv + first_key + head * size);
    copy_padded(value, qkv + first_value + head * size);
    if (args.options.value_norm) normalise(args, nullptr, value, size);
    if (args.key_norm) normalise(args, args.key_norm, key, size);
    rotate(key, rotation, rope_parts, half);
    Span::write(cache, args.slots[row], head, key, value);
  }
  for (int index = args.output.width; index < args.output.stride(); ++index) args.output[row][index] = 0;
}

inline void rotate_and_cache(const AttentionArgs& args, int row) {
  const auto has_shape = [&](int head_size, int turned) {
    return args.cache.is_integer() && args.cache.head_size == head_size && args.rotation.width == turned &&
           args.options.rope_parts == 1;
  };
  // The usual heads of decoders, and of encoders.
  if (has_shape(64, 64)) return prepare_row<Int8Span, 64>(args, row);
  if (has_shape(128, 128)) return prepare_row<Int8Span, 128>(args, row);
  if (has_shape(32, 0)) return prepare_row<Int8Span, 32, 0>(args, row);
  if (has_shape(64, 0)) return prepare_row<Int8Span, 64, 0>(args, row);
  with_span_type(args.cache, [&]<class Span>() { prepare_row<Span>(args, row); });
}

}  // namespace treadle::TREADLE_ISA
