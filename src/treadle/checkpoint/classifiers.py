"""Reads what config.json says of a model's head for classifying a sequence."""

from collections.abc import Mapping
from typing import Any

from treadle.errors import CheckpointError
from treadle.pooling_recipe import FinalActivation, PoolingRecipe

_MAX_LABELS = 1 << 20
# transformers leaves the labels out of a configuration that has its default number.
_DEFAULT_NUM_LABELS = 2


def is_classifier(hf_config: Mapping[str, Any]) -> bool:
    architectures = hf_config.get("architectures")
    return isinstance(architectures, list) and any(
        str(each).endswith("ForSequenceClassification") for each in architectures
    )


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
    if type(count) is not int or not 0 < count <= _MAX_LABELS:
        raise CheckpointError(f"the model's configuration has an unusable num_labels: {count!r:.99}")
    by_number = {str(number): str(name) for number, name in names.items()}
    return tuple(by_number.get(str(number), f"LABEL_{number}") for number in range(count))


def _activation(hf_config: Mapping[str, Any], num_labels: int) -> FinalActivation:
    problem = hf_config.get("problem_type")
    if problem == "regression":
        return "none"
    return "sigmoid" if num_labels == 1 or problem == "multi_label_classification" else "softmax"
