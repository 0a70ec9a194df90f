"""How far a weight format moves a model's predictions from those in float32."""

from dataclasses import asdict
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.executor.infer_engine import InferEngine
from treadle.ops import Floats, ModelInputs

_WINDOW = 512
_MAX_WINDOWS = 8


def _logprobs(engine: InferEngine, token_ids: list[int]) -> NDArray[Any]:
    """For the second half of a window, where every position has some context."""
    positions = np.arange(len(token_ids), dtype=np.int32)
    bounds = np.array([0, len(token_ids)], np.int32)
    inputs = ModelInputs(np.array(token_ids, np.int32), positions, bounds[:1], bounds[1:], bounds, bounds)
    inputs.logit_rows = positions[len(token_ids) // 2 : -1]
    logits = cast(Floats, engine.forward(inputs)).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def kl_divergence(args: EngineArgs, text_ids: list[int]) -> float:
    """The mean of KL(float32 || the engine that `args` describe) over the text's first eight 512-token windows."""
    windows = [text_ids[start : start + _WINDOW] for start in range(0, len(text_ids) - _WINDOW + 1, _WINDOW)]
    if not windows:
        raise ConfigError(f"the text has {len(text_ids)} tokens, and the KL divergence needs at least {_WINDOW}")
    tested_args = args.replace(
        cache_type="static", max_model_len=_WINDOW, num_kv_blocks=None, kv_cache_memory_bytes=None
    )
    tested = InferEngine.from_pretrained(**asdict(tested_args))
    exact = InferEngine.from_pretrained(
        **asdict(tested_args.replace(quantization=None, dtype="float32", kv_cache_dtype="auto"))
    )
    divergences = []
    for window in windows[:_MAX_WINDOWS]:
        reference = _logprobs(exact, window)
        divergences.append((np.exp(reference) * (reference - _logprobs(tested, window))).sum(axis=1).mean())
    return float(np.mean(divergences))
