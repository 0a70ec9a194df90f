"""Decides, before any weight is read, whether a model fits and how large its cache is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.backends.cpu.backend import cache_bytes_per_token
from treadle.backends.cpu.weights import packed_bytes
from treadle.config import CacheConfig, SchedulerConfig, WeightFormat
from treadle.errors import ConfigError
from treadle.models.model import Stage

# The interpreter, the tokenizer, requests, and a slice of a tensor on its way in.
_PROCESS_BYTES = 400 << 20
# Unless told otherwise the cache leaves half of the spare RAM to the rest of the machine. A GPU has no other use.
_DEFAULT_RAM_SHARE, _DEFAULT_DEVICE_SHARE = 0.5, 0.9
_LEAST_USEFUL_TOKENS = 512
_MAX_TOKENS = 1 << 30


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


Placed = tuple[Stage, Resources]


def size_cache(ranks: Sequence[Placed], weight_format: WeightFormat, cache: CacheConfig, demand: Demand) -> CacheConfig:
    """Returns `cache` with its format and its number of blocks settled. Every rank gets that number."""
    max_positions, kv_format = ranks[0][0].model.max_positions, cache.kv_format or "f16"
    context = demand.max_model_len or max_positions
    if context > max_positions:
        raise ConfigError(f"max_model_len is {context}, but the model's context is {max_positions} tokens")
    fixed_blocks = cache.num_blocks or (cache.memory_bytes and max(1, cache.memory_bytes // block_bytes(ranks, cache)))
    least_tokens = demand.max_model_len or min(context, _LEAST_USEFUL_TOKENS)
    least_blocks = fixed_blocks or -(-least_tokens // cache.block_size)
    if least_blocks * cache.block_size < (demand.max_model_len or 0):
        raise ConfigError(f"max_model_len is {context}, but the cache holds {least_blocks * cache.block_size} tokens")

    by_memory = defaultdict(list)
    for stage, resources in ranks:
        by_memory[resources.host, resources.device].append((stage, resources))
    spare_blocks = min(_spare_blocks(each, weight_format, cache, demand, least_blocks) for each in by_memory.values())
    sequences = 1 if cache.cache_type == "static" else max(demand.scheduler.max_num_seqs, 16)
    useful_blocks = min(sequences * -(-context // cache.block_size), _MAX_TOKENS // cache.block_size)
    return replace(
        cache, num_blocks=fixed_blocks or min(least_blocks + spare_blocks, useful_blocks), kv_format=kv_format
    )


def block_bytes(ranks: Sequence[Placed], cache: CacheConfig) -> int:
    specs = [spec for stage, _ in ranks for spec in stage.attention_specs]
    return cache.block_size * cache_bytes_per_token(specs, cache.kv_format or "f16")


def _scratch_bytes(stage: Stage, demand: Demand) -> int:
    widest = max(weight.outputs for weight in stage.weights if weight.role == "layer")
    rows = demand.scheduler.max_num_batched_tokens
    if not demand.scheduler.enable_chunked_prefill:
        rows += demand.max_model_len or stage.model.max_positions
    # Some eight float32 buffers are live in a layer, and the head holds about 128 rows of logits.
    return 4 * (8 * widest * rows + 128 * stage.model.vocab_size * stage.is_last)


def _spare_blocks(
    ranks: Sequence[Placed], weight_format: WeightFormat, cache: CacheConfig, demand: Demand, least_blocks: int
) -> int:
    """For ranks that share one memory."""
    place, weights = ranks[0][1], [weight for stage, _ in ranks for weight in stage.weights]
    memory, cache_bytes = int(place.memory * (cache.memory_utilization or 1)), least_blocks * block_bytes(ranks, cache)
    scratch = _PROCESS_BYTES + sum(_scratch_bytes(stage, demand) + each.overhead for stage, each in ranks)
    room, weight_bytes = memory - scratch - cache_bytes, packed_bytes(weights, weight_format)
    if weight_bytes > room:
        fitting = [name for name in ("q8", "q4") if packed_bytes(weights, name) <= room]
        advice = f"it would fit with -q {fitting[0]}" if fitting else "it would not fit with -q q4 either"
        if place.device != "cpu":
            advice = "spread it over more devices with tensor_parallel_size"
        if (cache.num_blocks or cache.memory_bytes or demand.max_model_len) and weight_bytes < room + cache_bytes:
            advice = "ask for a smaller cache or max_model_len"
        raise ConfigError(
            f"the model needs {format_size(memory - room + weight_bytes)} ({format_size(weight_bytes)} of weights,"
            f" {format_size(cache_bytes)} of cache) but may use {format_size(memory)} of memory; {advice}"
        )
    share = 1 if cache.memory_utilization else _DEFAULT_RAM_SHARE if place.device == "cpu" else _DEFAULT_DEVICE_SHARE
    return int((room - weight_bytes) * share) // block_bytes(ranks, cache)
