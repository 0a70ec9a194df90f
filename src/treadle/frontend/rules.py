"""Resolves a request's sampling parameters against a model."""

import hashlib
import secrets
import threading
from array import array
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from treadle.decoding.rules import ModelTraits, bitmask, has_penalties
from treadle.errors import InvalidRequestError
from treadle.frontend.constraints import Constraints
from treadle.ops import TokenIds
from treadle.request import TokenRules
from treadle.sampling_params import SamplingParams
from treadle.text.answers.turn import Turn
from treadle.text.bad_words import BadWords


class SharedRules:
    """The rules of one call. Its prompts share what is large in them, such as masks, biases and grammars."""

    def __init__(
        self,
        params: SamplingParams,
        model: ModelTraits,
        constraints: Constraints,
        may_relax: bool,
        abandoned: threading.Event,
    ) -> None:
        self._params = params
        self._resolve = partial(_resolve, params, model, constraints, may_relax, abandoned)
        # Nearly always one. A turn holds its tools, so it cannot be a key.
        self._by_turn: list[tuple[Turn, TokenRules]] = []

    def for_prompt(self, turn: Turn, room: int, default_seed: object) -> TokenRules:
        """`room` is what the prompt leaves of the context. `default_seed` serves a request that has no seed."""
        params = self._params
        max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        noise_seed = _noise_seed(default_seed if params.seed is None else params.seed)
        for known_turn, rules in self._by_turn:
            if known_turn == turn:
                return replace(rules, max_tokens=max_tokens, noise_seed=noise_seed)
        rules = self._resolve(turn, max_tokens, noise_seed)
        self._by_turn.append((turn, rules))
        return rules


def _resolve(
    params: SamplingParams,
    model: ModelTraits,
    constraints: Constraints,
    may_relax: bool,
    abandoned: threading.Event,
    turn: Turn,
    max_tokens: int,
    noise_seed: int,
) -> TokenRules:
    stop_token_ids = params.stop_token_ids or []
    model.check_ids("stop_token_ids", stop_token_ids)
    model.check_ids("logit_bias", params.logit_bias or ())
    model.check_ids("allowed_token_ids", params.allowed_token_ids or ())
    stop_ids: dict[int, int | None] = {token_id: token_id for token_id in stop_token_ids}
    if not params.ignore_eos:
        stop_ids |= dict.fromkeys(model.eos_ids)
    bad_words = _spell_all(tuple(params.bad_words), model) if params.bad_words else None
    biases = params.logit_bias or {}
    num_logprobs = _logprob_count("logprobs", params.logprobs, model)
    num_prompt_logprobs = _logprob_count("prompt_logprobs", _prompt_logprobs(params), model)
    thinking = constraints.thinking_budget(params, turn)
    # This can be slow, so it comes after all the checks that are quick.
    grammar, calls, relaxed_keywords = constraints.grammars(params, turn, may_relax, abandoned)

    is_masked = bool(params.allowed_token_ids or grammar or thinking)
    is_biased = bool(params.logit_bias or bad_words or params.no_repeat_ngram_size or params.min_tokens)
    return TokenRules(
        vocab_size=model.vocab_size,
        max_tokens=max_tokens,
        stop_ids=stop_ids,
        stop_id_array=np.array(list(stop_ids), np.int32),
        premature_ids=np.array([*{*model.eos_ids, *stop_ids}], np.int32),
        suppressed_ids=np.array(model.suppressed_ids, np.int32),
        bad_words=bad_words,
        bias_ids=np.array(list(biases), np.int32),
        bias_values=np.array(list(biases.values()), np.float32),
        allowed_mask=bitmask(params.allowed_token_ids, model.vocab_size) if params.allowed_token_ids else None,
        grammar=grammar,
        calls=calls,
        thinking=thinking,
        marker_ids=constraints.marker_ids(turn),
        num_logprobs=num_logprobs,
        num_prompt_logprobs=num_prompt_logprobs,
        noise_seed=noise_seed,
        changes_logits=is_masked or is_biased or bool(model.suppressed_ids) or has_penalties(params),
        relaxed_keywords=relaxed_keywords,
    )


def _noise_seed(seed: object) -> int:
    if seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8])


def _prompt_logprobs(params: SamplingParams) -> int | None:
    """A request that only scores its prompt, or echoes it, gets the prompt's log-probabilities without asking."""
    if params.prompt_logprobs is not None:
        return params.prompt_logprobs
    if params.max_tokens == 0:
        return params.logprobs or 0
    return params.logprobs if params.echo else None


def _logprob_count(name: str, requested: int | None, model: ModelTraits) -> int | None:
    if requested is None:
        return None
    count = model.vocab_size if requested == -1 else min(requested, model.vocab_size)
    if model.max_logprobs != -1 and count > model.max_logprobs:
        raise InvalidRequestError(
            f"{name}={requested} is more than the engine's max_logprobs={model.max_logprobs}", name
        )
    return count


@lru_cache(maxsize=1)
def _spell_all(words: tuple[str, ...], model: ModelTraits) -> BadWords:
    """It is cached because requests that follow each other usually share their words."""
    return BadWords(token_ids for word in words for token_ids in _spellings(word, model))


def _spellings(word: str, model: ModelTraits) -> list[TokenIds]:
    """The word's tokens at the start of a text, and after a space."""
    at_start = model.tokenizer.encode(word.lstrip(), add_special_tokens=False)
    after_space = model.tokenizer.encode(" " + word.lstrip(), add_special_tokens=False)
    if not at_start:
        raise InvalidRequestError(f"bad_words has {word!r}, which is no tokens at all", "bad_words")
    model.check_ids("bad_words", at_start + after_space)
    return [array("i", at_start), array("i", after_space)]
