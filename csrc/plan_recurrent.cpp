// The calls of recurrent layers. A sequence's rows run in order, so threads divide the sequences, and their
// channels or heads.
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
StateView state_of(const Step& step, int index, const SlotFloats& slot_floats) {
  require(index >= 0 && index < int(step.states.size()) && step.states[index], "a layer has no state");
  const StateView state = step.states[index]->view();
  require(state.slot_floats == slot_floats(state.quantised), "a layer's state does not fit it");
  require(!step.batch.state_slots.empty() && step.batch.states_needed <= step.states[index]->num_slots(),
          "a state slot is missing or outside the cache");
  return state;
}

}  // namespace

void Plan::gated_convolution(int input, std::shared_ptr<Matrix> taps, std::shared_ptr<Vector> bias, int state,
                             int output) {
  require_taps(*taps, bias);
  require(recording_ == kBody && width(output) == taps->view().outputs && width(input) == 3 * width(output),
          "a convolution does not fit its operands");
  record({input, output}, [=, this](const Step& step, Rows) {
    const int channels = taps->view().outputs, num_past = taps->view().inputs - 1;
    const ConvolutionArgs args{
        .sequences = step.batch.sequence_slots(),
        .state = state_of(step, state, [&](bool) { return size_t(channels) * num_past; }),
        .taps = taps->view(),
        .bias = data_or_null(bias),
        .input = view(input),
        .output = view(output),
    };
    const int strips = ceil_div(channels, kConvolutionStrip);
    parallel(kRecurrence, step.batch.past_lengths.size() * strips, [&](int item, int) {
      device_->kernels.gated_convolution(args, item / strips, item % strips * kConvolutionStrip);
    });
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
    const DeltaArgs args{
        .sequences = step.batch.sequence_slots(),
        .state = state_of(step, state, [&](bool quantised) { return shape.slot_floats(taps.inputs, quantised); }),
        .shape = shape,
        .taps = taps,
        .log_rates = weights.log_rates->data(),
        .step_bias = weights.step_bias->data(),
        .norm = weights.norm->data(),
        .epsilon = weights.epsilon,
        .projected = view(projected),
        .gates = view(gates),
        .output = view(output),
    };
    float* scratch = thread_scratch(args.scratch_floats());
    parallel(kRecurrence, step.batch.past_lengths.size() * shape.value_heads, [&](int item, int thread) {
      device_->kernels.gated_delta(args, item / shape.value_heads, item % shape.value_heads,
                                   scratch + thread * args.scratch_floats());
    });
  });
}

}  // namespace treadle
