#include "rank_memory.h"

#include <cstring>

#include "require.h"

namespace treadle {
namespace {

// Where each layer's part of an entry begins, the caches' before the states', and then where the last one ends.
std::vector<size_t> layer_offsets(const Memory& memory) {
  std::vector<size_t> offsets = {0};
  for (const auto& cache : memory.caches) {
    const CacheView& view = cache->view();
    offsets.push_back(offsets.back() +
                      memory.block_size * Cache::bytes_per_slot(view.format, view.heads, view.head_size));
  }
  for (const auto& state : memory.states) offsets.push_back(offsets.back() + state->view().slot_floats * sizeof(float));
  return offsets;
}

void require_entry(const Memory& memory, int entry) {
  require(entry >= 0, "an entry is negative");
  for (const auto& cache : memory.caches)
    require(entry < cache->num_slots() / memory.block_size, "a block is outside the cache");
  for (const auto& state : memory.states) require(entry < state->num_slots(), "a slot is outside the states");
}

// Calls visit(inside, bytes) for each stretch of memory that the layer's part of the entry has, in order.
template <class Visit>
void for_stretches(const Memory& memory, size_t layer, int entry, const Visit& visit) {
  if (layer >= memory.caches.size()) {
    const StateView state = memory.states[layer - memory.caches.size()]->view();
    return visit(state[entry], state.slot_floats * sizeof(float));
  }
  const CacheView& cache = memory.caches[layer]->view();
  const int tiles = memory.block_size / kTileSize;
  for (int head = 0; head < cache.heads; ++head) {
    for (int tile = entry * tiles; tile < (entry + 1) * tiles; ++tile) {
      visit(cache.keys(tile, head), 2 * cache.plane_bytes());
      visit(cache.residuals(tile, head), cache.residual_bytes());
    }
  }
}

// Calls copy(inside, outside, bytes) until it has covered the rows. A work item is a layer.
template <class Byte, class Copy>
void transfer(const Memory& memory, Device& device, std::span<const int> entries, EntryRows<Byte> rows,
              const Copy& copy) {
  require(memory.block_size > 0 && memory.block_size % kTileSize == 0, "blocks are of whole tiles");
  const std::vector<size_t> offsets = layer_offsets(memory);
  require(rows.count == entries.size() && rows.width == offsets.back(), "the rows do not fit the entries");
  for (int entry : entries) require_entry(memory, entry);
  device.pool.run(offsets.size() - 1, [&](int layer, int) {
    for (size_t row = 0; row < rows.count; ++row) {
      Byte* outside = rows.data + ptrdiff_t(row) * rows.stride + offsets[layer];
      for_stretches(memory, layer, entries[row], [&](void* inside, size_t bytes) {
        copy(inside, outside, bytes);
        outside += bytes;
      });
    }
  });
}

}  // namespace

size_t Memory::entry_bytes() const { return layer_offsets(*this).back(); }

void Memory::read_entries(Device& device, std::span<const int> entries, EntryRows<std::byte> rows) const {
  transfer(*this, device, entries, rows,
           [](const void* inside, std::byte* outside, size_t bytes) { std::memcpy(outside, inside, bytes); });
}

void Memory::write_entries(Device& device, std::span<const int> entries, EntryRows<const std::byte> rows) {
  transfer(*this, device, entries, rows,
           [](void* inside, const std::byte* outside, size_t bytes) { std::memcpy(inside, outside, bytes); });
}

}  // namespace treadle
