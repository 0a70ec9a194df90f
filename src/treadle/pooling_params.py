"""What a caller can ask of an embedding, a classification or a score."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np

from treadle.errors import InvalidRequestError

PoolingTask = Literal["embed", "classify"]


@dataclass(kw_only=True)
class PoolingParams:
    """Every None leaves the choice to the model."""

    # Whether an embedding is normalised, and whether the logits of classes go through the model's sigmoid or softmax.
    use_activation: bool | None = None
    # An embedding is cut to its first so many values, before it is normalised.
    dimensions: int | None = None
    # Keeps the start of a longer text, and the special tokens around it. -1 is the model's own length.
    truncate_prompt_tokens: int | None = None
    # Puts one of the model's own prompts, such as "query", before the text.
    prompt_name: str | None = None
    # "score" is an older name of "classify".
    task: PoolingTask | Literal["score"] | None = None
    # Older names of `use_activation`.
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None

    def __post_init__(self) -> None:
        vars(self).update({name: value.item() for name, value in vars(self).items() if isinstance(value, np.generic)})
        for name in ("use_activation", "normalize", "activation", "softmax"):
            value = getattr(self, name)
            self._require(name, isinstance(value, bool | None), "True or False")
            if self.use_activation is None:
                self.use_activation = value
        dimensions, limit = self.dimensions, self.truncate_prompt_tokens
        self._require("dimensions", dimensions is None or (type(dimensions) is int and dimensions > 0), "at least 1")
        is_limit = limit is None or (type(limit) is int and (limit > 0 or limit == -1))
        self._require("truncate_prompt_tokens", is_limit, "at least 1, or -1")
        self._require("prompt_name", isinstance(self.prompt_name, str | None), "a string")
        self._require("task", self.task in (None, "score", *get_args(PoolingTask)), "'embed' or 'classify'")

    def replace(self, **changes: Any) -> Self:
        """A checked copy."""
        return dataclasses.replace(self, **changes)

    def clone(self) -> Self:
        return self.replace()

    def _require(self, name: str, is_valid: bool, wanted: str) -> None:
        if not is_valid:
            raise InvalidRequestError(f"{name} must be {wanted}, not {getattr(self, name)!r:.99}", name)
