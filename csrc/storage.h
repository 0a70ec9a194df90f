// The memory that outlives a step: weights, the KV cache and recurrent states.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "arena.h"
#include "input_statistics.h"
#include "kernels.h"
#include "pages.h"
#include "pool.h"

namespace treadle {

// The threads and the ISA that do the work.
struct Device {
  Device(const std::string& isa, int num_threads) : kernels(kernels_for(isa)), pool(num_threads) {}

  const Kernels& kernels;
  Pool pool;
};

// A weight matrix in the packed layout. It starts as zeros, and is filled some rows at a time.
class Matrix {
 public:
  Matrix(std::shared_ptr<Arena> arena, Format format, int outputs, int inputs, bool gated, int first_group = 0);
  static size_t bytes_for(Format format, int outputs, int inputs, bool gated, int first_group = 0);

  const MatrixView& view() const { return view_; }
  // Plans that use the matrix go on with the other's values and format.
  void replace_with(const Matrix& other);
  // Takes floats, and quantises them if the matrix's format is quantised. Strides are in elements.
  void pack(Device& device, int first_row, const void* source, Format source_format, int64_t rows, int64_t columns,
            ptrdiff_t row_stride, ptrdiff_t column_stride);
  // Takes whole rows of stored blocks in the matrix's own format. `row_stride` is in bytes.
  void repack(Device& device, int first_row, const void* source, int64_t rows, int64_t row_bytes, ptrdiff_t row_stride,
              bool paired_nibbles);
  // From now on, column j multiplies the input order[j]. Experts that share their input must share this too.
  void set_input_order(std::span<const int32_t> order);
  std::vector<float> unpack(Device& device) const;

  // Calibration. Between the first two calls, products report their inputs with the third.
  void start_observing() { statistics_ = {std::vector<double>(view_.inputs)}; }
  InputStatistics finish_observing();
  void observe(RowsView rows, int count) {
    if (statistics_) statistics_->add(rows, count);
  }
  // They are rounded to bf16. Every row has to be packed again afterwards.
  void set_input_factors(std::span<const float> factors);

 private:
  template <class Work>
  void for_panels(Device& device, int first_row, int64_t rows, const Work& work);

  std::shared_ptr<Arena> arena_;
  MatrixView view_;
  std::optional<InputStatistics> statistics_;
};

// A norm's weight or a bias, padded with zeros. A gated bias is interleaved as its matrix is.
class Vector {
 public:
  Vector(int outputs, bool gated);

  bool fits(int outputs, bool gated) const { return shape_.outputs == outputs && shape_.gated == gated; }
  const float* data() const { return values_.data(); }
  void write(int first, std::span<const float> values);
  std::vector<float> read() const;

 private:
  MatrixView shape_;
  std::vector<float> values_;
};

// For a vector that a layer may lack.
inline bool absent_or_fits(const std::shared_ptr<Vector>& vector, int outputs, bool gated = false) {
  return !vector || vector->fits(outputs, gated);
}
inline const float* data_or_null(const std::shared_ptr<Vector>& vector) { return vector ? vector->data() : nullptr; }

// One layer's keys and values.
class Cache {
 public:
  Cache(CacheFormat format, int num_slots, int heads, int head_size, int window = 0);
  static size_t bytes_per_slot(CacheFormat format, int heads, int head_size);

  const CacheView& view() const { return view_; }
  int num_slots() const { return num_slots_; }
  void copy(int from_slot, int to_slot, int count);
  // Has the system provide the pages under a slot that is about to be written.
  void touch(int slot);

 private:
  CacheView view_;
  int num_slots_;
  Pages pages_;
};

// One recurrent layer's states.
class State {
 public:
  State(int num_slots, size_t slot_floats, bool quantised);

  StateView view() const { return {pages_.data<float>(), slot_floats_, quantised_}; }
  int num_slots() const { return num_slots_; }
  // Room for what the layer remembers of drafts. It costs nothing until it is used.
  float* drafts(size_t floats_each) {
    if (const size_t bytes = kDraftPlaces * floats_each * sizeof(float); bytes > drafts_.size()) drafts_ = Pages(bytes);
    return drafts_.data<float>();
  }

 private:
  int num_slots_;
  size_t slot_floats_;
  bool quantised_;
  Pages pages_, drafts_;
};

}  // namespace treadle
