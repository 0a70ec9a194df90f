"""The engine's arguments as users give them, and how they divide into the configurations of its parts."""

from dataclasses import dataclass, field, fields
from os import PathLike, fspath, path
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from treadle.config.checks import parse_count, parse_nested, require_choices, require_positive
from treadle.config.flags import add_to_parser, engine_flags
from treadle.config.images import ImageConfig, image_limit, parse_domains, parse_folder
from treadle.config.lora import LoraConfig
from treadle.config.parts import (
    BackendName,
    CacheConfig,
    CacheEvictionConfig,
    CacheFormat,
    CacheType,
    DiskCacheConfig,
    DistConfig,
    ExecutorName,
    LogprobsMode,
    PoolerConfig,
    Quantization,
    SchedulerConfig,
    SpeculativeConfig,
)
from treadle.config.vllm_args import VLLM_ARGS, is_unused_vllm_arg, with_newer_names
from treadle.errors import ConfigError

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

_KV_FORMATS: dict[str, CacheFormat] = {"float32": "f32", "float16": "f16", "int8": "q8"}
# vLLM's words for the longest context that fits, which is the default here.
_AUTOMATIC_CONTEXT = (-1, "-1", "auto")
_MAX_SECONDS = 1_000_000
# vLLM's, since programs written for it may count on having one.
_DEFAULT_MODEL_OF_PARSERS = "Qwen/Qwen3-0.6B"


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def _cache_size(name: str, given: int | str) -> int:
    size = parse_count(name, given)
    if type(size) is not int or size < 0:
        raise ConfigError(f"{name} must be a size such as 32G, or 0, not {size!r}")
    return size


@dataclass(init=False)
class EngineArgs:
    """Everything that configures an engine. These are also the keywords of `LLM` and the command line's flags."""

    model: str
    revision: str | None = _option(None, "A branch, tag or commit of a Hub model.")
    tokenizer: str | None = _option(None, "Take the tokenizer from this Hub name, folder or GGUF file.")
    download_dir: str | None = _option(None, "Where Hub models are kept.")
    hf_token: str | None = field(default=None, repr=False, metadata={"help": "A token for gated Hub models."})
    hf_overrides: dict[str, Any] | None = _option(None, "Values that replace those of config.json.")
    quantization: Quantization = _option(None, "Quantise the weights at load.")
    calibration: str = _option("self", "What q4, q5 and q6 are fitted to: the model's own text, none, or a text file.")
    weight_cache_bytes: int | str = _option("32G", "The disk that saved quantised weights may take; 0 turns that off.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32"] = _option(
        "auto", "float32 keeps everything in float32; the others convert weights on the torch back end only."
    )
    kv_cache_dtype: Literal["auto", "float16", "float32", "int8"] = _option(
        "auto", "auto is integers for quantised weights, and otherwise float16, unless dtype is float32."
    )
    max_model_len: int | str | None = _option(None, "The most tokens in a prompt and its answer, such as 8k, or auto.")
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
    max_grammar_compile_seconds: float = _option(1.5, "The CPU time in which a request's grammar has to compile.")
    max_grammar_memory_bytes: int | str = _option("256M", "The memory in which a request's grammar has to compile.")
    max_grammar_mask_seconds: float = _option(1.0, "The CPU time that a request's masks may take beyond the usual.")
    reasoning_parser: str | None = _option(None, "How reasoning is marked, if the chat template does not show it.")
    speculative_config: dict[str, Any] | None = _option(
        None, '{"method": "ngram"}, which generate, chat and serve default to; {"model": NAME}; or {"method": "none"}.'
    )
    cache_eviction: CacheEvictionConfig | dict[str, Any] | None = _option(
        None, "Caps each sequence's cache, at a loss; {} takes the defaults."
    )
    trust_special_tokens: bool = _option(False, "Read special tokens in messages and tools as tokens, not as text.")
    prefix_cache_dir: str | None = _option(None, "Keep the prefix cache in this folder too. It then holds prompts.")
    prefix_cache_bytes: int | str = _option("16G", "The disk that prefix_cache_dir may take; 0 turns that off.")
    generation_config: Literal["auto", "vllm"] = _option("auto", "vllm leaves out the model's own sampling defaults.")
    runner: Literal["auto", "generate", "pooling"] = _option("auto", "auto goes by the checkpoint.")
    convert: Literal["auto", "none", "embed", "classify"] = _option(
        "auto", "Use the model as an embedder, or a decoder as a reranker that answers yes or no."
    )
    pooler_config: PoolerConfig | dict[str, Any] | None = _option(
        None, 'Overrides how the model pools, such as {"pooling_type": "MEAN"}.'
    )
    limit_mm_per_prompt: dict[str, Any] | str | None = _option(
        None, 'The most images in a prompt, such as {"image": 100}, which is the default.'
    )
    mmproj: str | None = _option(None, "A GGUF model's vision encoder: a path, or a file of the model's repository.")
    mm_processor_kwargs: dict[str, Any] | None = _option(None, "Values that replace those of preprocessor_config.json.")
    language_model_only: bool = _option(False, "Take no images.")
    allowed_media_domains: list[str] | None = _option(None, "The hosts that images may be fetched from.")
    allowed_local_media_path: str | None = _option(None, "The folder that the file URLs of images may point into.")
    max_image_bytes: int | str = _option("128M", "The largest file of an image.")
    max_image_pixels: int | str = _option("80m", "The most pixels in an image.")
    max_total_image_bytes: int | str = _option("512M", "The most bytes in the files of a prompt's images.")
    max_total_image_pixels: int | str = _option("1g", "The most pixels in a prompt's images.")
    max_image_fetch_seconds: float = _option(30.0, "The time in which all of a prompt's images have to be fetched.")
    image_cache_bytes: int | str = _option("256M", "The memory that encoded images may take; 0 keeps none.")
    logprobs_mode: LogprobsMode = _option("raw_logprobs", "processed is the distribution that a token was drawn from.")
    enable_lora: bool = _option(False, "Let each request choose a LoRA adapter.")
    max_loras: int = _option(LoraConfig.max_loras, "The most adapters in one step.")
    max_lora_rank: int = _option(LoraConfig.max_lora_rank, "The greatest rank that an adapter may have.")
    max_cpu_loras: int | None = _option(None, "How many adapters stay in memory once read; max_loras at least.")

    def __init__(self, model: str, **options: Any) -> None:
        self.model = str(model)
        known = {declared.name for declared in fields(self)}
        for name, value in with_newer_names(options).items():
            # None asks for the default, whatever the option.
            if value is None or is_unused_vllm_arg(name, value):
                continue
            if name not in known:
                raise ConfigError(f"the engine argument {name!r} is not supported")
            # A NumPy scalar becomes a plain one.
            setattr(self, name, value.item() if hasattr(value, "item") else value)
        self.device = str(self.device)
        if str(self.dtype) == "float":
            self.dtype = "float32"
        require_choices(self)
        if self.max_model_len in _AUTOMATIC_CONTEXT:
            self.max_model_len = None
        self.max_model_len = parse_count("max_model_len", self.max_model_len)
        self.kv_cache_memory_bytes = parse_count("kv_cache_memory_bytes", self.kv_cache_memory_bytes)
        require_positive(self, "max_model_len", "kv_cache_memory_bytes", "num_kv_blocks")
        if not isinstance(self.max_logprobs, int) or self.max_logprobs < -1:
            raise ConfigError(f"max_logprobs must be an integer from -1 up, not {self.max_logprobs!r}")
        self.max_grammar_memory_bytes = self.grammar_memory_limit
        require_positive(self, "max_grammar_memory_bytes")
        for name in ("max_grammar_compile_seconds", "max_grammar_mask_seconds", "max_image_fetch_seconds"):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or not 0 < seconds <= _MAX_SECONDS:
                raise ConfigError(f"{name} must be above 0 and at most {_MAX_SECONDS}, not {seconds!r}")
        if not isinstance(self.seed, int | None):
            raise ConfigError(f"seed must be an integer, not {self.seed!r}")
        if self.dtype == "float32" and self.quantization:
            raise ConfigError("dtype='float32' keeps the weights unquantised, so it cannot go with a quantization")
        self._check_calibration()
        if self.mmproj is not None:
            if not isinstance(self.mmproj, str | PathLike) or not self.mmproj or "\0" in str(self.mmproj):
                raise ConfigError(f"mmproj must be the path or the name of a file, not {self.mmproj!r:.60}")
            self.mmproj = fspath(self.mmproj)
        self.weight_cache_bytes = self.weight_cache_limit
        self.prefix_cache_bytes = _cache_size("prefix_cache_bytes", self.prefix_cache_bytes)
        self.image_cache_bytes = self.image_cache_limit
        if not isinstance(self.hf_overrides, dict | None):
            raise ConfigError("hf_overrides must be a dictionary")
        # The parts check their own fields, and a mistake should show before any download.
        self.dist_config()
        self.cache_config()
        self.disk_cache_config()
        self.scheduler_config()
        self.speculation()
        self.pooler()
        self.lora_config()
        self.image_config()
        image_limit(self.limit_mm_per_prompt)
        if not isinstance(self.mm_processor_kwargs, dict | None):
            raise ConfigError("mm_processor_kwargs must be a dictionary")

    def _check_calibration(self) -> None:
        if not isinstance(self.calibration, str | PathLike):
            raise ConfigError(f"calibration must be 'self', 'none' or a text file's path, not {self.calibration!r}")
        self.calibration = fspath(self.calibration)
        if self.calibration not in ("self", "none") and self.quantization in (None, "q8"):
            raise ConfigError(f"calibration={self.calibration!r} needs the quantization q4, q5 or q6")

    @classmethod
    def add_cli_args(cls, parser: "ArgumentParser") -> "ArgumentParser":
        """Adds a flag for each argument. What the parser returns suits `from_cli_args`, and `LLM(**vars(args))`."""
        parser.add_argument(
            "--model", default=_DEFAULT_MODEL_OF_PARSERS, help="A Hugging Face name, a folder or a GGUF file."
        )
        add_to_parser(parser, engine_flags(cls))
        return parser

    @classmethod
    def from_cli_args(cls, args: "Namespace") -> Self:
        """The program's own flags are passed over."""
        known = {declared.name for declared in fields(cls)} | VLLM_ARGS.keys()
        return cls(**{name: value for name, value in vars(args).items() if name in known})

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**vars(self), **changes})

    @property
    def context_limit(self) -> int | None:
        return parse_count("max_model_len", self.max_model_len)

    @property
    def grammar_memory_limit(self) -> int:
        return cast(int, parse_count("max_grammar_memory_bytes", self.max_grammar_memory_bytes))

    @property
    def weight_cache_limit(self) -> int:
        return _cache_size("weight_cache_bytes", self.weight_cache_bytes)

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else image_limit(self.limit_mm_per_prompt)

    @property
    def image_cache_limit(self) -> int:
        return _cache_size("image_cache_bytes", self.image_cache_bytes)

    def image_config(self) -> ImageConfig:
        names = ("max_image_bytes", "max_image_pixels", "max_total_image_bytes", "max_total_image_pixels")
        return ImageConfig(
            **{name: cast(int, parse_count(name, getattr(self, name))) for name in names},
            max_image_fetch_seconds=self.max_image_fetch_seconds,
            domains=parse_domains(self.allowed_media_domains),
            folder=parse_folder(self.allowed_local_media_path),
        )

    def dist_config(self) -> DistConfig:
        return DistConfig(
            tensor_parallel_size=self.tensor_parallel_size,
            pipeline_parallel_size=self.pipeline_parallel_size,
            num_threads=self.num_threads,
            distributed_executor_backend=self.distributed_executor_backend,
            backend=self.backend,
        )

    def cache_config(self) -> CacheConfig:
        is_all_float32 = self.kv_cache_dtype == "auto" and self.dtype == "float32"
        return CacheConfig(
            cache_type=self.cache_type,
            block_size=self.block_size,
            num_blocks=self.num_kv_blocks,
            memory_bytes=parse_count("kv_cache_memory_bytes", self.kv_cache_memory_bytes),
            memory_utilization=self.gpu_memory_utilization,
            kv_format="f32" if is_all_float32 else _KV_FORMATS.get(self.kv_cache_dtype),
            enable_prefix_caching=self.enable_prefix_caching,
            eviction=parse_nested("cache_eviction", CacheEvictionConfig, self.cache_eviction),
            num_state_slots=self.num_state_slots,
        )

    def disk_cache_config(self) -> DiskCacheConfig | None:
        given = self.prefix_cache_dir
        max_bytes = _cache_size("prefix_cache_bytes", self.prefix_cache_bytes)
        if given is None or not max_bytes:
            return None
        if not isinstance(given, str | PathLike) or not given or "\0" in str(given):
            raise ConfigError(f"prefix_cache_dir must be the path of a folder, not {given!r}")
        folder = Path(path.expanduser(given)).absolute()  # noqa: PTH111
        if path.isfile(folder):  # noqa: PTH113
            raise ConfigError(f"prefix_cache_dir must be a folder, and {given} is a file")
        if not self.enable_prefix_caching:
            raise ConfigError("prefix_cache_dir cannot go with enable_prefix_caching=False")
        if self.cache_type == "static":
            raise ConfigError("prefix_cache_dir needs the paged cache, and cache_type is 'static'")
        return DiskCacheConfig(folder, max_bytes)

    def scheduler_config(self) -> SchedulerConfig:
        return SchedulerConfig(self.max_num_batched_tokens, self.max_num_seqs, self.enable_chunked_prefill)

    def lora_config(self) -> LoraConfig | None:
        return LoraConfig(self.max_loras, self.max_lora_rank, self.max_cpu_loras) if self.enable_lora else None

    def pooler(self) -> PoolerConfig | None:
        return parse_nested("pooler_config", PoolerConfig, self.pooler_config)

    def speculation(self) -> SpeculativeConfig | None:
        config = parse_nested("speculative_config", SpeculativeConfig, self.speculative_config)
        return None if config is None or config.method == "none" else config


AsyncEngineArgs = EngineArgs
