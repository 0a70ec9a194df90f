// The calls of matrix products, and of the norms that mostly come just before them.
#include "plan.h"
#include "require.h"
#include "wait.h"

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

  int first_place(int item) const { return item % per_band * num_places; }

  void compute(const Kernels& kernels, const MatmulArgs& args, int item) const {
    kernels.matmul(args, item / per_band, first_place(item), num_places);
  }
};

void norm_and_stage(const Kernels& kernels, const NormArgs* norm, const MatmulArgs& args, int row) {
  if (norm) kernels.add_norm(*norm, row);
  kernels.stage(args, row);
}

// The kernel prefetches kFarAhead, so it never asks early for the weights before that.
void prefetch_start(const std::byte* panel) {
  constexpr int kLineBytes = 64;
  for (int offset = 0; offset < kFarAhead; offset += kLineBytes) __builtin_prefetch(panel + offset, 0, 2);
}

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

  // A product makes the norm that comes just before it, so that each row is staged while it is in the cache.
  const auto norm = latest_norm_ && latest_norm_->output == input ? latest_norm_ : nullptr;
  record({input, output}, [=, this](const Step& step, Rows rows) {
    const NormArgs norm_args = norm ? args_of(*norm) : NormArgs{};
    for (int first = 0; const auto& matrix : matrices) {
      if (step.batch.has_adapters()) list_updates(step, rows, *matrix, view(input));
      const MatmulArgs args{
          .matrix = matrix->view(),
          .bias = bias ? bias->data() + first : nullptr,
          .activation = activation,
          .input = view(input),
          .output = {view(output).data + first, width(output)},
          .num_rows = rows.count,
          .band_rows = rows.count,
          .staged = nullptr,
          .updates = has_updates() ? updates_.data() : nullptr,
      };
      const NormArgs* norm_first = norm && first == 0 ? &norm_args : nullptr;
      if (rows.count <= kItemRows && !args.updates)
        multiply_few_rows(args, norm_first);
      else
        multiply_many_rows(args, norm_first);
      count_product(matrix->view(), rows.count);
      matrix->observe(args.input, rows.count);
      first += matrix->view().outputs;
    }
  });
  if (norm) norm->is_left_to_product = true;
}

// Staging a few rows takes about as long as a barrier, so it is not shared out. The first thread to arrive does it
// within the product's job, while the others learn of the job and fetch their first weights. If each staged for itself,
// it would have to fetch the rows from the other cores, and they are larger before they are staged.
void Plan::multiply_few_rows(MatmulArgs args, const NormArgs* norm) {
  const Kernels& kernels = device_->kernels;
  staged_.reserve(staged_bytes(args.input, args.num_rows));
  args.staged = staged_.data();
  const auto stage = [&] {
    for (int row = 0; row < args.num_rows; ++row) norm_and_stage(kernels, norm, args, row);
  };
  const ProductItems items(args.matrix, 1, device_->pool.size());
  Once staging;
  parallel(kMatmul, items.count, [&](int item, int) {
    staging.run_or_wait(stage, [&] { prefetch_start(args.matrix.panel(items.first_place(item) / kPanelRows)); });
    items.compute(kernels, args, item);
  });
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
  for_rows(args.num_rows, kItemRows, [&](int row) { norm_and_stage(kernels, norm, args, row); });
  if (args.updates) reduce_rows();
  const ProductItems items(args.matrix, bands, device_->pool.size());
  parallel(kMatmul, items.count, [&](int item, int) { items.compute(kernels, args, item); });
}

}  // namespace treadle
