// The calls of recurrent layers. A sequence's rows run in order, so threads divide the sequences, and their
// channels or heads.
//
// A state cannot be wound back, so drafts run on a copy of it, one part at a time, which never leaves the core's
// caches. The layer remembers their inputs. In the next step, the state first takes in those of the drafts that were
// right.
#include <cstring>

#include "plan.h"
#include "require.h"

namespace treadle {
namespace {

void require_taps(const Matrix& taps, const std::shared_ptr<Vector>& bias) {
  const MatrixView& view = taps.view();
  require(view.format == Format::f32 && !view.gated && view.inputs <= kMaxTaps && view.outputs % kPanelRows == 0 &&
              absent_or_fits(bias, view.outputs),
          "a convolution has up to 8 float32 taps for whole panels of channels");
}

// slot_floats(quantised) is the size that the layer needs.
template <class SlotFloats>
State& state_of(const Step& step, int index, const SlotFloats& slot_floats) {
  require(index >= 0 && index < int(step.states.size()) && step.states[index], "a layer has no state");
  State& state = *step.states[index];
  require(state.view().slot_floats == slot_floats(state.view().quantised), "a layer's state does not fit it");
  require(!step.batch.state_slots.empty() && step.batch.states_needed <= state.num_slots(),
          "a state slot is missing or outside the cache");
  return state;
}

// Where a layer with these rows remembers the inputs of drafts. The rows are numbered by place.
RecurrentRows remembered_rows(State& state, const RecurrentRows& rows) {
  float* data = state.drafts(rows.input.stride() + rows.gates.stride());
  const RowsView input{data, rows.input.width};
  return {.input = input, .gates = {input[kDraftPlaces], rows.gates.width}, .output = {nullptr, rows.output.width}};
}

// Where the run of rows ends that starts at `first` and leaves its state in one place.
int end_of_run(const Batch& batch, int first, int end) {
  if (batch.is_draft(first)) return end;
  int row = first;
  while (row < end && !batch.is_draft(row) && batch.state_slots[row] == batch.state_slots[first]) ++row;
  return row;
}

}  // namespace

// One recurrent layer in one step. Its state is cut into parts that share nothing, of which the last may be smaller.
struct Plan::Recurrence {
  State& state;
  size_t part_floats;
  RecurrentRows rows;
  size_t scratch_floats = 0;
};

// Calls advance(a StateRun, scratch) for all that the layer has to do.
template <class Advance>
void Plan::recur(const Batch& batch, const Recurrence& layer, const Advance& advance) {
  const StateView states = layer.state.view();
  const int num_parts = (states.slot_floats + layer.part_floats - 1) / layer.part_floats;
  const size_t thread_floats = layer.scratch_floats + (batch.draft_rows.empty() ? 0 : layer.part_floats);
  float* all_scratch = thread_scratch(thread_floats);

  if (!batch.kept_drafts.empty()) {
    RecurrentRows rows = remembered_rows(layer.state, layer.rows);
    // Nothing reads these outputs.
    first_temporary_.reserve(rows.output.bytes(kDraftPlaces));
    rows.output.data = first_temporary_.data<float>();
    parallel(kRecurrence, batch.kept_drafts.size() * num_parts, [&](int item, int thread) {
      const auto [slot, first_place, count] = batch.kept_drafts[item / num_parts];
      const int part = item % num_parts;
      advance({part, states[slot] + part * layer.part_floats, rows, first_place, first_place + count},
              all_scratch + thread * thread_floats);
    });
  }

  parallel(kRecurrence, batch.past_lengths.size() * num_parts, [&](int item, int thread) {
    const int sequence = item / num_parts, part = item % num_parts, end = batch.row_offsets[sequence + 1];
    const size_t offset = part * layer.part_floats;
    const size_t bytes = std::min(layer.part_floats, states.slot_floats - offset) * sizeof(float);
    float* scratch = all_scratch + thread * thread_floats;
    const int past_slot = batch.past_state_slots[sequence];
    const float* past = past_slot < 0 ? nullptr : states[past_slot] + offset;
    for (int row = batch.row_offsets[sequence]; row < end;) {
      float* state = batch.is_draft(row) ? scratch + layer.scratch_floats : states[batch.state_slots[row]] + offset;
      if (!past)
        std::memset(state, 0, bytes);
      else if (past != state)
        std::memcpy(state, past, bytes);
      const StateRun run{part, state, layer.rows, row, end_of_run(batch, row, end)};
      advance(run, scratch);
      row = run.end_row;
      past = state;
    }
  });

  if (batch.draft_rows.empty()) return;
  const RecurrentRows remembered = remembered_rows(layer.state, layer.rows);
  for_rows(batch.draft_rows.size(), [&](int index) {
    const int row = batch.draft_rows[index], place = batch.draft_places[row];
    std::copy_n(layer.rows.input[row], remembered.input.width, remembered.input[place]);
    std::copy_n(layer.rows.gates[row], remembered.gates.width, remembered.gates[place]);
  });
}

void Plan::gated_convolution(int input, std::shared_ptr<Matrix> taps, std::shared_ptr<Vector> bias, int state,
                             int output) {
  require_taps(*taps, bias);
  require(recording_ == kBody && width(output) == taps->view().outputs && width(input) == 3 * width(output),
          "a convolution does not fit its operands");
  record({input, output}, [=, this](const Step& step, Rows) {
    const int channels = taps->view().outputs, num_past = taps->view().inputs - 1;
    const ConvolutionArgs args{.taps = taps->view(), .bias = data_or_null(bias)};
    const Recurrence layer{
        .state = state_of(step, state, [&](bool) { return size_t(channels) * num_past; }),
        .part_floats = size_t(kConvolutionStrip) * num_past,
        .rows = {.input = view(input), .gates = {}, .output = view(output)},
    };
    recur(step.batch, layer, [&](const StateRun& run, float*) { device_->kernels.gated_convolution(args, run); });
  });
}

void Plan::gated_delta(int projected, int gates, DeltaShape shape, DeltaWeights weights, int state, int output) {
  for (int size : {shape.key_heads, shape.value_heads, shape.key_size, shape.value_size})
    require(size > 0 && size <= kMaxHeadSize, "the delta rule's heads are out of range");
  const int values = shape.value_heads * shape.value_size;
  const int channels = 2 * shape.key_heads * shape.key_size + values;
  require(recording_ == kBody && shape.value_heads % shape.key_heads == 0 && shape.key_size % kDeltaStrip == 0 &&
              shape.value_size % kDeltaStrip == 0 && width(projected) == channels + values &&
              width(gates) == 2 * shape.value_heads && width(output) == values &&
              weights.taps->view().outputs == channels && weights.log_rates->fits(shape.value_heads, false) &&
              weights.step_bias->fits(shape.value_heads, false) && weights.norm->fits(shape.value_size, false),
          "the delta rule does not fit its operands");
  require_taps(*weights.taps, nullptr);
  record({projected, gates, output}, [=, this](const Step& step, Rows) {
    const MatrixView& taps = weights.taps->view();
    State& states = state_of(step, state, [&](bool quantised) { return shape.slot_floats(taps.inputs, quantised); });
    const DeltaArgs args{
        .shape = shape,
        .quantised = states.view().quantised,
        .taps = taps,
        .log_rates = weights.log_rates->data(),
        .step_bias = weights.step_bias->data(),
        .norm = weights.norm->data(),
        .epsilon = weights.epsilon,
    };
    const Recurrence layer{
        .state = states,
        .part_floats = args.layout().size(),
        .rows = {.input = view(projected), .gates = view(gates), .output = view(output)},
        .scratch_floats = args.scratch_floats(),
    };
    recur(step.batch, layer,
          [&](const StateRun& run, float* scratch) { device_->kernels.gated_delta(args, run, scratch); });
  });
}

void Plan::shift(int input, int state, int output) {
  const size_t size = width(output);
  require(recording_ == kBody && input != output && width(input) == width(output), "a shift does not fit its operands");
  record({input, output}, [=, this](const Step& step, Rows) {
    const Recurrence layer{
        .state = state_of(step, state, [&](bool) { return size; }),
        .part_floats = size,
        .rows = {.input = view(input), .gates = {}, .output = view(output)},
    };
    recur(step.batch, layer, [&](const StateRun& run, float*) {
      for (int row = run.first_row; row < run.end_row; ++row)
        std::copy_n(row == run.first_row ? run.state : run.rows.input[row - 1], size, run.rows.output[row]);
      std::copy_n(run.rows.input[run.end_row - 1], size, run.state);
    });
  });
}

}  // namespace treadle
