// A mixture of experts as one call. Rows are grouped by expert, so only the chosen experts are read, once for every
// band. A row's products do not depend on its neighbours, and are added in the order of its own choices.
#include <numeric>

#include "plan.h"
#include "require.h"

namespace treadle {
namespace {

// The experts' answers are summed in strips of this many values, so that threads can share a single row.
constexpr int kSumStrip = 512;

bool all_fit(const std::vector<Projection>& projections, int outputs, int inputs, bool gated) {
  return std::ranges::all_of(projections, [&](const Projection& each) {
    return each.matrix && each.matrix->view().outputs == outputs && each.matrix->view().inputs == inputs &&
           each.matrix->view().gated == gated && each.matrix->view().format == projections[0].matrix->view().format &&
           absent_or_fits(each.bias, outputs, gated);
  });
}

}  // namespace

// A step's choices of experts, sorted by expert. A choice's position in that order is its slot.
struct Plan::Routing {
  // Neighbouring slots of one expert, few enough for one pass over its weights.
  struct Band {
    int expert, first_slot, num_slots;
  };
  std::vector<Band> bands;
  std::vector<int> slot_of_choice, row_of_slot;

  Routing(const std::vector<ExpertChoice>& choices, int num_experts, int top_k)
      : slot_of_choice(choices.size()), row_of_slot(choices.size()) {
    std::vector<int> next_slot(num_experts + 1);
    for (const ExpertChoice& choice : choices) ++next_slot[choice.expert + 1];
    std::partial_sum(next_slot.begin(), next_slot.end(), next_slot.begin());
    for (int expert = 0; expert < num_experts; ++expert) add_bands(expert, next_slot[expert], next_slot[expert + 1]);
    for (int choice = 0; choice < int(choices.size()); ++choice) {
      const int slot = next_slot[choices[choice].expert]++;
      slot_of_choice[choice] = slot;
      row_of_slot[slot] = choice / top_k;
    }
  }

 private:
  // As few as possible, of about equal size.
  void add_bands(int expert, int first_slot, int end) {
    for (int left = ceil_div(end - first_slot, kMaxBandRows); left > 0; --left) {
      bands.push_back({expert, first_slot, (end - first_slot) / left});
      first_slot += bands.back().num_slots;
    }
  }
};

// Lists and reduces the updates of the next product, with a row for each slot.
void Plan::update_routed(const Step& step, Rows rows, const Routing& routing,
                         const std::vector<Projection>& projections,
                         const std::function<const float*(int slot)>& input_of) {
  updates_.resize(routing.row_of_slot.size());
  for (const Routing::Band& band : routing.bands) {
    for (int slot = band.first_slot; slot < band.first_slot + band.num_slots; ++slot) {
      const Matrix& matrix = *projections[band.expert].matrix;
      const LowRank* update = update_for(step, rows, routing.row_of_slot[slot], matrix, MatrixUse::product);
      updates_[slot] = {update ? &update->view() : nullptr, input_of(slot)};
    }
  }
  if (has_updates()) reduce_rows();
}

// The output has a row for each slot. A thread's items are neighbours, so most bands are wanted by only one thread,
// which calls stage_band(its arguments, its first slot) for itself.
template <class StageBand>
void Plan::multiply_routed(const Routing& routing, const std::vector<Projection>& projections, Activation activation,
                           RowsView input, RowsView output, const StageBand& stage_band) {
  const Kernels& kernels = device_->kernels;
  count_product(projections[0].matrix->view(), routing.row_of_slot.size());
  rooms_.start_job(staged_bytes(input, std::ranges::max(routing.bands, {}, &Routing::Band::num_slots).num_slots));
  const int panels = projections[0].matrix->view().panels();
  const bool is_updated = has_updates();
  parallel(kMatmul, routing.bands.size() * panels, [&](int item, int thread) {
    const Routing::Band& band = routing.bands[item / panels];
    MatmulArgs args{
        .matrix = projections[band.expert].matrix->view(),
        .bias = data_or_null(projections[band.expert].bias),
        .activation = activation,
        .input = input,
        .output = {output[band.first_slot], output.width},
        .num_rows = band.num_slots,
        .band_rows = band.num_slots,
        .staged = rooms_.of(thread),
        .updates = is_updated ? &updates_[band.first_slot] : nullptr,
    };
    if (rooms_.turn_to(item / panels, thread)) stage_band(args, band.first_slot);
    kernels.matmul(args, 0, item % panels * kPanelRows, kPanelRows);
  });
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
  record({input, logits, output}, [=, this](const Step& step, Rows rows) {
    const size_t num_slots = size_t(rows.count) * top_k;
    // The work items of each product are counted in an int.
    require(num_slots * (ceil_div(std::max(inner, width(output)), kHalfPanel) + 1) < 1u << 31,
            "too many rows for the experts");
    const Kernels& kernels = device_->kernels;
    // Each row is staged once, in a band of its own, whichever experts it goes to. So in a calibrated format they must
    // all have the input factors of the first, which observes every row.
    ups[0].matrix->observe(view(input), rows.count);
    staged_.reserve(staged_bytes(view(input), rows.count));
    const MatmulArgs staged_once{ups[0].matrix->view(), nullptr, {}, view(input), {}, rows.count, 1, staged_.data()};
    std::vector<ExpertChoice> choices(num_slots);
    for_rows(rows.count, [&](int row) {
      kernels.route(view(logits)[row], num_experts, top_k, normalise, &choices[row * top_k]);
      kernels.stage(staged_once, row);
    });
    const Routing routing(choices, num_experts, top_k);

    const auto slots_in = [&](Pages& pages, int size) {
      pages.reserve(num_slots * round_up(size, kGroupSize) * sizeof(float));
      return RowsView{pages.data<float>(), size};
    };
    const RowsView hidden = slots_in(first_temporary_, inner);
    const RowsView answers = slots_in(second_temporary_, width(output));
    if (step.batch.has_adapters())
      update_routed(step, rows, routing, ups, [&](int slot) { return view(input)[routing.row_of_slot[slot]]; });
    multiply_routed(routing, ups, activation, view(input), hidden, [&](const MatmulArgs& band, int first_slot) {
      kernels.gather_staged(staged_once, &routing.row_of_slot[first_slot], band);
    });
    if (step.batch.has_adapters()) update_routed(step, rows, routing, downs, [&](int slot) { return hidden[slot]; });
    multiply_routed(routing, downs, Activation::none, hidden, answers, [&](MatmulArgs band, int first_slot) {
      band.input.data = hidden[first_slot];
      for (int row = 0; row < band.num_rows; ++row) kernels.stage(band, row);
    });
    for (const Routing::Band& band : routing.bands)
      downs[band.expert].matrix->observe({hidden[band.first_slot], inner}, band.num_slots);

    const int strips = ceil_div(answers.width, kSumStrip);
    parallel(kSmallOps, rows.count * strips, [&](int item, int) {
      const int row = item / strips, first = item % strips * kSumStrip;
      const int count = std::min(kSumStrip, answers.width - first);
      float* __restrict sum = view(output)[row] + first;
      std::fill_n(sum, round_up(count, kGroupSize), 0.0f);
      for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
        const float* answer = answers[routing.slot_of_choice[choice]] + first;
        const float weight = choices[choice].weight * (scales ? scales->data()[choices[choice].expert] : 1);
        for (int index = 0; index < count; ++index) sum[index] += weight * answer[index];
      }
    });
  });
}

}  // namespace treadle
