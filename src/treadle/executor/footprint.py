"""The memory that ranks take apart from their cache, and what a draft model takes in all."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle.executor.budget import AddressSpace, Resources
from treadle.executor.cache_sizes import STATES_PER_SEQUENCE
from treadle.executor.capabilities import Capabilities
from treadle.executor.demand import Demand
from treadle.models.model import Model, Stage
from treadle.quant.choice import Formats

# A target model leaves room for a draft model's cache of this many tokens.
_DRAFT_CACHE_TOKENS = 8192
# The number is not known yet. It counts only for a mixture of experts, which a draft model seldom is.
_DRAFT_THREADS = 1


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


def draft_model_bytes(model: Model, formats: Formats, demand: Demand, backend: Capabilities) -> int:
    """What the target of this draft model leaves free for it."""
    stage = Stage(model, range(len(model.layers)))
    context = demand.max_model_len or model.max_positions
    return (
        backend.weight_bytes(stage.weights, formats)
        + backend.activation_bytes(stage, demand.tokens_per_step(context), _DRAFT_THREADS)
        + min(context, _DRAFT_CACHE_TOKENS) * backend.cache_bytes_per_token(stage.attention_specs, "f16")
        + STATES_PER_SEQUENCE * backend.state_slot_bytes(stage.state_specs, "f16")
    )
