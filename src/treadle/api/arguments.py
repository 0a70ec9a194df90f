"""Reads the arguments that the methods of `LLM` share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar, cast

from treadle.errors import InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.frontend.adapters import AdapterLibrary
from treadle.frontend.prompts import is_token_list
from treadle.inputs import PromptType
from treadle.lora.request import LoRARequest

Value = TypeVar("Value")
# One for all prompts, or one for each.
LoraRequests = LoRARequest | Sequence[LoRARequest | None] | None


def as_batch(prompts: PromptType | Iterable[PromptType]) -> list[PromptType]:
    is_single = isinstance(prompts, str | Mapping) or is_token_list(prompts) or not isinstance(prompts, Iterable)
    return cast(list[PromptType], [prompts] if is_single else list(prompts))


def one_each(name: str, given: Value | Sequence[Value], count: int) -> Sequence[Value]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidRequestError(f"there are {count} prompts but {len(given)} entries in {name}", name)
    return given


def adapters_for_each(library: AdapterLibrary, lora_request: LoraRequests, count: int) -> list[Adapter | None]:
    """An adapter that several prompts name is looked up once, so they all get it as it was at one time."""
    requests = one_each("lora_request", lora_request, count)
    by_path: dict[object, Adapter | None] = {}
    paths = [each.lora_path if isinstance(each, LoRARequest) else id(each) for each in requests]
    for path, request in zip(paths, requests, strict=True):
        if path not in by_path:
            by_path[path] = library.resolve(request)
    return [by_path[path] for path in paths]
