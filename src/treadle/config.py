"""The engine's arguments, and the narrower configurations that its parts take."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

from treadle.errors import ConfigError

WeightFormat = Literal["f32", "f16", "bf16", "q8", "q4"]
CacheFormat = Literal["f32", "f16", "q8"]
CacheType = Literal["paged", "static"]
BackendName = Literal["auto", "native", "torch"]
# vLLM's "mp" and "uni" mean what None does: every rank is on this host.
ExecutorName = Literal["ray", "mp", "uni", None]

# vLLM's keywords that cannot change a result here, with the types of their flags.
_IGNORED_VLLM_ARGS = {
    "compilation_config": str,
    "disable_custom_all_reduce": bool,
    "disable_log_requests": bool,
    "disable_log_stats": bool,
    "enable_log_requests": bool,
    "enforce_eager": bool,
    "max_seq_len_to_capture": int,
    "swap_space": float,
    "trust_remote_code": bool,
    "use_tqdm_on_load": bool,
}
# And its keywords that could, at the values that ask for nothing.
_NEUTRAL_VLLM_ARGS: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0.0,),
    "enable_lora": (False,),
    "generation_config": ("auto",),
    "load_format": ("auto", "safetensors"),
    "runner": ("auto", "generate"),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto",),
}
VLLM_ARGS = _IGNORED_VLLM_ARGS | {name: type(values[0]) for name, values in _NEUTRAL_VLLM_ARGS.items()}
_KV_FORMATS: dict[str, CacheFormat] = {"float32": "f32", "int8": "q8"}
_MAX_THREADS = 1024
_MAX_RANKS = 256
_MAX_STATE_SLOTS = 1 << 20
_MAX_DRAFT_TOKENS, _MAX_LOOKUP = 64, 16

Config = TypeVar("Config")


def _require_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and (type(value) is not int or value < 1):
            raise ConfigError(f"{name} must be a positive integer, not {value!r}")


def _require_choices(config: Any) -> None:
    for declared in fields(config):
        value = getattr(config, declared.name)
        if get_origin(declared.type) is Literal and value not in get_args(declared.type):
            choices = ", ".join(map(repr, get_args(declared.type)))
            raise ConfigError(f"{declared.name}={value!r} is not supported; choose from {choices}")
        if declared.type is bool and value not in (True, False):
            raise ConfigError(f"{declared.name} must be True or False, not {value!r}")


def _parse_count(name: str, value: int | str | None) -> int | None:
    """Reads "8k" as 8000 and "8K" as 8192, as vLLM does."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", value.strip())
    if not match:
        raise ConfigError(f"{name} must be a number such as 4096 or 8k, not {value!r}")
    digits, unit = match.groups()
    return round(float(digits) * float(1024 if unit.isupper() else 1000) ** " kmg".index(unit.lower() or " "))


def _nested(name: str, kind: type[Config], given: Any) -> Config | None:
    if given is None or isinstance(given, kind):
        return given
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name} must be a dictionary")
    known = [declared.name for declared in fields(kind)]  # type: ignore[arg-type]
    if unknown := [key for key, value in given.items() if key not in known and value is not None]:
        raise ConfigError(f"{name} has {unknown[0]!r}, which is not supported; these are: {', '.join(known)}")
    return kind(**{key: value for key, value in given.items() if value is not None})


@dataclass(frozen=True)
class ModelConfig:
    """A model's config.json, and the format in which its matrices are kept."""

    hf_config: Mapping[str, Any]
    weight_format: WeightFormat = "bf16"

    def __post_init__(self) -> None:
        _require_choices(self)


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
        _require_choices(self)
        _require_positive(self, "tensor_parallel_size", "pipeline_parallel_size", "num_threads")
        if (self.num_threads or 0) > _MAX_THREADS:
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
        _require_choices(self)
        _require_positive(self, "start_size", "recent_size", "max_cache_size")
        if self.start_size + self.recent_size > self.max_cache_size:
            raise ConfigError(f"start_size and recent_size together exceed max_cache_size={self.max_cache_size}")


@dataclass(frozen=True)
class CacheConfig:
    """The KV cache. Its size is the first given of `num_blocks`, `memory_bytes` and `memory_utilization`."""

    cache_type: CacheType = "paged"
    block_size: int = 16
    num_blocks: int | None = None
    memory_bytes: int | None = None
    memory_utilization: float | None = None
    # None keeps the format of the cache that this one replaces, and is float16 for the first.
    kv_format: Literal[CacheFormat, None] = None
    enable_prefix_caching: bool = True
    # The layers with a sliding window have blocks of their own. None chooses their number to go with the others'.
    num_window_blocks: int | None = None
    eviction: CacheEvictionConfig | None = None
    # Recurrent layers take a slot for each running sequence, and keep snapshots in the others. None chooses as above.
    num_state_slots: int | None = None

    def __post_init__(self) -> None:
        _require_choices(self)
        _require_positive(self, "block_size", "num_blocks", "memory_bytes", "num_window_blocks", "num_state_slots")
        if self.num_state_slots is not None and not 2 <= self.num_state_slots <= _MAX_STATE_SLOTS:
            raise ConfigError(f"num_state_slots must be from 2 to {_MAX_STATE_SLOTS}, not {self.num_state_slots}")
        if self.block_size % 16 or self.block_size > 4096:
            raise ConfigError(f"block_size must be a multiple of 16 up to 4096, not {self.block_size}")
        if (share := self.memory_utilization) is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        if self.eviction and self.cache_type == "static":
            raise ConfigError("cache_eviction needs the paged cache, and cache_type is 'static'")
        for name in ("start_size", "recent_size", "max_cache_size") if self.eviction else ():
            if getattr(self.eviction, name) % self.block_size:
                raise ConfigError(f"cache_eviction's {name} must be a multiple of block_size={self.block_size}")

    def resident_tokens(self, length: int) -> int:
        """The most that a sequence holds on its way to this length."""
        return min(length, self.eviction.max_cache_size + self.block_size) if self.eviction else length

    def blocks_for(self, window: int | None) -> int:
        """Those of a layer with this window, once the sizes are settled."""
        return (self.num_window_blocks if window else self.num_blocks) or 0


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_batched_tokens: int = 512
    max_num_seqs: int = 256
    enable_chunked_prefill: bool = True

    def __post_init__(self) -> None:
        _require_positive(self, "max_num_batched_tokens", "max_num_seqs")


@dataclass(frozen=True)
class SpeculativeConfig:
    """`EngineArgs.speculative_config`, checked. Without a `method`, a `model` is a draft model."""

    method: Literal["ngram", "draft_model", None] = None
    # The most; the engine drafts as many as pay.
    num_speculative_tokens: int = 16
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 4
    model: str | None = None
    revision: str | None = None
    quantization: Literal["q8", "q4", None] = None

    def __post_init__(self) -> None:
        _require_choices(self)
        _require_positive(self, "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
        if self.num_speculative_tokens > _MAX_DRAFT_TOKENS:
            raise ConfigError(f"num_speculative_tokens is at most {_MAX_DRAFT_TOKENS}")
        if not self.prompt_lookup_min <= self.prompt_lookup_max <= _MAX_LOOKUP:
            raise ConfigError(f"prompt_lookup_max must be from prompt_lookup_min to {_MAX_LOOKUP}")
        if (self.method == "ngram") == bool(self.model):
            raise ConfigError("speculative_config needs either the method 'ngram' or a model to draft with")


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(init=False)
class EngineArgs:
    """Everything that configures an engine. These are also the keywords of `LLM` and the command line's flags."""

    model: str
    revision: str | None = _option(None, "A branch, tag or commit of a Hub model.")
    tokenizer: str | None = _option(None, "Take the tokenizer from this Hub name, folder or GGUF file.")
    download_dir: str | None = _option(None, "Where Hub models are kept.")
    hf_token: str | None = field(default=None, repr=False, metadata={"help": "A token for gated Hub models."})
    hf_overrides: dict[str, Any] | None = _option(None, "Values that replace those of config.json.")
    quantization: Literal["q8", "q4", None] = _option(None, "Quantise the weights at load.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32"] = _option(
        "auto", "float32 keeps everything in float32; the others convert weights on the torch back end only."
    )
    kv_cache_dtype: Literal["auto", "float16", "float32", "int8"] = _option(
        "auto", "auto is float16, unless dtype is float32."
    )
    max_model_len: int | str | None = _option(None, "The most tokens in a prompt and its answer, such as 8k.")
    cache_type: CacheType = _option("paged", "static serves one sequence at a time.")
    block_size: int = _option(CacheConfig.block_size, "Tokens in a cache block, a multiple of 16.")
    kv_cache_memory_bytes: int | str | None = _option(None, "The cache's size in bytes, such as 4G.")
    num_kv_blocks: int | None = _option(None, "The cache's size in blocks.")
    num_state_slots: int | None = _option(None, "For a hybrid model: the states of running sequences, and snapshots.")
    gpu_memory_utilization: float | None = _option(None, "The share of memory for weights and cache together.")
    max_num_batched_tokens: int = _option(SchedulerConfig.max_num_batched_tokens, "The most tokens in a step.")
    max_num_seqs: int = _option(SchedulerConfig.max_num_seqs, "The most sequences that run at once.")
    enable_prefix_caching: bool = _option(True, "Reuse the cache of earlier requests.")
    enable_chunked_prefill: bool = _option(True, "Spread a long prompt over several steps.")
    scheduling_policy: Literal["fcfs", "priority"] = _option("fcfs", "priority serves lower numbers first.")
    num_threads: int | None = _option(None, "For each host; the default is one for each usable physical core.")
    device: str = _option("cpu", "cpu, or a torch device such as cuda; auto takes a GPU if torch has one.")
    backend: BackendName = _option("auto", "auto is native on the CPU and torch elsewhere.")
    tensor_parallel_size: int = _option(1, "Ranks that share each layer.")
    pipeline_parallel_size: int = _option(1, "Stages that the layers are split into.")
    distributed_executor_backend: ExecutorName = _option(None, "ray places the ranks on a Ray cluster.")
    seed: int | None = _option(None, "Makes requests without a seed of their own repeatable.")
    max_logprobs: int = _option(20, "The most log-probabilities that a request may ask for; -1 is no limit.")
    reasoning_parser: str | None = _option(None, "How reasoning is marked, if the chat template does not show it.")
    speculative_config: dict[str, Any] | None = _option(None, 'Such as {"method": "ngram"}, or {"model": NAME}.')
    cache_eviction: CacheEvictionConfig | dict[str, Any] | None = _option(
        None, "Caps each sequence's cache, at a loss; {} takes the defaults."
    )

    def __init__(self, model: str, **options: Any) -> None:
        self.model = str(model)
        known = {declared.name for declared in fields(self)}
        for name, value in options.items():
            # None asks for the default, whatever the option.
            if value is None or name in _IGNORED_VLLM_ARGS or (name in VLLM_ARGS and value in _NEUTRAL_VLLM_ARGS[name]):
                continue
            if name not in known:
                raise ConfigError(f"the engine argument {name!r} is not supported")
            # A NumPy scalar becomes a plain one.
            setattr(self, name, value.item() if hasattr(value, "item") else value)
        self.device = str(self.device)
        self.dtype = "float32" if str(self.dtype) == "float" else self.dtype
        _require_choices(self)
        self.max_model_len = _parse_count("max_model_len", self.max_model_len)
        self.kv_cache_memory_bytes = _parse_count("kv_cache_memory_bytes", self.kv_cache_memory_bytes)
        _require_positive(self, "max_model_len", "kv_cache_memory_bytes", "num_kv_blocks")
        if not isinstance(self.max_logprobs, int) or self.max_logprobs < -1:
            raise ConfigError(f"max_logprobs must be an integer from -1 up, not {self.max_logprobs!r}")
        if not isinstance(self.seed, int | None):
            raise ConfigError(f"seed must be an integer, not {self.seed!r}")
        if self.dtype == "float32" and self.quantization:
            raise ConfigError("dtype='float32' keeps the weights unquantised, so it cannot go with a quantization")
        if not isinstance(self.hf_overrides, dict | None):
            raise ConfigError("hf_overrides must be a dictionary")
        # The parts check their own fields, and a mistake should show before any download.
        self.dist_config(), self.cache_config(), self.scheduler_config(), self.speculation()

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**vars(self), **changes})

    @property
    def context_limit(self) -> int | None:
        return _parse_count("max_model_len", self.max_model_len)

    def dist_config(self) -> DistConfig:
        return DistConfig(
            self.tensor_parallel_size,
            self.pipeline_parallel_size,
            self.num_threads,
            self.distributed_executor_backend,
            self.backend,
        )

    def cache_config(self) -> CacheConfig:
        kv_dtype = self.dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype
        return CacheConfig(
            self.cache_type,
            self.block_size,
            self.num_kv_blocks,
            _parse_count("kv_cache_memory_bytes", self.kv_cache_memory_bytes),
            self.gpu_memory_utilization,
            _KV_FORMATS.get(kv_dtype, "f16"),
            self.enable_prefix_caching,
            eviction=_nested("cache_eviction", CacheEvictionConfig, self.cache_eviction),
            num_state_slots=self.num_state_slots,
        )

    def scheduler_config(self) -> SchedulerConfig:
        return SchedulerConfig(self.max_num_batched_tokens, self.max_num_seqs, self.enable_chunked_prefill)

    def speculation(self) -> SpeculativeConfig | None:
        return _nested("speculative_config", SpeculativeConfig, self.speculative_config)


AsyncEngineArgs = EngineArgs
