"""The output of a bulk or batch run: JSON Lines that a rerun can check and continue."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TextIO

from treadle.cli.request_file import Line
from treadle.errors import ConfigError

ERROR = "error"
# What follows this in a checkpoint's digest covers files that an earlier Treadle did not read.
ADDITION = "."
# What follows this is the digest of the vision encoder, in the result of a line with an image.
WITH_VISION = "+"
_FORMAT_VERSION = "2"
# Each version adds digests to those of the one before.
_NUM_DIGESTS = {"1": 2, "2": 3}
# JSON allows these in a string, but many readers take them for the end of a line.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).translate(_LINE_SEPARATORS) + "\n"


def check_can_be_written(output_path: Path) -> None:
    if not output_path.parent.is_dir():
        raise ConfigError(f"the folder of --output {output_path} does not exist")
    if output_path.is_dir():
        raise ConfigError(f"--output {output_path} is a folder")


class Stamp(NamedTuple):
    """What a result says of where it came from.

    `check` is `version:settings:input:checkpoint`, of which the last three are digests. Version 1 has no `checkpoint`.
    """

    line_number: int
    check: str


class ResultFormat(Protocol):
    """How the results of one command look."""

    # The first bytes of every result, by which one that was cut off is known.
    line_start: bytes
    # The ways in which a request can end, `ERROR` among them.
    outcomes: tuple[str, ...]

    def stamped(self, result: dict[str, Any], stamp: Stamp) -> dict[str, Any]: ...

    def stamp_of(self, result: dict[str, Any]) -> Stamp: ...

    def outcome_of(self, result: dict[str, Any]) -> str: ...


class FinishedLine(NamedTuple):
    """What is kept of a result: the digest of its line of input, and how its answer ended."""

    digest: str
    outcome: str


class ResultsFile:
    """Reads what earlier runs finished. Nothing is changed until `open`."""

    def __init__(self, path: Path, result_format: ResultFormat, settings: dict[str, Any]) -> None:
        self._path = path
        self._format = result_format
        self._settings = digest(json.dumps(settings, sort_keys=True))
        # By the number of the input line.
        self.finished: dict[int, FinishedLine] = {}
        # The digests that the finished lines hold.
        self.checkpoints: set[str] = set()
        self.vision_encoders: set[str] = set()
        # Errors are dropped so that they are tried again, and so is a last line that was cut off.
        self._dropped: set[int] = set()
        self._lacks_newline = False
        if path.is_file():
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    self._read_line(number, line)

    def _read_line(self, number: int, line: bytes) -> None:
        if not line.strip():
            self._lacks_newline = not line.endswith(b"\n")
            return
        try:
            result = json.loads(line)
            stamp, outcome = self._format.stamp_of(result), self._format.outcome_of(result)
            version, settings, line_digest, *checkpoint = stamp.check.split(":")
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            if not self._is_cut_off_result(line):
                raise ConfigError(f"line {number} of {self._path} is not a result; choose another --output") from None
            self._dropped.add(number)
            return
        if _NUM_DIGESTS.get(version) != stamp.check.count(":"):
            raise ConfigError(
                f"line {number} of {self._path} is damaged, or is from a newer Treadle; choose another --output"
            )
        if outcome == ERROR:
            self._dropped.add(number)
            return
        if settings != self._settings:
            raise ConfigError(f"{self._path} was made with another model or other defaults; choose another --output")
        self.finished[stamp.line_number] = FinishedLine(line_digest, outcome)
        for each in checkpoint:
            of_model, *of_vision = each.split(WITH_VISION)
            self.checkpoints.add(of_model)
            self.vision_encoders.update(of_vision)
        self._lacks_newline = not line.endswith(b"\n")

    def _is_cut_off_result(self, line: bytes) -> bool:
        """Not if it holds a whole object, as a file does whose lines end in CR alone."""
        start = self._format.line_start
        if line.endswith(b"\n") or not start.startswith(line[: len(start)]):
            return False
        try:
            json.JSONDecoder().raw_decode(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            return True
        return False

    def check_checkpoint(self, checkpoint: str) -> None:
        if self.checkpoints - {checkpoint, checkpoint.partition(ADDITION)[0]}:
            raise ConfigError(
                f"the model's weights, configuration or tokenizer have changed since {self._path} was begun, or those"
                " of an adapter; restore them, or choose another --output"
            )

    def open(self) -> TextIO:
        if self._dropped:
            self._replace_with(lambda old: (line for number, line in enumerate(old, 1) if number not in self._dropped))
        # Line buffering puts each result on disk as it finishes. A lone surrogate becomes its JSON escape.
        file = self._path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n", buffering=1)
        if self._lacks_newline:
            file.write("\n")
        return file

    def format(self, line: Line, result: dict[str, Any], checkpoint: str) -> str:
        stamp = Stamp(line.number, f"{_FORMAT_VERSION}:{self._settings}:{digest(line.text)}:{checkpoint}")
        return json_line(self._format.stamped(result, stamp))

    def sort(self) -> None:
        """Puts the results in the order of the input, each unchanged. What went to a pipe stays as it was written."""
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            places = list(self._places(file))
        if (in_order := sorted(places)) != places:
            self._replace_with(lambda old: (_read_at(old, offset, size) for _, offset, size in in_order))

    def _places(self, file: BinaryIO) -> Iterator[tuple[int, int, int]]:
        """For each result, the number of its line of input, and its own offset and size."""
        offset = 0
        for line in file:
            if line.strip():
                yield self._format.stamp_of(json.loads(line)).line_number, offset, len(line)
            offset += len(line)

    def _replace_with(self, choose_lines: Callable[[BinaryIO], Iterable[bytes]]) -> None:
        """All at once, so that a kill or a power cut leaves the old file or the new one."""
        path = self._path.resolve()
        rewritten = path.with_name(path.name + ".rewriting")
        # Windows cannot replace a file that is open.
        with path.open("rb") as old, rewritten.open("wb") as new:
            shutil.copymode(path, rewritten)
            new.writelines(choose_lines(old))
            new.flush()
            os.fsync(new.fileno())
        rewritten.replace(path)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
