"""Checks what a caller asks for, and makes of it a request that the engine can trust."""

import itertools
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import cast

from treadle.cache.keys import CacheScope
from treadle.config import EngineArgs, PoolerConfig
from treadle.decoding.rules import ModelTraits
from treadle.errors import ContextOverflowError, InvalidRequestError
from treadle.executor.infer_engine import InferEngine
from treadle.executor.sight import Sight
from treadle.frontend.adapters import AdapterLibrary
from treadle.frontend.chat import ChatRenderer, RenderedChat
from treadle.frontend.constraints import Constraints
from treadle.frontend.images import ImageFrontEnd, check_room, cut_at
from treadle.frontend.pooling.front_end import PoolingFrontEnd
from treadle.frontend.prompts import ChatPrompt, PromptReader, TokenisedPrompt
from treadle.frontend.rules import SharedRules
from treadle.inputs import PromptType, TokensPrompt
from treadle.pooling_recipe import PoolingRecipe
from treadle.request import PoolingRules, Request
from treadle.sampling_params import RequestOutputKind, SamplingParams
from treadle.text.answers.dialects import turn_after
from treadle.text.answers.tools import ToolUse
from treadle.text.answers.turn import Turn
from treadle.text.detokenizer import Vocabulary
from treadle.text.processor import Processor

# The parameters that give a request several sequences.
_FORKING_PARAMS = ("n", "num_beams")
# A tag that opens reasoning is looked for in this many of a prompt's last tokens.
_PROMPT_ENDING_TOKENS = 16
# The sampling parameters of every pooling request.
_NO_TOKENS = SamplingParams(max_tokens=0, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)


def _num_tokens_to_keep(params: SamplingParams, context: int) -> int:
    """-1 keeps what leaves room for the answer or, if that could fill the context by itself, for one token of it."""
    if params.truncate_prompt_tokens != -1:
        return params.truncate_prompt_tokens or context
    has_room = params.max_tokens is not None and params.max_tokens < context
    return context - (params.max_tokens or 0) if has_room else context - 1


class FrontEnd:
    """Makes requests for one model. It takes none of the engine's locks, so any thread may call it at any time."""

    def __init__(
        self,
        args: EngineArgs,
        processor: Processor,
        model: ModelTraits,
        executor: InferEngine,
        sight: Sight,
        recipe: PoolingRecipe | None = None,
    ) -> None:
        """`executor` is only asked for the sizes of its context and cache, which `reset_cache` can change."""
        self.model = model
        self.vocabulary = Vocabulary(model.tokenizer)
        self.images = ImageFrontEnd(args, sight, model, executor.plan.whole)
        self.adapters = AdapterLibrary(args, executor)
        self.chat = ChatRenderer(processor, args.reasoning_parser, args.trust_special_tokens, self.images)
        self._args = args
        self._executor = executor
        self._prompts = PromptReader(processor, self.images)
        self._constraints = Constraints(model, self.vocabulary, args)
        self._arrival_numbers = itertools.count()
        self.generates = executor.plan.whole.model.pooler is None
        self.pools = recipe is not None
        if recipe:
            defaults = args.pooler() or PoolerConfig()
            self._pooling = PoolingFrontEnd(
                recipe, defaults, processor, self.chat, model, executor, self._issue_pooling
            )
            rules = SharedRules(_NO_TOKENS, model, self._constraints, False, threading.Event())
            scoring_rules = rules.for_prompt(Turn(), room=0, default_seed=0)
            # max_tokens=0 alone would ask for the prompt's log-probabilities.
            self._rules_for_no_tokens = replace(scoring_rules, num_prompt_logprobs=None)

    @property
    def pooling(self) -> PoolingFrontEnd:
        """Raises `InvalidRequestError` if the model only generates."""
        if not self.pools:
            raise InvalidRequestError(
                "this model generates text, and does not embed, classify or score; load a model that does, or this one"
                " with convert='embed' or 'classify' (--convert)",
                "model",
            )
        return self._pooling

    def require_generation(self) -> None:
        if not self.generates:
            ability = "embeds" if self._pooling.task == "embed" else "classifies or scores"
            advice = "; with runner='generate' (--runner) it would" if self._executor.plan.whole.has_cache else ""
            raise InvalidRequestError(f"this model {ability}, and does not generate text{advice}", "model")

    def encode(self, text: str, add_special_tokens: bool, will_truncate: bool = False) -> list[int]:
        return self._prompts.encode(text, add_special_tokens, self._executor.max_model_len, will_truncate)

    def tokenise_chat(self, chat: RenderedChat, will_truncate: bool = False) -> TokensPrompt:
        needed = self._prompts.needed_part(chat.text_to_tokenise, self._executor.max_model_len, will_truncate)
        token_ids, images = self.chat.tokenise_end(chat, needed)
        return cast(TokensPrompt, ChatPrompt(chat.text, token_ids, chat.turn, images))

    def make_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        priority: int = 0,
        may_relax: bool = False,
        abandoned: threading.Event | None = None,
    ) -> Request:
        """Raises `InvalidRequestError` for whatever the engine could not serve."""
        (request,) = self.make_requests({request_id: prompt}, params, priority, may_relax, abandoned)
        return request

    def make_requests(
        self,
        prompts: Mapping[str, PromptType],
        params: SamplingParams,
        priority: int = 0,
        may_relax: bool = False,
        abandoned: threading.Event | None = None,
    ) -> Iterator[Request]:
        """A request for each prompt of one call, by request id. They share their parameters, and are one client.

        `may_relax` lets the answer's schema go without the keywords that cannot be enforced. Setting `abandoned`, from
        another thread, ends the compiling of its grammar.
        """
        self.require_generation()
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"sampling parameters must be SamplingParams, not {type(params).__name__}")
        # The copy is checked again, since the fields of the original may have been assigned to.
        params = params.replace()
        self._check_num_sequences(params)
        self._check_priority(priority)
        context = self._executor.max_model_len
        shared_rules = SharedRules(params, self.model, self._constraints, may_relax, abandoned or threading.Event())
        client = object() if len(prompts) > 1 else None

        for request_id, given in prompts.items():
            prompt = self._read_prompt(given, params, context)
            arrival_number = next(self._arrival_numbers)
            rules = shared_rules.for_prompt(
                prompt.turn or self._turn_after_plain_prompt(prompt.token_ids, params),
                room=context - len(prompt.token_ids),
                default_seed=None if self._args.seed is None else (self._args.seed, arrival_number),
            )
            yield Request(
                request_id=request_id,
                prompt=prompt.text,
                prompt_token_ids=tuple(prompt.token_ids),
                params=params,
                rules=rules,
                priority=priority,
                arrival_number=arrival_number,
                arrival_time=time.time(),
                cache_scope=self._cache_scope(prompt.cache_salt, arrival_number),
                evicts=self._evicts(len(prompt.token_ids) + rules.max_tokens, params),
                client=client,
                images=prompt.images,
            )

    def _issue_pooling(
        self,
        request_id: str,
        token_ids: list[int],
        rules: PoolingRules,
        cache_salt: str | None,
        priority: int,
        client: Hashable,
    ) -> Request:
        self._check_priority(priority)
        arrival_number = next(self._arrival_numbers)
        return Request(
            request_id=request_id,
            prompt=None,
            prompt_token_ids=tuple(token_ids),
            params=_NO_TOKENS,
            rules=self._rules_for_no_tokens,
            priority=priority,
            arrival_number=arrival_number,
            arrival_time=time.time(),
            cache_scope=self._cache_scope(cache_salt, arrival_number),
            evicts=False,
            client=client,
            pooling=rules,
        )

    def _cache_scope(self, salt: str | None, arrival_number: int) -> CacheScope:
        is_shared = self._executor.plan.cache.enable_prefix_caching
        return CacheScope(salt, private_to=None if is_shared else arrival_number)

    def _read_prompt(self, given: PromptType, params: SamplingParams, context: int) -> TokenisedPrompt:
        prompt = self._prompts.read(given, context, bool(params.truncate_prompt_tokens))
        if params.truncate_prompt_tokens and len(prompt.token_ids) > (num_kept := _num_tokens_to_keep(params, context)):
            num_cut = len(prompt.token_ids) - num_kept
            num_cut, images = cut_at(prompt.images, num_cut) if prompt.images else (num_cut, None)
            # The text is no longer that of the tokens.
            prompt = prompt._replace(text=None, token_ids=prompt.token_ids[num_cut:], images=images)
        self._check_length(len(prompt.token_ids), params, context)
        self.model.check_ids("prompt", prompt.token_ids)
        if prompt.images:
            check_room(prompt.images, self._executor.plan.cache)
            prompt = prompt._replace(images=self.images.sight.admit(prompt.images))
        return prompt

    def _turn_after_plain_prompt(self, token_ids: list[int], params: SamplingParams) -> Turn:
        """A prompt that is no chat is followed by reasoning if it opens that itself, or if a budget expects it."""
        has_budget = params.thinking_token_budget is not None
        if not (has_budget or params.structured_outputs):
            return Turn()
        tokenizer = self.model.tokenizer
        ending = tokenizer.decode(token_ids[-_PROMPT_ENDING_TOKENS:])
        turn = turn_after(ending, tokenizer.chat_template or "", self._args.reasoning_parser, None, ToolUse())
        return turn if turn.is_open or has_budget else Turn()

    def _check_length(self, num_tokens: int, params: SamplingParams, context: int) -> None:
        if num_tokens == 0:
            raise InvalidRequestError("the prompt is empty", "prompt")
        shortest_answer = 0 if params.max_tokens == 0 else 1
        if num_tokens + shortest_answer > context:
            raise ContextOverflowError(
                f"the prompt has {num_tokens} tokens, but the context holds {context}, answer included",
                "prompt",
                context=context,
                num_tokens=max(num_tokens, context + 1),
            )

    def _check_num_sequences(self, params: SamplingParams) -> None:
        layout = self._executor.plan.cache
        for name in _FORKING_PARAMS:
            count = getattr(params, name)
            if layout.cache_type == "static" and count > 1:
                raise InvalidRequestError(f"{name} above 1 needs the paged cache, and cache_type is 'static'", name)
            # In the step after a fork, each sequence holds its old state beside its new one.
            if layout.num_state_slots and 2 * count > layout.num_state_slots:
                raise InvalidRequestError(
                    f"{name} may be at most half of num_state_slots={layout.num_state_slots}", name
                )

    def _check_priority(self, priority: int) -> None:
        if not isinstance(priority, int):
            raise InvalidRequestError("priority must be an integer", "priority")
        if priority and self._args.scheduling_policy != "priority":
            raise InvalidRequestError("a priority needs scheduling_policy='priority'", "priority")

    def _evicts(self, longest: int, params: SamplingParams) -> bool:
        """Whether a sequence of this length outgrows the cap. If so, the cache has to hold all the sequences."""
        layout = self._executor.plan.cache
        if not layout.eviction:
            return False
        most_resident = layout.eviction.max_cache_size + layout.block_size
        if longest <= most_resident:
            return False
        # They evict different blocks, and compute apart after a preemption, so they may come to share none.
        most_sequences = layout.num_blocks * layout.block_size // most_resident
        for name in _FORKING_PARAMS:
            if getattr(params, name) > most_sequences:
                raise InvalidRequestError(
                    f"{name} may be at most {most_sequences}, the evicting sequences that fit the cache", name
                )
        return True
