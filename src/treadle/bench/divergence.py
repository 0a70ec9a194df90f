"""How well a model predicts a text, and how far a weight format moves its predictions from those in float32."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.executor.infer_engine import InferEngine
from treadle.ops import Floats, ModelInputs

WINDOW = 512
MAX_WINDOWS = 8
# A window runs in steps of this many tokens, so that only so many rows of logits are in memory.
_STEP = 256


def cut_windows(text_ids: list[int], size: int = WINDOW, max_windows: int = MAX_WINDOWS) -> list[list[int]]:
    """The text's first whole windows."""
    starts = range(0, len(text_ids) - size + 1, size)[:max_windows]
    if not starts:
        raise ConfigError(f"the text has {len(text_ids)} tokens, and measuring accuracy needs at least {size}")
    return [text_ids[start : start + size] for start in starts]


def _logits(engine: InferEngine, window: list[int]) -> Iterator[Floats]:
    """Some rows at a time, for the second half of a window, where every position has some context."""
    # The last token is only predicted.
    token_ids = np.array(window[:-1], np.int32)
    for start in range(0, len(token_ids), _STEP):
        stop = min(start + _STEP, len(token_ids))
        positions = np.arange(start, stop, dtype=np.int32)
        inputs = ModelInputs(
            input_ids=token_ids[start:stop],
            position_ids=positions,
            past_kv_lengths=np.array([start], np.int32),
            total_kv_lengths=np.array([stop], np.int32),
            input_offsets=np.array([0, stop - start], np.int32),
            cu_seqlens=np.array([0, stop], np.int32),
            logit_rows=positions[positions >= len(window) // 2] - start,
        )
        yield cast(Floats, engine.forward(inputs))


def _stored_logits(engine: InferEngine, window: list[int], folder: Path) -> Iterator[Floats]:
    """The same as `_logits`, from a file that is written if no run has yet."""
    digest = hashlib.sha256(repr((engine.fingerprint(), window, _STEP)).encode()).hexdigest()
    path = folder / f"{digest}.logits"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        try:
            with unfinished.open("wb") as written:
                for logits in _logits(engine, window):
                    np.save(written, logits)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    with path.open("rb") as file:
        while file.peek():
            yield np.load(file)


def _log_softmax(logits: Floats) -> NDArray[Any]:
    values = logits.astype(np.float64)
    values -= values.max(axis=1, keepdims=True)
    values -= np.log(np.exp(values).sum(axis=1, keepdims=True))
    return values


def _engine(args: EngineArgs, window_size: int, **changes: Any) -> InferEngine:
    cache = {"cache_type": "static", "max_model_len": window_size, "num_kv_blocks": None, "kv_cache_memory_bytes": None}
    return InferEngine.from_pretrained(**asdict(args.replace(**cache, **changes)))


def kl_divergence(args: EngineArgs, windows: list[list[int]], reference_dir: Path | None = None) -> float:
    """The mean of KL(float32 || the engine that `args` describe). `reference_dir` keeps float32's logits."""
    tested = _engine(args, len(windows[0]))
    exact = _engine(
        args, len(windows[0]), quantization=None, calibration="none", dtype="float32", kv_cache_dtype="auto"
    )
    by_position: list[float] = []
    for window in windows:
        references = _stored_logits(exact, window, reference_dir) if reference_dir else _logits(exact, window)
        for pair in zip(references, _logits(tested, window), strict=True):
            reference, logprobs = map(_log_softmax, pair)
            by_position.extend((np.exp(reference) * (reference - logprobs)).sum(axis=1))
    return float(np.mean(by_position))


def perplexity(args: EngineArgs, windows: list[list[int]]) -> float:
    """The default windows give the positions of `llama-perplexity -c 512 --chunks 8`, for a model without BOS."""
    engine = _engine(args, len(windows[0]))
    scores = []
    for window in windows:
        rows = (row for logits in _logits(engine, window) for row in _log_softmax(logits))
        scores += [row[next_id] for row, next_id in zip(rows, window[len(window) // 2 + 1 :], strict=True)]
    return float(np.exp(-np.mean(scores)))
