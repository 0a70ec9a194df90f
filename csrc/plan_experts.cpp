// A mixture of experts as one call. Rows are grouped by expert, so only the chosen experts are read, once for every
// 64 rows. A row's products do not depend on its neighbours, and are added in the order of its own choices.
#include <numeric>

#include "plan.h"
#include "require.h"

namespace treadle {

// Every choice of every row gets a slot, and the slots of one expert lie together.
struct Plan::Routing {
  struct Block {
    int expert, first_slot, num_slots;
  };
  std::vector<Block> blocks;
  std::vector<int> slot_of_choice, row_of_slot, block_of_slot;

  Routing(const std::vector<ExpertChoice>& choices, int top_k)
      : slot_of_choice(choices.size()), row_of_slot(choices.size()), block_of_slot(choices.size()) {
    std::vector<int> order(choices.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int choice) { return choices[choice].expert; });
    for (int slot = 0; int choice : order) {
      const int expert = choices[choice].expert;
      if (blocks.empty() || blocks.back().expert != expert || blocks.back().num_slots == kMaxBlockRows)
        blocks.push_back({expert, slot, 0});
      ++blocks.back().num_slots;
      slot_of_choice[choice] = slot;
      row_of_slot[slot] = choice / top_k;
      block_of_slot[slot++] = blocks.size() - 1;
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
  const size_t num_slots = routing.row_of_slot.size(), staged_row = size_t(input.stride()) * kStagedBytesPerInput;
  staged_.reserve(num_slots * staged_row);
  std::vector<MatmulArgs> blocks;
  for (const auto& [expert, first, count] : routing.blocks) {
    const auto& [matrix, bias] = projections[expert];
    blocks.push_back({matrix->view(),
                      data_or_null(bias),
                      activation,
                      input_rows ? input : RowsView{input[first], input.width},
                      {output[first], output.width},
                      count,
                      count,
                      staged_.data() + first * staged_row,
                      input_rows ? input_rows + first : nullptr});
  }
  for_rows(num_slots, [&](int slot) {
    const int block = routing.block_of_slot[slot];
    kernels.stage(blocks[block], slot - routing.blocks[block].first_slot);
  });
  const int panels = blocks[0].matrix.panels();
  parallel(kMatmul, blocks.size() * panels,
           [&](int item, int) { kernels.matmul(blocks[item / panels], 0, item % panels * kPanelRows, kPanelRows); });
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
    const RowsView expanded = slots_in(expanded_, inner), contracted = slots_in(contracted_, width(output));
    multiply_routed(routing, ups, activation, view(input), routing.row_of_slot.data(), expanded);
    multiply_routed(routing, downs, Activation::none, expanded, nullptr, contracted);

    for_rows(rows.count, [&](int row) {
      float* __restrict sum = view(output)[row];
      std::fill_n(sum, contracted.stride(), 0.0f);
      for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
        const float *answer = contracted[routing.slot_of_choice[choice]],
                    weight = choices[choice].weight * (scales ? scales->data()[choices[choice].expert] : 1);
        for (int index = 0; index < contracted.width; ++index) sum[index] += weight * answer[index];
      }
    });
  });
}

}  // namespace treadle
