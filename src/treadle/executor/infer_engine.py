"""A model on its ranks. It runs the steps that it is given, and knows nothing of requests."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.backend import cache_bytes_per_token
from treadle.backends.cpu.weights import packed_bytes
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.safetensors import index_tensors
from treadle.config import CacheConfig, DistConfig, EngineArgs, ModelConfig
from treadle.errors import CheckpointError, ConfigError, EngineStateError
from treadle.executor import machine
from treadle.executor.memory import Demand, format_size, size_cache
from treadle.executor.parameters import Parameter, match_tensors, parameters_by_name, slices_of, stored_format, to_numpy
from treadle.executor.rank_worker import RankWorker
from treadle.models import build_model
from treadle.ops import Floats, ModelInputs, SampledTokens
from treadle.version import __version__


def repository_of(args: EngineArgs) -> Repository:
    return Repository(args.model, args.revision, args.download_dir, args.hf_token)


class InferEngine:
    """Its weights are zero until `load_param` fills them; `from_pretrained` does both."""

    def __init__(
        self,
        model_config: ModelConfig,
        dist_config: DistConfig,
        device: str = "cpu",
        cache_config: CacheConfig | None = None,
        *,
        _demand: Demand | None = None,
    ) -> None:
        if device not in ("cpu", "auto"):
            raise ConfigError(f"device={device!r} is not supported; choose 'cpu'")
        self.model_config = model_config
        self._model = build_model(model_config.hf_config)
        self._parameters = parameters_by_name(self._model)
        self._weights_digest = hashlib.sha256(repr(model_config.hf_config).encode())
        self._demand = _demand or Demand()
        num_threads = dist_config.num_threads or machine.usable_cores()
        self._dist_config = replace(dist_config, num_threads=num_threads)
        self.cache_config = self._sized(cache_config or CacheConfig())
        self._workers = [RankWorker(self._model, model_config.weight_format, num_threads)]
        self.reset_cache(self.cache_config)

    @classmethod
    def from_pretrained(cls, model: str, **engine_args: Any) -> Self:
        args = EngineArgs(model, **engine_args)
        repository = repository_of(args)
        hf_config = {**repository.config, **(args.hf_overrides or {})}
        declared = build_model(hf_config)
        demand = Demand(args.scheduler_config(), args.context_limit)
        chosen_format = "f32" if args.dtype == "float32" else args.quantization
        # No checkpoint is smaller than bf16, so what cannot fit is known before the download.
        size_cache(declared, chosen_format or "bf16", args.cache_config(), demand)

        matched = match_tensors(declared, index_tensors(repository.weight_files()))
        model_config = ModelConfig(hf_config, chosen_format or stored_format(matched))
        engine = cls(model_config, args.dist_config(), args.device, args.cache_config(), _demand=demand)
        for parameter, tensor in matched.items():
            for rows in slices_of(parameter, tensor):
                engine._load_rows(engine._parameters[tensor.name], rows.start, parameter.as_rows(tensor.map())[rows])
        return engine

    @property
    def vocab_size(self) -> int:
        return self._model.vocab_size

    @property
    def num_kv_blocks(self) -> int:
        return self.cache_config.num_blocks or 0

    @property
    def max_model_len(self) -> int:
        capacity = self.num_kv_blocks * self.cache_config.block_size
        return self._demand.max_model_len or min(self._model.max_positions, capacity)

    @property
    def weight_bytes(self) -> int:
        return packed_bytes(self._model.weights, self.model_config.weight_format)

    def get_dist_config(self) -> DistConfig:
        return self._dist_config

    def describe(self) -> str:
        """One line for start-up."""
        tokens, kv_format = self.num_kv_blocks * self.cache_config.block_size, self.cache_config.kv_format or "f16"
        cache_bytes = tokens * cache_bytes_per_token(self._model.attention_specs, kv_format)
        return (
            f"{self._open_workers()[0].backend.isa}, {self._dist_config.num_threads} threads,"
            f" {self.model_config.weight_format} weights ({format_size(self.weight_bytes)}),"
            f" {kv_format} cache for {tokens:,} tokens (up to {format_size(cache_bytes)})"
        )

    def fingerprint(self) -> str:
        """Identifies what answers depend on: the version, the formats and the weights."""
        formats = f"{self.model_config.weight_format}-{self.cache_config.kv_format}"
        return f"treadle-{__version__}-{formats}-{self._weights_digest.hexdigest()[:12]}"

    def load_param(self, name: str, tensor: Any) -> None:
        """Takes a whole NumPy or torch tensor under its checkpoint name. A wrong name or shape changes nothing."""
        parameter, array = self._parameters.get(name), to_numpy(name, tensor)
        if parameter is None:
            raise CheckpointError(f"the model has no tensor {name}")
        parameter.check_shape(array.shape)
        self._load_rows(parameter, 0, parameter.as_rows(array))

    def state_dict(self) -> list[Mapping[str, Floats]]:
        return list(self._open_workers())

    def reset_cache(self, config: CacheConfig) -> None:
        """Replaces the KV cache with an empty one. The weights stay."""
        self.cache_config = cache = self._sized(
            replace(config, kv_format=config.kv_format or self.cache_config.kv_format)
        )
        for worker in self._open_workers():
            worker.backend.allocate_cache(cache.kv_format or "f16", self.num_kv_blocks, cache.block_size)

    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        """Copies cache blocks, as (source, target), in order."""
        for worker in self._open_workers():
            worker.backend.copy_blocks(copies)

    def forward(self, inputs: ModelInputs) -> SampledTokens | Floats:
        """Returns sampled tokens or, if `inputs.sampling` is None, whole logits."""
        if len(inputs.input_ids) == 0:
            raise ValueError("a batch needs at least one token")
        if inputs.logit_rows is None:
            inputs = replace(inputs, logit_rows=np.arange(len(inputs.input_ids), dtype=np.int32))
        if inputs.block_tables is None or inputs.slot_mapping is None:
            inputs = self._with_static_slots(inputs)
        return self._open_workers()[0].backend.forward(inputs)

    def profile(self) -> dict[str, float]:
        """The seconds spent so far on each kind of native work."""
        return self._open_workers()[0].backend.profile().seconds

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""
        self._workers = []

    def _open_workers(self) -> list[RankWorker]:
        if not self._workers:
            raise EngineStateError("the engine is closed")
        return self._workers

    def _sized(self, config: CacheConfig) -> CacheConfig:
        return size_cache(self._model, self.model_config.weight_format, config, self._demand)

    def _load_rows(self, parameter: Parameter, first_row: int, rows: NDArray[Any]) -> None:
        # Two rows of every tensor tell checkpoints apart, and cost nothing beside the packing.
        self._weights_digest.update(rows[:1].tobytes() + rows[-1:].tobytes())
        for worker in self._open_workers():
            worker.load_rows(parameter, first_row, rows)

    def _with_static_slots(self, inputs: ModelInputs) -> ModelInputs:
        if self.cache_config.cache_type != "static" or len(inputs.past_kv_lengths) != 1:
            raise ValueError("block_tables and slot_mapping may be None only for one sequence in a static cache")
        return replace(
            inputs,
            block_tables=np.arange(self.num_kv_blocks, dtype=np.int32)[None],
            slot_mapping=np.arange(len(inputs.input_ids), dtype=np.int32) + inputs.past_kv_lengths[0],
        )
