"""What a worker process runs: it writes a request's grammars, and finds out whether compiling them is safe."""

import os
import pickle
import sys
import time
from functools import lru_cache
from typing import NamedTuple

import llguidance

from treadle.errors import InvalidRequestError
from treadle.frontend.grammars.writing import Shape, Written, refusing, write_grammars
from treadle.system import host, processes
from treadle.system.bounds import Resource, Watch
from treadle.text.deep_stack import TRIAL_STACK_BYTES, start_with_deep_stack
from treadle.text.matchers import Matcher

# Enough for a chain of several thousand references, each of which takes a few calls to rewrite.
_RECURSION_LIMIT = 50_000


class TokenNames(NamedTuple):
    """All of a vocabulary that a grammar can refer to, other than by text."""

    size: int
    special: tuple[tuple[str, int], ...]
    eos_id: int


class Trial(NamedTuple):
    """One request's work for a worker."""

    pickled_shape: bytes
    tokens: TokenNames
    # Of the CPU, so that the verdict does not depend on what else is running.
    max_seconds: float
    max_bytes: int


class Verdict(NamedTuple):
    """Grammars that are safe to compile, or why there are none, and the CPU's seconds that the trial took."""

    result: Written | InvalidRequestError
    seconds: float


class _StandInVocabulary:
    """The model's special tokens, and a token for each byte. The real one would take each worker a second."""

    bos_token_id = None

    def __init__(self, names: TokenNames) -> None:
        self.eos_token_id = names.eos_id
        self.special_token_ids = [token_id for _, token_id in names.special]
        self.tokens = [b""] * names.size + [bytes([byte]) for byte in range(256)]
        for text, token_id in names.special:
            self.tokens[token_id] = text.encode()
        self._first_byte_id = names.size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte_id + byte for byte in text]


@lru_cache(maxsize=4)
def _stand_in_tokenizer(names: TokenNames) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_StandInVocabulary(names)), slices=[])


def _run(trial: Trial, connection: processes.Connection) -> Verdict:
    """Before it begins, it sends the parent the bounds that the system does not enforce."""
    tokenizer = _stand_in_tokenizer(trial.tokens)
    watches: dict[Resource, Watch | None] = {
        "memory": host.limit_memory(trial.max_bytes),
        "time": processes.limit_cpu_time(trial.max_seconds),
    }
    connection.send({resource: watch for resource, watch in watches.items() if watch})
    start = time.thread_time()
    try:
        shape: Shape = pickle.loads(trial.pickled_shape)
        with refusing(shape.parameter):
            written = write_grammars(shape, dict(trial.tokens.special))
            for source in written.sources:
                Matcher.compile(tokenizer, source)
        return Verdict(written, time.thread_time() - start)
    except InvalidRequestError as error:
        return Verdict(error, time.thread_time() - start)
    finally:
        processes.lift_cpu_limit()


def _serve(connection: processes.Connection) -> None:
    try:
        while True:
            connection.send(_run(connection.recv(), connection))
    # The second is what Python raises when it has no memory for a call's frame.
    except (MemoryError, SystemError):
        os.abort()
    finally:
        os._exit(1)


def main() -> None:
    processes.expect_crashes()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    connection = processes.connect_to_parent()
    start_with_deep_stack(lambda: _serve(connection), "treadle-trial", TRIAL_STACK_BYTES)
    processes.end_with_parent()
