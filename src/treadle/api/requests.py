"""Checks what a caller asks for, and makes of it a request that the engine can trust."""

import itertools
import math
import operator
import time
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from treadle import sequence
from treadle.api.constraints import Constraints
from treadle.cache.evicting import EVICTING
from treadle.config import EngineArgs
from treadle.decoding.rules import resolve_rules
from treadle.engine.core import Engine
from treadle.errors import InvalidRequestError
from treadle.inputs import PromptType, TokensPrompt
from treadle.outputs import RequestMetrics
from treadle.sampling_params import SamplingParams
from treadle.text.answers.dialects import turn_after
from treadle.text.answers.tools import ToolUse
from treadle.text.answers.turn import Turn
from treadle.text.detokenizer import Detokenizer
from treadle.text.processor import Processor
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Conversation

# Text with fewer characters than this for each token of context is tokenised without a second thought.
_USUAL_TOKEN_LENGTH = 8
# Under this key, the prompt of a chat says what shape its answer has.
_TURN = "_turn"
_RESERVED_TEMPLATE_KEYS = frozenset(
    {"conversation", "tokenize", "return_tensors", "return_dict", "self", "chat_template"}
)


class RequestMaker:
    def __init__(self, engine: Engine, processor: Processor, args: EngineArgs) -> None:
        self._engine, self._processor, self._args = engine, processor, args
        self._constraints = Constraints(engine.model, engine.vocabulary)
        self._arrivals = itertools.count()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        limit = self._engine.executor.max_model_len
        if len(text) > limit * _USUAL_TOKEN_LENGTH and len(text) > limit * self._longest_token:
            raise InvalidRequestError(
                f"the prompt has {len(text)} characters, too many for a context of {limit} tokens", "prompt"
            )
        return list(self._processor(text, add_special_tokens=add_special_tokens)["input_ids"])

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._processor.get_tokenizer().get_vocab()))

    def chat_prompt(
        self, messages: Conversation, template_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> TokensPrompt:
        """`options` are those of `apply_chat_template`."""
        text = self.render(messages, template_kwargs, **options)
        if options.get("tools") and text == self.render(messages, template_kwargs, **options | {"tools": None}):
            raise InvalidRequestError(
                "the chat template ignores tools; give one that does not, or leave them out", "tools"
            )
        template = self._processor.get_tokenizer().get_chat_template(options.get("chat_template"), options.get("tools"))
        return self.prompt_for(text, turn_after(text, template, self._args.reasoning_parser, None, ToolUse()))

    def prompt_for(self, chat: str, turn: Turn) -> TokensPrompt:
        # The template has written BOS already.
        return cast(
            TokensPrompt, {"prompt_token_ids": self.encode(chat, add_special_tokens=False), "prompt": chat, _TURN: turn}
        )

    def render(self, messages: Conversation, template_kwargs: Mapping[str, Any] | None, **options: Any) -> str:
        if not isinstance(template_kwargs, Mapping | None):
            raise InvalidRequestError("chat_template_kwargs must be an object", "chat_template_kwargs")
        variables = {"add_generation_prompt": True, **options, **(template_kwargs or {})}
        if reserved := _RESERVED_TEMPLATE_KEYS.intersection(template_kwargs or ()):
            raise InvalidRequestError(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        text = self._processor.apply_chat_template(messages, tokenize=False, **variables)
        if not isinstance(text, str):
            raise InvalidRequestError("each message must be an object with a role", "messages")
        return text

    def make(
        self, request_id: str, prompt: PromptType, params: SamplingParams, priority: int = 0
    ) -> sequence.SequenceGroup:
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"sampling parameters must be SamplingParams, not {type(params).__name__}")
        # A private copy, checked again: its fields can be assigned to.
        params = params.replace()
        text, token_ids, salt = self._read_prompt(prompt)
        self._check_fits(len(token_ids), params, priority)
        engine, arrival = self._engine, next(self._arrivals)
        engine.model.check_ids("prompt", token_ids)
        default_seed = None if self._args.seed is None else (self._args.seed, arrival)
        given = prompt.get(_TURN) if isinstance(prompt, Mapping) else None
        turn = given if isinstance(given, Turn) else self._turn_after_raw(token_ids, params)
        room, thinking = engine.executor.max_model_len - len(token_ids), self._constraints.thinking_budget(params, turn)
        rules = resolve_rules(params, engine.model, room, default_seed, thinking)

        stream = None
        if params.detokenize:
            detokenizer = Detokenizer(
                engine.vocabulary, token_ids, params.skip_special_tokens, self._constraints.marker_ids(turn)
            )
            stream = TextStream(detokenizer, params.stop or (), params.include_stop_str_in_output)
        logprobs: list[Any] | None = None if rules.num_logprobs is None else []
        first = sequence.Sequence(
            sequence.token_array(token_ids), len(token_ids), stream, logprobs, self._constraints.guide(params, turn)
        )
        return sequence.SequenceGroup(
            request_id,
            text,
            token_ids,
            params,
            rules,
            RequestMetrics(time.time()),
            rank=(priority, arrival),
            cache_scope=self._cache_scope(len(token_ids) + rules.max_tokens, params, salt, arrival),
            live=[first],
            results=[] if params.num_beams > 1 else [first],
            prompt_logprobs=None if rules.num_prompt_logprobs is None else [None],
        )

    def _turn_after_raw(self, token_ids: list[int], params: SamplingParams) -> Turn:
        """A prompt that the caller has put together is followed by reasoning if it opens it, or a budget expects it."""
        has_budget, tokenizer = params.thinking_token_budget is not None, self._processor.get_tokenizer()
        if not (has_budget or params.structured_outputs):
            return Turn()
        ending, template = tokenizer.decode(token_ids[-16:]), tokenizer.chat_template or ""
        turn = turn_after(ending, template, self._args.reasoning_parser, None, ToolUse())
        return turn if turn.is_open or has_budget else Turn()

    def _cache_scope(self, longest: int, params: SamplingParams, salt: str | None, arrival: int) -> Hashable:
        cache = self._engine.executor.cache_config
        if (resident := cache.resident_tokens(longest)) < longest:
            # Its sequences evict different blocks, and replay apart after a preemption, so they may share none.
            most = cache.blocks_for(None) * cache.block_size // resident
            for name in ("n", "num_beams"):
                if getattr(params, name) > most:
                    raise InvalidRequestError(
                        f"{name} may be at most {most}, the evicting sequences that fit the cache", name
                    )
            return EVICTING
        # Without prefix caching, a request's own sequences still find each other's blocks.
        return salt if cache.enable_prefix_caching else arrival

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int], str | None]:
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif is_token_list(prompt):
            prompt = {"prompt_token_ids": prompt}
        if not isinstance(prompt, Mapping):
            raise InvalidRequestError("a prompt is a string, a TextPrompt or a TokensPrompt", "prompt")
        for key, value in prompt.items():
            if key not in ("prompt", "prompt_token_ids", "cache_salt", _TURN) and value:
                raise InvalidRequestError(f"the prompt field {key!r} is not supported", "prompt")
        text, salt = prompt.get("prompt"), prompt.get("cache_salt")
        for name, value in (("prompt", text), ("cache_salt", salt)):
            if not isinstance(value, str | None):
                raise InvalidRequestError(f"{name} must be a string", name)
        if prompt.get("prompt_token_ids") is not None:
            try:
                return text, list(map(operator.index, prompt["prompt_token_ids"])), salt
            except TypeError:
                raise InvalidRequestError("prompt_token_ids must be a list of integers", "prompt") from None
        if not isinstance(text, str):
            raise InvalidRequestError("a prompt is a string, a TextPrompt or a TokensPrompt", "prompt")
        return text, self.encode(text, add_special_tokens=True) if text else [], salt

    def _check_fits(self, num_tokens: int, params: SamplingParams, priority: int) -> None:
        executor = self._engine.executor
        if num_tokens == 0:
            raise InvalidRequestError("the prompt is empty", "prompt")
        if num_tokens + (params.max_tokens != 0) > executor.max_model_len:
            raise InvalidRequestError(
                f"the prompt has {num_tokens} tokens, but the context holds {executor.max_model_len}, answer included",
                "prompt",
            )
        for name in ("n", "num_beams"):
            if executor.cache_config.cache_type == "static" and getattr(params, name) > 1:
                raise InvalidRequestError(f"{name} above 1 needs the paged cache, and cache_type is 'static'", name)
            # While they fork, the sequences hold their old states beside the new.
            if 2 * getattr(params, name) > (slots := executor.cache_config.num_state_slots or math.inf):
                raise InvalidRequestError(f"{name} may be at most half of num_state_slots={slots}", name)
        if params.num_beams > (budget := self._args.max_num_batched_tokens):
            raise InvalidRequestError(
                f"num_beams={params.num_beams} exceeds max_num_batched_tokens={budget}", "num_beams"
            )
        if not isinstance(priority, int):
            raise InvalidRequestError("priority must be an integer", "priority")
        if priority and self._args.scheduling_policy != "priority":
            raise InvalidRequestError("a priority needs scheduling_policy='priority'", "priority")


def is_token_list(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], int)
