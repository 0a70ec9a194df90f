"""A step's logit rows: what decoding asks of each, and what comes back. Nothing here is as wide as the vocabulary."""

import math
from array import array
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.decoding.rules import allowed_mask, banned_ids, has_penalties
from treadle.ops import Ints, SampledTokens, SamplingInputs
from treadle.sequence import Sequence, SequenceGroup

# (id, logprob, rank, score), as in ops.SCORED_TOKEN.
ScoredToken = tuple[int, float, int, float]
# The chosen token, the likeliest tokens, and the candidates for a beam.
RowResult = tuple[ScoredToken, list[ScoredToken], list[ScoredToken]]

# Dividing by less than this would only overflow on the way to the same token.
_LEAST_TEMPERATURE = 1e-5
# Odd constants that keep the noise keys of samples and of positions apart.
_SAMPLE_STRIDE, _POSITION_STRIDE = 0xD1B54A32D192ED03, 0x9E3779B97F4A7C15
# mask row, repetition, frequency and presence penalties, prompt length
_NO_RULES = -1, 1.0, 0.0, 0.0, 0
_COLUMNS = {
    "logit_rows": np.int32,
    "forced_ids": np.int32,
    "num_top": np.int32,
    "num_candidates": np.int32,
    "temperature": np.float32,
    "top_k": np.int32,
    "top_p": np.float32,
    "min_p": np.float32,
    "noise_keys": np.uint64,
    "mask_rows": np.int32,
    "repetition_penalty": np.float32,
    "frequency_penalty": np.float32,
    "presence_penalty": np.float32,
    "prompt_lengths": np.int32,
    "bias_offsets": np.int32,
    "history_offsets": np.int32,
}


class RowRequests:
    """Collects rows in the order of `_COLUMNS`."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._rows: list[tuple[Any, ...]] = []
        self._masks: list[NDArray[np.uint32]] = []
        self._bias_ids: list[int] = []
        self._bias_values: list[float] = []
        self._history = array("i")

    def __len__(self) -> int:
        return len(self._rows)

    def score(self, row: int, token_id: int, num_top: int) -> None:
        ends = len(self._bias_ids), len(self._history)
        self._rows.append((row, token_id, num_top, 0, 0.0, 0, 1.0, 0.0, 0, *_NO_RULES, *ends))

    def draw(self, row: int, group: SequenceGroup, sequence: Sequence, index: int, num_candidates: int = 0) -> None:
        """`index` numbers the sample, which may not have been forked yet."""
        params, rules = group.params, group.rules
        temperature = 0.0 if num_candidates or params.temperature < _LEAST_TEMPERATURE else params.temperature
        key = (rules.noise_seed + index * _SAMPLE_STRIDE + len(sequence.token_ids) * _POSITION_STRIDE) % 2**64
        counts = rules.num_logprobs or 0, min(num_candidates, self._vocab_size)
        truncation = params.top_k, params.top_p, params.min_p
        changes = self._add_rules(group, sequence) if rules.changes_logits or sequence.guide else _NO_RULES
        ends = len(self._bias_ids), len(self._history)
        self._rows.append((row, -1, *counts, temperature, *truncation, key, *changes, *ends))

    def _add_rules(self, group: SequenceGroup, sequence: Sequence) -> tuple[int, float, float, float, int]:
        params, mask = group.params, allowed_mask(group, sequence, self._vocab_size)
        banned, biases = banned_ids(group, sequence), params.logit_bias or {}
        self._bias_ids.extend([*banned, *biases])
        self._bias_values.extend([-math.inf] * len(banned) + list(biases.values()))
        if has_penalties(params):
            self._history.extend(sequence.token_ids)
        if mask is not None:
            self._masks.append(mask)
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        return -1 if mask is None else len(self._masks) - 1, *penalties, sequence.num_prompt_tokens

    def build(self) -> tuple[Ints, SamplingInputs]:
        """Returns the batch rows that need logits, and what to do with them."""
        values = dict(zip(_COLUMNS, zip(*self._rows, strict=True), strict=False))
        for name in ("bias_offsets", "history_offsets"):
            values[name] = (0, *values.get(name, ()))
        columns: dict[str, Any] = {name: np.array(values.get(name, ()), dtype) for name, dtype in _COLUMNS.items()}
        return columns.pop("logit_rows"), SamplingInputs(
            vocab_size=self._vocab_size,
            masks=np.array(self._masks, np.uint32).reshape(len(self._masks), -(-self._vocab_size // 32)),
            bias_ids=np.array(self._bias_ids, np.int32),
            bias_values=np.array(self._bias_values, np.float32),
            history_ids=np.frombuffer(self._history, np.int32),
            **columns,
        )


def row_results(sampling: SamplingInputs, sampled: SampledTokens) -> list[RowResult]:
    top, candidates = _split(sampled.top, sampling.num_top), _split(sampled.candidates, sampling.num_candidates)
    return list(zip(sampled.chosen.tolist(), top, candidates, strict=True))


def _split(tokens: NDArray[np.void], counts: Ints) -> list[list[ScoredToken]]:
    if len(tokens) == 0:
        return [[]] * len(counts)
    flat = tokens.tolist()
    return [flat[start:end] for start, end in pairwise(accumulate(counts.tolist(), initial=0))]
