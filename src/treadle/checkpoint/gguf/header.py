"""Reads a GGUF file's header. The `gguf` library's own reader takes seconds over a vocabulary."""

import math
import mmap
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from treadle.errors import CheckpointError

# By the number of a value's type, as `struct` spells them.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
# The largest real headers have some 15 MB, 800,000 values and 2,000 tensors.
_MAX_HEADER_BYTES, _MAX_VALUES, _MAX_ENTRIES = 128 << 20, 4 << 20, 1 << 16
_MAX_AXES = 4


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    type_name: str
    # In NumPy's order, which is the reverse of the file's.
    shape: tuple[int, ...]
    row_bytes: int

    def map(self) -> NDArray[np.uint8]:
        """The bytes, with those of a row on the last axis."""
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, (*self.shape[:-1], self.row_bytes)))


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Reader:
    """Raises ValueError or struct.error on anything amiss."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.position, self._values_left = data, 0, _MAX_VALUES

    def scalars(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        self.position += layout.size
        return layout.unpack_from(self._data, self.position - layout.size)

    def count(self, code: str, limit: int, what: str) -> int:
        (count,) = self.scalars(code)
        if count > limit:
            raise ValueError(f"it claims {count} {what}, where at most {limit} can be read")
        return int(count)

    def strings(self, count: int) -> list[str]:
        data, position, unpack, strings = self._data, self.position, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = position + 8
            position = start + unpack(data, position)[0]
            if position > _MAX_HEADER_BYTES:
                raise ValueError(f"a string runs past the {_MAX_HEADER_BYTES >> 20} MiB that a header may have")
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def value(self) -> Any:
        (kind,), count = self.scalars("I"), None
        if kind == _ARRAY:
            (kind,), count = self.scalars("I"), self.count("Q", self._values_left, "values in an array")
            self._values_left -= count
        if kind != _STRING and kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        size = 1 if count is None else count
        values = self.strings(size) if kind == _STRING else list(self.scalars(_SCALARS[kind], size))
        return values[0] if count is None else values

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        (name,), shape = self.strings(1), self.scalars("Q", self.count("I", _MAX_AXES, "axes of a tensor"))
        return name, shape[::-1], self.scalars("I")[0], self.scalars("Q")[0]


def _parse(path: Path, data: mmap.mmap) -> Header:
    reader = _Reader(data)
    if (opening := reader.scalars("I", 2))[1] not in (2, 3) or data[:4] != b"GGUF":
        raise ValueError(f"only little-endian GGUF of versions 2 and 3 can be read, and its version is {opening[1]}")
    num_tensors, num_keys = reader.count("Q", _MAX_ENTRIES, "tensors"), reader.count("Q", _MAX_ENTRIES, "keys")
    metadata = {reader.strings(1)[0]: reader.value() for _ in range(num_keys)}
    entries = [reader.tensor() for _ in range(num_tensors)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or reader.position > len(data):
        raise ValueError("its header is cut short, or has an unusable alignment")
    start, tensors = -(-reader.position // alignment) * alignment, {}
    for name, shape, type_number, offset in entries:
        if type_number not in GGML_QUANT_SIZES:
            raise ValueError(f"{name[:99]!r} has the unknown type {type_number}")
        kind = GGMLQuantizationType(type_number)
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or 0 in shape or shape[-1] % block_size:
            raise ValueError(f"{name[:99]!r} has the unusable shape {shape}")
        tensor = StoredTensor(name, path, start + offset, kind.name, shape, shape[-1] // block_size * block_bytes)
        if tensor.offset + math.prod(shape[:-1]) * tensor.row_bytes > len(data):
            raise ValueError(f"{name[:99]!r} runs past the end of the file")
        tensors[name] = tensor
    return Header(metadata, tensors)


@lru_cache(maxsize=1)
def _read_version(path: Path, _identity: tuple[int, ...]) -> Header:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _parse(path, data)


def read_header(path: Path) -> Header:
    """The configuration, the tokenizer and every rank each ask for it, so the last one is kept."""
    try:
        status = path.stat()
        return _read_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except struct.error:
        raise CheckpointError(f"{path} is truncated or damaged: its header is cut short") from None
    except (ValueError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
