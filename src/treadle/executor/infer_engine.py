"""A model on its ranks. It runs the steps that it is given, and knows nothing of requests."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from treadle.cache_layout import CacheKind
from treadle.checkpoint import IMPLIED_KEY, Checkpoint, open_checkpoint, repository_of
from treadle.checkpoint.adapters.stored import StoredAdapter
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.tensors import check_shape
from treadle.checkpoint.versions import FileVersion
from treadle.config import CacheConfig, DistConfig, EngineArgs, ModelConfig, WeightFormat
from treadle.errors import CheckpointError, ConfigError, InvalidRequestError
from treadle.executor import weight_cache
from treadle.executor.adapters import Adapter
from treadle.executor.calibration import calibration_source
from treadle.executor.capabilities import capabilities_of
from treadle.executor.demand import Demand
from treadle.executor.identity import WeightsIdentity
from treadle.executor.inputs import check_adapter_slots, check_bounds, check_whole_texts, completed
from treadle.executor.loader import Loader, LoadRequest
from treadle.executor.memory import format_size
from treadle.executor.parameters import parameters_by_name, to_numpy
from treadle.executor.plan import LoadOptions
from treadle.executor.pooling_choice import choose_recipe
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks import settle_backend
from treadle.executor.residence import Residence
from treadle.models import family_source_hash, with_overrides
from treadle.models.model import Stage
from treadle.ops import SCORED_TOKEN, AttentionScores, Bytes, Floats, ModelInputs, SampledTokens
from treadle.quant.choice import name_formats
from treadle.version import __version__

if TYPE_CHECKING:
    from treadle.executor.adapter_matching import AdapterMatcher

# The hexadecimal digits that end a fingerprint.
FINGERPRINT_DIGITS = 12


class _RankState(Mapping[str, Floats]):
    """Checkpoint names to a rank's slices, which are fetched and unpacked to float32 on access."""

    def __init__(self, stage: Stage, read: Callable[[str], Floats]) -> None:
        self._names = dict.fromkeys(source.name for weight in stage.weights for source in weight.sources)
        self._read = read

    def __getitem__(self, name: str) -> Floats:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class InferEngine:
    """A model's weights and KV cache. The weights are zero until `load_param` fills them; `from_pretrained` does both.

    Only `from_pretrained` calibrates, so q4, q5 and q6 that are filled by hand equal those with `calibration="none"`.

    `plan` says what is in memory, and `reset_cache` keeps it current.
    """

    def __init__(
        self,
        model_config: ModelConfig,
        dist_config: DistConfig,
        device: str = "cpu",
        cache_config: CacheConfig | None = None,
        *,
        _request: LoadRequest | None = None,
    ) -> None:
        request = _request or _request_without_checkpoint(model_config, dist_config, str(device), cache_config)
        self._backend = capabilities_of(request.options.dist)
        self._backend.check(request.options.weight_format, request.options.cache)
        self._device = request.device
        self.cores = request.cores
        self._loader = Loader(request)
        self._ranks = self._loader.ranks
        # Also on garbage collection and at exit.
        self._close = weakref.finalize(self, self._loader.close)
        try:
            result = self._loader.load()
            self._identity = WeightsIdentity(self._ranks)
        except BaseException:
            self.close()
            raise
        self.residence = Residence(self._loader, self._identity)
        self.plan = result.plan
        self.model_config = replace(model_config, weight_format=self.plan.formats.default)
        self.cache_config = self.plan.cache_config
        self.sliding_window = self.plan.whole.window
        self._calibration = result.calibration
        self._family_source_hash = family_source_hash(request.hf_config)
        self._backend_name = result.backend_name
        self._weight_bytes_by_rank = result.weight_bytes_by_rank
        self.parameters = parameters_by_name(self.plan.whole)
        self._request = request
        self._names_by_rank = [parameters_by_name(rank.stage) for rank in self.plan.ranks]
        # It grows whenever a weight or the cache is replaced, after which nothing that was cached is valid.
        self.revision = 0
        self._entry_bytes_by_rank: dict[CacheKind, list[int]] = {}
        self._filled_slots: set[int] = set()

    @classmethod
    def from_pretrained(cls, model: str, **engine_args: Any) -> Self:
        args = EngineArgs(model, **engine_args)
        return load_executor(cls, request_for(open_checkpoint(repository_of(args)), args))

    @property
    def vocab_size(self) -> int:
        return self.plan.whole.model.vocab_size

    @property
    def num_kv_blocks(self) -> int:
        return self.plan.cache.num_blocks

    @property
    def max_model_len(self) -> int:
        return self.plan.max_model_len

    @property
    def weight_bytes(self) -> int:
        return sum(self._weight_bytes_by_rank)

    def get_dist_config(self) -> DistConfig:
        """With the back end and the number of threads as they were chosen."""
        return self.plan.dist_config

    def describe(self) -> str:
        """One line for start-up."""
        config = self.plan.dist_config
        cache = self.plan.cache
        parts = [self._backend_name]
        if config.tensor_parallel_size > 1:
            parts.append(f"{config.tensor_parallel_size} ranks")
        if config.pipeline_parallel_size > 1:
            parts.append(f"{config.pipeline_parallel_size} stages")
        parts.append(f"{config.num_threads} threads")
        parts.append(f"{self._format_names} weights ({format_size(self.weight_bytes)})")
        if not cache.holds_values:
            return ", ".join([*parts, f"{cache.kv_format} attention without a cache"])
        capacity = f"{cache.num_blocks * cache.block_size:,} tokens"
        if cache.num_state_slots:
            capacity += f" and {cache.num_state_slots} states"
        parts.append(f"{cache.kv_format} cache for {capacity} (up to {format_size(self.plan.cache_bytes)})")
        return ", ".join(parts)

    def fingerprint(self) -> str:
        """Identifies what logits depend on: the version, the back end, the formats, the ranks and every weight.

        The first call on files that are not from the Hub reads them whole. It may run beside steps, on another thread.
        """
        self.residence.require_nothing_lost()
        digest = hashlib.sha256(repr(self._settings_of_logits()).encode()).hexdigest()
        return f"treadle-{__version__}-{self._format_names}-{self.plan.cache.kv_format}-{digest[:FINGERPRINT_DIGITS]}"

    def cache_identity(self) -> str:
        """A hash of all that decides the bytes of `read_entries`, but for the tokens. It may read the files whole."""
        plan = self.plan
        settings = (
            __version__,
            weight_cache.LAYOUT_VERSION,
            self._settings_of_logits(),
            # These include the predictor's formats, since its keys and values lie in the same entries.
            [plan.formats.parts(weight) for weight in plan.whole.weights],
            [rank.stage.indices for rank in plan.ranks],
            plan.cache.kv_format,
            plan.cache.block_size,
        )
        return hashlib.sha256(repr(settings).encode()).hexdigest()

    def _settings_of_logits(self) -> tuple[object, ...]:
        plan = self.plan
        weights = plan.whole.without_predictor.weights
        return (
            self._identity.digest(self._read_from_all_ranks),
            {name: value for name, value in self.model_config.hf_config.items() if name != IMPLIED_KEY},
            # Some kinds of rope depend on max_model_len.
            plan.whole.ropes,
            [plan.formats.of(weight, source) for weight in weights for source in weight.sources],
            self._calibration,
            plan.dist_config.backend,
            self._device.partition(":")[0],
            # Pipeline stages give the same bits as one.
            plan.dist_config.tensor_parallel_size,
            (plan.cache.eviction, plan.cache.block_size) if plan.cache.eviction else None,
            *([plan.whole.model.pooler, plan.whole.has_cache] if plan.whole.model.pooler else []),
            *([self._family_source_hash] if self._family_source_hash else []),
        )

    def weight_file_hashes(self) -> list[str]:
        """The SHA-256 of each file that the weights came from, as it was at the load. It may read them whole."""
        return self._identity.file_hashes()

    def local_weight_files(self) -> list[FileVersion]:
        return self._identity.local_files()

    def load_param(self, name: str, tensor: Any) -> None:
        """Takes a whole NumPy or torch tensor under its checkpoint name. A wrong name or shape changes nothing."""
        array = to_numpy(name, tensor)
        parameter = self.parameters.get(name)
        if parameter is None:
            raise CheckpointError(f"the model has no tensor {name}")
        check_shape(name, array.shape, parameter.weight.shape_of(parameter.source))
        self.residence.require_weights()
        self.revision += 1
        try:
            self._ranks.call(RankWorker.load_param, name, array, only=self._ranks_with(name))
        finally:
            self._identity.note_replaced(parameter.source.name)
        self.residence.note_given(parameter.source.name)

    def sleep(self, discard_weights: bool) -> None:
        """Frees the cache, and moves the weights off a GPU or discards them. No step can run until both are awake."""
        self.revision += 1
        if discard_weights:
            self._filled_slots.clear()
        self.residence.sleep(self.plan, discard_weights)

    def wake_up(self, weights: bool, cache: bool) -> None:
        """Discarded weights are read from the checkpoint again, and the adapters' slots are then empty."""
        if weights:
            self.residence.wake_weights(self.plan)
        if cache:
            self.residence.wake_cache(self.plan)

    def match_adapter(self, stored: StoredAdapter, max_rank: int) -> Adapter:
        """Raises `CheckpointError` if it does not fit the model. It may run beside steps."""
        return self._adapter_matcher.match(stored, max_rank)

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        """Fills or empties one of the slots that `ModelInputs.adapter_slots` names.

        If the adapter cannot be packed, it raises `InvalidRequestError` and leaves the slot empty.
        """
        if slot < 0:
            raise ValueError(f"an adapter's slot must be 0 or more, not {slot}")
        self.residence.require_weights()
        self._filled_slots.discard(slot)
        if causes := [cause for cause in self._ranks.call(RankWorker.set_adapter, slot, adapter) if cause is not None]:
            self._ranks.call(RankWorker.set_adapter, slot, None)
            raise InvalidRequestError(f"the adapter cannot be used: {causes[0]}", "lora_request")
        if adapter:
            self._filled_slots.add(slot)

    def state_dict(self) -> list[Mapping[str, Floats]]:
        """One mapping for each rank."""
        return [
            _RankState(rank.stage, partial(self._read_from_rank, index)) for index, rank in enumerate(self.plan.ranks)
        ]

    def reset_cache(self, config: CacheConfig) -> None:
        """Replaces the KV cache with an empty one. The weights stay."""
        self.residence.require_ready()
        config = replace(config, kv_format=config.kv_format or self.plan.cache.kv_format)
        self.revision += 1
        self._entry_bytes_by_rank = {}
        self.plan = self._loader.replace_cache(self.plan, config)
        self.cache_config = self.plan.cache_config

    def copy_blocks(self, copies: Iterable[tuple[int, int]], *, windowed: bool = False) -> None:
        """Copies cache blocks, as (source, target), in order.

        `windowed` says that they are blocks of the layers with a sliding window. Without it, those blocks are numbered
        after the others.
        """
        cache = self.plan.cache
        full_copies = []
        window_copies = []
        for source, target in copies:
            if windowed:
                window_copies.append((source, target))
            elif source >= cache.num_blocks:
                window_copies.append((source - cache.num_blocks, target - cache.num_blocks))
            else:
                full_copies.append((source, target))
        _check_copies(full_copies, cache.num_blocks)
        _check_copies(window_copies, cache.num_window_blocks)
        if full_copies:
            self._ranks.call(RankWorker.copy_blocks, full_copies, False)
        if window_copies:
            self._ranks.call(RankWorker.copy_blocks, window_copies, True)

    def entry_bytes(self, kind: CacheKind) -> int:
        """The bytes of one block or state slot, on all ranks together."""
        return sum(self._entry_widths(kind))

    def read_entries(self, kind: CacheKind, entries: Sequence[int]) -> Bytes:
        """A row for each block or slot. `write_entries` takes it, on any engine with the same `cache_identity`."""
        parts = self._ranks.call(RankWorker.read_entries, kind, entries)
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def write_entries(self, kind: CacheKind, entries: Sequence[int], rows: Bytes) -> None:
        for index, part in enumerate(np.hsplit(rows, np.cumsum(self._entry_widths(kind))[:-1])):
            self._ranks.call(RankWorker.write_entries, kind, entries, part, only=[index])

    def forward(self, inputs: ModelInputs) -> SampledTokens | Floats:
        """Returns sampled tokens or, if `inputs.sampling` is None, whole logits or a pooler's vectors."""
        self.residence.require_ready()
        if inputs.for_predictor and not self.plan.whole.model.predictor:
            raise ValueError("the step is for_predictor, but no layer for multi-token prediction is loaded")
        whole = self.plan.whole
        inputs = completed(inputs, self.cache_config, whole.has_cache)
        if not (self._backend.checks_bounds and self._ranks.survives_bad_steps):
            check_adapter_slots(inputs, self._filled_slots)
            if whole.has_cache:
                check_bounds(inputs, whole.model, self.cache_config, self.sliding_window)
            else:
                check_whole_texts(inputs, whole.model)
        for result in self._ranks.call(RankWorker.forward, inputs):
            if result is not None:
                return result
        # No row needed logits.
        if inputs.sampling:
            return SampledTokens(*np.empty((3, 0), SCORED_TOKEN))
        return np.empty((0, self.vocab_size), np.float32)

    def attention_received(self) -> AttentionScores:
        """After a step with `tally_attention`: what each position got from its rows, laid out by `cu_seqlens`."""
        return np.asarray(sum(self._ranks.call(RankWorker.attention_received)))

    def profile(self) -> dict[str, float]:
        """The seconds spent so far on each kind of native work, by the first rank of every stage."""
        leaders = range(0, self._ranks.count, self.plan.dist_config.tensor_parallel_size)
        profiles = self._ranks.call(RankWorker.profile, only=leaders)
        return {kind: sum(each[kind] for each in profiles) for kind in profiles[0]}

    def multiply_adds(self) -> Counter[str]:
        """How many the native products of all ranks have done so far, by the format of their weights."""
        return sum(map(Counter, self._ranks.call(RankWorker.multiply_adds)), Counter())

    def close(self) -> None:
        """Ends every worker, and frees the weights and the cache."""
        self._close()

    @cached_property
    def _adapter_matcher(self) -> "AdapterMatcher":
        from treadle.executor.adapter_matching import AdapterMatcher

        return AdapterMatcher(self.plan.whole.model, self.parameters, self._request)

    @property
    def _format_names(self) -> str:
        return name_formats(self.plan.whole.without_predictor.weights, self.plan.formats)

    def _entry_widths(self, kind: CacheKind) -> list[int]:
        if kind not in self._entry_bytes_by_rank:
            self._entry_bytes_by_rank[kind] = self._ranks.call(RankWorker.entry_bytes, kind)
        return self._entry_bytes_by_rank[kind]

    def _ranks_with(self, name: str) -> list[int]:
        return [index for index, names in enumerate(self._names_by_rank) if name in names]

    def _read_from_rank(self, index: int, name: str) -> Floats:
        self.residence.require_weights()
        return self._ranks.call(RankWorker.read_param, name, only=[index])[0]

    def _read_from_all_ranks(self, name: str) -> list[Floats]:
        return self._ranks.call(RankWorker.read_param, name, only=self._ranks_with(name))


Executor = TypeVar("Executor", bound=InferEngine)


def load_executor(executor_type: type[Executor], request: LoadRequest) -> Executor:
    options = request.options
    model_config = ModelConfig(request.hf_config, options.weight_format or "bf16")
    return executor_type(model_config, options.dist, request.device, options.cache, _request=request)


def request_for(checkpoint: Checkpoint, args: EngineArgs) -> LoadRequest:
    dist_config, device = settle_backend(args.dist_config(), args.device)
    hf_config = with_overrides(checkpoint.config, args.hf_overrides)
    pooling = choose_recipe(checkpoint, hf_config, args)
    if pooling and args.cache_eviction is not None:
        raise ConfigError("cache_eviction is for generating, and this model pools")
    with_predictor = _wants_predictor(args) and not (pooling and pooling.has_pooler)
    options = LoadOptions(
        dist=dist_config,
        cache=args.cache_config(),
        weight_format=_format_asked_for(checkpoint, args, dist_config),
        demand=Demand(args.scheduler_config(), args.context_limit, with_predictor=with_predictor, pooling=pooling),
    )
    return LoadRequest(
        hf_config=hf_config,
        checkpoint=checkpoint,
        options=options,
        device=device,
        calibration=calibration_source(args, hf_config, checkpoint.generation_config),
        weight_cache_bytes=args.weight_cache_limit,
    )


def _wants_predictor(args: EngineArgs) -> bool:
    speculation = args.speculation()
    if not (speculation and speculation.uses_predictor):
        return False
    if speculation.model and str(speculation.model) != str(args.model):
        raise ConfigError("the method 'mtp' drafts with a layer of the model itself, and takes no other model")
    return True


def _format_asked_for(checkpoint: Checkpoint, args: EngineArgs, dist_config: DistConfig) -> WeightFormat | None:
    backend = capabilities_of(dist_config)
    if args.dtype == "float32":
        return "f32"
    if args.quantization:
        return args.quantization
    if args.dtype in backend.format_by_dtype:
        return backend.format_by_dtype[args.dtype]
    return None if isinstance(checkpoint, Repository) else backend.gguf_format


def _request_without_checkpoint(
    model_config: ModelConfig, dist_config: DistConfig, device: str, cache_config: CacheConfig | None
) -> LoadRequest:
    dist_config, device = settle_backend(dist_config, device)
    options = LoadOptions(
        dist=dist_config, cache=cache_config or CacheConfig(), weight_format=model_config.weight_format, demand=Demand()
    )
    return LoadRequest(hf_config=model_config.hf_config, checkpoint=None, options=options, device=device)


def _check_copies(copies: list[tuple[int, int]], num_blocks: int) -> None:
    for source, target in copies:
        if not (0 <= source < num_blocks and 0 <= target < num_blocks):
            raise ValueError("a block to copy is outside the cache")
