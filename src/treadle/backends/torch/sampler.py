"""Scores and samples rows of logits on the device, by the native sampler's rules and with its noise.

What a step needs is decided from the host's copy of its arrays, so nothing here waits for the device.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from treadle.backends.torch.step import Tensors
from treadle.ops import SCORED_TOKEN, Ints, SampledTokens, SamplingInputs

_MAX_LOGIT = 1e30
# The ids that one word of a mask covers.
_MASK_BITS = 32


def _cleaned(logits: torch.Tensor) -> torch.Tensor:
    """Removes NaN and bounds the rest, so that differences are never NaN."""
    return logits.nan_to_num(-math.inf, _MAX_LOGIT, -math.inf).clamp_(max=_MAX_LOGIT)


def _best(logits: torch.Tensor, count: int) -> torch.Tensor:
    """The ids of the greatest logits, or -1 for minus infinity. Lower ids win ties, which `topk` leaves open."""
    if count <= 1:
        ids = logits.argmax(1, keepdim=True)[:, :count]
    else:
        # Adding zero turns -0.0 into 0.0, so that the two tie.
        bits = (logits + 0.0).view(torch.int32)
        # With the lower 31 bits of the negative ones flipped, floats sort as these integers do.
        ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
        # The logit fills the high half of a key and the id counts against it, so no two keys are equal.
        keys = (ordered << 32) - torch.arange(logits.shape[1], device=logits.device)
        ids = keys.topk(count).indices
    return torch.where(logits.gather(1, ids) > -math.inf, ids, -1)


def _mix(words: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser, in int32. The masks make its shifts logical, and the factors are wrapped to fit."""
    words = (words ^ (words >> 16 & 0xFFFF)) * (0x85EBCA6B - (1 << 32))
    words = (words ^ (words >> 13 & 0x7FFFF)) * (0xC2B2AE35 - (1 << 32))
    return words ^ (words >> 16 & 0xFFFF)


def _gumbel_noise(keys: torch.Tensor, width: int) -> torch.Tensor:
    """For each row and id, noise that depends only on that id and on the row's key, which comes as two halves."""
    low_half, high_half = keys.chunk(2, 1)
    ids = torch.arange(width, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(ids + low_half) ^ high_half)
    # The top 23 bits give a number strictly between 0 and 1.
    uniform = ((bits >> 9 & 0x7FFFFF) + 0.5) * 2**-23
    return -torch.log(-torch.log(uniform))


class _Entries(NamedTuple):
    """The entries of a ragged field that belong to some logit rows. Each names one logit."""

    # Where they lie in the field's flat arrays.
    part: slice
    rows: torch.Tensor
    ids: torch.Tensor


class RowSampler:
    """Samples a slice of a step's logit rows. A row's "rules" are its mask, its biases and its penalties."""

    def __init__(self, host: SamplingInputs, tensors: Tensors, rows: slice) -> None:
        self._host = host
        self._tensors = tensors
        self._rows = rows

    def sample(self, logits: torch.Tensor) -> SampledTokens:
        num_top = self._host.num_top[self._rows]
        num_candidates = self._host.num_candidates[self._rows]
        raw = _cleaned(logits.float())
        logprobs = _cleaned(raw.log_softmax(1))
        # Beam search applies its rules to log-probabilities, as transformers does.
        processed = self._apply_rules(torch.where(self._column("num_candidates") > 0, logprobs, raw))
        forced = self._column("forced_ids")
        drawn, drawable = self._draw(processed)
        chosen = torch.where(forced >= 0, forced, drawn)
        reported = raw
        if self._host.reports_processed:
            # A token that was given went through no rules.
            reported = torch.where(forced >= 0, raw, self._drawn_from(processed, drawn, drawable))
            logprobs = _cleaned(reported.log_softmax(1))
        if self._host.reports_logits:
            logprobs = reported
        top = _best(reported, int(num_top.max()))
        candidates = _best(processed, int(num_candidates.max()))

        # The three lie side by side, so that they reach the host in one transfer.
        ids = torch.cat([chosen, top, candidates], 1)
        first_candidate = 1 + top.shape[1]
        is_missing = ids < 0
        columns = ids.clamp(min=0)
        logprob = logprobs.gather(1, columns).masked_fill(is_missing, -math.inf)
        rank = _token_ranks(reported, chosen, top, candidates).masked_fill(is_missing, 0)
        score = processed.gather(1, columns)
        # Only candidates have a score.
        score[:, :first_candidate] = 0
        score = score.masked_fill(is_missing, -math.inf)
        # The fields of SCORED_TOKEN, each as four bytes.
        records = torch.stack([ids.int(), logprob.view(torch.int32), rank.int(), score.view(torch.int32)], 2)
        tokens = records.cpu().numpy().view(SCORED_TOKEN)[:, :, 0]
        return SampledTokens(
            chosen=tokens[:, 0],
            top=_ragged(tokens[:, 1:first_candidate], num_top),
            candidates=_ragged(tokens[:, first_candidate:], num_candidates),
        )

    def _column(self, name: str) -> torch.Tensor:
        """A field of these rows, as [row, 1]."""
        return self._tensors[name][self._rows, None]

    def _entries(self, offsets: Ints, rows: torch.Tensor, ids: torch.Tensor) -> _Entries | None:
        """These rows' entries of a ragged field, if they have any."""
        part = slice(int(offsets[self._rows.start]), int(offsets[self._rows.stop]))
        if part.start == part.stop:
            return None
        return _Entries(part, rows=rows[part] - self._rows.start, ids=ids[part])

    def _apply_rules(self, logits: torch.Tensor) -> torch.Tensor:
        self._apply_masks(logits)
        self._apply_biases(logits)
        self._apply_penalties(logits)
        logits[:, self._host.vocab_size :] = -math.inf
        return _cleaned(logits)

    def _apply_masks(self, logits: torch.Tensor) -> None:
        if self._host.mask_rows[self._rows].max() < 0:
            return
        size = self._host.vocab_size
        mask_rows = self._column("mask_rows")
        ids = torch.arange(size, dtype=torch.int32, device=logits.device)
        words = self._tensors["masks"][mask_rows.clamp(min=0), ids // _MASK_BITS]
        bits = (words >> (ids % _MASK_BITS)) & 1
        logits[:, :size].masked_fill_((bits == 0) & (mask_rows >= 0), -math.inf)

    def _apply_biases(self, logits: torch.Tensor) -> None:
        tensors = self._tensors
        if biased := self._entries(self._host.bias_offsets, tensors["bias_rows"], tensors["bias_ids"]):
            logits.index_put_((biased.rows, biased.ids), tensors["bias_values"][biased.part], accumulate=True)

    def _apply_penalties(self, logits: torch.Tensor) -> None:
        tensors = self._tensors
        history = self._entries(self._host.history_offsets, tensors["history_rows"], tensors["history_ids"])
        if history is None:
            return
        seen = (history.rows, history.ids)
        # For each token of a history, how often it was generated. The prompt counts only for the repetition penalty.
        all_counts = torch.zeros_like(logits).index_put_(seen, tensors["is_generated"][history.part], accumulate=True)
        counts = all_counts[seen]
        repetition = self._column("repetition_penalty")[history.rows, 0]
        frequency = self._column("frequency_penalty")[history.rows, 0]
        presence = self._column("presence_penalty")[history.rows, 0]
        before = logits[seen]
        penalised = torch.where(before > 0, before / repetition, before * repetition)
        logits[seen] = penalised - (frequency * counts + presence * counts.clamp(max=1))

    def _draw(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The greatest of the logits plus Gumbel noise is a draw from their softmax.

        It also returns what the noise was added to, which means nothing in a row that only picks its best.
        """
        greedy = _best(logits, 1)
        if not self._host.temperature[self._rows].any():
            return greedy, logits
        temperature = self._column("temperature")
        scaled = _cleaned((logits - logits.amax(1, keepdim=True)) / temperature)
        scaled.masked_fill_(scaled < self._lowest_kept(scaled), -math.inf)
        drawn = _best(scaled + _gumbel_noise(self._tensors["noise_keys"][self._rows], logits.shape[1]), 1)
        return torch.where((temperature == 0) | (self._column("top_k") == 1), greedy, drawn), scaled

    def _drawn_from(self, logits: torch.Tensor, drawn: torch.Tensor, drawable: torch.Tensor) -> torch.Tensor:
        """The logits after the temperature, min-p, top-k and top-p, none of which applies to a greedy row."""
        temperature = self._column("temperature")
        is_another = torch.arange(logits.shape[1], device=logits.device) != drawn
        is_removed = (drawable == -math.inf) | ((self._column("top_k") == 1) & is_another)
        # Log-probabilities come from the shifted logits, which a low temperature costs no precision.
        kept = logits / temperature if self._host.reports_logits else drawable
        return torch.where(temperature == 0, logits, kept.masked_fill(is_removed, -math.inf))

    def _lowest_kept(self, scaled: torch.Tensor) -> torch.Tensor:
        """For each row, the lowest logit that passes min-p, top-k and top-p. Each row's best logit must be 0."""
        lowest = self._column("min_p").log()
        if self._host.top_k[self._rows].max() <= 1 and self._host.top_p[self._rows].min() >= 1:
            return lowest
        descending = scaled.sort(1, descending=True).values
        width = scaled.shape[1]

        top_k = self._column("top_k")
        num_kept = torch.where(top_k > 0, top_k, width).clamp(max=width).long()
        lowest = torch.maximum(lowest, descending.gather(1, num_kept - 1))

        top_p = self._column("top_p")
        mass = descending.exp().masked_fill_(descending < lowest, 0).cumsum(1)
        last_in_nucleus = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        return torch.where(top_p < 1, torch.maximum(lowest, descending.gather(1, last_in_nucleus)), lowest)


def _token_ranks(
    logits: torch.Tensor, chosen: torch.Tensor, top: torch.Tensor, candidates: torch.Tensor
) -> torch.Tensor:
    """The ranks of the three kinds of token among these logits, side by side. The best has rank 1."""
    num_better = (logits > logits.gather(1, chosen.clamp(min=0))).sum(1, keepdim=True)
    ranks = [num_better + 1, torch.ones_like(top).cumsum(1)]
    if candidates.numel():
        # Negated, since the search needs ascending values.
        ascending = (-logits).sort(1).values
        ranks.append(torch.searchsorted(ascending, -logits.gather(1, candidates.clamp(min=0))) + 1)
    return torch.cat(ranks, 1)


def _ragged(tokens: np.ndarray, counts: Ints) -> np.ndarray:
    """The first `counts[row]` tokens of each row, joined."""
    return np.asarray(tokens[np.arange(tokens.shape[1]) < np.asarray(counts)[:, None]])
