"""What a target of the fuzzer is, and which errors count as clear."""

import ast
import functools
import struct
import warnings
from pathlib import Path
from unittest import mock

import treadle
from treadle import CheckpointError, ConfigError, InvalidRequestError
from treadle.checkpoint import versions
from treadle.checkpoint.gguf.header import forget_header

MAX_MESSAGE_LENGTH = 1000
# An engine that takes a few milliseconds to make.
SMALL = {"num_threads": 1, "num_kv_blocks": 8, "max_num_seqs": 2, "max_num_batched_tokens": 64, "weight_cache_bytes": 0}
_REFUSALS = (CheckpointError, ConfigError, InvalidRequestError)
# What these say is about our code, and not about the input.
_ACCIDENTS = (ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, TypeError, struct.error)


class Target:
    """One parser, with all that it needs in a folder of its own."""

    # Patterns for the source files that it is about, and for any others whose coverage should guide the fuzzer.
    sources = ()
    guides = ()
    max_bytes = 8192

    def __init__(self, folder):
        self.folder = folder

    def seeds(self):
        """Inputs that `run` accepts."""
        raise NotImplementedError

    def run(self, data):
        """It may refuse the input with a clear error. Any other exception is a finding."""
        raise NotImplementedError

    def mutate(self, data, random):
        """An input with another structure, or None to have its bytes changed instead."""
        return

    def close(self):
        pass

    @functools.cached_property
    def words(self):
        """The short strings in its sources, among which are all the names that they know."""
        nodes = (node for path in source_files(self.sources) for node in ast.walk(ast.parse(path.read_bytes())))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        return sorted(text for text in texts if len(text) < 48 and " " not in text and text.isascii())

    def write(self, name, data):
        path = self.folder / name
        # The file before it may still be mapped.
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        forget_header()
        return path


def source_files(patterns):
    return sorted({path for pattern in patterns for path in Path(treadle.__file__).parent.glob(pattern)})


def outcome_of(target, data):
    """None if the input was accepted, or the clear error with which it was refused. All else is raised."""
    # A load would otherwise wait until the file is older than a tick of the clock.
    with warnings.catch_warnings(), mock.patch.object(versions, "_FINE_TICK_NS", 0):
        warnings.simplefilter("error", RuntimeWarning)
        try:
            target.run(data)
        except _REFUSALS as error:
            require_clear(error)
            return error
    return None


def require_clear(error):
    """One short line in our own words, with nothing in it that a terminal would obey."""
    message = str(error)
    assert message.isprintable(), "the message is not one printable line"
    assert len(message) <= MAX_MESSAGE_LENGTH, "the message is too long"
    assert len(message.split()) > 2, "the message is no sentence"
    cause = error
    while cause := cause.__context__:
        assert not (isinstance(cause, _ACCIDENTS) and str(cause) in message), "the message passes on an accident"
