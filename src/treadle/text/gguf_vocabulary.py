"""Reads and checks the keys under `tokenizer.ggml` in a GGUF file."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.gguf.strings import Strings
from treadle.errors import CheckpointError

# The values of `tokenizer.ggml.token_type`.
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
UNUSED = 5
# How a file says that no token has a role.
_NO_TOKEN = (None, -1, (1 << 32) - 1)


def unusable(key: str) -> CheckpointError:
    return CheckpointError(f"the GGUF file has no usable tokenizer.ggml.{key}")


def read_strings(metadata: Mapping[str, Any], key: str) -> Strings:
    values = metadata.get(f"tokenizer.ggml.{key}")
    if not isinstance(values, Strings):
        raise unusable(key)
    return values


def read_numbers(metadata: Mapping[str, Any], key: str, kind: type) -> NDArray[Any]:
    """One for each token."""
    values = metadata.get(f"tokenizer.ggml.{key}")
    length = len(read_strings(metadata, "tokens"))
    if not isinstance(values, np.ndarray) or not np.issubdtype(values.dtype, kind) or len(values) != length:
        raise unusable(key)
    return values


def read_flag(metadata: Mapping[str, Any], key: str, default: bool) -> bool:
    value = metadata.get(f"tokenizer.ggml.{key}", default)
    if value not in (False, True):
        raise unusable(key)
    return bool(value)


def id_to_add(metadata: Mapping[str, Any], role: str, tokens: Sized) -> tuple[int, ...]:
    """Like `id_of_role`, for a token that every text is to get. Leaving that out would change every answer."""
    found = id_of_role(metadata, role, tokens)
    if not found and metadata.get(f"tokenizer.ggml.{role}_token_id") not in _NO_TOKEN:
        raise unusable(f"{role}_token_id")
    return found


def id_of_role(metadata: Mapping[str, Any], role: str, tokens: Sized) -> tuple[int, ...]:
    """One id, or none."""
    index = metadata.get(f"tokenizer.ggml.{role}_token_id")
    return (index,) if type(index) is int and 0 <= index < len(tokens) else ()
