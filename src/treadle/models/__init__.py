"""Model families, one file for each `model_type`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from treadle.errors import CheckpointError
from treadle.models import gemma3, gpt2, gpt_oss, llama, mistral, phi3, qwen2, qwen3, qwen3_moe, smollm3
from treadle.models.model import Model, Stage
from treadle.models.rope import CONTEXT_KEY

Family = Callable[[Mapping[str, Any]], Model]

_FAMILIES: dict[str, Family] = {
    "gemma3": gemma3.build_text_part,
    "gemma3_text": gemma3.build,
    "gpt2": gpt2.build,
    "gpt_oss": gpt_oss.build,
    "llama": llama.build,
    "mistral": mistral.build,
    "phi3": phi3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
    "smollm3": smollm3.build,
}


def register_model(model_type: str) -> Callable[[Family], Family]:
    """Decorates a function that builds a `Model` from a config.json with this `model_type`. See docs/new-models.md."""

    def register(family: Family) -> Family:
        _FAMILIES[model_type] = family
        return family

    return register


def is_mxfp4(hf_config: Mapping[str, Any]) -> bool:
    quantization = hf_config.get("quantization_config")
    return isinstance(quantization, Mapping) and quantization.get("quant_method") == "mxfp4"


def build_model(hf_config: Mapping[str, Any], max_model_len: int | None = None) -> Model:
    model_type = str(hf_config.get("model_type"))
    if model_type not in _FAMILIES:
        raise CheckpointError(f"the architecture {model_type!r} is not supported; these are: {', '.join(_FAMILIES)}")
    if hf_config.get("quantization_config") and not is_mxfp4(hf_config):
        raise CheckpointError(
            "this checkpoint is already quantised in a way that cannot be read; these can: GGUF files, MXFP4,"
            " and bf16, f16 or f32 weights, which -q q8 or q4 quantises at load"
        )
    model = _FAMILIES[model_type]({**hf_config, CONTEXT_KEY: max_model_len})
    specs = Stage(model, range(len(model.layers))).attention_specs
    if len({spec.window for spec in specs} - {None}) > 1:
        raise CheckpointError("sliding windows of several sizes in one model are not supported")
    limits = [spec.rope.max_positions for spec in specs if spec.rope and spec.rope.max_positions]
    return replace(model, max_positions=min(model.max_positions, *limits)) if limits else model
