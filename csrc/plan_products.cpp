// The calls of matrix products, and of the norms that mostly come just before them.
#include <cstring>

#include "plan.h"
#include "require.h"

namespace treadle {
namespace {

// How a product is cut into work items.
struct ProductItems {
  int num_places, per_band, count;

  ProductItems(const MatrixView& weights, int bands, int num_threads) {
    // Whole panels are faster, unless they are too few to share out evenly.
    const bool halve = !weights.gated && bands * weights.panels() < kEnoughItemsPerThread * num_threads;
    num_places = halve ? kHalfPanel : kPanelRows;
    per_band = weights.panels() * kPanelRows / num_places;
    count = bands * per_band;
  }

  void compute(const Kernels& kernels, const MatmulArgs& args, int item) const {
    kernels.matmul(args, item / per_band, item % per_band * num_places, num_places);
  }
};

}  // namespace

// The arguments of add_norm.
struct Plan::Norm {
  int input;
  std::optional<int> residual;
  std::shared_ptr<Vector> weight, bias;
  float epsilon, weight_offset;
  bool centered;
  int output, sum;
  bool is_left_to_product = false;

  // A product can norm its own input, unless it overwrites an operand of the norm.
  bool can_be_left_to(int product_input, int product_output) const {
    return product_input == output && product_output != input && product_output != residual && product_output != sum;
  }
};

NormArgs Plan::args_of(const Norm& norm) const {
  return {
      .input = view(norm.input),
      .residual = norm.residual ? view(*norm.residual) : RowsView{},
      .output = view(norm.output),
      .sum = view(norm.sum),
      .weight = norm.weight->data(),
      .bias = data_or_null(norm.bias),
      .epsilon = norm.epsilon,
      .weight_offset = norm.weight_offset,
      .centered = norm.centered,
  };
}

void Plan::add_norm(int input, std::optional<int> residual, std::shared_ptr<Vector> weight,
                    std::shared_ptr<Vector> bias, float epsilon, float weight_offset, bool centered, int output,
                    int sum) {
  const int size = width(input);
  require(width(residual.value_or(input)) == size && width(output) == size && width(sum) == size &&
              weight->fits(size, false) && absent_or_fits(bias, size),
          "a norm's operands differ in width");
  const auto norm =
      std::make_shared<Norm>(Norm{input, residual, weight, bias, epsilon, weight_offset, centered, output, sum});
  record({input, residual.value_or(input), output, sum}, [=, this](const Step&, Rows rows) {
    if (norm->is_left_to_product) return;
    const NormArgs args = args_of(*norm);
    for_rows(rows.count, [&](int row) { device_->kernels.add_norm(args, row); });
  });
  latest_norm_ = norm;
}

void Plan::linear(int input, std::vector<std::shared_ptr<Matrix>> matrices, std::shared_ptr<Vector> bias,
                  Activation activation, int output) {
  int64_t outputs = 0;
  for (const auto& matrix : matrices) {
    require(matrix && matrix->view().inputs == width(input) && outputs % kPanelRows == 0 &&
                (matrices.size() == 1 || !matrix->view().gated),
            "a matrix does not fit its operands");
    outputs += matrix->view().outputs;
  }
  require(input != output && outputs == width(output) && (!bias || bias->fits(outputs, matrices[0]->view().gated)),
          "a matrix does not fit its operands");

  const auto norm = latest_norm_ && latest_norm_->can_be_left_to(input, output) ? latest_norm_ : nullptr;
  record({input, output}, [=, this](const Step&, Rows rows) {
    const NormArgs norm_args = norm ? args_of(*norm) : NormArgs{};
    for (int first = 0; const auto& matrix : matrices) {
      const MatmulArgs args{
          .matrix = matrix->view(),
          .bias = bias ? bias->data() + first : nullptr,
          .activation = activation,
          .input = view(input),
          .output = {view(output).data + first, width(output)},
          .num_rows = rows.count,
          .band_rows = rows.count,
          .staged = nullptr,
      };
      const NormArgs* norm_first = norm && first == 0 ? &norm_args : nullptr;
      if (rows.count <= kItemRows)
        multiply_few_rows(args, norm_first);
      else
        multiply_many_rows(args, norm_first);
      count_product(matrix->view(), rows.count);
      first += matrix->view().outputs;
    }
  });
  if (norm) norm->is_left_to_product = true;
}

// Each thread norms and stages the rows for itself.
void Plan::multiply_few_rows(const MatmulArgs& args, const NormArgs* norm) {
  const Kernels& kernels = device_->kernels;
  // A room has the staged rows, the normed ones and the sums.
  const size_t normed_offset = staged_bytes(args.input, args.num_rows);
  rooms_.start_job(normed_offset + args.input.bytes(2 * args.num_rows));
  const auto staged_for = [&](int thread) {
    MatmulArgs own = args;
    own.staged = rooms_.of(thread);
    if (norm) own.input.data = reinterpret_cast<float*>(own.staged + normed_offset);
    if (!rooms_.turn_to(0, thread)) return own;
    if (norm) {
      NormArgs own_norm = *norm;
      own_norm.output = own.input;
      own_norm.sum.data = own.input[args.num_rows];
      for (int row = 0; row < args.num_rows; ++row) kernels.add_norm(own_norm, row);
    }
    for (int row = 0; row < args.num_rows; ++row) kernels.stage(own, row);
    return own;
  };
  const ProductItems items(args.matrix, 1, device_->pool.size());
  parallel(kMatmul, items.count, [&](int item, int thread) { items.compute(kernels, staged_for(thread), item); });
  if (!norm) return;
  // The norm's results may take the place of its operands, which the threads have been reading until now.
  const RowsView results = staged_for(0).input;
  std::memcpy(norm->sum.data, results[args.num_rows], results.bytes(args.num_rows));
  std::memcpy(norm->output.data, results.data, results.bytes(args.num_rows));
}

void Plan::multiply_many_rows(MatmulArgs args, const NormArgs* norm) {
  const Kernels& kernels = device_->kernels;
  // As few bands as possible, of about equal size.
  const int fewest_bands = ceil_div(args.num_rows, kMaxBandRows);
  if (fewest_bands > 1) args.band_rows = round_up(ceil_div(args.num_rows, fewest_bands), kItemRows);
  const int bands = ceil_div(args.num_rows, args.band_rows);
  staged_.reserve(staged_bytes(args.input, bands * args.band_rows));
  args.staged = staged_.data();
  // Neighbouring rows share cache lines once they are staged, so an item always has several.
  for_rows(args.num_rows, kItemRows, [&](int row) {
    if (norm) kernels.add_norm(*norm, row);
    kernels.stage(args, row);
  });
  const ProductItems items(args.matrix, bands, device_->pool.size());
  parallel(kMatmul, items.count, [&](int item, int) { items.compute(kernels, args, item); });
}

}  // namespace treadle
