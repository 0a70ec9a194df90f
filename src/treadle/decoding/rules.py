"""Resolves a request's parameters against a model, and works out which tokens they ban at a position."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InvalidRequestError
from treadle.ops import TokenIds
from treadle.sampling_params import SamplingParams
from treadle.sequence import Sequence, SequenceGroup, TokenRules, token_array
from treadle.text.thinking import ThinkingBudget
from treadle.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelTraits:
    """What decoding has to know about the model."""

    tokenizer: Tokenizer
    # An output layer may be wider than the tokenizer; its spare ids do not count.
    vocab_size: int
    eos_ids: frozenset[int]
    max_logprobs: int

    def check_ids(self, name: str, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequestError(
                    f"{name} has the id {token_id}, outside the vocabulary of {self.vocab_size}", name
                )


def resolve_rules(
    params: SamplingParams, model: ModelTraits, room: int, default_seed: object, thinking: ThinkingBudget | None
) -> TokenRules:
    """`room` is what the prompt leaves of the context. `default_seed` serves a request that has none."""
    stop_token_ids = params.stop_token_ids or []
    model.check_ids("stop_token_ids", stop_token_ids)
    model.check_ids("logit_bias", params.logit_bias or ())
    model.check_ids("allowed_token_ids", params.allowed_token_ids or ())
    prompt_logprobs = params.prompt_logprobs
    if prompt_logprobs is None and params.max_tokens == 0:
        prompt_logprobs = params.logprobs or 0
    elif prompt_logprobs is None and params.echo:
        prompt_logprobs = params.logprobs
    seed = default_seed if params.seed is None else params.seed
    constraints = params.allowed_token_ids, params.logit_bias, params.bad_words, params.no_repeat_ngram_size, thinking
    return TokenRules(
        max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
        stop_ids={
            **{each: each for each in stop_token_ids},
            **dict.fromkeys(() if params.ignore_eos else model.eos_ids),
        },
        premature_ids=[*model.eos_ids, *stop_token_ids],
        bad_words=_spell_all(tuple(params.bad_words), model) if params.bad_words else [],
        allowed_mask=_bitmask(params.allowed_token_ids, model.vocab_size) if params.allowed_token_ids else None,
        thinking=thinking,
        num_logprobs=_logprob_count("logprobs", params.logprobs, model),
        num_prompt_logprobs=_logprob_count("prompt_logprobs", prompt_logprobs, model),
        noise_seed=secrets.randbits(64)
        if seed is None
        else int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8]),
        changes_logits=any(constraints) or params.min_tokens > 0 or has_penalties(params),
    )


def has_penalties(params: SamplingParams) -> bool:
    return (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0)


def _logprob_count(name: str, requested: int | None, model: ModelTraits) -> int | None:
    if requested is None:
        return None
    count = model.vocab_size if requested == -1 else min(requested, model.vocab_size)
    if count > model.max_logprobs >= 0:
        raise InvalidRequestError(
            f"{name}={requested} is more than the engine's max_logprobs={model.max_logprobs}", name
        )
    return count


@lru_cache(maxsize=1)
def _spell_all(words: tuple[str, ...], model: ModelTraits) -> list[TokenIds]:
    """The prompts of one call usually share their words."""
    return [ids for word in words for ids in _spellings(word, model)]


def _spellings(word: str, model: ModelTraits) -> list[TokenIds]:
    """At the start of a text, and after a space."""
    spellings = [model.tokenizer.encode(space + word.lstrip(), add_special_tokens=False) for space in ("", " ")]
    if not spellings[0]:
        raise InvalidRequestError(f"bad_words has {word!r}, which is no tokens at all", "bad_words")
    model.check_ids("bad_words", spellings[0] + spellings[1])
    return [token_array(ids) for ids in spellings]


def _bitmask(token_ids: list[int], vocab_size: int) -> NDArray[np.uint32]:
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[token_ids] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def allowed_mask(group: SequenceGroup, sequence: Sequence, vocab_size: int) -> NDArray[np.uint32] | None:
    """A bit for each token that may come next, or None if all may."""
    rules, guide = group.rules, sequence.guide
    if not (rules.thinking or guide):
        return rules.allowed_mask
    generated = sequence.token_ids[sequence.num_prompt_tokens :]
    if rules.thinking and (forced := rules.thinking.forced_after(generated)) is not None:
        return _bitmask([forced], vocab_size)
    if not guide:
        return rules.allowed_mask
    mask = guide.mask_after(generated)
    return mask if rules.allowed_mask is None else mask & rules.allowed_mask


def banned_ids(group: SequenceGroup, sequence: Sequence) -> list[int]:
    """The tokens that may not come next."""
    tokens, generated = sequence.token_ids, sequence.num_generated
    banned = [
        word[-1]
        for word in group.rules.bad_words
        if len(word) <= generated + 1 and tokens[len(tokens) - len(word) + 1 :] == word[:-1]
    ]
    if generated < group.params.min_tokens:
        banned += group.rules.premature_ids
    if 0 < (size := group.params.no_repeat_ngram_size) <= len(tokens):
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
        banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1].tolist()
    return banned
