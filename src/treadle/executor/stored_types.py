"""What loading needs to know about a checkpoint's types: the least that they could be, and which get converted."""

import logging
from collections.abc import Mapping
from typing import Any

from treadle.backends.cpu.weights import packed_bytes
from treadle.checkpoint.quantised import is_mxfp4, read_method
from treadle.checkpoint.quantised.method import Method, ModuleKind, Scheme
from treadle.checkpoint.safetensors import expert_names
from treadle.executor.memory import format_size
from treadle.models.model import Model, Stage
from treadle.quant.choice import LOADED_AS, Formats
from treadle.weights import Source, Weight

logger = logging.getLogger("treadle")


def least_types(whole: Stage, hf_config: Mapping[str, Any]) -> dict[str, str]:
    """The smallest types that safetensors files could have the model's matrices in."""
    method, has_mxfp4_experts = read_method(hf_config), is_mxfp4(hf_config)
    types = {}
    for weight in whole.weights:
        for source in weight.sources:
            if weight.num_experts and has_mxfp4_experts:
                types[source.name] = "MXFP4"
            elif method and weight.is_quantisable and (scheme := _expected(whole.model, weight, source, method)):
                types[source.name] = scheme.stored_type(weight.inputs or 1)
            else:
                types[source.name] = "BF16"
    return types


def _expected(model: Model, weight: Weight, source: Source, method: Method) -> Scheme | None:
    # Quantisers see a stack as a module for each projection of each expert.
    name = expert_names(source.name, 0)[0] if weight.is_stacked_in(source) else source.name
    module = name.removesuffix(".weight")
    others = [other + module.removeprefix(usual) for usual, other in model.other_prefixes if module.startswith(usual)]
    kind: ModuleKind = "embedding" if weight is model.embedding else "head" if weight is model.head else "layer"
    return method.expected([module, *others], kind)


def report_conversions(weights: list[Weight], stored_types: Mapping[str, str], formats: Formats) -> None:
    """Types that the kernels cannot read take more room than their file, which should not come as a surprise."""
    unreadable = {name: stored_type for name, stored_type in stored_types.items() if stored_type not in LOADED_AS}
    if not unreadable:
        return
    results = {
        formats.of(weight, source) for weight in weights for source in weight.sources if source.name in unreadable
    }
    logger.warning(
        "%d tensors of the type %s are converted to %s, so the weights take %s",
        len(unreadable),
        ", ".join(sorted(set(unreadable.values()))),
        " and ".join(sorted(results)) or formats.default,
        format_size(packed_bytes(weights, formats)),
    )
