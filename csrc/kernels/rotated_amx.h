// The products of rotated.h for many rows, on AMX. Their integer sums are the same, and so are their bits.
//
// Formats with a scale for each group gain nothing here: their sums would have to be stored after every instruction.
#pragma once

#include "rotated.h"

#ifdef TREADLE_HAS_AMX
namespace treadle::TREADLE_ISA {

// Takes a panel's blocks in order, and puts their products in totals[row][place in the panel], for kPlaces places.
template <Format kFormat, int kPlaces>
class RotatedOnAmx {
  using F = Rotated<kFormat>;
  using Block = typename F::Block;

 public:
  RotatedOnAmx(int num_rows, int first_place, float* totals)
      : num_rows_(num_rows),
        first_place_(first_place),
        totals_(totals),
        prefetch_bytes_(kCacheLine * ceil_div(F::kBlockBytes, kCacheLine * kLines * ceil_div(num_rows, kPassRows))) {}

  TREADLE_INLINE void multiply(const Block& block) {
    const std::byte* codes = codes_of(block) + 4 * first_place_;
    ahead_ = block.data + kFarAhead;
    for (int row = 0; row < num_rows_; row += kPassRows) {
      if (num_rows_ - row > Amx::kRows)
        run_pass<2>(block, codes, row);
      else
        run_pass<1>(block, codes, row);
    }
  }

  // The totals are not complete before this.
  TREADLE_INLINE void finish() {
    for (int line = 0; line < kLines; ++line) add_share_of_sums(line);
  }

 private:
  static constexpr int kVectors = kPlaces / kLanes;
  // A pass takes this many rows through a block, a line of their codes at a time.
  static constexpr int kPassRows = 2 * Amx::kRows, kLines = kRotatedInputs / F::kLineInputs;
  static constexpr int kGroupBytes = kSteps * kStepBytes;

  // A byte for each weight, in whole lines. Where a block ends within a line, zeros cancel the rest of the inputs.
  TREADLE_INLINE const std::byte* codes_of(const Block& block) {
    const bool ends_within_line = block.num_groups % F::kLineGroups != 0;
    if (!F::kHasLevels && !ends_within_line) return block.data + F::kHeaderBytes;
    for (int group = 0; group < block.num_groups; ++group)
      for_each_sum<kVectors, kSteps>([&](auto v, auto step) TREADLE_LAMBDA {
        const int place = first_place_ + v * kLanes;
        store(unpacked_ + group * kGroupBytes + step * kStepBytes + 4 * place,
              F::read_codes(block.data, group, step, place));
      });
    if (ends_within_line) std::memset(unpacked_ + block.num_groups * kGroupBytes, 0, kGroupBytes);
    return unpacked_;
  }

  // For R registers of rows. Those past the last row hold rubbish, whose sums are never used.
  // While AMX works on this pass, the vector units scale the sums of the one before.
  template <int R>
  TREADLE_INLINE void run_pass(const Block& block, const std::byte* codes, int first_row) {
    const typename F::Input* inputs = block.inputs + first_row;
    for_each_sum<R, kVectors>([&](auto r, auto v) TREADLE_LAMBDA { amx_.zero<Amx::kSums + 2 * r + v>(); });
    for (int line = 0; line < kLines; ++line, codes += F::kLineGroups * kGroupBytes) {
      if (line * F::kLineGroups < block.num_groups)
        for_each_sum<R, kVectors>([&](auto r, auto v) TREADLE_LAMBDA {
          if (v == 0)
            amx_.stream<Amx::kLeft + r>(inputs + (F::kFirstCodeLine + line) * block.stride + r * Amx::kRows,
                                        sizeof *inputs);
          if (r == 0) amx_.load<Amx::kRight + v>(codes + 4 * v * kLanes, kStepBytes);
          amx_.multiply<Amx::kSums + 2 * r + v, Amx::kLeft + r, Amx::kRight + v>();
        });
      prefetch_far(std::exchange(ahead_, ahead_ + prefetch_bytes_), prefetch_bytes_);
      add_share_of_sums(line);
    }
    for_each_sum<R, kVectors>([&](auto r, auto v) TREADLE_LAMBDA {
      amx_.store<Amx::kSums + 2 * r + v>(&sums_[r * Amx::kRows][v], sizeof sums_[0]);
    });
    for (int v = 0; v < kVectors; ++v) summed_.scales[v] = F::read_scales(block.data, first_place_ + v * kLanes);
    summed_.inputs = inputs;
    summed_.totals = totals_ + first_row * kPanelRows + first_place_;
    summed_.num_rows = min(kPassRows, num_rows_ - first_row);
    summed_.is_first = block.is_first;
  }

  // Adds one of kLines equal shares of the latest pass's rows to their totals.
  TREADLE_INLINE void add_share_of_sums(int share) {
    constexpr int kShareRows = kPassRows / kLines;
    const Pass pass = summed_;
    const int first_row = share * kShareRows;
    float* totals = pass.totals + first_row * kPanelRows;
    const float* earlier = pass.is_first ? kZeros : totals;
    unroll<kShareRows>([&](auto r) TREADLE_LAMBDA {
      if (first_row + r >= pass.num_rows) return;
      const auto input = pass.inputs[first_row + r].block;
      unroll<kVectors>([&](auto v) TREADLE_LAMBDA {
        const int index = r * kPanelRows + v * kLanes;
        const Floats sum = to_floats(sums_[first_row + r][v] + input.start);
        store(totals + index, fma(sum, pass.scales[v] * input.scale, load(earlier + index)));
      });
    });
  }

  // What the sums of a pass still need.
  struct Pass {
    Floats scales[kVectors];
    const typename F::Input* inputs;
    float* totals;
    int num_rows;
    bool is_first;
  };

  alignas(kCacheLine) static constexpr float kZeros[kPassRows / kLines * kPanelRows] = {};

  const Amx amx_;
  const int num_rows_, first_place_;
  float* const totals_;
  const int prefetch_bytes_;  // for each line of each pass, so that a block's passes fetch one later block
  const std::byte* ahead_;
  Pass summed_{.scales = {}, .inputs = nullptr, .totals = totals_, .num_rows = 0, .is_first = false};
  Ints sums_[kPassRows][kVectors];
  alignas(kCacheLine) std::byte unpacked_[kHeaderGroups * kGroupBytes];
};

}  // namespace treadle::TREADLE_ISA
#endif
