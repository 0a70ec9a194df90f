"""Reads safetensors files one tensor at a time."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from treadle.errors import CheckpointError
from treadle.weights import BFLOAT16

_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def map(self) -> NDArray[Any]:
        """The values, in a mapping of their own, whose pages are released with the array."""
        if self.dtype not in _DTYPES:
            raise CheckpointError(f"{self.name} is stored as {self.dtype}; {', '.join(_DTYPES)} are supported")
        return np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, self.shape)


def index_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    return {tensor.name: tensor for path in paths for tensor in _read_header(path)}


def _read_header(path: Path) -> list[StoredTensor]:
    # The library checks the file, but it would copy each tensor and keep the whole file resident.
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
    header.pop("__metadata__", None)
    return [
        StoredTensor(name, path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    ]
