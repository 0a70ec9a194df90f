#include "adapter.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "require.h"

namespace treadle {

LowRank::LowRank(const MatrixView& shape, std::span<const float> reducing, std::span<const float> expanding,
                 bool as_bf16) {
  const size_t rank = reducing.size() / shape.inputs;
  require(
      rank > 0 && rank <= kMaxRank && reducing.size() == rank * shape.inputs && expanding.size() == rank * shape.rows(),
      "an adapter does not fit its matrix");
  view_ = {.inputs = shape.inputs, .rank = int(rank), .is_bf16 = as_bf16};

  reducing_.reserve(size_t(view_.num_reducing_strips()) * shape.inputs * view_.line_bytes());
  for (size_t first = 0; first < rank; first += kStripSize)
    for (int input = 0; input < shape.inputs; ++input)
      for (size_t index = first; index < first + kStripSize; ++index)
        append(reducing_, index < rank ? reducing[index * shape.inputs + input] : 0);

  for (int first_place = 0; first_place < shape.panels() * kPanelRows; first_place += kStripSize) {
    const auto value_at = [&](int lane, int index) {
      const int row = shape.row_at(first_place + lane);
      return row < 0 ? 0 : expanding[row * rank + index];
    };
    const auto is_used = [&](int index) {
      for (int lane = 0; lane < kStripSize; ++lane)
        if (value_at(lane, index) != 0) return true;
      return false;
    };
    int first = 0, end = rank;
    while (first < end && !is_used(first)) ++first;
    while (first < end && !is_used(end - 1)) --end;
    strips_.push_back({first, end - first, expanding_.size()});
    for (int index = first; index < end; ++index)
      for (int lane = 0; lane < kStripSize; ++lane) append(expanding_, value_at(lane, index));
  }
  expanding_.shrink_to_fit();
  view_.reducing = reducing_.data();
  view_.expanding = expanding_.data();
  view_.strips = strips_.data();
}

void LowRank::append(std::vector<std::byte>& lines, float value) const {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint16_t nearest_bf16 = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const auto bytes = view_.is_bf16 ? std::as_bytes(std::span(&nearest_bf16, 1)) : std::as_bytes(std::span(&bits, 1));
  for (const std::byte byte : bytes) lines.push_back(byte);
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
