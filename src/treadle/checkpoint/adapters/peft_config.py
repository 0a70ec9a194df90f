"""Reads adapter_config.json, and refuses what is more than plain LoRA."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.checkpoint.adapters.stored import Origin, Swapping
from treadle.checkpoint.files import read_json
from treadle.errors import CheckpointError

_VARIANTS = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA)",
    "arrow_config": "an Arrow router of adapters",
    "invocation_string": "an activated LoRA (aLoRA)",
    "kasa_config": "a KaSA adapter",
    "layer_replication": "for a model with repeated layers",
    "lora_bias": "a LoRA with biases of its own",
    "trainable_token_indices": "a LoRA with trained tokens",
    "use_bdlora": "a block-diagonal LoRA",
    "use_dora": "a DoRA adapter",
    "use_qalora": "a QALoRA adapter",
}
_READ = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "init_lora_weights", "lora_alpha"),
    *("modules_to_save", "peft_type", "peft_version", "r", "rank_pattern", "target_parameters", "task_type"),
    "use_rslora",
}
_HARMLESS = {
    # The tensors show all that these did.
    *("ensure_weight_tying", "exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform"),
    *("modules_to_tie", "target_modules", "target_modules_to_tie"),
    # These count only with an `init_lora_weights` or a variant that asks for them.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "qalora_group_size"),
    # How it was trained or run.
    *("inference_mode", "megatron_config", "megatron_core", "merge_weights", "monteclora_config", "revision"),
    *("runtime_config", "velora_config"),
}
# What other trainers add about themselves.
_HARMLESS_WORDS = re.compile(r"(?:^|_)(?:comment|description|dropout|dtype|lr|name|path|seed|version)(?:_|$)")
_PLAIN_INITIALISATIONS = ("eva", "gaussian", "mica", "nora", "orthogonal")
# These move a part of the base into the adapter.
_CONVERTIBLE_INITIALISATIONS = ("astra", "corda", "lora_ga", "olora", "pissa")
_DEFAULT_ALPHA = 8


@dataclass(frozen=True, kw_only=True)
class PeftConfig:
    rank: float | None
    alpha: float
    rank_pattern: Mapping[str, float]
    alpha_pattern: Mapping[str, float]
    is_rank_stabilised: bool
    has_trained_biases: bool
    modules_to_save: list[str]
    target_parameters: list[str]
    stack_swapping: Swapping
    origin: Origin


def read_config(path: Path) -> PeftConfig:
    fields = {name: value for name, value in read_json(path).items() if value is not None}
    _refuse_variants(fields)
    return PeftConfig(
        rank=_number("r", fields["r"]) if "r" in fields else None,
        alpha=_number("lora_alpha", fields.get("lora_alpha", _DEFAULT_ALPHA)),
        rank_pattern=_pattern(fields, "rank_pattern"),
        alpha_pattern=_pattern(fields, "alpha_pattern"),
        is_rank_stabilised=bool(fields.get("use_rslora")),
        has_trained_biases=fields.get("bias", "none") != "none",
        modules_to_save=_names(fields, "modules_to_save"),
        target_parameters=_names(fields, "target_parameters"),
        stack_swapping=_stack_swapping(str(fields.get("peft_version"))),
        origin=_origin(fields),
    )


def _refuse_variants(fields: Mapping[str, Any]) -> None:
    kind = fields.get("peft_type", "LORA")
    if str(kind).upper() != "LORA":
        raise CheckpointError(f"its peft_type is {kind!r:.99}, and only LORA can be applied")
    for name, value in fields.items():
        if not value or name in _READ or name in _HARMLESS:
            continue
        if name in _VARIANTS:
            raise CheckpointError(f"it is {_VARIANTS[name]} ({name}), and only plain LoRA can be applied")
        if not _HARMLESS_WORDS.search(name):
            raise CheckpointError(
                f"its configuration sets {name!r:.99}, which is unknown and may change the arithmetic; if it does not,"
                " remove it"
            )
    start = fields.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _PLAIN_INITIALISATIONS:
        advice = "only the base that it was trained on fits it"
        if start.lower().startswith(_CONVERTIBLE_INITIALISATIONS):
            advice = "have PEFT convert it, by saving with path_initial_model_for_weight_conversion"
        elif start != "loftq":
            raise CheckpointError(f"its init_lora_weights is {start!r:.99}, which is unknown and may change the base")
        raise CheckpointError(f"its init_lora_weights is {start!r:.99}, which changes the base's weights; {advice}")


def _number(name: str, value: Any) -> float:
    # NaN fails the comparison, and so does an integer that no float can hold.
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise CheckpointError(f"its {name} must be a number, not {value!r:.99}")
    return float(value)


def _pattern(fields: Mapping[str, Any], name: str) -> dict[str, float]:
    pattern = fields.get(name) or {}
    if not isinstance(pattern, dict):
        raise CheckpointError(f"its {name} must map names to numbers, and is {pattern!r:.99}")
    return {key: _number(f"{name} for {key!r:.99}", value) for key, value in pattern.items()}


def _names(fields: Mapping[str, Any], name: str) -> list[str]:
    names = fields.get(name) or []
    if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
        raise CheckpointError(f"its {name} must be a list of names, not {names!r:.99}")
    return names


def _stack_swapping(peft_version: str) -> Swapping:
    """PEFT has twice changed which axis of a stack of experts it takes for the inputs."""
    found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", peft_version)
    if not found:
        # PEFT has noted its version since 0.18. Other tools have written both layouts.
        return Swapping(if_plain=None, if_transposed=False)
    version = tuple(map(int, found.groups()))
    return Swapping(if_plain=version < (0, 19, 1), if_transposed=version == (0, 19, 0))


def _origin(fields: Mapping[str, Any]) -> Origin:
    mapping = fields.get("auto_mapping")
    mapping = mapping if isinstance(mapping, dict) else {}
    module = re.match(r"transformers\.models\.(\w{1,99})", str(mapping.get("parent_library")))
    targets = fields.get("target_modules")
    # A string is a regular expression, and a name with a digit may choose a layer.
    is_plain_list = isinstance(targets, list) and bool(targets) and not re.search(r"\d", str(targets))
    is_narrowed = "layers_to_transform" in fields or bool(fields.get("exclude_modules"))
    return Origin(
        name=_text(fields.get("base_model_name_or_path")),
        class_name=_text(mapping.get("base_model_class")),
        model_type=module[1] if module else None,
        task_type=_text(fields.get("task_type")),
        targets_every_layer=is_plain_list
        and not is_narrowed
        and not re.search(r"\d", str(fields.get("target_parameters"))),
    )


def _text(value: Any) -> str | None:
    return value[:300] if isinstance(value, str) and value else None
