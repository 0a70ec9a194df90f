"""Runs one target under atheris. It goes on after a finding, and keeps one input for each place that fails."""

import gc
import json
import logging
import os
import resource
import signal
import time
import traceback
from pathlib import Path
from random import Random
from types import FunctionType

import atheris
import coverage

from tests.fuzz.target import outcome_of, source_files
from tests.fuzz.targets import TARGETS

# Of all that the process allocates, whether or not it touches that. Under a limit of address space, Treadle would take
# a MemoryError for the user's wish.
MAX_MEMORY_BYTES = 2 << 30
MAX_PROCESSOR_SECONDS = 5
# For an input that waits, or that spins where Python cannot interrupt it.
MAX_WALL_SECONDS = 60
_SHARE_OF_BYTE_CHANGES = 0.15


class TooSlow(BaseException):
    """No handler in Treadle can take it for an error of its own."""


def _interrupt(*_):
    raise TooSlow(f"one input took more than {MAX_PROCESSOR_SECONDS} seconds")


class Campaign:
    def __init__(self, name, folder, output, seconds):
        os.environ["TREADLE_CACHE_DIR"] = str(folder / "cache")
        logging.disable()
        self._name = name
        self._target = TARGETS[name](folder)
        self._output = output
        self._seconds = seconds
        self._num_runs = self._num_accepted = 0
        self._findings = set()
        # An example from each place that refuses, for a person to read.
        self._refusals = {}

    def run(self):
        """It ends the process."""
        corpus = self._output / "corpus"
        corpus.mkdir(parents=True, exist_ok=True)
        for old in self._output.glob("finding-*"):
            old.unlink()
        for number, seed in enumerate(self._target.seeds()):
            # This also imports all that is imported late.
            assert outcome_of(self._target, seed) is None
            (corpus / f"seed-{number}").write_bytes(seed)
        self._instrument()
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        signal.signal(signal.SIGPROF, _interrupt)
        self._deadline = time.process_time() + self._seconds
        flags = {"max_len": self._target.max_bytes, "len_control": 0, "timeout": MAX_WALL_SECONDS, "verbosity": 0}
        flags |= {"artifact_prefix": f"{self._output}/finding-", "rss_limit_mb": MAX_MEMORY_BYTES >> 20}
        # An input is one change away from the corpus, since a second one mostly hides what the first would have found.
        flags |= {"mutate_depth": 2, "reduce_inputs": 0}
        arguments = [self._name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
        atheris.Setup(arguments, self._try, custom_mutator=self._mutate)
        atheris.Fuzz()

    def _instrument(self):
        """Function by function, since an editable install imports its modules past atheris's hook."""
        files = set(map(str, source_files((*self._target.sources, *self._target.guides))))
        for each in gc.get_objects():
            if type(each) is FunctionType and each.__code__.co_filename in files:
                atheris.instrument_func(each)
        gc.freeze()

    def _mutate(self, data, max_size, seed):
        random = Random(seed)
        changed = self._target.mutate(data, random) if random.random() > _SHARE_OF_BYTE_CHANGES else None
        return changed if changed and len(changed) <= max_size else atheris.Mutate(data, max_size)

    def _try(self, data):
        if time.process_time() > self._deadline:
            self._finish()
        self._num_runs += 1
        self._num_accepted += self._is_accepted(data)

    def _is_accepted(self, data):
        signal.setitimer(signal.ITIMER_PROF, MAX_PROCESSOR_SECONDS)
        try:
            refusal = outcome_of(self._target, data)
        except KeyboardInterrupt:
            raise
        # A panic in Rust is no `Exception`.
        except BaseException as error:
            self._note_finding(error, data)
            return False
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if refusal:
            self._refusals.setdefault(_places(refusal), str(refusal))
        return refusal is None

    def _note_finding(self, error, data):
        if (places := _places(error)) not in self._findings:
            self._findings.add(places)
            path = self._output / f"finding-{len(self._findings)}"
            path.write_bytes(data)
            path.with_suffix(".txt").write_text("".join(traceback.format_exception(error)), errors="replace")
            print(f"{path}: {places}: {error!r:.150}", flush=True)

    def _finish(self):
        (self._output / "refusals.txt").write_text("\n".join(sorted(self._refusals.values())) + "\n")
        reached, total = self._count_lines()
        print(
            f"{self._name}: {self._num_runs} inputs, of which {self._num_accepted} were accepted;"
            f" {len(self._refusals)} kinds of refusal; {reached} of {total} statements reached;"
            f" {len(self._findings)} findings",
            flush=True,
        )
        os._exit(bool(self._findings))

    def _count_lines(self):
        """The statements in the functions of the target's sources, and how many of them the corpus reaches."""
        paths = source_files(self._target.sources)
        measure = coverage.Coverage(data_file=None, include=list(map(str, paths)), config_file=False)
        with measure.collect():
            for path in (self._output / "corpus").iterdir():
                self._is_accepted(path.read_bytes())
        report = self._output / "coverage.json"
        measure.json_report(list(map(str, paths)), outfile=str(report))
        files = json.loads(report.read_text())["files"].values()
        counts = [function["summary"] for file in files for name, function in file["functions"].items() if name]
        return sum(each["covered_lines"] for each in counts), sum(each["num_statements"] for each in counts)


def _places(error):
    """Where the error was raised, and each that led to it: the last of our own frames."""
    places = []
    while error:
        frames = [(Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_tb(error.__traceback__)]
        own = [f"{path.name}:{line}" for path, line in frames if {"src", "tests"} & set(path.parts[-6:])]
        places.append(" ".join([type(error).__name__, *own[-1:]]))
        error = error.__context__
    return " from ".join(places)
