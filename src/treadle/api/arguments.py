"""Reads the arguments that the methods of `LLM` share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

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


def is_one_for_each(lora_request: LoraRequests) -> bool:
    return isinstance(lora_request, Sequence) and not isinstance(lora_request, str)


def adapters_for_each(
    library: AdapterLibrary, lora_request: LoraRequests, count: int
) -> list[tuple[Adapter | None, LoRARequest | None]]:
    """The arguments of `Request.with_adapter`. Prompts that name one path all get it as it was at one time."""
    given: Any = lora_request if is_one_for_each(lora_request) else [lora_request] * count
    requests = one_each("lora_request", given, count)
    distinct = {(each.path, each.adapter_id) if isinstance(each, LoRARequest) else id(each): each for each in requests}
    by_path = {each.lora_path: adapter for each in distinct.values() if (adapter := library.resolve(each))}
    return [(by_path[each.lora_path] if each else None, each) for each in requests]
