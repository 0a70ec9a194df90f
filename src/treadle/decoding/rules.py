"""Works out which tokens a request's rules allow at a position."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.config import LogprobsMode
from treadle.errors import InvalidRequestError
from treadle.ops import Ints, TokenIds
from treadle.request import Request
from treadle.sampling_params import SamplingParams
from treadle.sequence import Sequence
from treadle.text.tokenizer import Tokenizer

_MASK_WORD_BITS = 32
# So many tokens are compared in the time that one bias takes on its way to the logits.
_COMPARISONS_PER_ENTRY = 16
# So many biases count as one token of a step's budget. That is more than their time, since it also bounds their memory.
_ENTRIES_PER_TOKEN_COST = 4096


@dataclass(frozen=True)
class ModelTraits:
    """What decoding has to know about the model."""

    tokenizer: Tokenizer
    # An output layer may be wider than the tokenizer; its spare ids do not count.
    vocab_size: int
    eos_ids: frozenset[int]
    max_logprobs: int
    # The ids that the model's makers say it must never write.
    suppressed_ids: tuple[int, ...] = ()
    logprobs_mode: LogprobsMode = "raw_logprobs"

    def check_ids(self, name: str, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequestError(
                    f"{name} has the id {token_id}, outside the vocabulary of {self.vocab_size}", name
                )


def has_penalties(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0


def mask_words(vocab_size: int) -> int:
    """The length of a mask that has a bit for each token."""
    return (vocab_size + _MASK_WORD_BITS - 1) // _MASK_WORD_BITS


def bitmask(token_ids: list[int], vocab_size: int) -> NDArray[np.uint32]:
    bits = np.zeros(mask_words(vocab_size) * _MASK_WORD_BITS, np.bool_)
    bits[token_ids] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def banned_ids(request: Request, sequence: Sequence) -> Ints:
    """The tokens that may not come next."""
    rules = request.rules
    tokens = sequence.token_ids
    banned = [rules.suppressed_ids]
    if rules.bad_words:
        banned += rules.bad_words.banned_after(tokens[sequence.num_prompt_tokens :])
    if sequence.num_generated < request.params.min_tokens:
        banned.append(rules.premature_ids)
    if 0 < request.params.no_repeat_ngram_size <= len(tokens):
        banned.append(_ids_that_repeat_an_ngram(tokens[:], request.params.no_repeat_ngram_size))
    return np.concatenate(banned)


def rules_cost(request: Request) -> int:
    """An estimate of what the rules add to the cost of a row, counted in tokens of a prompt."""
    rules = request.rules
    work = len(rules.bias_ids) + len(rules.suppressed_ids)
    if request.params.min_tokens:
        work += len(rules.premature_ids)
    num_compared = request.params.no_repeat_ngram_size * len(request.prompt_token_ids)
    if rules.bad_words:
        work += len(request.params.bad_words or ())
        num_compared += rules.bad_words.num_tokens_compared
    return entries_cost(work + num_compared // _COMPARISONS_PER_ENTRY)


def entries_cost(num_entries: int) -> int:
    """What so many bans or biases add to the cost of a row."""
    return num_entries // _ENTRIES_PER_TOKEN_COST


def _ids_that_repeat_an_ngram(tokens: TokenIds, size: int) -> Ints:
    ids = np.frombuffer(tokens, np.int32)
    if size == 1:
        return ids
    # Each run of `size - 1` tokens is viewed as one string, so that nothing is copied to compare them.
    runs = np.ndarray(len(ids) - size + 2, f"S{(size - 1) * ids.itemsize}", ids, strides=ids.strides)
    return ids[size - 1 :][np.flatnonzero(runs[:-1] == runs[-1:])]
