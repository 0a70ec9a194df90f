"""Works out the memory that a model would take in each format, by the plans that loads would make."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from treadle.config import WeightFormat
from treadle.errors import ConfigError
from treadle.executor import machine
from treadle.executor.budget import ENDLESS_MEMORY, MemoryBudget, Resources
from treadle.executor.cache_sizes import CacheSizer, cache_bytes
from treadle.executor.capabilities import capabilities_of
from treadle.executor.loader import LoadRequest
from treadle.executor.memory import PROCESS_BYTES
from treadle.executor.plan import LoadOptions, plan_load
from treadle.executor.sharding import split_model
from treadle.executor.stored_types import least_types
from treadle.models import text_config
from treadle.models.model import Stage
from treadle.quant.choice import name_formats

_QUANTISATIONS: tuple[WeightFormat, ...] = ("q8", "q6", "q5", "q4")
_FLOAT_TYPES = {"bfloat16": "BF16", "float16": "F16"}


@dataclass(frozen=True, kw_only=True)
class MemoryNeed:
    """The memory that a model takes in one format, with one sequence of the context that was asked about."""

    # The value of -q. None keeps the weights as they are stored.
    quantization: str | None
    # As in the line at start-up.
    weight_format: str
    weight_bytes: int
    # None for a model without a cache.
    cache_format: str | None
    # What a long sequence goes on taking. Windows and recurrent states stop growing, so they count only in the next.
    cache_bytes_per_1000_tokens: int
    cache_bytes: int
    # With a step's activations and the process itself.
    total_bytes: int
    # Whether a load would be allowed on this machine. None for a GPU.
    fits: bool | None


def declared_types(whole: Stage, request: LoadRequest, float_type: str | None) -> dict[str, str]:
    """The types of the matrices in safetensors files that are not at hand, as config.json gives them.

    `float_type` is from a file's header, since config.json often has that of an earlier copy.
    """
    config = request.hf_config
    declared = [each.get(key) for each in (config, text_config(config)) for key in ("dtype", "torch_dtype")]
    # transformers saved floats of 32 bits before it began to note their type.
    float_type = float_type or _FLOAT_TYPES.get(str(next(filter(None, declared), None)), "F32")
    return {name: float_type if least == "BF16" else least for name, least in least_types(whole, config).items()}


def memory_needs(whole: Stage, request: LoadRequest, stored_types: Mapping[str, str], context: int) -> list[MemoryNeed]:
    """The first has the weights as they are stored, or as `dtype` says. A `-q` that saves nothing is left out."""
    options = replace(request.options, demand=replace(request.options.demand, max_model_len=context))
    needs = [_need(whole, request, stored_types, options, None)]
    if capabilities_of(options.dist).has_quantised_weights:
        for name in _QUANTISATIONS:
            need = _need(whole, request, stored_types, replace(options, weight_format=name), name)
            if need.weight_bytes < needs[0].weight_bytes:
                needs.append(need)
    return needs


def _need(
    whole: Stage, request: LoadRequest, stored_types: Mapping[str, str], options: LoadOptions, quantization: str | None
) -> MemoryNeed:
    stages = split_model(whole.model, options.dist)
    plan = plan_load(whole, stages, stored_types, options, _budget(ENDLESS_MEMORY, stages))
    backend, kv_format = capabilities_of(options.dist), plan.cache.kv_format
    context_bytes = token_bytes = 0
    if whole.has_cache:
        sizer = CacheSizer(stages, replace(options.cache, kv_format=kv_format), options.demand, backend)
        context_bytes = cache_bytes(stages, sizer.layout(sizer.blocks_for(sizer.required_tokens)), backend)
        specs = [spec for stage in stages for spec in stage.attention_specs]
        token_bytes = backend.cache_bytes_per_token([spec for spec in specs if not spec.window] or specs, kv_format)
    if options.cache.num_blocks or options.cache.memory_bytes or not whole.has_cache:
        context_bytes = plan.cache_bytes
    weight_bytes = sum(rank.weight_bytes for rank in plan.ranks)
    working_bytes = sum(rank.activation_bytes + backend.overhead_bytes for rank in plan.ranks)
    return MemoryNeed(
        quantization=quantization,
        weight_format=name_formats(whole.without_predictor.weights, plan.formats),
        weight_bytes=weight_bytes,
        cache_format=kv_format if whole.has_cache else None,
        cache_bytes_per_1000_tokens=1000 * token_bytes,
        cache_bytes=context_bytes,
        total_bytes=weight_bytes + context_bytes + working_bytes + PROCESS_BYTES,
        fits=_fits(whole, stages, stored_types, options) if request.device == "cpu" else None,
    )


def _fits(whole: Stage, stages: list[Stage], stored_types: Mapping[str, str], options: LoadOptions) -> bool:
    try:
        plan_load(whole, stages, stored_types, options, _budget(machine.usable_memory(), stages))
    except ConfigError:
        return False
    return True


def _budget(memory_bytes: int, stages: list[Stage]) -> MemoryBudget:
    """All ranks are on this machine, as if it had this much RAM."""
    place = Resources(host="", process_id=0, cores=machine.usable_cores(), device="cpu", memory_bytes=memory_bytes)
    return MemoryBudget((place,) * len(stages))
