// The calls that bring images into a step: vectors that take the place of tokens, and a vision tower's two ends.
#include "plan.h"
#include "require.h"

namespace treadle {

void Plan::place_vectors(std::optional<int> input, float scale, int output) {
  const size_t size = width(output);
  require(recording_ == kBody && size_t(width(input.value_or(output))) == size,
          "vectors are placed in the body, among rows as wide");
  record({input.value_or(output), output}, [=, this](const Step& step, Rows rows) {
    const ImageArrays& images = step.batch.images;
    require(images.vectors.size() == images.rows.size() * size && (input || int(images.rows.size()) == rows.count),
            "the vectors do not fit their rows");
    if (input && input != output)
      for_rows(rows.count, [&](int row) { std::copy_n(view(*input)[row], size, view(output)[row]); });
    if (images.rows.empty()) return;
    for_rows(images.rows.size(), [&](int index) {
      const float* vector = &images.vectors[index * size];
      std::transform(vector, vector + size, view(output)[images.rows[index]], [=](float each) { return each * scale; });
    });
  });
}

void Plan::blend(std::shared_ptr<Matrix> table, int output) {
  const int size = width(output);
  require(recording_ == kBody && size == table->view().inputs, "the table does not fit its buffer");
  record({output}, [=, this](const Step& step, Rows rows) {
    const ImageArrays& images = step.batch.images;
    const size_t num_terms = images.table_rows.size() / rows.count;
    require(num_terms > 0, "the model needs to know which rows of its table to blend");
    for (int id : images.table_rows) require(id >= 0 && id < table->view().rows(), "a row is outside its table");
    const size_t stride = view(output).stride();
    float* scratch = thread_scratch(stride);
    parallel(kSmallOps, rows.count, [&](int row, int thread) {
      float *sum = view(output)[row], *term = scratch + thread * stride;
      std::fill_n(sum, size, 0);
      for (size_t index = row * num_terms; index < (row + 1) * num_terms; ++index) {
        device_->kernels.unpack_row(table->view(), images.table_rows[index], term);
        for (int column = 0; column < size; ++column) sum[column] += images.table_weights[index] * term[column];
      }
    });
  });
}

void Plan::join_rows(int input, int output) {
  const int size = width(input), count = width(output) / size;
  require(calls_[kTail].empty() && count * size == width(output) && std::ranges::count(body_buffers_, input),
          "whole rows of the body are joined");
  recording_ = kHead;
  record({output}, [=, this](const Step& step, Rows rows) {
    const int* last_rows = &step.batch.logit_rows[rows.first];
    require(*std::min_element(last_rows, last_rows + rows.count) >= count - 1, "too few rows to join");
    for_rows(rows.count, [&](int row) {
      for (int part = 0; part < count; ++part)
        std::copy_n(view(input)[last_rows[row] + 1 - count + part], size, view(output)[row] + part * size);
    });
  });
}

}  // namespace treadle
