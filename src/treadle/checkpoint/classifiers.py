"""Reads what config.json says of a model's head for classifying a sequence."""

from collections.abc import Mapping
from typing import Any

from treadle.errors import CheckpointError
from treadle.pooling_recipe import FinalActivation, PoolingRecipe

_MAX_LABELS = 1 << 20
# transformers leaves the labels out of a configuration that has its default number.
_DEFAULT_NUM_LABELS = 2


def architecture_ending(hf_config: Mapping[str, Any], *endings: str) -> str | None:
    """The class that the checkpoint was saved from, if its name has one of these endings."""
    architectures = hf_config.get("architectures")
    names = map(str, architectures if isinstance(architectures, list) else [])
    return next((name for name in names if name.endswith(endings)), None)


def is_classifier(hf_config: Mapping[str, Any]) -> bool:
    return architecture_ending(hf_config, "ForSequenceClassification") is not None


def answering_recipe(yes: int | str, no: int | str) -> PoolingRecipe:
    """A decoder without a head for classifying is asked, and scores by how much likelier its yes is than its no."""
    return PoolingRecipe(task="classify", answer_tokens=(yes, no), labels=("yes",), activation="sigmoid")


def classifier_recipe(hf_config: Mapping[str, Any]) -> PoolingRecipe:
    labels = _labels(hf_config)
    return PoolingRecipe(
        task="classify", has_classifier=True, labels=labels, activation=_activation(hf_config, len(labels))
    )


def _labels(hf_config: Mapping[str, Any]) -> tuple[str, ...]:
    names = hf_config.get("id2label") or {}
    if not isinstance(names, Mapping):
        raise CheckpointError("the model's configuration has an unusable id2label")
    count = len(names) or hf_config.get("num_labels", _DEFAULT_NUM_LABELS)
    by_number = {str(number): str(name) for number, name in names.items()}
    return tuple(by_number.get(str(number), label) for number, label in enumerate(numbered_labels(count)))


def numbered_labels(count: Any) -> tuple[str, ...]:
    """As transformers names classes that have no names."""
    if type(count) is not int or not 0 < count <= _MAX_LABELS:
        raise CheckpointError(f"the model's configuration has an unusable num_labels: {count!r:.99}")
    return tuple(f"LABEL_{number}" for number in range(count))


def _activation(hf_config: Mapping[str, Any], num_labels: int) -> FinalActivation:
    problem = hf_config.get("problem_type")
    if problem == "regression":
        return "none"
    return "sigmoid" if num_labels == 1 or problem == "multi_label_classification" else "softmax"
