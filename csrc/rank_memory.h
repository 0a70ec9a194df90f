// A rank's caches and states together, and the way in and out for their bytes.
#pragma once

#include "adapter.h"

namespace treadle {

// Bytes outside the caches: a row for each entry.
template <class Byte>
struct EntryRows {
  Byte* data;
  size_t count, width;
  ptrdiff_t stride;
};

// What a rank keeps between steps. An entry is one block of each of the caches, and then that slot of each of the
// states.
//
// Entries are kept on disk. A change to their bytes needs a new LAYOUT_VERSION in engine/disk_cache/__init__.py.
struct Memory {
  std::vector<std::shared_ptr<Cache>> caches;
  std::vector<std::shared_ptr<State>> states;
  int block_size;
  CacheFormat scratch_format = CacheFormat::f32;        // for the layers of attention that have no cache
  std::vector<std::shared_ptr<Adapter>> adapters = {};  // by slot; an empty one has null

  size_t entry_bytes() const;
  void read_entries(Device& device, std::span<const int> entries, EntryRows<std::byte> rows) const;
  void write_entries(Device& device, std::span<const int> entries, EntryRows<const std::byte> rows);
};

}  // namespace treadle
