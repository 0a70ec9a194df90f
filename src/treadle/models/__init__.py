"""Model families, one file for each `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.errors import CheckpointError
from treadle.models import gpt2, llama
from treadle.models.model import Model

_FAMILIES: dict[str, Callable[[Mapping[str, Any]], Model]] = {"gpt2": gpt2.build, "llama": llama.build}


def build_model(hf_config: Mapping[str, Any]) -> Model:
    model_type = str(hf_config.get("model_type"))
    if model_type not in _FAMILIES:
        raise CheckpointError(f"the architecture {model_type!r} is not supported; these are: {', '.join(_FAMILIES)}")
    if hf_config.get("quantization_config"):
        raise CheckpointError(
            "this checkpoint is already quantised; load its bf16, f16 or f32 original with -q q8 or q4"
        )
    return _FAMILIES[model_type](hf_config)
