"""Decides, before any weight is read, whether a model fits and how large its cache is."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from treadle.backends.cpu.backend import cache_bytes_per_token
from treadle.backends.cpu.weights import packed_bytes
from treadle.config import CacheConfig, SchedulerConfig
from treadle.errors import ConfigError
from treadle.models.model import Model, Stage
from treadle.weights import FOUR_BIT_FORMATS, Formats

# The interpreter, the tokenizer, requests, and a slice of a tensor on its way in.
_PROCESS_BYTES = 400 << 20
# Unless told otherwise the cache leaves half of the spare RAM to the rest of the machine. A GPU has no other use.
_DEFAULT_RAM_SHARE, _DEFAULT_DEVICE_SHARE = 0.5, 0.9
_LEAST_USEFUL_TOKENS = 512
_MAX_TOKENS = 1 << 30
# A draft model is sure of a cache for this many.
_DRAFTED_TOKENS = 8192
# A sequence has its own, one while it moves on or drafts, and snapshots of its history and of its answer.
_LEAST_STATES = _STATES_PER_SEAT = 4
# Experts hold their results for each of a row's choices, in fewer buffers than a dense layer.
_USUAL_TOP_K = 4


def format_size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


@dataclass(frozen=True)
class Resources:
    """What a rank finds where it runs. Ranks with the same host and device share that memory."""

    host: str
    cores: int
    device: str
    memory: int
    # What the rank's back end takes beside weights, cache and activations.
    overhead: int = 0


@dataclass(frozen=True)
class Demand:
    """The work that the memory has to serve."""

    scheduler: SchedulerConfig = SchedulerConfig()
    max_model_len: int | None = None
    # What another model of the same engine takes: the one that drafts for this, or that this drafts for.
    taken_bytes: int = 0
    # A cache for more would never be used.
    most_tokens: int | None = None


Placed = tuple[Stage, Resources]


def size_cache(ranks: Sequence[Placed], formats: Formats, cache: CacheConfig, demand: Demand) -> CacheConfig:
    """Returns `cache` with its format and its numbers of blocks settled. Every rank gets those numbers."""
    max_positions = ranks[0][0].model.max_positions
    context = demand.max_model_len or max_positions
    if context > max_positions:
        raise ConfigError(f"max_model_len is {context}, but the model's context is {max_positions} tokens")
    if cache.eviction:
        if any(stage.window or stage.state_specs for stage, _ in ranks):
            raise ConfigError("cache_eviction cannot go with a model that has sliding windows or recurrent layers")
        context = cache.resident_tokens(context)
        demand = replace(demand, max_model_len=context)
    cache = replace(cache, kv_format=cache.kv_format or "f16")
    windows, states = _WindowPool(ranks, cache, demand, context), _StatePool(ranks, cache, demand, context)

    def with_blocks(count: int) -> CacheConfig:
        return replace(
            cache, num_blocks=count, num_window_blocks=windows.beside(count), num_state_slots=states.beside(count)
        )

    def most_blocks(fits: Callable[[CacheConfig], bool], limit: int) -> int:
        return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(with_blocks(count)))

    most, budget = (demand.most_tokens or _MAX_TOKENS) // cache.block_size, cache.memory_bytes
    sequences = 1 if cache.cache_type == "static" else _num_seats(demand)
    useful_blocks = min(most, sequences * -(-context // cache.block_size))
    fixed_blocks = cache.num_blocks or (budget and most_blocks(lambda each: cache_bytes(ranks, each) <= budget, most))
    if fixed_blocks == 0:
        raise ConfigError(f"kv_cache_memory_bytes must be at least {cache_bytes(ranks, with_blocks(1))} for this model")
    least_tokens = demand.max_model_len or min(context, _LEAST_USEFUL_TOKENS)
    least = with_blocks(fixed_blocks or -(-least_tokens // cache.block_size))
    if (capacity := least.blocks_for(None) * cache.block_size) < (demand.max_model_len or 0):
        is_capped = cache.eviction and context > cache.eviction.max_cache_size
        asked = "cache_eviction's max_cache_size plus a block" if is_capped else "max_model_len"
        raise ConfigError(f"{asked} is {context}, but the cache holds {capacity} tokens")

    by_memory = defaultdict(list)
    for stage, resources in ranks:
        by_memory[resources.host, resources.device].append((stage, resources))
    allowances = [(each, _allowance(each, formats, least, demand)) for each in by_memory.values()]
    if fixed_blocks:
        return least
    return with_blocks(
        most_blocks(lambda size: all(cache_bytes(each, size) <= allowed for each, allowed in allowances), useful_blocks)
    )


def cache_bytes(ranks: Sequence[Placed], cache: CacheConfig) -> int:
    blocks = ((spec, cache.blocks_for(spec.window)) for stage, _ in ranks for spec in stage.attention_specs)
    return (cache.num_state_slots or 0) * _state_bytes(ranks) + cache.block_size * sum(
        count * cache_bytes_per_token([spec], cache.kv_format or "f16") for spec, count in blocks
    )


def _state_bytes(ranks: Sequence[Placed]) -> int:
    return sum(4 * spec.state_floats for stage, _ in ranks for spec in stage.state_specs)


def _promised_blocks(cache: CacheConfig, demand: Demand) -> int:
    return 0 if cache.num_blocks else -(-(demand.max_model_len or 0) // cache.block_size)


def _num_seats(demand: Demand) -> int:
    """A few more than run at once leave room for prefixes that may be reused."""
    return max(demand.scheduler.max_num_seqs, 16)


def _step_tokens(demand: Demand, context: int) -> int:
    return demand.scheduler.max_num_batched_tokens + (0 if demand.scheduler.enable_chunked_prefill else context)


class _WindowPool:
    """Chooses how many blocks the layers with a sliding window get, beside those of the others."""

    def __init__(self, ranks: Sequence[Placed], cache: CacheConfig, demand: Demand, context: int) -> None:
        specs = [spec for stage, _ in ranks for spec in stage.attention_specs]
        self._cache, self._window = cache, max(stage.window or 0 for stage, _ in ranks)
        # A window may straddle one more block, and a shared tail needs a copy.
        each, step = -(-self._window // cache.block_size) + 2, -(-_step_tokens(demand, context) // cache.block_size)
        self._least, self._most = each + step, each * _num_seats(demand) + step
        # Half of the memory beyond a context that was asked for, or more if even the longest sequences need it.
        full, windowed = (
            cache_bytes_per_token([spec for spec in specs if bool(spec.window) == kind], "f16")
            for kind in (False, True)
        )
        self._promised = _promised_blocks(cache, demand)
        self._ratio = 1 if cache.num_blocks else max(full / (windowed or 1), each * cache.block_size / context)

    def beside(self, count: int) -> int | None:
        cache, least = self._cache, min(count, self._least)
        if not self._window or cache.cache_type == "static":
            return count if self._window else None
        if (cache.num_window_blocks or least) < least:
            raise ConfigError(f"num_window_blocks must be at least {least}, for one window and one step")
        chosen = min(count, self._most, least + round(max(0, count - self._promised) * self._ratio))
        return cache.num_window_blocks or chosen


class _StatePool:
    """Chooses how many slots the recurrent layers get, beside the blocks."""

    def __init__(self, ranks: Sequence[Placed], cache: CacheConfig, demand: Demand, context: int) -> None:
        specs = [spec for stage, _ in ranks for spec in stage.attention_specs]
        self._slot_bytes, self._asked = _state_bytes(ranks), cache.num_state_slots
        self._promised, self._most = _promised_blocks(cache, demand), _STATES_PER_SEAT * _num_seats(demand)
        # Half of the memory beyond a context that was asked for, or more if even the longest sequences need it.
        token_bytes = cache_bytes_per_token(specs, cache.kv_format or "f16")
        self._ratio = cache.block_size * max(token_bytes / (self._slot_bytes or 1), _STATES_PER_SEAT / context)

    def beside(self, count: int) -> int | None:
        if not self._slot_bytes:
            return None
        return self._asked or min(self._most, _LEAST_STATES + int(max(0, count - self._promised) * self._ratio))


def drafter_bytes(model: Model, formats: Formats, demand: Demand) -> int:
    """What the target of a draft model leaves free for it."""
    stage, tokens = (
        Stage(model, range(len(model.layers))),
        min(demand.max_model_len or model.max_positions, _DRAFTED_TOKENS),
    )
    cache = tokens * cache_bytes_per_token(stage.attention_specs, "f16")
    states = _LEAST_STATES * sum(4 * spec.state_floats for spec in stage.state_specs)
    return packed_bytes(stage.weights, formats) + _scratch_bytes(stage, demand) + cache + states


def _scratch_bytes(stage: Stage, demand: Demand) -> int:
    widest = max(
        weight.outputs * (_USUAL_TOP_K if weight.num_experts else 1)
        for weight in stage.weights
        if weight.role == "layer"
    )
    rows = _step_tokens(demand, demand.max_model_len or stage.model.max_positions)
    # Some eight float32 buffers are live in a layer, and the head holds about 128 rows of logits.
    return 4 * (8 * widest * rows + 128 * stage.model.vocab_size * stage.is_last)


def _allowance(ranks: Sequence[Placed], formats: Formats, least: CacheConfig, demand: Demand) -> int:
    """The bytes of cache for ranks that share one memory."""
    place, weights = ranks[0][1], [weight for stage, _ in ranks for weight in stage.weights]
    memory, least_bytes = int(place.memory * (least.memory_utilization or 1)), cache_bytes(ranks, least)
    scratch = (
        _PROCESS_BYTES
        + demand.taken_bytes
        + sum(_scratch_bytes(stage, demand) + each.overhead for stage, each in ranks)
    )
    room, weight_bytes = memory - scratch - least_bytes, packed_bytes(weights, formats)
    if weight_bytes > room:
        small = {name: kept for name, kept in formats.stored.items() if kept in FOUR_BIT_FORMATS}
        fitting = [name for name in ("q8", "q4") if packed_bytes(weights, Formats(name, small)) <= room]
        advice = f"it would fit with -q {fitting[0]}" if fitting else "it would not fit with -q q4 either"
        if place.device != "cpu":
            advice = "spread it over more devices with tensor_parallel_size"
        if (
            least.blocks_for(None) * least.block_size >= _LEAST_USEFUL_TOKENS + least.block_size
            and weight_bytes < room + least_bytes
        ):
            advice = "ask for a smaller cache or max_model_len"
        raise ConfigError(
            f"the model needs {format_size(memory - room + weight_bytes)} ({format_size(weight_bytes)} of weights,"
            f" {format_size(least_bytes)} of cache) but may use {format_size(memory)} of memory; {advice}"
        )
    share = 1 if least.memory_utilization else _DEFAULT_RAM_SHARE if place.device == "cpu" else _DEFAULT_DEVICE_SHARE
    return least_bytes + int((room - weight_bytes) * share)
