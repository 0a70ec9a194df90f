#include "storage.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "float_mode.h"
#include "require.h"

namespace treadle {
namespace {

constexpr int kMaxKvHeads = 4096;

MatrixView matrix_shape(Format format, int outputs, int inputs, bool gated, int first_group = 0) {
  require(outputs > 0 && outputs <= kMaxDimension && inputs > 0 && inputs <= kMaxDimension && first_group >= 0 &&
              first_group <= kMaxDimension,
          "a weight's size is out of range");
  // A rank rotates its own share of the columns, so its blocks start where that share does.
  return {nullptr, format, outputs, inputs, gated, traits(format).is_rotated() ? 0 : first_group};
}

CacheView cache_shape(CacheFormat format, int heads, int head_size, int window = 0) {
  require(window >= 0, "a window is negative");
  require(heads > 0 && heads <= kMaxKvHeads && head_size > 0 && head_size <= kMaxHeadSize,
          "a cache's heads are out of range");
  return {nullptr, format, heads, head_size, window};
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Arena> arena, Format format, int outputs, int inputs, bool gated, int first_group)
    : arena_(std::move(arena)), view_(matrix_shape(format, outputs, inputs, gated, first_group)) {
  view_.data = arena_->take(view_.bytes());
}

size_t Matrix::bytes_for(Format format, int outputs, int inputs, bool gated, int first_group) {
  return matrix_shape(format, outputs, inputs, gated, first_group).bytes();
}

void Matrix::replace_with(const Matrix& other) {
  require(
      other.view_.outputs == view_.outputs && other.view_.inputs == view_.inputs && other.view_.gated == view_.gated,
      "the matrices differ in shape");
  *this = other;
}

// Calls work(panel) for those that may hold some of the rows.
template <class Work>
void Matrix::for_panels(Device& device, int first_row, int64_t rows, const Work& work) {
  require(first_row >= 0 && first_row + rows <= view_.rows(), "the rows do not fit the matrix");
  if (rows == 0) return;
  const int first_panel = view_.gated ? 0 : first_row / kPanelRows;
  const int end_panel = view_.gated ? view_.panels() : ceil_div(first_row + rows, kPanelRows);
  const DefaultFloatMode float_mode;
  device.pool.run(end_panel - first_panel, [&](int item, int) { work(first_panel + item); });
}

void Matrix::pack(Device& device, int first_row, const void* source, Format source_format, int64_t rows,
                  int64_t columns, ptrdiff_t row_stride, ptrdiff_t column_stride) {
  require(columns == view_.inputs, "the rows do not fit the matrix");
  require(traits(view_.format).from_floats, "floats cannot be quantised to this format");
  const PackArgs args{
      .matrix = view_,
      .first_row = first_row,
      .num_rows = int(rows),
      .source = static_cast<const std::byte*>(source),
      .source_format = source_format,
      .row_stride = row_stride,
      .column_stride = column_stride,
  };
  for_panels(device, first_row, rows, [&](int panel) { device.kernels.pack(args, panel); });
}

void Matrix::repack(Device& device, int first_row, const void* source, int64_t rows, int64_t row_bytes,
                    ptrdiff_t row_stride, bool paired_nibbles) {
  require(traits(view_.format).stored_block_bytes > 0 && view_.inputs % kGroupSize == 0 &&
              row_bytes >= view_.stored_row_bytes(),
          "the stored blocks do not fit the matrix");
  const RepackArgs args{view_, first_row, int(rows), static_cast<const std::byte*>(source), row_stride, paired_nibbles};
  for_panels(device, first_row, rows, [&](int panel) { device.kernels.repack(args, panel); });
}

void Matrix::set_input_order(std::span<const int32_t> order) {
  std::vector<int32_t> sorted(order.begin(), order.end());
  std::ranges::sort(sorted);
  std::vector<int32_t> every_input(view_.inputs);
  std::iota(every_input.begin(), every_input.end(), 0);
  require(traits(view_.format).has_input_order() && view_.inputs % kGroupSize == 0 && sorted == every_input,
          "the order does not fit the matrix");
  *view_.trailer() = std::byte{1};
  std::memcpy(view_.input_order(), order.data(), order.size_bytes());
}

std::vector<float> Matrix::unpack(Device& device) const {
  std::vector<float> values(size_t(view_.rows()) * view_.inputs);
  std::vector<float> padded(round_up(view_.inputs, kGroupSize));
  for (int row = 0; row < view_.rows(); ++row) {
    device.kernels.unpack_row(view_, row, padded.data());
    std::copy_n(padded.begin(), view_.inputs, values.begin() + size_t(row) * view_.inputs);
  }
  return values;
}

InputStatistics Matrix::finish_observing() {
  require(statistics_.has_value(), "the matrix is not observing");
  return *std::exchange(statistics_, std::nullopt);
}

void Matrix::set_input_factors(std::span<const float> factors) {
  require(traits(view_.format).is_calibrated() && factors.size() == size_t(view_.inputs),
          "the factors do not fit the matrix");
  require(std::ranges::all_of(factors, [](float factor) { return factor > 1e-9f && factor < 1e9f; }),
          "an input's factor is out of range");
  for (size_t input = 0; input < factors.size(); ++input) {
    const uint16_t stored = ((std::bit_cast<uint32_t>(factors[input]) + 0x8000) >> 16) - kBf16One;
    std::memcpy(view_.input_factors() + input * sizeof stored, &stored, sizeof stored);
  }
}

Vector::Vector(int outputs, bool gated)
    : shape_(matrix_shape(Format::f32, outputs, 1, gated)), values_(shape_.panels() * kPanelRows) {}

void Vector::write(int first, std::span<const float> values) {
  require(first >= 0 && first + values.size() <= size_t(shape_.rows()), "the values do not fit the vector");
  for (size_t index = 0; index < values.size(); ++index) values_[shape_.place_of(first + index)] = values[index];
}

std::vector<float> Vector::read() const {
  std::vector<float> values(shape_.rows());
  for (int index = 0; index < shape_.rows(); ++index) values[index] = values_[shape_.place_of(index)];
  return values;
}

Cache::Cache(CacheFormat format, int num_slots, int heads, int head_size, int window)
    : view_(cache_shape(format, heads, head_size, window)), num_slots_(num_slots) {
  require(num_slots > 0 && num_slots <= kMaxCacheSlots && num_slots % kTileSize == 0, "a cache's size is out of range");
  pages_ = Pages(view_.run_offset(round_up(num_slots / kTileSize, kSpanTiles), 0));
  view_.data = pages_.data();
}

size_t Cache::bytes_per_slot(CacheFormat format, int heads, int head_size) {
  return cache_shape(format, heads, head_size).run_offset(kSpanTiles, 0) / kSpanSize;
}

void Cache::touch(int slot) {
  if (slot >= num_slots_ || slot % kTileSize != 0) return;
  for (int head = 0; head < view_.heads; ++head) *view_.keys(slot / kTileSize, head) = {};
}

void Cache::copy(int from_slot, int to_slot, int count) {
  for (int slot : {from_slot, to_slot, count}) require(slot >= 0 && slot % kTileSize == 0, "copies are of whole tiles");
  require(std::max(from_slot, to_slot) <= num_slots_ - count, "the copy runs past the cache");
  for (int tile = 0; tile < count / kTileSize; ++tile) {
    const int from = from_slot / kTileSize + tile, to = to_slot / kTileSize + tile;
    for (int head = 0; head < view_.heads; ++head) {
      std::memmove(view_.keys(to, head), view_.keys(from, head), 2 * view_.plane_bytes());
      std::memmove(view_.residuals(to, head), view_.residuals(from, head), view_.residual_bytes());
    }
  }
}

State::State(int num_slots, size_t slot_floats, bool quantised)
    : num_slots_(num_slots), slot_floats_(slot_floats), quantised_(quantised) {
  require(num_slots > 0 && num_slots <= kMaxDimension && slot_floats > 0 && slot_floats <= size_t(1) << 32,
          "a state's size is out of range");
  pages_ = Pages(num_slots * slot_floats * sizeof(float));
}

}  // namespace treadle
