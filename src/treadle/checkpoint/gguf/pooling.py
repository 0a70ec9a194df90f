"""What a GGUF file says of pooling: a key for the mode, and the tensors of what comes after it."""

import logging
from collections.abc import Container, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from gguf import PoolingType
from numpy.typing import NDArray

from treadle.checkpoint.classifiers import classifier_recipe
from treadle.checkpoint.gguf.encoders import ENCODERS
from treadle.checkpoint.gguf.finder import floats_of
from treadle.checkpoint.gguf.header import StoredTensor
from treadle.checkpoint.gguf.ollama import Contents
from treadle.errors import CheckpointError
from treadle.ops import PoolingMode
from treadle.pooling_recipe import DenseStep, PoolingRecipe

logger = logging.getLogger(__name__)

_MODES: dict[int, PoolingMode] = {PoolingType.MEAN: "mean", PoolingType.CLS: "first", PoolingType.LAST: "last"}
_DENSE_MODULES = ("dense_2", "dense_3")
# A head for classifying: its dense layer, and the layer that gives the classes.
_HEAD_DENSE = "cls.weight"
_HEAD_OUTPUT = "cls.output.weight"
_LABELS = "classifier.output_labels"


def declares_pooling(contents: Contents) -> bool:
    """Of a decoder's file: whether it is for pooling and not for generating."""
    is_gemma = contents.architecture == "gemma-embedding"
    return is_gemma or "pooling_type" in contents.values or _HEAD_OUTPUT in contents.tensors


def read_recipe(contents: Contents, hf_config: Mapping[str, Any]) -> PoolingRecipe | None:
    """No key gives a length to cut texts at. Vectors are normalised, as llama.cpp's server and Ollama do."""
    is_gemma = contents.architecture == "gemma-embedding"
    kind = contents.values.get("pooling_type", PoolingType.MEAN if is_gemma else None)
    if _last_layer_of_head(contents) or kind == PoolingType.RANK:
        return classifier_recipe(hf_config)
    steps = tuple(
        DenseStep(module, weight.num_rows, f"{module}.bias" in contents.tensors, "none")
        for module in _DENSE_MODULES
        if (weight := contents.tensors.get(f"{module}.weight"))
    )
    if kind is None and not steps:
        return None
    if not isinstance(kind, int) or kind not in _MODES:
        raise CheckpointError(
            f"the GGUF file's pooling_type is {kind!r:.99}; these are supported: 1 (mean), 2 (CLS), 3 (last), 4 (rank)"
        )
    if is_gemma and not steps:
        logger.warning(
            "this GGUF file has no dense layers, so if the original model has some, as EmbeddingGemma does, its vectors"
            " are not the original's. llama.cpp's converter keeps them with --sentence-transformers-dense-modules"
        )
    return PoolingRecipe(task="embed", modes=(_MODES[kind],), steps=steps, activation="normalise")


def label_fields(contents: Contents) -> dict[str, Any]:
    """The classes, as config.json has them. Embedders' files may have labels too, so the head decides."""
    last_layer = _last_layer_of_head(contents)
    if last_layer is None:
        return {}
    labels = contents.values.get(_LABELS)
    return {"id2label": dict(enumerate(labels))} if isinstance(labels, list) else {"num_labels": last_layer.num_rows}


def _last_layer_of_head(contents: Contents) -> StoredTensor | None:
    # The converter names BERT's last layer as the dense one, unless the classes have names.
    is_bert = contents.architecture == "bert"
    return contents.tensors.get(_HEAD_OUTPUT) or (contents.tensors.get(_HEAD_DENSE) if is_bert else None)


def require_whole_head(contents: Contents, wanted: Container[str]) -> None:
    """Without its head, the file can still embed."""
    is_whole = _HEAD_DENSE in contents.tensors and _HEAD_OUTPUT in contents.tensors
    if contents.architecture in ENCODERS and "classifier.weight" in wanted and not is_whole:
        raise CheckpointError(
            f"this GGUF file cannot give its model's scores, since it lacks one of {_HEAD_DENSE} and {_HEAD_OUTPUT}"
            " (llama.cpp's converter leaves out BERT's pooler.dense); load the original model instead"
        )


@dataclass(frozen=True, kw_only=True)
class _LogOdds(StoredTensor):
    """The first row of a stored matrix less its second."""

    whole: StoredTensor

    def map(self) -> NDArray[np.uint8]:
        first, second = floats_of(self.whole)
        # A damaged value gives NaN, as it would in any other weight, and no warning.
        with np.errstate(all="ignore"):
            return np.atleast_2d(first - second).view(np.uint8)


def with_one_score(contents: Contents) -> Contents:
    """Qwen3-Reranker's file has the head's rows for "yes" and "no". Their difference gives the log-odds."""
    rows = contents.tensors.get(_HEAD_OUTPUT)
    is_answer = contents.architecture not in ENCODERS and contents.values.get(_LABELS) == ["yes", "no"]
    if not (is_answer and rows and rows.shape[:-1] == (2,)):
        return contents
    width = rows.shape[-1]
    same = {each.name: getattr(rows, each.name) for each in fields(rows)}
    score = replace(_LogOdds(**same, whole=rows), type_name="F32", shape=(1, width), row_bytes=4 * width)
    return replace(
        contents, values=contents.values | {_LABELS: ["yes"]}, tensors=contents.tensors | {_HEAD_OUTPUT: score}
    )
