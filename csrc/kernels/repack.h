// Fills a matrix from the blocks in which a checkpoint stores its format. Loading such a model is mostly this, so it
// takes a vector of rows at a time.
#pragma once

#include "pack.h"
#include "stored_blocks.h"

namespace treadle::TREADLE_ISA {

// Each round interleaves the vectors of one half with those of the other.
TREADLE_INLINE void transpose(Words (&square)[kLanes]) {
  unroll<std::countr_zero(unsigned(kLanes))>([&](auto) TREADLE_LAMBDA {
    Words mixed[kLanes];
    unroll<kLanes / 2>([&](auto index) TREADLE_LAMBDA {
      const Words first = square[index], second = square[index + kLanes / 2];
      mixed[2 * index] = shuffle(first, second, [](int lane) { return lane % 2 * kLanes + lane / 2; });
      mixed[2 * index + 1] = shuffle(first, second, [](int lane) { return lane % 2 * kLanes + (kLanes + lane) / 2; });
    });
    unroll<kLanes>([&](auto index) TREADLE_LAMBDA { square[index] = mixed[index]; });
  });
}

// The same stretch of several stored rows, with a row in each lane. It is long enough for the groups of one header.
class StoredRun {
 public:
  // Takes `count` bytes from the byte `first` on. A lane whose row is negative keeps what it had.
  void read(const RepackArgs& args, const int* rows, int64_t first, int count) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (rows[lane] < 0) continue;
      const std::byte* from = args.source + rows[lane] * args.row_stride + first;
      std::memcpy(rows_[lane], from, count);
      // The rows are too short and too many for the hardware to fetch ahead.
      prefetch_far(from + kLanes * args.row_stride, count);
    }
    for (int vector = 0; vector < ceil_div(count, sizeof(Words)); ++vector) {
      Words square[kLanes];
      unroll<kLanes>([&](auto lane) TREADLE_LAMBDA { square[lane] = rows_[lane][vector]; });
      transpose(square);
      unroll<kLanes>([&](auto word) TREADLE_LAMBDA { words_[vector * kLanes + word] = square[word]; });
    }
  }

  StoredBytes bytes() const { return {words_}; }

 private:
  // Q8_0 is the largest, and a reader may look one word further.
  static constexpr int kVectors = ceil_div(kHeaderGroups * traits(Format::q8_0).stored_block_bytes + 4, sizeof(Words));

  Words rows_[kLanes][kVectors] = {};
  Words words_[kVectors * kLanes] = {};
};

template <Format kFormat>
void repack_rows(const RepackArgs& args, int panel, const int* rows, LaneWriter writer) {
  constexpr int kBlockGroups = traits(kFormat).stored_block_groups, kBlockBytes = traits(kFormat).stored_block_bytes;
  constexpr int kRunBytes = kHeaderGroups / kBlockGroups * kBlockBytes;
  MatrixView matrix = args.matrix;
  // It has this value already. Saying so lets the compiler work out the offsets' factors.
  matrix.format = kFormat;
  std::byte* data = matrix.panel(panel);
  StoredRun run;
  for (int index = 0; index < matrix.groups(); ++index) {
    const unsigned stored_index = matrix.first_group + index, index_in_run = stored_index % kHeaderGroups;
    if (index == 0 || index_in_run == 0) {
      const int64_t first = int64_t(stored_index / kHeaderGroups) * kRunBytes;
      run.read(args, rows, first, std::min<int64_t>(kRunBytes, matrix.stored_row_bytes() - first));
    }
    const StoredBytes block = run.bytes() + index_in_run / kBlockGroups * kBlockBytes;
    const StoredGroup group = read_stored_group<kFormat>(block, index_in_run % kBlockGroups, args.paired_nibbles);
    pack_group<kFormat>(group, data + matrix.group_offset(index), data + matrix.header_offset(index), index_in_run,
                        writer);
  }
}

inline void repack(const RepackArgs& args, int panel) {
  for_source_rows(args, panel, [&](const int* rows, LaneWriter writer) {
    with_constant_format(args.matrix.format, [&]<Format kFormat>() {
      if constexpr (traits(kFormat).stored_block_bytes > 0) repack_rows<kFormat>(args, panel, rows, writer);
    });
  });
}

}  // namespace treadle::TREADLE_ISA
