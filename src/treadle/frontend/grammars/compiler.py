"""Compiles the grammars of requests for one model, and keeps the latest."""

import hashlib
import io
import os
import pickle
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import llguidance

from treadle.config import EngineArgs
from treadle.decoding.rules import ModelTraits
from treadle.forks import hold_across_forks
from treadle.frontend.grammars.trial import TokenNames, Trial
from treadle.frontend.grammars.workers import run_trial, start_spare_worker, unless_abandoned
from treadle.frontend.grammars.writing import Shape
from treadle.text.deep_stack import start_with_deep_stack
from treadle.text.guide import CompiledGrammar

_NUM_KEPT = 64
# The time that went into a grammar stands in for its size. A second can come to 500 MB.
_MAX_KEPT_SECONDS = 1.0
_PLAIN_TYPES = (dict, list, str, int, float, object)


class Compiled(NamedTuple):
    """`Written`, once it is compiled."""

    grammars: list[CompiledGrammar]
    relaxed_keywords: tuple[str, ...]


@dataclass
class _Entry:
    """The grammars for one shape. Whoever needs them first compiles them, and the others wait for that."""

    compiled: Compiled | None = None
    turnstile: threading.Semaphore = field(default_factory=threading.Semaphore)
    process_id: int = field(default_factory=os.getpid)

    @property
    def seconds(self) -> float:
        return sum(grammar.seconds for grammar in self.compiled.grammars) if self.compiled else 0.0


class GrammarCompiler:
    """Any thread may call it. Making one takes half a second or more."""

    def __init__(self, model: ModelTraits, args: EngineArgs) -> None:
        start_spare_worker()
        codec, size = model.tokenizer.codec, len(model.tokenizer)
        self._tokenizer = llguidance.LLTokenizer(codec.to_json(), size, sorted(model.eos_ids))
        special = tuple(
            (token.content, index)
            for index, token in codec.added_tokens.items()
            if self._tokenizer.is_special_token(index)
        )
        self._names = TokenNames(size, special, min(model.eos_ids))
        self._vocab_size = model.vocab_size
        self._args = args
        # By the hash of the shape, and with the latest used last.
        self._entries: dict[bytes, _Entry] = {}
        self._lock = threading.Lock()
        hold_across_forks(self, self._lock)

    def compile(self, shape: Shape, abandoned: threading.Event) -> Compiled:
        """Raises ValueError for a grammar that cannot be enforced."""
        pickled = _pickled(shape)
        entry = self._entry(hashlib.sha256(pickled).digest())
        with unless_abandoned(entry.turnstile, abandoned):
            if entry.compiled is None:
                args = self._args
                trial = Trial(pickled, self._names, args.max_grammar_compile_seconds, args.grammar_memory_limit)
                sources, relaxed_keywords = run_trial(trial, abandoned)
                grammars = start_with_deep_stack(lambda: self._compile_all(sources), "treadle-grammar").result()
                entry.compiled = Compiled(grammars, relaxed_keywords)
            return entry.compiled

    def _compile_all(self, sources: list[str]) -> list[CompiledGrammar]:
        return [CompiledGrammar(self._tokenizer, source, self._vocab_size) for source in sources]

    def _entry(self, key: bytes) -> _Entry:
        with self._lock:
            entries = self._entries
            entry = entries.pop(key, None) or _Entry()
            # In the child of a fork, the thread that held the turnstile is gone.
            if entry.process_id != os.getpid():
                entry = _Entry(entry.compiled)
            while len(entries) >= _NUM_KEPT or sum(each.seconds for each in entries.values()) > _MAX_KEPT_SECONDS:
                del entries[next(iter(entries))]
            entries[key] = entry
            return entry


class _PlainPickler(pickle.Pickler):
    """A schema from Python may hold objects of the caller's own classes, which a worker could not import."""

    def reducer_override(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if kind.__module__.startswith("treadle.") or any(value is each for each in _PLAIN_TYPES):
            return NotImplemented
        if isinstance(value, Mapping):
            return dict, (), None, None, iter(value.items())
        if isinstance(value, list | tuple):
            return list, (), None, iter(value)
        if isinstance(value, str):
            return str, (str.__str__(value),)
        if isinstance(value, int):
            return int, (int(value),)
        if isinstance(value, float):
            return float, (float(value),)
        # It can only be an annotation, or a mistake.
        return object, ()


def _pickled(shape: Shape) -> bytes:
    file = io.BytesIO()
    try:
        _PlainPickler(file).dump(shape)
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None
    return file.getvalue()
