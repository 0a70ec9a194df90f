"""Compares what an adapter says of its base with the model, for what the shapes of its tensors cannot show."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.adapters.stored import Origin, StoredAdapter
from treadle.checkpoint.hub import Repository
from treadle.executor.adapter_matching.targets import OtherBaseError
from treadle.executor.adapters import TensorUpdate
from treadle.executor.parameters import Parameter
from treadle.models import is_own_family, is_supported, text_config
from treadle.models.model import Model

# A GGUF file does not tell these apart, or else they are one model under two names.
_SAME_FAMILY = {
    **dict.fromkeys(("mistral", "ministral3"), "llama"),
    **dict.fromkeys(("camembert", "distilbert", "roberta", "xlm_roberta"), "bert"),
    "gemma4_unified": "gemma4",
}
_CLASSIFYING_TASKS = ("QUESTION_ANS", "SEQ_CLS", "TOKEN_CLS")
_IN_A_LAYER = re.compile(r".*?\.(?P<layer>\d+)\.(?P<matrix>.*)")
_IN_THE_HUB_CACHE = re.compile(r"models--[^/]*--([^/]+)/snapshots/[^/]+/?$")
# The words of a name that say only how a copy is stored, or who made it.
_WORDS_OF_A_COPY = re.compile(
    r"(?<![a-z0-9])(?:i?q\d(?:_[a-z0-9]{1,3}){0,3}|(?:b?f|fp|int|mxfp|nf|nvfp)\d+|\d+-?bits?|w\d+a\d+|\d+g|g\d+"
    r"|awq|bnb|dynamic|gguf|gptq|hf|latest|mlx|quantized|ud|unsloth)(?![a-z0-9])"
)
_GENERIC_NAME = re.compile(r"(?:base|best|checkpoint|ckpt|final|last|merged|models?|out|outputs?|step|\d)*")


def require_same_kind(stored: StoredAdapter, model: Model, hf_config: Mapping[str, Any]) -> None:
    origin = stored.origin
    own_type = str(text_config(hf_config).get("model_type"))
    if stored.architecture:
        from treadle.checkpoint.gguf.config import MODEL_TYPES

        stored_type = MODEL_TYPES.get(stored.architecture)
        if stored_type is None or _family_of(stored_type) != _family_of(own_type):
            raise OtherBaseError(f"its GGUF architecture is {stored.architecture!r}, and this is a {own_type} model")
    if origin.model_type and is_own_family(hf_config):
        # A wrapper that we do not know, such as LLaVA, may hold a model of any family.
        inner = text_config({"model_type": origin.model_type.replace("xlm_", "xlm-"), "text_config": {}})
        is_sure = is_supported(inner) or (origin.class_name or "").endswith(("ForCausalLM", "LMHeadModel"))
        is_same_wrapper = origin.model_type == hf_config.get("model_type")
        if is_sure and not is_same_wrapper and _family_of(inner["model_type"]) != _family_of(own_type):
            raise OtherBaseError(f"its auto_mapping names {origin.class_name}, and this is a {own_type} model")
    if origin.task_type in _CLASSIFYING_TASKS and not model.pooler:
        raise OtherBaseError(f"its task_type is {origin.task_type}, and this model generates")
    if origin.task_type == "CAUSAL_LM" and model.is_encoder:
        raise OtherBaseError("its task_type is CAUSAL_LM, and this model is an encoder")


def _family_of(model_type: str) -> str:
    family = model_type.replace("-", "_").removesuffix("_text")
    return _SAME_FAMILY.get(family, family)


def warning_of_other_base(
    origin: Origin, updates: list[TensorUpdate], parameters: Mapping[str, Parameter], checkpoint: Checkpoint | None
) -> str | None:
    """A warning, if the adapter fits but may be for another base. It raises if its layers prove that."""
    own_last, model_last = _last_layers(updates, parameters)
    ends_early = f"it ends at layer {own_last}, and this model goes on to layer {model_last}"
    if own_last < model_last and origin.targets_every_layer:
        raise OtherBaseError(f"its target_modules are for every layer, but {ends_early}")
    if origin.name and checkpoint:
        own_name = _name_of(checkpoint)
        if are_one_model(origin.name, own_name):
            return None
        return (
            f"an adapter that was made for {origin.name!r} is applied to {own_name!r}. It fits, but its answers are"
            " right only if the two are one model"
        )
    return f"an adapter may have been made for a smaller model: {ends_early}" if own_last < model_last else None


def _last_layers(updates: Iterable[TensorUpdate], parameters: Mapping[str, Parameter]) -> tuple[int, int]:
    """The last layer that is updated, and the last one that has a matrix like those that are."""
    own = [found for update in updates if (found := _IN_A_LAYER.match(update.name))]
    matrices = {found["matrix"] for found in own}
    names = {parameter.source.name for parameter in parameters.values()}
    alike = [found for found in map(_IN_A_LAYER.match, names) if found and found["matrix"] in matrices]
    own_last, model_last = (max((int(found["layer"]) for found in each), default=0) for each in (own, alike))
    return own_last, model_last


def _name_of(checkpoint: Checkpoint) -> str:
    """The name as the user gave it. A checkpoint is a repository, or reads one."""
    repository = getattr(checkpoint, "repository", checkpoint)
    return str(repository.name) if isinstance(repository, Repository) else type(checkpoint).__name__


def are_one_model(first: str, second: str) -> bool:
    """Judges by their names, which may be paths. A mirror or a quantised copy counts as the model itself."""
    if first.isprintable() and os.path.realpath(first) == os.path.realpath(second):
        return True
    shorter, longer = sorted((_words(first), _words(second)), key=lambda words: len("".join(words)))
    if _GENERIC_NAME.fullmatch("".join(shorter)):
        return False
    # A copy's name may start with that of the publisher.
    return "".join(shorter) in ("".join(longer), "".join(longer[1:]))


def _words(name: str) -> list[str]:
    cached = _IN_THE_HUB_CACHE.search(name)
    stem = cached[1] if cached else name.rstrip("/").rpartition("/")[2]
    return re.findall(r"[a-z0-9]+", _WORDS_OF_A_COPY.sub(" ", stem.lower()))
