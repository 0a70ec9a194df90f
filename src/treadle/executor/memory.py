"""Decides, before any weight is read, whether a model fits and how large its cache is."""

from dataclasses import dataclass, replace

from treadle.backends.cpu.backend import cache_bytes_per_token
from treadle.backends.cpu.weights import packed_bytes
from treadle.config import CacheConfig, SchedulerConfig, WeightFormat
from treadle.errors import ConfigError
from treadle.executor import machine
from treadle.models.model import Model

# The interpreter, the tokenizer, requests, and a slice of a tensor on its way in.
_PROCESS_BYTES = 400 << 20
# Unless told otherwise the cache leaves half of the spare memory to the rest of the machine.
_DEFAULT_CACHE_SHARE = 0.5
_LEAST_USEFUL_TOKENS = 512
_MAX_TOKENS = 1 << 30


def format_size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


@dataclass(frozen=True)
class Demand:
    """The work that the memory has to serve."""

    scheduler: SchedulerConfig = SchedulerConfig()
    max_model_len: int | None = None


def _scratch_bytes(model: Model, demand: Demand) -> int:
    widest = max(weight.outputs for weight in model.weights if weight.role == "layer")
    rows = demand.scheduler.max_num_batched_tokens
    if not demand.scheduler.enable_chunked_prefill:
        rows += demand.max_model_len or model.max_positions
    # Some eight float32 buffers are live in a layer, and the head holds about 128 rows of logits.
    return _PROCESS_BYTES + 4 * (8 * widest * rows + 128 * model.vocab_size)


def size_cache(model: Model, weight_format: WeightFormat, cache: CacheConfig, demand: Demand) -> CacheConfig:
    """Returns `cache` with its format and its number of blocks settled."""
    context = demand.max_model_len or model.max_positions
    if context > model.max_positions:
        raise ConfigError(f"max_model_len is {context}, but the model's context is {model.max_positions} tokens")
    kv_format = cache.kv_format or "f16"
    block_bytes = cache.block_size * cache_bytes_per_token(model.attention_specs, kv_format)
    fixed_blocks = cache.num_blocks or (cache.memory_bytes and max(1, cache.memory_bytes // block_bytes))
    least_tokens = demand.max_model_len or min(context, _LEAST_USEFUL_TOKENS)
    least_blocks = fixed_blocks or -(-least_tokens // cache.block_size)
    if least_blocks * cache.block_size < (demand.max_model_len or 0):
        raise ConfigError(f"max_model_len is {context}, but the cache holds {least_blocks * cache.block_size} tokens")

    memory = int(machine.usable_memory() * (cache.memory_utilization or 1))
    room = memory - _scratch_bytes(model, demand) - least_blocks * block_bytes
    weight_bytes = packed_bytes(model.weights, weight_format)
    if weight_bytes > room:
        fitting = [name for name in ("q8", "q4") if packed_bytes(model.weights, name) <= room]
        advice = f"it would fit with -q {fitting[0]}" if fitting else "it would not fit with -q q4 either"
        if (fixed_blocks or demand.max_model_len) and weight_bytes < room + least_blocks * block_bytes:
            advice = "ask for a smaller cache or max_model_len"
        raise ConfigError(
            f"the model needs {format_size(memory - room + weight_bytes)} ({format_size(weight_bytes)} of weights,"
            f" {format_size(least_blocks * block_bytes)} of cache) but may use {format_size(memory)} of memory; "
            + advice
        )
    if fixed_blocks:
        return replace(cache, num_blocks=fixed_blocks, kv_format=kv_format)

    spare_blocks = int((room - weight_bytes) * (1 if cache.memory_utilization else _DEFAULT_CACHE_SHARE)) // block_bytes
    sequences = 1 if cache.cache_type == "static" else max(demand.scheduler.max_num_seqs, 16)
    useful_blocks = min(sequences * -(-context // cache.block_size), _MAX_TOKENS // cache.block_size)
    return replace(cache, num_blocks=min(least_blocks + spare_blocks, useful_blocks), kv_format=kv_format)
