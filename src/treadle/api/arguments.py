"""Reads the arguments that the methods of `LLM` share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar, cast

from treadle.errors import InvalidRequestError
from treadle.frontend.prompts import is_token_list
from treadle.inputs import PromptType

Value = TypeVar("Value")


def as_batch(prompts: PromptType | Iterable[PromptType]) -> list[PromptType]:
    is_single = isinstance(prompts, str | Mapping) or is_token_list(prompts) or not isinstance(prompts, Iterable)
    return cast(list[PromptType], [prompts] if is_single else list(prompts))


def one_each(name: str, given: Value | Sequence[Value], count: int) -> Sequence[Value]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidRequestError(f"there are {count} prompts but {len(given)} entries in {name}", name)
    return given


def refuse_lora(lora_request: object) -> None:
    if lora_request is not None:
        raise InvalidRequestError("lora_request is not supported", "lora_request")
