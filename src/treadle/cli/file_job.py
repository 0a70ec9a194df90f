"""A run over a file of requests that goes on where an earlier run stopped. Bulk mode and `run-batch` share it."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoint.adapters import adapter_files
from treadle.checkpoint.versions import note_versions
from treadle.cli.checkpoint_digest import digest_of_vision, digest_on_disk, with_adapters
from treadle.cli.job_progress import job_progress
from treadle.cli.request_file import Line, check_is_json_lines, read_lines
from treadle.cli.results_file import ERROR, WITH_VISION, ResultFormat, ResultsFile, check_can_be_written, digest
from treadle.cli.results_lock import locked
from treadle.config import EngineArgs
from treadle.errors import CheckpointError, ConfigError
from treadle.executor.calibration import read_passages
from treadle.text.image_parts import has_image

# The engine arguments that can change an answer. Results files hold a digest of them, so this list cannot change.
_SETTINGS = (
    "model",
    "revision",
    "tokenizer",
    "hf_overrides",
    "quantization",
    "dtype",
    "kv_cache_dtype",
    "max_model_len",
    "seed",
)
# These count only where they are not the default, so a new one belongs here.
_RARE_SETTINGS = (
    "backend",
    "calibration",
    "device",
    "generation_config",
    "logprobs_mode",
    "mm_processor_kwargs",
    "mmproj",
    "reasoning_parser",
    "tensor_parallel_size",
    "trust_special_tokens",
)
# The window of input that is read ahead, as a multiple of max_num_seqs.
_WINDOW = 2
# A whole window of lines with images would fill the memory, so no more is read ahead than this.
MOST_CHARACTERS_IN_FLIGHT = 256 << 20

# Takes a line, its result and, if it failed, the reason.
Recorder = Callable[[Line, dict[str, Any], str | None], None]


class FileJob:
    """Checks the two files against each other, says which lines are left, and keeps their results.

    `defaults` are the command's own settings. A rerun has to agree on them, and on the engine's.
    `adapters` has a path for each name, of which a rerun has to agree on the names and on what the files hold.
    """

    def __init__(
        self,
        input_path: Path,
        output_path: Path,
        result_format: ResultFormat,
        args: EngineArgs,
        defaults: Any,
        adapters: Mapping[str, str] | None = None,
    ) -> None:
        # So many lines in flight keep the engine full.
        self.window = _WINDOW * args.max_num_seqs
        self._input_path = input_path
        self._format = result_format
        self._args = args
        self._adapters = adapters or {}
        own_settings = {"defaults": defaults} | ({"adapters": sorted(adapters)} if adapters else {})
        self.results = ResultsFile(output_path, result_format, _engine_settings(args) | own_settings)
        self._total = self._check_finished_lines()
        self._outcomes = Counter(line.outcome for line in self.results.finished.values())

    @property
    def has_pending_lines(self) -> bool:
        return self._total > len(self.results.finished)

    def pending_lines(self) -> Iterator[Line]:
        return (line for line in read_lines(self._input_path) if line.number not in self.results.finished)

    def finished_lines(self) -> Iterator[Line]:
        """Those that earlier runs answered."""
        return (line for line in read_lines(self._input_path) if line.number in self.results.finished)

    def seed_for(self, line: Line) -> int | None:
        """By line, not by order of arrival, so that a continued run gives what an unbroken one does."""
        seed = self._args.seed
        return None if seed is None else int(digest(f"{seed}:{line.number}"), 16)

    @contextlib.contextmanager
    def recording(self, checkpoint: str) -> Iterator[Recorder]:
        """`checkpoint` is the digest of the one that answers."""
        self._check_model(checkpoint)
        with self.results.open() as file, job_progress("Answering", "requests", self._total) as report:

            def record(line: Line, result: dict[str, Any], problem: str | None) -> None:
                vision = WITH_VISION + self._vision_digest if not problem and _has_image(line) else ""
                file.write(self.results.format(line, result, checkpoint + vision))
                self._outcomes[self._format.outcome_of(result)] += 1
                if problem:
                    print(f"line {line.number}: {problem}", file=sys.stderr)
                report(self._outcomes.total())

            yield record

    def finish(self) -> int:
        """Prints a summary, and returns the exit status."""
        if not self.has_pending_lines:
            self._check_checkpoint_on_disk()
            # An empty input has an output too, and what is left of lines that the input no longer has is dropped.
            self.results.open().close()
        counts = ", ".join(f"{self._outcomes[outcome]} {outcome}" for outcome in self._format.outcomes)
        print(f"{self._total} requests ({len(self.results.finished)} from an earlier run): {counts}", file=sys.stderr)
        return 1 if self._outcomes[ERROR] else 0

    @cached_property
    def _vision_digest(self) -> str:
        """Only lines with images ask for it, so a job of text never downloads the encoder."""
        return digest_of_vision(self._args)

    def _check_model(self, checkpoint: str) -> None:
        self.results.check_checkpoint(checkpoint)
        if any(each != self._vision_digest for each in self.results.vision_encoders):
            raise ConfigError(
                "the model's vision encoder or its settings for images have changed since the output was begun;"
                " restore them, or choose another --output"
            )

    def _check_checkpoint_on_disk(self) -> None:
        """Old answers must not pass for those of new weights. But a finished job does not need its model any more."""
        if self.results.checkpoints:
            with contextlib.suppress(CheckpointError):
                files = {name: note_versions(adapter_files(path, self._args)) for name, path in self._adapters.items()}
                self._check_model(with_adapters(digest_on_disk(self._args), files))

    def _check_finished_lines(self) -> int:
        """Returns the number of requests."""
        finished = self.results.finished
        unmatched, total = set(finished), 0
        for line in read_lines(self._input_path):
            total += 1
            if line.number in unmatched and finished[line.number].digest == digest(line.text):
                unmatched.remove(line.number)
        if unmatched:
            raise ConfigError(
                f"line {min(unmatched)} of {self._input_path} changed since it was answered; choose another --output"
            )
        return total


@contextlib.contextmanager
def open_job(
    input_path: Path,
    output_path: Path,
    result_format: ResultFormat,
    args: EngineArgs,
    defaults: Any,
    adapters: Mapping[str, str],
) -> Iterator[FileJob]:
    """The output is locked from before it is read."""
    check_is_json_lines(input_path)
    check_can_be_written(output_path)
    with locked(output_path):
        yield FileJob(input_path, output_path, result_format, args, defaults, adapters)


def _has_image(line: Line) -> bool:
    """For a line of either format that has been answered."""
    fields = line.parse()
    request = fields["body"] if isinstance(fields.get("body"), dict) else fields
    return has_image([request.get("messages"), request.get("input")])


def _engine_settings(args: EngineArgs) -> dict[str, Any]:
    settings = {name: getattr(args, name) for name in _SETTINGS}
    for name in _RARE_SETTINGS:
        if getattr(args, name) != getattr(EngineArgs, name):
            settings[name] = getattr(args, name)
    if args.calibration not in ("self", "none"):
        settings["calibration"] = read_passages(args.calibration)
    if eviction := args.cache_config().eviction:
        settings |= {"cache_eviction": asdict(eviction), "block_size": args.block_size}
    return settings | _pooling_settings(args)


def _pooling_settings(args: EngineArgs) -> dict[str, Any]:
    """Only those that ask for pooling, so that a job which generates keeps its digest under `--runner generate`."""
    settings: dict[str, Any] = {}
    if args.runner == "pooling":
        settings["runner"] = args.runner
    if args.convert in ("embed", "classify"):
        settings["convert"] = args.convert
    if pooler := args.pooler():
        settings["pooler_config"] = [pooler.mode, pooler.activates, pooler.dimensions]
    return settings
