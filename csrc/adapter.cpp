#include "adapter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "require.h"

namespace treadle {
namespace {

// The rows that give the lanes of one strip their values.
using StripRows = std::array<const float*, kStripSize>;

uint16_t nearest_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Each of the columns from `first` to before `end` becomes a line.
void append_lines(std::vector<std::byte>& lines, const LowRankView& view, const StripRows& rows, int first, int end) {
  const size_t num_bytes = (end - first) * view.line_bytes();
  lines.resize(lines.size() + num_bytes);
  std::byte* next = lines.data() + lines.size() - num_bytes;
  const auto write = [&](auto convert) {
    for (int column = first; column < end; ++column) {
      decltype(convert(0.0f)) line[kStripSize];
      for (int lane = 0; lane < kStripSize; ++lane) line[lane] = convert(rows[lane][column]);
      std::memcpy(next, line, sizeof line);
      next += sizeof line;
    }
  };
  if (view.is_bf16)
    write([](float value) { return nearest_bf16(value); });
  else
    write([](float value) { return value; });
}

}  // namespace

LowRank::LowRank(const MatrixView& shape, std::span<const float> reducing, std::span<const float> expanding,
                 bool as_bf16) {
  const size_t rank = reducing.size() / shape.inputs;
  require(rank > 0 && reducing.size() == rank * shape.inputs && expanding.size() == rank * shape.rows(),
          "an adapter does not fit its matrix");
  require(rank <= kMaxRank, "the ranks of the projections in one matrix add up to more than 4,096");
  view_ = {.inputs = shape.inputs, .rank = int(rank), .is_bf16 = as_bf16};
  const std::vector<float> zeros(std::max(view_.inputs, view_.rank));
  StripRows rows;

  reducing_.reserve(size_t(view_.num_reducing_strips()) * shape.inputs * view_.line_bytes());
  for (size_t first = 0; first < rank; first += kStripSize) {
    for (size_t lane = 0; lane < kStripSize; ++lane)
      rows[lane] = first + lane < rank ? &reducing[(first + lane) * shape.inputs] : zeros.data();
    append_lines(reducing_, view_, rows, 0, shape.inputs);
  }

  const auto is_used = [&](int index) {
    return std::ranges::any_of(rows, [&](const float* row) { return row[index] != 0; });
  };
  expanding_.reserve(size_t(shape.panels()) * kPanelRows * rank * view_.value_bytes());
  for (int first_place = 0; first_place < shape.panels() * kPanelRows; first_place += kStripSize) {
    for (int lane = 0; lane < kStripSize; ++lane) {
      const int row = shape.row_at(first_place + lane);
      rows[lane] = row < 0 ? zeros.data() : &expanding[row * rank];
    }
    int first = 0, end = rank;
    while (first < end && !is_used(first)) ++first;
    while (first < end && !is_used(end - 1)) --end;
    strips_.push_back({first, end - first, expanding_.size()});
    append_lines(expanding_, view_, rows, first, end);
  }
  expanding_.shrink_to_fit();
  view_.reducing = reducing_.data();
  view_.expanding = expanding_.data();
  view_.strips = strips_.data();
}

void LowRank::read_column(int input, float* reduced) const {
  for (int index = 0; index < view_.rank; ++index) {
    const std::byte* line = view_.reducing_strip(index / kStripSize) + input * view_.line_bytes();
    const std::byte* value = line + index % kStripSize * view_.value_bytes();
    // A bf16 is the upper half of a float, which comes last in memory.
    std::byte bytes[sizeof(float)] = {};
    std::copy_backward(value, value + view_.value_bytes(), std::end(bytes));
    std::memcpy(&reduced[index], bytes, sizeof bytes);
  }
}

void Adapter::add(std::shared_ptr<Matrix> matrix, MatrixUse use, std::span<const float> reducing,
                  std::span<const float> expanding, bool as_bf16) {
  require(!find(*matrix, use), "an adapter updates a matrix twice");
  MatrixView shape = matrix->view();
  if (use == MatrixUse::lookup) shape = {nullptr, shape.format, shape.inputs, shape.rows(), false};
  updates_.try_emplace({matrix.get(), use}, shape, reducing, expanding, as_bf16);
  matrices_.push_back(std::move(matrix));
}

const LowRank* Adapter::find(const Matrix& matrix, MatrixUse use) const {
  const auto found = updates_.find({&matrix, use});
  return found == updates_.end() ? nullptr : &found->second;
}

size_t Adapter::num_bytes() const {
  size_t total = 0;
  for (const auto& [matrix, update] : updates_) total += update.num_bytes();
  return total;
}

}  // namespace treadle
