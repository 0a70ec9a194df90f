"""The configurations that the parts of an engine take. Each checks its own fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.config.checks import require_choices, require_positive
from treadle.errors import ConfigError

WeightFormat = Literal["f32", "f16", "bf16", "q8", "q6", "q5", "q4"]
Quantization = Literal["q8", "q6", "q5", "q4", None]
CacheFormat = Literal["f32", "f16", "q8", "q8r"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
CacheType = Literal["paged", "static"]
BackendName = Literal["auto", "native", "torch"]
# vLLM's "mp" and "uni" mean what None does: every rank is on this host.
ExecutorName = Literal["ray", "mp", "uni", None]

_MAX_THREADS = 1024
_MAX_RANKS = 256
_BLOCK_SIZE_STEP = 16
_MAX_BLOCK_SIZE = 4096
# A step reads a sequence's state from one slot and may write it to another.
_MIN_STATE_SLOTS = 2
_MAX_STATE_SLOTS = 1 << 20
_MAX_DRAFT_TOKENS = 64
_MAX_LOOKUP = 16


@dataclass(frozen=True)
class ModelConfig:
    """A model's config.json, and the format in which its matrices are kept."""

    hf_config: Mapping[str, Any]
    weight_format: WeightFormat = "bf16"

    def __post_init__(self) -> None:
        require_choices(self)


@dataclass(frozen=True)
class DistConfig:
    """What does the work, and how it is laid out over ranks and threads."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    # For each host. The ranks that work there at the same time divide them.
    num_threads: int | None = None
    distributed_executor_backend: ExecutorName = None
    backend: BackendName = "auto"

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "tensor_parallel_size", "pipeline_parallel_size", "num_threads")
        if self.num_threads is not None and self.num_threads > _MAX_THREADS:
            raise ConfigError(f"num_threads is at most {_MAX_THREADS}, not {self.num_threads}")
        if self.num_ranks > _MAX_RANKS:
            raise ConfigError(f"tensor_parallel_size times pipeline_parallel_size is at most {_MAX_RANKS}")

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


@dataclass(frozen=True)
class CacheEvictionConfig:
    """Caps the cache of each sequence, at a loss. The sizes are in tokens, and multiples of the block size."""

    start_size: int = 32
    recent_size: int = 128
    max_cache_size: int = 672
    aggregation: Literal["sum", "norm_sum"] = "norm_sum"

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "start_size", "recent_size", "max_cache_size")
        if self.start_size + self.recent_size > self.max_cache_size:
            raise ConfigError(f"start_size and recent_size together exceed max_cache_size={self.max_cache_size}")


@dataclass(frozen=True)
class CacheConfig:
    """The KV cache to make. Its size is the first given of `num_blocks`, `memory_bytes` and `memory_utilization`."""

    cache_type: CacheType = "paged"
    block_size: int = 16
    num_blocks: int | None = None
    memory_bytes: int | None = None
    memory_utilization: float | None = None
    # None keeps the format of the cache that this one replaces, and the first goes by the weights.
    kv_format: Literal[CacheFormat, None] = None
    enable_prefix_caching: bool = True
    # The layers with a sliding window have blocks of their own. None chooses their number to go with the others'.
    num_window_blocks: int | None = None
    eviction: CacheEvictionConfig | None = None
    # Recurrent layers take a slot for each running sequence, and keep snapshots in the others. None chooses as above.
    num_state_slots: int | None = None

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "block_size", "num_blocks", "memory_bytes", "num_window_blocks", "num_state_slots")
        if self.num_state_slots is not None and not _MIN_STATE_SLOTS <= self.num_state_slots <= _MAX_STATE_SLOTS:
            raise ConfigError(
                f"num_state_slots must be from {_MIN_STATE_SLOTS} to {_MAX_STATE_SLOTS}, not {self.num_state_slots}"
            )
        if self.block_size % _BLOCK_SIZE_STEP or self.block_size > _MAX_BLOCK_SIZE:
            raise ConfigError(
                f"block_size must be a multiple of {_BLOCK_SIZE_STEP} up to {_MAX_BLOCK_SIZE}, not {self.block_size}"
            )
        share = self.memory_utilization
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        if self.eviction:
            self._check_eviction()

    def _check_eviction(self) -> None:
        if self.cache_type == "static":
            raise ConfigError("cache_eviction needs the paged cache, and cache_type is 'static'")
        for name in ("start_size", "recent_size", "max_cache_size"):
            if getattr(self.eviction, name) % self.block_size:
                raise ConfigError(f"cache_eviction's {name} must be a multiple of block_size={self.block_size}")

    def resident_tokens(self, length: int) -> int:
        """The most tokens that a sequence of this length ever has in the cache."""
        return min(length, self.eviction.max_cache_size + self.block_size) if self.eviction else length

    def blocks_for(self, window: int | None) -> int:
        """The number of blocks of a layer with this window, or with none. It is 0 until the sizes are settled."""
        return (self.num_window_blocks if window else self.num_blocks) or 0


@dataclass(frozen=True)
class DiskCacheConfig:
    """Where the prefix cache is kept beyond memory, and how much of the disk it may take."""

    path: Path
    max_bytes: int


@dataclass(frozen=True)
class SchedulerConfig:
    """How much work one step may have."""

    max_num_batched_tokens: int = 512
    max_num_seqs: int = 256
    enable_chunked_prefill: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "max_num_batched_tokens", "max_num_seqs")


@dataclass(frozen=True)
class PoolerConfig:
    """Overrides how a model pools, and gives defaults for the fields of `PoolingParams`."""

    pooling_type: Literal["CLS", "MEAN", "LAST", None] = None
    # vLLM's newer name for the same.
    seq_pooling_type: Literal["CLS", "MEAN", "LAST", None] = None
    use_activation: Literal[True, False, None] = None
    dimensions: int | None = None
    # vLLM's older name for `use_activation`.
    normalize: Literal[True, False, None] = None
    # In vLLM it chooses among a model's tasks. Here a model has one, which this has to be.
    task: Literal["embed", "classify", None] = None

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "dimensions")

    @property
    def activates(self) -> bool | None:
        return self.normalize if self.use_activation is None else self.use_activation

    @property
    def mode(self) -> str | None:
        return self.seq_pooling_type or self.pooling_type


@dataclass(frozen=True)
class SpeculativeConfig:
    """`EngineArgs.speculative_config`, checked. Without a `method`, a `model` is a draft model."""

    # The last three are vLLM's names for one method.
    method: Literal["none", "ngram", "draft_model", "mtp", "qwen3_5_mtp", "qwen3_next_mtp", None] = None
    # An upper limit. The engine drafts fewer if more would not save time.
    num_speculative_tokens: int = 16
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = _MAX_LOOKUP
    model: str | None = None
    revision: str | None = None
    quantization: Quantization = None

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
        if self.num_speculative_tokens > _MAX_DRAFT_TOKENS:
            raise ConfigError(f"num_speculative_tokens is at most {_MAX_DRAFT_TOKENS}")
        if not self.prompt_lookup_min <= self.prompt_lookup_max <= _MAX_LOOKUP:
            raise ConfigError(f"prompt_lookup_max must be from prompt_lookup_min to {_MAX_LOOKUP}")
        # This turns speculation off whatever else is given, so that one key does it.
        if self.method == "none":
            return
        if self.uses_predictor:
            if self.quantization or self.revision:
                raise ConfigError("the method 'mtp' takes no quantization or revision: its layer has the model's")
            return
        uses_ngrams = self.method == "ngram"
        if (uses_ngrams and self.model) or not (uses_ngrams or self.model):
            raise ConfigError("speculative_config needs either the method 'ngram' or 'mtp', or a model to draft with")

    @property
    def uses_predictor(self) -> bool:
        """Whether it drafts with the model's own layer for multi-token prediction."""
        return self.method is not None and self.method.endswith("mtp")
