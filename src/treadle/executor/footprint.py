"""The memory that ranks take apart from their cache, and what a draft model takes in all."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle.executor.budget import AddressSpace, Resources
from treadle.executor.cache_sizes import STATES_PER_SEQUENCE
from treadle.executor.capabilities import Capabilities
from treadle.executor.demand import Demand
from treadle.models.model import Model, Stage
from treadle.ops import DRAFT_PLACES
from treadle.quant.choice import Formats

# These estimate a step's activations: how many float32 buffers of a layer's widest output are live at once, how many
# experts a token is sent to, and how many rows of logits the head holds at once.
_LIVE_BUFFERS = 8
_EXPERTS_PER_TOKEN = 4
_LOGIT_ROWS = 128
_FLOAT32_BYTES = 4
# A target model leaves room for a draft model's cache of this many tokens.
_DRAFT_CACHE_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class RankFootprint:
    """One rank: what it runs, where, and what that takes."""

    stage: Stage
    resources: Resources
    num_threads: int
    weight_bytes: int
    activation_bytes: int


def total_weight_bytes(ranks: Iterable[RankFootprint]) -> int:
    return sum(rank.weight_bytes for rank in ranks)


def new_stack_bytes(ranks: Iterable[RankFootprint], space: AddressSpace) -> int:
    """Of the threads that a load starts. Each rank's first thread is running already."""
    return sum(rank.num_threads - 1 for rank in ranks) * space.stack_bytes


def activation_bytes(stage: Stage, tokens_per_step: int) -> int:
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
    return num_floats * _FLOAT32_BYTES


def draft_model_bytes(model: Model, formats: Formats, demand: Demand, backend: Capabilities) -> int:
    """What the target of this draft model leaves free for it."""
    stage = Stage(model, range(len(model.layers)))
    context = demand.max_model_len or model.max_positions
    return (
        backend.weight_bytes(stage.weights, formats)
        + activation_bytes(stage, demand.tokens_per_step(context))
        + min(context, _DRAFT_CACHE_TOKENS) * backend.cache_bytes_per_token(stage.attention_specs, "f16")
        + STATES_PER_SEQUENCE * backend.state_slot_bytes(stage.state_specs, "f16")
    )
