"""Model families, one file for each `model_type`."""

import hashlib
import inspect
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.checkpoint import IMPLIED_KEY
from treadle.errors import CheckpointError, ConfigError
from treadle.models import (
    bert,
    distilbert,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    lfm2,
    llama,
    ministral3,
    mistral,
    modernbert,
    mpnet,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    roberta,
    smollm3,
)
from treadle.models.model import Model, Stage
from treadle.models.pooling import BIDIRECTIONAL_SETTINGS, LABELS_KEY, with_pooling
from treadle.models.predictor import PREDICTOR_KEY
from treadle.models.rope import CONTEXT_KEY
from treadle.models.settings import plain_context, refuse_own_code, refuse_unread_gguf_keys, refuse_unread_settings
from treadle.pooling_recipe import PoolingRecipe

Family = Callable[[Mapping[str, Any]], Model]

_ENCODERS: dict[str, Family] = {
    "bert": bert.build,
    "camembert": roberta.build,
    "distilbert": distilbert.build,
    "modernbert": modernbert.build,
    "mpnet": mpnet.build,
    "roberta": roberta.build,
    "xlm-roberta": roberta.build,
}
_FAMILIES: dict[str, Family] = {
    **_ENCODERS,
    "gemma3_text": gemma3.build,
    "gemma4_text": gemma4.build,
    "gemma4_unified_text": gemma4.build_unified,
    "gpt2": gpt2.build,
    "gpt_oss": gpt_oss.build,
    "lfm2": lfm2.build,
    "llama": llama.build,
    "ministral3": ministral3.build,
    "mistral": mistral.build,
    "phi3": phi3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5_moe_text": qwen3_5_moe.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_moe": qwen3_moe.build,
    "smollm3": smollm3.build,
}
_OWN_FAMILIES = dict(_FAMILIES)
# Of each registered family, as its file was at that time.
_SOURCE_HASHES: dict[Family, str] = {}
# Checkpoints that can also see or hear, and the usual type of the text model inside.
_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
# What the outer configuration of such a checkpoint says about its text model.
_FOR_THE_TEXT_MODEL = ("is_causal", "quantization_config", "tie_word_embeddings")


def register_model(model_type: str) -> Callable[[Family], Family]:
    """Decorates a function that builds a `Model` from a config.json with this `model_type`. See docs/new-models.md."""

    def register(family: Family) -> Family:
        _FAMILIES[model_type] = family
        _SOURCE_HASHES[family] = _hash_source(family)
        return family

    return register


def _hash_source(family: Family) -> str:
    """Without a file, the result is random, so that it matches no other code."""
    try:
        source = Path(inspect.getfile(family)).read_bytes()
    except (OSError, TypeError):
        return secrets.token_hex(32)
    return f"{family.__qualname__} {hashlib.sha256(source).hexdigest()}"


def family_source_hash(hf_config: Mapping[str, Any]) -> str | None:
    """Stands for the code of a registered family. Treadle's version does so for its own."""
    return _SOURCE_HASHES.get(_FAMILIES[str(text_config(hf_config).get("model_type"))])


def text_config(hf_config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The configuration itself, unless it is that of a multimodal checkpoint."""
    model_type = str(hf_config.get("model_type"))
    if model_type in _FAMILIES or model_type not in _MULTIMODAL:
        implied = hf_config.get(IMPLIED_KEY)
        return {**implied, **hf_config} if isinstance(implied, Mapping) else hf_config
    inner = hf_config.get("text_config")
    if not isinstance(inner, Mapping):
        raise CheckpointError("the model's configuration has no text_config")
    outer = {name: hf_config[name] for name in _FOR_THE_TEXT_MODEL if name in hf_config}
    # When transformers saves a Mistral 3 model, it says "tied" in the outer configuration even if the head is not.
    if model_type == "mistral3" and inner.get("tie_word_embeddings") is False:
        outer["tie_word_embeddings"] = False
    return {"model_type": _MULTIMODAL[model_type], **inner, **outer}


def with_overrides(hf_config: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """They reach the text model of a multimodal checkpoint, whether or not they stand under text_config."""
    overrides = dict(overrides or {})
    if all(isinstance(each.get("vision_config"), Mapping) for each in (hf_config, overrides)):
        overrides["vision_config"] = {**hf_config["vision_config"], **overrides["vision_config"]}
    inner = hf_config.get("text_config")
    nested = overrides.get("text_config", {})
    if not (isinstance(inner, Mapping) and isinstance(nested, Mapping)):
        return {**hf_config, **overrides}
    flat = {name: value for name, value in overrides.items() if name not in ("model_type", "text_config")}
    return {**hf_config, **overrides, "text_config": {**inner, **flat, **nested}}


def is_encoder(hf_config: Mapping[str, Any]) -> bool:
    model_type = str(hf_config.get("model_type"))
    return model_type in _ENCODERS and _FAMILIES[model_type] is _ENCODERS[model_type]


def is_supported(hf_config: Mapping[str, Any]) -> bool:
    return str(text_config(hf_config).get("model_type")) in _FAMILIES


def is_own_family(hf_config: Mapping[str, Any]) -> bool:
    """False if the family was registered by a user, even in place of one of Treadle's."""
    model_type = str(text_config(hf_config).get("model_type"))
    return _FAMILIES.get(model_type) is _OWN_FAMILIES.get(model_type)


def build_model(
    hf_config: Mapping[str, Any],
    max_model_len: int | None = None,
    with_predictor: bool = False,
    pooling: PoolingRecipe | None = None,
) -> Model:
    hf_config = text_config(hf_config)
    model_type = str(hf_config.get("model_type"))
    if model_type not in _FAMILIES:
        known = ", ".join(sorted({*_FAMILIES, *_MULTIMODAL}))
        raise CheckpointError(f"the architecture {model_type!r} is not supported; these are: {known}")
    refuse_unread_gguf_keys(hf_config)
    family = _FAMILIES[model_type]
    if is_encoder(hf_config) and not pooling:
        raise ConfigError(f"a {model_type} model is an encoder, and cannot generate; it can embed or classify")
    num_labels = len(pooling.labels) if pooling and pooling.has_classifier else None
    model = family({**hf_config, CONTEXT_KEY: max_model_len, PREDICTOR_KEY: with_predictor, LABELS_KEY: num_labels})
    has_pooler = pooling is not None and pooling.has_pooler
    if is_own_family(hf_config):
        refuse_unread_settings(hf_config, model.max_positions, BIDIRECTIONAL_SETTINGS if has_pooler else {})
        if has_pooler:
            refuse_own_code(hf_config)
    if with_predictor and not model.predictor:
        raise ConfigError(
            "speculative_config's method 'mtp' needs a Qwen3.5 checkpoint with its layer for multi-token prediction,"
            f" and this {model_type} checkpoint has none that can be used"
        )
    specs = Stage(model, range(len(model.layers))).attention_specs
    if len({spec.window for spec in specs} - {None}) > 1:
        raise CheckpointError("sliding windows of several sizes in one model are not supported")
    limits = [model.max_positions, plain_context(hf_config), *(spec.rope.max_positions for spec in specs if spec.rope)]
    if pooling and has_pooler:
        model = with_pooling(model, pooling, hf_config)
    if pooling and not max_model_len:
        limits.append(pooling.max_length)
    return replace(model, max_positions=min(filter(None, limits)))
