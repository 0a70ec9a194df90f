"""Estimates the working memory of a step: all that a rank takes beside its weights and its cache."""

from treadle.models.model import Stage, find_all
from treadle.ops import DRAFT_PLACES, AttentionSpec, Experts

_FLOAT32_BYTES = 4
# The rough estimate assumes that this many buffers of a layer's widest output are live at once, and that a token is
# sent to this many experts.
_LIVE_BUFFERS = 8
_EXPERTS_PER_TOKEN = 4
# The head holds at most this many rows of logits at once.
_LOGIT_ROWS = 128
# The native plan has one buffer for most widths. Of the model's own width it has several: for the residual, for a
# sublayer's input and output, and for the embeddings.
_BUFFERS_OF_MODEL_WIDTH = 5
# kMaxBandRows in csrc/kernels.h.
_MAX_BAND_ROWS = 128


def torch_activation_bytes(stage: Stage, tokens_per_step: int, num_threads: int) -> int:
    return _rough_floats(stage, tokens_per_step) * _FLOAT32_BYTES


def native_activation_bytes(stage: Stage, tokens_per_step: int, num_threads: int) -> int:
    # A model without a cache takes its whole context in one step, where the rough estimate's margin would be gigabytes.
    if stage.has_cache:
        num_floats = _rough_floats(stage, tokens_per_step)
    else:
        num_floats = tokens_per_step * _floats_per_token_without_cache(stage)
    return (num_floats + num_threads * _floats_per_thread(stage, tokens_per_step)) * _FLOAT32_BYTES


def _rough_floats(stage: Stage, tokens_per_step: int) -> int:
    widest_output = max(
        weight.outputs * _EXPERTS_PER_TOKEN if weight.num_experts else weight.outputs
        for weight in stage.weights
        if weight.role == "layer"
    )
    num_floats = _LIVE_BUFFERS * tokens_per_step * widest_output
    num_floats += DRAFT_PLACES * sum(spec.input_floats for spec in stage.state_specs)
    # The room for a predictor's guesses.
    num_floats += sum(spec.spare_slots * spec.state_floats for spec in stage.state_specs)
    num_floats += sum(spec.spare_positions * 2 * spec.kv_heads * spec.head_size for spec in stage.attention_specs)
    if stage.is_last:
        num_floats += _LOGIT_ROWS * stage.model.vocab_size
    return num_floats


def _floats_per_token_without_cache(stage: Stage) -> int:
    """Counts the native plan's buffers, which all layers share."""
    model = stage.model
    matrices = [weight for weight in stage.weights if weight.is_layer_matrix or weight.role == "router"]
    inputs = {weight.inputs or 0 for weight in matrices}
    other_widths = (inputs | {weight.outputs for weight in matrices}) - {model.width}
    buffers = _BUFFERS_OF_MODEL_WIDTH * model.width + sum(other_widths)
    staged_input = max(inputs)

    specs = list(find_all(AttentionSpec, model.layers))
    scratch_cache = max((2 * spec.kv_heads * spec.head_size for spec in specs), default=0)
    rotations = sum(2 * len(rope.frequencies) for rope in stage.ropes if rope)
    # Each of a token's experts has a row of its hidden layer, and a row of its output.
    mixtures = find_all(Experts, model.layers)
    experts = max((each.top_k * (each.up.weight.outputs + model.width) for each in mixtures), default=0)
    return buffers + staged_input + scratch_cache + rotations + experts


def _floats_per_thread(stage: Stage, tokens_per_step: int) -> int:
    """In a mixture of experts, each thread stages a band of rows in memory of its own."""
    widest_input = max((weight.inputs or 0 for weight in stage.weights if weight.num_experts), default=0)
    return min(tokens_per_step, _MAX_BAND_ROWS) * widest_input
