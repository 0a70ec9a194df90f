"""A request as the front end hands it to the engine: tokenised, checked, and never changed again."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from treadle.cache.keys import CacheScope
from treadle.executor.adapters import Adapter
from treadle.images.spans import PromptImages
from treadle.lora.request import LoRARequest
from treadle.ops import Floats, Ints
from treadle.pooling_recipe import FinalActivation
from treadle.sampling_params import SamplingParams
from treadle.text.bad_words import BadWords
from treadle.text.thinking import ThinkingBudget

if TYPE_CHECKING:
    from treadle.text.guide import CompiledGrammar


class CallRules(NamedTuple):
    """The grammar of a turn that consists of calls, and the marker that opens those."""

    grammar: "CompiledGrammar"
    opening: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenRules:
    """A request's parameters, resolved against the model's vocabulary and context."""

    vocab_size: int
    # The most tokens to generate, within what the prompt leaves of the context.
    max_tokens: int
    # The ids that end a sequence, each with the stop reason to report. That is None for the model's own end tokens.
    stop_ids: dict[int, int | None]
    # The same ids as an array, which beam search uses. The prompts of a call share it.
    stop_id_array: Ints
    # The ids that are banned until there are `min_tokens`.
    premature_ids: Ints
    # The ids that the model itself bans, in every request.
    suppressed_ids: Ints
    bad_words: BadWords | None
    # `logit_bias`, as the back end takes it.
    bias_ids: Ints
    bias_values: Floats
    # A bit for each of `allowed_token_ids`.
    allowed_mask: NDArray[np.uint32] | None
    grammar: "CompiledGrammar | None"
    # Given if the model may call tools in place of an answer that `grammar` is for.
    calls: CallRules | None = None
    thinking: ThinkingBudget | None
    # Special tokens that mark reasoning or tool calls. They stay in the text, so that it can be parsed.
    marker_ids: frozenset[int]
    # How many of the likeliest tokens to report, or None for no log-probabilities at all.
    num_logprobs: int | None
    num_prompt_logprobs: int | None
    noise_seed: int
    # False for the usual request, whose logits need no mask, bias or penalty.
    changes_logits: bool
    # The keywords of its schemas that the grammar does not enforce.
    relaxed_keywords: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRules:
    """How a request's vector is made."""

    # Those of the tokens that are pooled.
    positions: range
    # The tokens from here on have the second type.
    second_text_start: int
    # For a model that scores by its next token: the ids of its yes and its no.
    answer_ids: tuple[int, ...]
    dimensions: int | None
    activation: FinalActivation
    # A cut that follows the activation, where `dimensions` comes before it.
    max_dimensions: int | None = None
    is_truncated: bool


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Request:
    """What a caller asks for. All that changes while it is served belongs to its `Task`."""

    request_id: str
    prompt: str | None
    prompt_token_ids: tuple[int, ...]
    # A copy of the caller's, so that later changes to theirs have no effect.
    params: SamplingParams
    rules: TokenRules
    # Lower is served first, and among equals the earlier arrival.
    priority: int
    arrival_number: int
    arrival_time: float
    cache_scope: CacheScope
    # Whether it can outgrow the cap of `cache_eviction`.
    evicts: bool
    # Requests with the same client get one share of a step between them, as the prompts of one call should. With None,
    # a request is a client of its own.
    client: Hashable | None = None
    # Given if the result is a vector. `params` and `rules` then ask for no token.
    pooling: PoolingRules | None = None
    images: PromptImages | None = None
    adapter: Adapter | None = None
    # How the caller named it.
    lora_request: LoRARequest | None = None

    def with_adapter(self, adapter: Adapter | None, lora_request: LoRARequest | None = None) -> Self:
        """Raises `InvalidRequestError` if the request has images, and the adapter does not fit their encoder."""
        if adapter is None:
            return self
        if self.images and self.images.tower:
            from treadle.executor.adapter_matching.tower import require_fit_to_tower

            require_fit_to_tower(adapter, self.images.tower)
        cache_scope = self.cache_scope._replace(adapter=adapter.digest)
        return replace(self, adapter=adapter, lora_request=lora_request, cache_scope=cache_scope)
