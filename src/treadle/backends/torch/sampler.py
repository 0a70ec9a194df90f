"""Scores and samples rows of logits on the device, by the native sampler's rules and with its noise.

What a step needs is decided from the host's copy of its arrays, so nothing here waits for the device.
"""

import math

import numpy as np
import torch

from treadle.backends.torch.step import Tensors
from treadle.ops import SCORED_TOKEN, Ints, SampledTokens, SamplingInputs

_MAX_LOGIT = 1e30


def _cleaned(logits: torch.Tensor) -> torch.Tensor:
    """Removes NaN and bounds the rest, so that differences are never NaN."""
    return logits.nan_to_num(-math.inf, _MAX_LOGIT, -math.inf).clamp_(max=_MAX_LOGIT)


def _best(logits: torch.Tensor, count: int) -> torch.Tensor:
    """The ids of the greatest logits, or -1 for minus infinity. Lower ids win ties, which `topk` leaves open."""
    if count <= 1:
        ids = logits.argmax(1, keepdim=True)[:, :count]
    else:
        bits = (logits + 0.0).view(torch.int32)
        ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
        ids = ((ordered << 32) - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
    return torch.where(logits.gather(1, ids) > -math.inf, ids, -1)


def _mix(words: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser. The masks make int32's shifts logical."""
    words = (words ^ (words >> 16 & 0xFFFF)) * (0x85EBCA6B - (1 << 32))
    words = (words ^ (words >> 13 & 0x7FFFF)) * (0xC2B2AE35 - (1 << 32))
    return words ^ (words >> 16 & 0xFFFF)


def _gumbel_noise(keys: torch.Tensor, width: int) -> torch.Tensor:
    bits = _mix(_mix(torch.arange(width, dtype=torch.int32, device=keys.device) + keys[:, :1]) ^ keys[:, 1:])
    return -(-(((bits >> 9 & 0x7FFFFF) + 0.5) * 2**-23).log()).log()


class RowSampler:
    """For a slice of a step's logit rows."""

    def __init__(self, host: SamplingInputs, tensors: Tensors, rows: slice) -> None:
        self._host, self._tensors, self._rows = host, tensors, rows

    def sample(self, logits: torch.Tensor) -> SampledTokens:
        num_top, num_candidates = self._host.num_top[self._rows], self._host.num_candidates[self._rows]
        raw = _cleaned(logits.float())
        logprobs = _cleaned(raw.log_softmax(1))
        # Beam search applies its rules to log-probabilities, as transformers does.
        processed = self._apply_rules(torch.where(self._column("num_candidates") > 0, logprobs, raw))
        forced, most_top = self._column("forced_ids"), int(num_top.max())
        chosen = torch.where(forced >= 0, forced, self._draw(processed))
        top, candidates = _best(raw, most_top), _best(processed, int(num_candidates.max()))

        ids = torch.cat([chosen, top, candidates], 1)
        ranks = [(raw > raw.gather(1, chosen.clamp(min=0))).sum(1, keepdim=True) + 1, torch.ones_like(top).cumsum(1)]
        if candidates.numel():
            ascending = (-raw).sort(1).values
            ranks.append(torch.searchsorted(ascending, -raw.gather(1, candidates.clamp(min=0))) + 1)
        logprob, score = (each.gather(1, ids.clamp(min=0)) for each in (logprobs, processed))
        score[:, : 1 + most_top] = 0
        logprob, score = (each.masked_fill(ids < 0, -math.inf).view(torch.int32) for each in (logprob, score))
        records = torch.stack([ids.int(), logprob, (torch.cat(ranks, 1) * (ids >= 0)).int(), score], 2)
        tokens = records.cpu().numpy().view(SCORED_TOKEN)[:, :, 0]
        return SampledTokens(
            tokens[:, 0],
            _ragged(tokens[:, 1 : 1 + most_top], num_top),
            _ragged(tokens[:, 1 + most_top :], num_candidates),
        )

    def _column(self, name: str) -> torch.Tensor:
        return self._tensors[name][self._rows, None]

    def _entries(self, kind: str) -> tuple[slice, tuple[torch.Tensor, torch.Tensor]]:
        """These rows' part of a ragged field, and the logits that it names."""
        offsets = getattr(self._host, f"{kind}_offsets")
        part = slice(int(offsets[self._rows.start]), int(offsets[self._rows.stop]))
        return part, (self._tensors[f"{kind}_rows"][part] - self._rows.start, self._tensors[f"{kind}_ids"][part])

    def _apply_rules(self, logits: torch.Tensor) -> torch.Tensor:
        size, mask_rows = self._host.vocab_size, self._column("mask_rows")
        if self._host.mask_rows[self._rows].max() >= 0:
            ids = torch.arange(size, dtype=torch.int32, device=logits.device)
            allowed = self._tensors["masks"][mask_rows.clamp(min=0), ids // 32] >> ids % 32 & 1
            logits[:, :size].masked_fill_((allowed == 0) & (mask_rows >= 0), -math.inf)
        part, biased = self._entries("bias")
        if part.stop > part.start:
            logits.index_put_(biased, self._tensors["bias_values"][part], accumulate=True)
        part, seen = self._entries("history")
        if part.stop > part.start:
            counts = torch.zeros_like(logits).index_put_(seen, self._tensors["is_generated"][part], accumulate=True)[
                seen
            ]
            repetition, frequency, presence = (
                self._column(f"{name}_penalty")[seen[0], 0] for name in ("repetition", "frequency", "presence")
            )
            repeated = torch.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition)
            logits[seen] = repeated - (frequency * counts + presence * (counts > 0))
        logits[:, size:] = -math.inf
        return _cleaned(logits)

    def _draw(self, logits: torch.Tensor) -> torch.Tensor:
        greedy, temperature = _best(logits, 1), self._column("temperature")
        if not self._host.temperature[self._rows].any():
            return greedy
        scaled = _cleaned((logits - logits.amax(1, keepdim=True)) / temperature)
        noisy = scaled + _gumbel_noise(self._tensors["noise_keys"][self._rows], logits.shape[1])
        drawn = _best(noisy.masked_fill_(scaled < self._lowest_kept(scaled), -math.inf), 1)
        return torch.where((temperature == 0) | (self._column("top_k") == 1), greedy, drawn)

    def _lowest_kept(self, scaled: torch.Tensor) -> torch.Tensor:
        """After min-p, top-k and top-p, of logits whose best is 0."""
        lowest, top_k, top_p = self._column("min_p").log(), self._column("top_k"), self._column("top_p")
        if self._host.top_k[self._rows].max() <= 1 and self._host.top_p[self._rows].min() >= 1:
            return lowest
        descending, width = scaled.sort(1, descending=True).values, scaled.shape[1]
        lowest = torch.maximum(
            lowest, descending.gather(1, torch.where(top_k > 0, top_k, width).clamp(max=width).long() - 1)
        )
        mass = descending.exp().masked_fill_(descending < lowest, 0).cumsum(1)
        nucleus_end = descending.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True))
        return torch.where(top_p < 1, torch.maximum(lowest, nucleus_end), lowest)


def _ragged(tokens: np.ndarray, counts: Ints) -> np.ndarray:
    return np.asarray(tokens[np.arange(tokens.shape[1]) < np.asarray(counts)[:, None]])
