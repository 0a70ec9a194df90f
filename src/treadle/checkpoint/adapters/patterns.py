"""PEFT's `rank_pattern` and `alpha_pattern`, whose keys are regular expressions for the ends of modules' names."""

import time
from collections.abc import Collection, Iterator, Mapping

from pydantic_core import SchemaError, SchemaValidator, core_schema

from treadle.errors import CheckpointError

# Real patterns take milliseconds.
_MAX_SECONDS = 5
_MAX_LENGTH = 10_000


def values_by_module(field: str, pattern: Mapping[str, float], modules: Collection[str]) -> dict[str, float]:
    """Each module takes the value of the first key that matches it. Those that none matches are left out."""
    # Some tools write a key for every module, of which there may be tens of thousands.
    named: dict[str, list[str]] = {}
    for module in modules if pattern else ():
        for ending in _endings(module):
            if ending in pattern:
                named.setdefault(ending, []).append(module)
    values: dict[str, float] = {}
    deadline = time.thread_time() + _MAX_SECONDS
    for key, value in pattern.items():
        for module in named.get(key) or filter(_compiled(field, key).isinstance_python, modules):
            values.setdefault(module, value)
        if time.thread_time() > deadline:
            raise CheckpointError(f"its {field} takes more than {_MAX_SECONDS} seconds to match")
    return values


def _endings(module: str) -> Iterator[str]:
    yield f"^{module}"
    while module:
        yield module
        module = module.partition(".")[2]


def _compiled(field: str, key: str) -> SchemaValidator:
    """Python's `re` can take for ever over a pattern, and holds the GIL meanwhile. pydantic's engine is linear."""
    if len(key) > _MAX_LENGTH:
        raise CheckpointError(f"its {field} has a key of more than {_MAX_LENGTH} characters")
    try:
        return SchemaValidator(core_schema.str_schema(pattern=rf"^(?:(.*\.)?({key})$)", regex_engine="rust-regex"))
    except SchemaError as error:
        reason = str(error).strip().rpartition("\n")[2].strip().removeprefix("error: ")
        raise CheckpointError(f"its {field} has the key {key!r:.99}, which cannot be matched: {reason:.200}") from None
