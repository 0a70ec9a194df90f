#include "storage.h"

#include <algorithm>
#include <cstring>

#include "float_mode.h"
#include "require.h"

namespace treadle {
namespace {

MatrixView matrix_shape(Format format, int outputs, int inputs, bool gated) {
  require(outputs > 0 && outputs <= kMaxDimension && inputs > 0 && inputs <= kMaxDimension,
          "a weight's size is out of range");
  return {nullptr, format, outputs, inputs, gated};
}

CacheView cache_shape(Format format, int heads, int head_size) {
  require(format == Format::f32 || format == Format::f16, "a cache holds f32 or f16");
  require(heads > 0 && heads <= 4096 && head_size > 0 && head_size <= kMaxHeadSize, "a cache's heads are out of range");
  return {nullptr, format, heads, head_size};
}

}  // namespace

std::byte* Arena::take(size_t bytes) {
  require(bytes <= pages_.size() - used_, "the arena is full");
  used_ += bytes;
  return pages_.data() + used_ - bytes;
}

Matrix::Matrix(std::shared_ptr<Arena> arena, Format format, int outputs, int inputs, bool gated)
    : arena_(std::move(arena)), view_(matrix_shape(format, outputs, inputs, gated)) {
  view_.data = arena_->take(view_.bytes());
}

size_t Matrix::bytes_for(Format format, int outputs, int inputs, bool gated) {
  return matrix_shape(format, outputs, inputs, gated).bytes();
}

void Matrix::pack(Device& device, int first_row, const void* source, Format source_format, int64_t rows,
                  int64_t columns, ptrdiff_t row_stride, ptrdiff_t column_stride) {
  require(columns == view_.inputs && first_row >= 0 && first_row + rows <= view_.rows(),
          "the rows do not fit the matrix");
  if (rows == 0) return;
  const PackArgs args{view_,         first_row,  int(rows),    static_cast<const std::byte*>(source),
                      source_format, row_stride, column_stride};
  const int first_panel = view_.gated ? 0 : first_row / kPanelRows;
  const int end_panel = view_.gated ? view_.panels() : ceil_div(first_row + rows, kPanelRows);
  const DefaultFloatMode float_mode;
  device.pool.run(end_panel - first_panel, [&](int item, int) { device.kernels.pack(args, first_panel + item); });
}

std::vector<float> Matrix::unpack(Device& device) const {
  std::vector<float> values(size_t(view_.rows()) * view_.inputs), padded(round_up(view_.inputs, kGroupSize));
  for (int row = 0; row < view_.rows(); ++row) {
    device.kernels.unpack_row(view_, row, padded.data());
    std::copy_n(padded.begin(), view_.inputs, values.begin() + size_t(row) * view_.inputs);
  }
  return values;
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

Cache::Cache(Format format, int num_slots, int heads, int head_size)
    : view_(cache_shape(format, heads, head_size)), num_slots_(num_slots) {
  require(num_slots > 0 && num_slots <= 1 << 30 && num_slots % kTileSize == 0, "a cache's size is out of range");
  pages_ = Pages(view_.key_offset(round_up(num_slots / kTileSize, kSpanTiles), 0));
  view_.data = pages_.data();
}

size_t Cache::bytes_per_slot(Format format, int heads, int head_size) {
  return cache_shape(format, heads, head_size).key_offset(kSpanTiles, 0) / kSpanSize;
}

void Cache::touch(int slot) {
  if (slot >= num_slots_ || slot % kTileSize != 0) return;
  for (int head = 0; head < view_.heads; ++head) *view_.keys(slot / kTileSize, head) = {};
}

void Cache::copy(int from_slot, int to_slot, int count) {
  for (int slot : {from_slot, to_slot, count}) require(slot >= 0 && slot % kTileSize == 0, "copies are of whole tiles");
  require(std::max(from_slot, to_slot) <= num_slots_ - count, "the copy runs past the cache");
  for (int tile = 0; tile < count / kTileSize; ++tile)
    for (int head = 0; head < view_.heads; ++head)
      std::memmove(view_.keys(to_slot / kTileSize + tile, head), view_.keys(from_slot / kTileSize + tile, head),
                   2 * view_.plane_bytes());
}

}  // namespace treadle
