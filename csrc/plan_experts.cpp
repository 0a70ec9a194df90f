// A mixture of experts as one call. Rows are grouped by expert, so only the chosen experts are read, once for every
// 64 rows. A row's products do not depend on its neighbours, and are added in the order of its own choices.
#include <numeric>

#include "plan.h"
#include "require.h"

namespace treadle {

// A step's choices of experts, sorted by expert. A choice's position in that order is its slot.
struct Plan::Routing {
  // Neighbouring slots of one expert, few enough for one pass over its weights.
  struct Band {
    int expert, first_slot, num_slots;
  };
  std::vector<Band> bands;
  std::vector<int> slot_of_choice, row_of_slot, band_of_slot;

  Routing(const std::vector<ExpertChoice>& choices, int top_k)
      : slot_of_choice(choices.size()), row_of_slot(choices.size()), band_of_slot(choices.size()) {
    std::vector<int> order(choices.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int choice) { return choices[choice].expert; });
    for (int slot = 0; int choice : order) {
      const int expert = choices[choice].expert;
      if (bands.empty() || bands.back().expert != expert || bands.back().num_slots == kMaxBandRows)
        bands.push_back({expert, slot, 0});
      ++bands.back().num_slots;
      slot_of_choice[choice] = slot;
      row_of_slot[slot] = choice / top_k;
      band_of_slot[slot++] = bands.size() - 1;
    }
  }
};

namespace {

bool all_fit(const std::vector<Projection>& projections, int outputs, int inputs, bool gated) {
  return std::ranges::all_of(projections, [&](const Projection& each) {
    return each.matrix && each.matrix->view().outputs == outputs && each.matrix->view().inputs == inputs &&
           each.matrix->view().gated == gated && absent_or_fits(each.bias, outputs, gated);
  });
}

}  // namespace

// The output has a row for each slot. So has the input, unless `input_rows` says where to find them.
void Plan::multiply_routed(const Routing& routing, const std::vector<Projection>& projections, Activation activation,
                           RowsView input, const int* input_rows, RowsView output) {
  const Kernels& kernels = device_->kernels;
  const size_t num_slots = routing.row_of_slot.size();
  const size_t staged_row = size_t(input.stride()) * kStagedBytesPerInput;
  staged_.reserve(num_slots * staged_row);
  std::vector<MatmulArgs> bands;
  for (const auto& [expert, first, count] : routing.bands) {
    const auto& [matrix, bias] = projections[expert];
    count_product(matrix->view(), count);
    bands.push_back({
        .matrix = matrix->view(),
        .bias = data_or_null(bias),
        .activation = activation,
        .input = input_rows ? input : RowsView{input[first], input.width},
        .output = {output[first], output.width},
        .num_rows = count,
        .band_rows = count,
        .staged = staged_.data() + first * staged_row,
        .input_rows = input_rows ? input_rows + first : nullptr,
    });
  }
  for_rows(num_slots, [&](int slot) {
    const int band = routing.band_of_slot[slot];
    kernels.stage(bands[band], slot - routing.bands[band].first_slot);
  });
  const int panels = bands[0].matrix.panels();
  parallel(kMatmul, bands.size() * panels,
           [&](int item, int) { kernels.matmul(bands[item / panels], 0, item % panels * kPanelRows, kPanelRows); });
}

void Plan::experts(int input, int logits, std::vector<Projection> ups, std::vector<Projection> downs,
                   Activation activation, int top_k, bool normalise, std::shared_ptr<Vector> scales, int output) {
  const int num_experts = width(logits);
  require(ups.size() == size_t(num_experts) && downs.size() == ups.size() && ups[0].matrix && top_k > 0 &&
              top_k <= num_experts && absent_or_fits(scales, num_experts),
          "the experts do not fit their router");
  const int inner = ups[0].matrix->view().outputs;
  require(all_fit(ups, inner, width(input), true) && all_fit(downs, width(output), inner, false),
          "an expert does not fit its operands");
  record({input, logits, output}, [=, this](const Step&, Rows rows) {
    const size_t num_slots = size_t(rows.count) * top_k;
    // The work items of each product are counted in an int.
    require(num_slots * (ceil_div(std::max(inner, width(output)), kHalfPanel) + 1) < 1u << 31,
            "too many rows for the experts");
    std::vector<ExpertChoice> choices(num_slots);
    for_rows(rows.count, [&](int row) {
      device_->kernels.route(view(logits)[row], num_experts, top_k, normalise, &choices[row * top_k]);
    });
    const Routing routing(choices, top_k);

    const auto slots_in = [&](Pages& pages, int size) {
      pages.reserve(num_slots * round_up(size, kGroupSize) * sizeof(float));
      return RowsView{pages.data<float>(), size};
    };
    const RowsView hidden = slots_in(first_temporary_, inner);
    const RowsView answers = slots_in(second_temporary_, width(output));
    multiply_routed(routing, ups, activation, view(input), routing.row_of_slot.data(), hidden);
    multiply_routed(routing, downs, Activation::none, hidden, nullptr, answers);

    for_rows(rows.count, [&](int row) {
      float* __restrict sum = view(output)[row];
      std::fill_n(sum, answers.stride(), 0.0f);
      for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
        const float* answer = answers[routing.slot_of_choice[choice]];
        const float weight = choices[choice].weight * (scales ? scales->data()[choices[choice].expert] : 1);
        for (int index = 0; index < answers.width; ++index) sum[index] += weight * answer[index];
      }
    });
  });
}

}  // namespace treadle
