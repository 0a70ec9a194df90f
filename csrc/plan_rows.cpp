// The calls that work value by value. Most are too small to need a kernel for each ISA.
#include "plan.h"
#include "require.h"

namespace treadle {

void Plan::add(int first, int second, int output) {
  const int size = width(output);
  require(width(first) == size && width(second) == size, "a sum's operands differ in width");
  record({first, second, output}, [=, this](const Step&, Rows rows) {
    for_rows(rows.count, [&](int row) {
      std::transform(view(first)[row], view(first)[row] + size, view(second)[row], view(output)[row], std::plus());
    });
  });
}

void Plan::multiply_rows(int input, int factors, int output) {
  const int size = width(output);
  require(width(input) == size && (width(factors) == size || width(factors) == 1),
          "a product's operands differ in width");
  record({input, factors, output}, [=, this](const Step&, Rows rows) {
    for_rows(rows.count, [&](int row) {
      const float *values = view(input)[row], *factor = view(factors)[row];
      if (width(factors) == size)
        std::transform(values, values + size, factor, view(output)[row], std::multiplies());
      else
        std::transform(values, values + size, view(output)[row], [only = *factor](float each) { return each * only; });
    });
  });
}

void Plan::scale(int input, float factor, std::shared_ptr<Vector> learnt, int output) {
  const int size = width(output);
  require(width(input) == size && absent_or_fits(learnt, 1), "a scale does not fit its operands");
  record({input, output}, [=, this](const Step&, Rows rows) {
    const float whole = learnt ? factor * *learnt->data() : factor;
    for_rows(rows.count, [&](int row) {
      std::transform(view(input)[row], view(input)[row] + size, view(output)[row],
                     [whole](float each) { return each * whole; });
    });
  });
}

void Plan::activate(int input, Activation activation, int output) {
  require(width(input) == width(output), "an activation's operands differ in width");
  record({input, output}, [=, this](const Step&, Rows rows) {
    const RowsView result = view(output);
    for_rows(rows.count, [&](int row) {
      device_->kernels.activate_row(activation, view(input)[row], result.stride(), result[row]);
      std::fill(result[row] + result.width, result[row] + result.stride(), 0);
    });
  });
}

void Plan::clamp(int input, std::shared_ptr<Vector> low, std::shared_ptr<Vector> high, int output) {
  const int size = width(output);
  require(width(input) == size && low->fits(1, false) && high->fits(1, false), "a clamp does not fit its operands");
  record({input, output}, [=, this](const Step&, Rows rows) {
    const float least = *low->data(), most = *high->data();
    for_rows(rows.count, [&](int row) {
      std::transform(view(input)[row], view(input)[row] + size, view(output)[row],
                     [least, most](float each) { return std::min(std::max(each, least), most); });
    });
  });
}

void Plan::broadcast(std::shared_ptr<Vector> values, int output) {
  require(values->fits(width(output), false), "a vector does not fit its buffer");
  record({output}, [=, this](const Step&, Rows rows) {
    for_rows(rows.count, [&](int row) { std::copy_n(values->data(), width(output), view(output)[row]); });
  });
}

void Plan::take_columns(int input, int first, int output) {
  const int size = width(output);
  require(first >= 0 && first <= width(input) - size && input != output, "the columns are outside their rows");
  record({input, output}, [=, this](const Step&, Rows rows) {
    for_rows(rows.count, [&](int row) { std::copy_n(view(input)[row] + first, size, view(output)[row]); });
  });
}

void Plan::join_columns(int first, int second, int output) {
  require(width(first) + width(second) == width(output), "the joined columns do not add up");
  record({first, second, output}, [=, this](const Step&, Rows rows) {
    for_rows(rows.count, [&](int row) {
      std::copy_n(view(second)[row], width(second), std::copy_n(view(first)[row], width(first), view(output)[row]));
    });
  });
}

void Plan::take_looked_up(int output) {
  const size_t size = width(output);
  require(recording_ == kBody, "only the body looks rows up");
  record({output}, [=, this](const Step& step, Rows rows) {
    require(step.looked_up.size() == rows.count * size, "the rows that were looked up do not fit the batch");
    for_rows(rows.count, [&](int row) { std::copy_n(&step.looked_up[row * size], size, view(output)[row]); });
  });
}

}  // namespace treadle
