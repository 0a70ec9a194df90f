"""A step's logit rows: what is asked of each, and what comes back. The logits themselves stay in the back end."""

import math
from array import array
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.config import LogprobsMode
from treadle.decoding.masks import allowed_mask
from treadle.decoding.rules import banned_ids, has_penalties, mask_words
from treadle.ops import SCORED_TOKEN, Floats, Ints, SampledTokens, SamplingInputs
from treadle.request import Request
from treadle.sequence import Sequence

# Dividing by less than this would only overflow on the way to the same token.
_LEAST_TEMPERATURE = 1e-5
# Odd constants that keep the noise keys of samples and of positions apart.
_SAMPLE_STRIDE = 0xD1B54A32D192ED03
_POSITION_STRIDE = 0x9E3779B97F4A7C15
_NO_MASK = -1


class ScoredToken(NamedTuple):
    """One record of `ops.SCORED_TOKEN`."""

    # It is -1 where no token qualifies.
    id: int
    logprob: float
    rank: int
    # A candidate's log-probability after the request's rules.
    score: float


class RowResult(NamedTuple):
    """What the back end made of one row of logits, or of the rows that were pooled."""

    chosen: ScoredToken
    # The model's likeliest tokens, and the best after the request's rules, as many of each as were asked for.
    # There may be hundreds for each of hundreds of beams, so both stay arrays of `ops.SCORED_TOKEN`.
    top: NDArray[np.void]
    candidates: NDArray[np.void]
    pooled: Floats | None = None


class _Row(NamedTuple):
    """One row's entry in each array of `SamplingInputs` that has this name. The defaults ask for nothing."""

    forced_ids: int = -1
    num_top: int = 0
    num_candidates: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_keys: int = 0
    mask_rows: int = _NO_MASK
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_lengths: int = 0


_DTYPES: dict[str, Any] = {
    name: np.float32 if kind is float else np.int32 for name, kind in _Row.__annotations__.items()
}
_DTYPES["noise_keys"] = np.uint64


class RowRequests:
    """Collects the rows of a step that need logits. A row may be asked for several times."""

    def __init__(self, vocab_size: int, logprobs_mode: LogprobsMode = "raw_logprobs") -> None:
        self._vocab_size = vocab_size
        self._logprobs_mode = logprobs_mode
        self._batch_rows: list[int] = []
        self._rows: list[_Row] = []
        self._pooled_starts: list[int] = []
        self._masks: list[NDArray[np.uint32]] = []
        self._bias_ids = array("i")
        self._bias_values = array("f")
        self._bias_offsets = [0]
        self._history = array("i")
        self._history_offsets = [0]

    def __len__(self) -> int:
        return len(self._batch_rows)

    def score(self, batch_row: int, token_id: int, num_top: int) -> None:
        """Asks for the log-probability that this token comes next."""
        self._append(batch_row, _Row(forced_ids=token_id, num_top=num_top))

    def draw(self, batch_row: int, request: Request, sequence: Sequence, sample_index: int) -> None:
        """Asks for the token after `sequence`, as the sample of that index."""
        temperature = request.params.temperature
        temperature = 0.0 if temperature < _LEAST_TEMPERATURE else temperature
        self._append(batch_row, self._next_token_row(request, sequence, sample_index, temperature, num_candidates=0))

    def list_candidates(
        self, batch_row: int, request: Request, sequence: Sequence, count: int, banned: Ints | None = None
    ) -> None:
        """Asks for the best `count` tokens after `sequence`. The ids in `banned` are left out."""
        count = min(count, self._vocab_size)
        if banned is not None:
            self._ban(banned)
        self._append(batch_row, self._next_token_row(request, sequence, 0, temperature=0.0, num_candidates=count))

    def pool(self, first_row: int, last_row: int) -> None:
        """Asks for the vector of these rows. A step that does so asks for nothing else."""
        self._pooled_starts.append(first_row)
        self._batch_rows.append(last_row)

    def build_pooled(self) -> tuple[Ints, Ints]:
        """Returns the last and the first row of each run that is pooled."""
        return np.array(self._batch_rows, np.int32), np.array(self._pooled_starts, np.int32)

    def build(self) -> tuple[Ints, SamplingInputs]:
        """Returns the batch rows that need logits, and what to do with them."""
        columns = list(zip(*self._rows, strict=True)) or [()] * len(_DTYPES)
        arrays: dict[str, Any] = {
            name: np.array(column, dtype) for (name, dtype), column in zip(_DTYPES.items(), columns, strict=True)
        }
        sampling = SamplingInputs(
            vocab_size=self._vocab_size,
            masks=np.array(self._masks, np.uint32).reshape(len(self._masks), mask_words(self._vocab_size)),
            bias_offsets=np.array(self._bias_offsets, np.int32),
            bias_ids=np.frombuffer(self._bias_ids, np.int32),
            bias_values=np.frombuffer(self._bias_values, np.float32),
            history_offsets=np.array(self._history_offsets, np.int32),
            history_ids=np.frombuffer(self._history, np.int32),
            reports_logits=self._logprobs_mode.endswith("logits"),
            reports_processed=self._logprobs_mode.startswith("processed"),
            **arrays,
        )
        return np.array(self._batch_rows, np.int32), sampling

    def _next_token_row(
        self, request: Request, sequence: Sequence, sample_index: int, temperature: float, num_candidates: int
    ) -> _Row:
        params = request.params
        rules = request.rules
        # The noise depends on nothing but these three, so a draw is the same in any batch.
        noise_key = rules.noise_seed + sample_index * _SAMPLE_STRIDE + len(sequence.token_ids) * _POSITION_STRIDE
        return _Row(
            num_top=rules.num_logprobs or 0,
            num_candidates=num_candidates,
            temperature=temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            noise_keys=noise_key % 2**64,
            mask_rows=self._add_rules(request, sequence) if rules.changes_logits else _NO_MASK,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            prompt_lengths=sequence.num_prompt_tokens if rules.changes_logits else 0,
        )

    def _add_rules(self, request: Request, sequence: Sequence) -> int:
        """Adds the next row's biases, history and mask. Returns the index of the mask."""
        self._ban(banned_ids(request, sequence))
        self._bias_ids.frombytes(request.rules.bias_ids.tobytes())
        self._bias_values.frombytes(request.rules.bias_values.tobytes())
        if has_penalties(request.params):
            self._history += sequence.token_ids[:]
        mask = allowed_mask(request, sequence, self._vocab_size)
        if mask is None:
            return _NO_MASK
        self._masks.append(mask)
        return len(self._masks) - 1

    def _ban(self, token_ids: Ints) -> None:
        self._bias_ids.frombytes(np.asarray(token_ids, np.int32).tobytes())
        self._bias_values += array("f", [-math.inf]) * len(token_ids)

    def _append(self, batch_row: int, row: _Row) -> None:
        self._batch_rows.append(batch_row)
        self._rows.append(row)
        self._bias_offsets.append(len(self._bias_ids))
        self._history_offsets.append(len(self._history))


def row_results(sampling: SamplingInputs, sampled: SampledTokens) -> list[RowResult]:
    """One for each row that was asked for, in that order."""
    chosen = starmap(ScoredToken, sampled.chosen.tolist())
    top = _split_by_row(sampled.top, sampling.num_top)
    candidates = _split_by_row(sampled.candidates, sampling.num_candidates)
    return list(map(RowResult, chosen, top, candidates))


def pooled_results(vectors: Floats) -> list[RowResult]:
    no_tokens = np.empty(0, SCORED_TOKEN)
    return [RowResult(ScoredToken(-1, 0.0, 0, 0.0), no_tokens, no_tokens, vector) for vector in vectors]


def _split_by_row(tokens: NDArray[np.void], counts: Ints) -> list[NDArray[np.void]]:
    if len(tokens) == 0:
        return [tokens] * len(counts)
    return [tokens[start:end] for start, end in pairwise(accumulate(counts.tolist(), initial=0))]
