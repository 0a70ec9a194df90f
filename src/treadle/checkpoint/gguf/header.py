"""Reads a GGUF file's header. The `gguf` library's own reader takes seconds over a vocabulary."""

import math
import mmap
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from treadle.checkpoint.gguf.strings import Strings
from treadle.errors import CheckpointError

# By the number of a value's type, as `struct` spells them.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_UINT32 = "I"
_UINT64 = "Q"
_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
# Bounds on a damaged header. The largest real ones have some 15 MB, 800,000 values and 2,000 tensors.
MAX_HEADER_BYTES = 128 << 20
_MAX_VALUES = 4 << 20
_MAX_ENTRIES = 1 << 16
_MAX_AXES = 4
# Ollama's first files of gpt-oss give MXFP4 this number, which ggml had retired, and keep OpenAI's order of nibbles.
_PAIRED_MXFP4 = 4
# These arrays are too long to be made lists. They become `Strings`, or NumPy's arrays.
_VOCABULARY_KEYS = {f"tokenizer.ggml.{name}" for name in ("tokens", "merges", "scores", "token_type")}
# The most characters of a name from the file that a message quotes.
MAX_QUOTED = 99


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a GGUF file, and its type and shape."""

    name: str
    path: Path
    offset: int
    type_name: str
    # In NumPy's order, which is the reverse of the file's.
    shape: tuple[int, ...]
    row_bytes: int
    # See `QuantisedRows`.
    paired_nibbles: bool = False

    @property
    def num_rows(self) -> int:
        """A matrix of one row may have lost that axis."""
        return self.shape[0] if len(self.shape) > 1 else 1

    @property
    def end(self) -> int:
        """The offset after its last byte."""
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes

    def map(self) -> NDArray[np.uint8]:
        """The bytes, with those of a row on the last axis."""
        # NumPy would resolve a Path each time, which takes longer than mapping it.
        return np.asarray(np.memmap(str(self.path), np.uint8, "r", self.offset, (*self.shape[:-1], self.row_bytes)))


@dataclass(frozen=True)
class Header:
    """A GGUF file's keys and values, and its tensors by name."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _TensorEntry(NamedTuple):
    """A tensor as the header lists it, before it is checked."""

    name: str
    shape: tuple[int, ...]
    type_number: int
    # From the start of the tensors' data.
    offset: int


class _Reader:
    """Reads a header's fields in order. Raises ValueError or struct.error on anything amiss."""

    def __init__(self, data: mmap.mmap) -> None:
        self.position = 0
        self._data = data
        self._values_left = _MAX_VALUES

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._data, self.position)
        self.position += layout.size
        return values

    def integer(self, code: str) -> int:
        (value,) = self.scalars(code, 1)
        return int(value)

    def count(self, code: str, limit: int, what: str) -> int:
        count = self.integer(code)
        if count > limit:
            raise ValueError(f"it claims {count} {what}, where at most {limit} can be read")
        return count

    def string(self) -> str:
        (text,) = self.strings(1)
        return text

    def strings(self, count: int) -> Strings:
        strings = Strings.read(self._data, self.position, count, MAX_HEADER_BYTES)
        self.position += len(strings.data)
        return strings

    def key_and_value(self) -> tuple[str, Any]:
        key = self.string()
        return key, self._value(is_long=key in _VOCABULARY_KEYS)

    def _value(self, is_long: bool) -> Any:
        kind = self.integer(_UINT32)
        if kind != _ARRAY:
            (value,) = self._values(kind, 1, is_long=False)
            return value
        kind = self.integer(_UINT32)
        count = self.count(_UINT64, self._values_left, "values in an array")
        self._values_left -= count
        return self._values(kind, count, is_long)

    def tensor(self) -> _TensorEntry:
        name = self.string()
        num_axes = self.count(_UINT32, _MAX_AXES, "axes of a tensor")
        shape = self.scalars(_UINT64, num_axes)
        type_number = self.integer(_UINT32)
        offset = self.integer(_UINT64)
        return _TensorEntry(name, shape[::-1], type_number, offset)

    def _values(self, kind: int, count: int, is_long: bool) -> Any:
        if kind == _STRING:
            strings = self.strings(count)
            return strings if is_long else list(strings)
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        dtype = np.dtype(f"<{_SCALARS[kind]}")
        (data,) = self.scalars("s", count * dtype.itemsize)
        values = np.frombuffer(data, dtype)
        return values if is_long else values.tolist()


def _parse(path: Path, data: mmap.mmap) -> Header:
    reader = _Reader(data)
    (magic,) = reader.scalars("s", len(_MAGIC))
    if magic != _MAGIC:
        raise ValueError("it does not begin as a GGUF file does")
    version = reader.integer(_UINT32)
    if version not in _VERSIONS:
        raise ValueError(f"only little-endian GGUF of versions 2 and 3 can be read, and its version is {version}")
    num_tensors = reader.count(_UINT64, _MAX_ENTRIES, "tensors")
    num_keys = reader.count(_UINT64, _MAX_ENTRIES, "keys")
    pairs = [reader.key_and_value() for _ in range(num_keys)]
    entries = [reader.tensor() for _ in range(num_tensors)]
    _require_distinct("key", (key for key, _ in pairs))
    _require_distinct("tensor", (entry.name for entry in entries))
    metadata = dict(pairs)
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("it has an unusable general.alignment")
    data_start = (reader.position + alignment - 1) // alignment * alignment
    tensors = [_located(entry, path, data_start) for entry in entries]
    _require_room(tensors, len(data))
    return Header(metadata, {tensor.name: tensor for tensor in tensors})


def quoted(name: str) -> str:
    """A name from a file, made fit for a message of one line."""
    return repr(name[:MAX_QUOTED])


def _require_distinct(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"it has the {kind} {quoted(name)} more than once")


def _require_room(tensors: list[StoredTensor], file_bytes: int) -> None:
    """A file has no checksum, so this is all that shows a damaged offset or type."""
    for tensor in tensors:
        if tensor.end > file_bytes:
            raise ValueError(f"{quoted(tensor.name)} runs past the end of the file")
    for first, second in pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
        if first.end > second.offset:
            raise ValueError(f"{quoted(first.name)} overlaps {quoted(second.name)}")


def _located(entry: _TensorEntry, path: Path, data_start: int) -> StoredTensor:
    shape = entry.shape
    is_paired = entry.type_number == _PAIRED_MXFP4
    if entry.type_number not in GGML_QUANT_SIZES and not is_paired:
        raise ValueError(f"{quoted(entry.name)} has the unknown type {entry.type_number}")
    kind = GGMLQuantizationType.MXFP4 if is_paired else GGMLQuantizationType(entry.type_number)
    gguf_block_values, gguf_block_bytes = GGML_QUANT_SIZES[kind]
    if not shape or 0 in shape or shape[-1] % gguf_block_values:
        raise ValueError(f"{quoted(entry.name)} has the unusable shape {shape}")
    return StoredTensor(
        name=entry.name,
        path=path,
        offset=data_start + entry.offset,
        type_name=kind.name,
        shape=shape,
        row_bytes=shape[-1] // gguf_block_values * gguf_block_bytes,
        paired_nibbles=is_paired,
    )


@lru_cache(maxsize=1)
def _read_version(path: Path, _identity: tuple[int, ...]) -> Header:
    """`_identity` is only a part of the cache's key, so that a file that has changed is read again."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _parse(path, data)


def read_header(path: Path) -> Header:
    """The configuration, the tokenizer and every rank each ask for it, so the last one is kept."""
    try:
        status = path.stat()
        return _read_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except struct.error:
        raise CheckpointError(f"{path} is truncated or damaged: its header is cut short") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def forget_header() -> None:
    """For one who has just written a file that was read before."""
    _read_version.cache_clear()
