"""The output of `treadle embed`: a NumPy array or JSON Lines. A file appears only once it is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from treadle.cli.results_file import check_can_be_written, json_line
from treadle.cli.text_file import Text
from treadle.errors import ConfigError
from treadle.ops import Floats

_ARRAY_SUFFIX = ".npy"
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_UNFINISHED_SUFFIX = ".treadle-part"


class Writer(Protocol):
    """Takes every text, in the order of the input."""

    def write(self, text: Text, vector: Floats | None) -> None:
        """A bad line has no vector."""

    def finish(self) -> None: ...


class JsonLinesWriter:
    """It leaves out a bad line, which a vector store could not take."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, text: Text, vector: Floats | None) -> None:
        if vector is not None:
            line = json_line({"id": text.id, "text": text.content, "embedding": vector.tolist()})
            # A lone surrogate becomes its JSON escape.
            self._file.write(line.encode(errors="backslashreplace"))

    def finish(self) -> None:
        self._file.flush()


class ArrayWriter:
    """A bad line gets a row of NaN, so that the others keep their places."""

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file = file
        self._width = width
        self._num_rows = 0
        self._write_header()

    def write(self, text: Text, vector: Floats | None) -> None:
        row = np.full(self._width, np.nan) if vector is None else vector
        self._file.write(row.astype("<f4").tobytes())
        self._num_rows += 1

    def finish(self) -> None:
        # NumPy pads the header so that the number of rows can grow in place.
        self._file.seek(0)
        self._write_header()
        self._file.flush()

    def _write_header(self) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (self._num_rows, self._width)}
        np.lib.format.write_array_header_1_0(self._file, header)


def check_output(path: Path, input_path: Path | None, may_overwrite: bool) -> None:
    check_can_be_written(path)
    if path.suffix.lower() not in (_ARRAY_SUFFIX, *_JSON_SUFFIXES):
        raise ConfigError(f"--output {path} must end in .npy or .jsonl; without it, JSON Lines go to standard output")
    if not path.exists():
        return
    if not path.is_file():
        raise ConfigError(f"--output {path} is not a regular file; without it, JSON Lines go to standard output")
    if input_path and input_path.exists() and path.samefile(input_path):
        raise ConfigError(f"--output {path} is the input; choose another")
    if not may_overwrite:
        raise ConfigError(f"--output {path} exists; choose another, or give --overwrite to replace it")


@contextlib.contextmanager
def writing(path: Path, width: int, may_overwrite: bool) -> Iterator[Writer]:
    """The file takes the place of any older one if the block ends without an exception."""
    target = path.resolve()
    unfinished = Path(f"{target}{_UNFINISHED_SUFFIX}")
    try:
        with unfinished.open("wb") as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            writer = ArrayWriter(file, width) if path.suffix.lower() == _ARRAY_SUFFIX else JsonLinesWriter(file)
            yield writer
            writer.finish()
            os.fsync(file.fileno())
        # Hours may have passed since this was first checked.
        check_output(path, None, may_overwrite)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
