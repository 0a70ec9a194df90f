"""Checks what a caller asks of a pooling model, and makes requests of it."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, Protocol

from treadle.config import PoolerConfig
from treadle.decoding.rules import ModelTraits
from treadle.errors import CheckpointError, ConfigError, ContextOverflowError, InvalidRequestError
from treadle.executor.infer_engine import InferEngine
from treadle.frontend.chat import ChatRenderer
from treadle.frontend.pooling.pair_templates import PairTemplates
from treadle.frontend.pooling.texts import Encoded, Pair, TextEncoder
from treadle.frontend.prompts import read_fields
from treadle.inputs import PromptType
from treadle.pooling_params import PoolingParams, PoolingTask
from treadle.pooling_recipe import FinalActivation, PoolingRecipe
from treadle.request import PoolingRules, Request
from treadle.text.processor import Processor


class PoolingInput(NamedTuple):
    """One text or pair, and what is asked of it."""

    prompt: PromptType | Pair
    params: PoolingParams
    # For a prompt that names none itself.
    cache_salt: str | None = None


class Issuer(Protocol):
    """Makes the request for ids that have been checked."""

    def __call__(
        self,
        request_id: str,
        token_ids: list[int],
        rules: PoolingRules,
        cache_salt: str | None,
        priority: int,
        client: Hashable,
    ) -> Request: ...


class PoolingFrontEnd:
    """Any thread may call it at any time."""

    def __init__(
        self,
        recipe: PoolingRecipe,
        defaults: PoolerConfig,
        processor: Processor,
        chat: ChatRenderer,
        model: ModelTraits,
        executor: InferEngine,
        issue: Issuer,
    ) -> None:
        self.recipe = recipe
        self.task = recipe.task
        self.labels = recipe.labels
        self.prompts = dict(recipe.prompts)
        network = executor.plan.whole.model
        self._modes = network.pooler.modes if network.pooler else ("last",)
        self._padding_id = network.pooler.padding_id if network.pooler else None
        self._has_cache = executor.plan.whole.has_cache
        # The length of a vector, unless `dimensions` shortens it.
        width = network.pooler.width(network.width) if network.pooler else 1
        self.width = min(width, recipe.max_dimensions or width)
        self._defaults = defaults
        self._model = model
        self._executor = executor
        self._issue = issue
        self._texts = TextEncoder(processor, recipe.lowers_case)
        self._pair_templates = PairTemplates(recipe, processor, chat, is_decoder=not network.is_encoder)
        self._answer_ids = tuple(map(self._answer_id, recipe.answer_tokens or ()))
        try:
            self.check(PoolingParams(), defaults.task or recipe.task)
        except InvalidRequestError as error:
            raise ConfigError(f"in pooler_config, {error}") from None

    @property
    def max_length(self) -> int:
        """The most tokens of one input. The recipe's length is part of the model's context."""
        return self._executor.max_model_len

    def token_limit(self, params: PoolingParams) -> int:
        """The most tokens of one input under these parameters."""
        asked = params.truncate_prompt_tokens
        return self.max_length if asked is None or asked == -1 else min(asked, self.max_length)

    def require(self, task: PoolingTask) -> None:
        if task == self.task:
            return
        if task == "embed":
            advice = "with convert='embed' (--convert embed) it would embed, without its head"
            raise InvalidRequestError(f"this model classifies or scores, and does not embed; {advice}", "model")
        raise InvalidRequestError("this model embeds, and has no head for classifying", "model")

    def check(self, params: PoolingParams, task: PoolingTask) -> PoolingParams:
        """Returns a copy, with the engine's defaults filled in."""
        self.require(task)
        if not isinstance(params, PoolingParams):
            raise InvalidRequestError(f"pooling parameters must be PoolingParams, not {type(params).__name__}")
        params = params.replace()
        if params.task in ("embed", "classify") and params.task != task:
            raise InvalidRequestError(f"the parameters' task is {params.task!r}, but this call's is {task!r}", "task")
        if params.use_activation is None:
            params.use_activation = self._defaults.activates
        params.dimensions = params.dimensions or self._defaults.dimensions
        if params.dimensions and task != "embed":
            raise InvalidRequestError("dimensions is only for embeddings", "dimensions")
        if (params.dimensions or 0) > self.width:
            raise InvalidRequestError(f"dimensions may be at most {self.width} for this model", "dimensions")
        if params.prompt_name is not None and params.prompt_name not in self.prompts:
            known = ", ".join(map(repr, self.prompts)) or "none"
            message = f"the model has no prompt named {params.prompt_name!r:.99}; it has {known}"
            raise InvalidRequestError(message, "prompt_name")
        return params

    def make_requests(
        self,
        inputs: Iterable[PoolingInput],
        task: PoolingTask,
        request_ids: Iterator[str],
        priority: int = 0,
    ) -> Iterator[Request]:
        """A request for each input of one call, made as it is asked for. They are one client."""
        client, texts = object(), self._texts.for_one_call()
        given = params = None
        for each in inputs:
            if params is None or each.params is not given:
                given, params = each.params, self.check(each.params, task)
            yield self._make_request(next(request_ids), each._replace(params=params), priority, client, texts)

    def make_request(self, request_id: str, prompt: PromptType, params: PoolingParams, priority: int = 0) -> Request:
        """For whatever the model does."""
        (request,) = self.make_requests([PoolingInput(prompt, params)], self.task, iter([request_id]), priority)
        return request

    def shortened(self, text: str, num_tokens: int) -> str | None:
        """The text of its first so many tokens. None if it has no more, or if the model's own limit comes sooner."""
        return self._texts.shortened(text, num_tokens) if num_tokens < self.max_length else None

    def _make_request(
        self, request_id: str, given: PoolingInput, priority: int, client: Hashable, texts: TextEncoder
    ) -> Request:
        params = given.params
        limit = self.token_limit(params)
        prefix = self.prompts.get(params.prompt_name or self.recipe.default_prompt_name or "", "")
        cache_salt = given.cache_salt
        if not isinstance(cache_salt, str | None):
            raise InvalidRequestError("cache_salt must be a string", "cache_salt")

        if isinstance(given.prompt, Pair):
            pair = given.prompt
            if encoded := self._pair_templates.encode(pair, prefix, limit):
                prefix = ""
            else:
                encoded = texts.pair(pair._replace(query=prefix + pair.query), limit)
        elif isinstance(given.prompt, bytes | bytearray):
            # They would pass for token ids, and nobody can see that in a vector.
            raise InvalidRequestError("a text must be a string, not bytes; decode it first", "prompt")
        else:
            text, token_ids, own_salt = read_fields(given.prompt)
            cache_salt = cache_salt if own_salt is None else own_salt
            if token_ids is None:
                encoded = texts.text(prefix + (text or ""), limit)
            elif params.prompt_name:
                raise InvalidRequestError("prompt_name needs a text, and cannot go with token ids", "prompt_name")
            else:
                prefix = ""
                self._model.check_ids("prompt", token_ids)
                encoded = texts.ids(token_ids, limit)
        self._check_length(encoded, limit, may_cut=bool(params.truncate_prompt_tokens or self.recipe.max_length))
        # A tokenizer may have added tokens for which the model has no row.
        self._model.check_ids("prompt", [max(encoded.token_ids)])

        num_unpooled = texts.num_prompt_tokens(prefix, limit) if prefix and not self.recipe.pools_prompt else 0
        length = self._unpadded_length(encoded.token_ids)
        # A model with a cache is causal, so later tokens change nothing. It can only pool the row that it ends with.
        token_ids = encoded.token_ids[:length] if self._has_cache else encoded.token_ids
        rules = PoolingRules(
            positions=self._pooled_positions(num_unpooled, length),
            second_text_start=encoded.second_text_start,
            answer_ids=self._answer_ids,
            # A vector that the caller wants normalised is cut first, so that its length is 1.
            dimensions=params.dimensions or (self.recipe.max_dimensions if params.use_activation else None),
            max_dimensions=self.recipe.max_dimensions,
            activation=self._activation(params.use_activation),
            is_truncated=encoded.is_truncated,
        )
        return self._issue(request_id, token_ids, rules, cache_salt, priority, client)

    def _check_length(self, encoded: Encoded, limit: int, may_cut: bool) -> None:
        if encoded.is_truncated and not may_cut:
            raise ContextOverflowError(
                f"the text has about {encoded.full_length} tokens, but the model takes {limit};"
                " with truncate_prompt_tokens=-1 its end would be left out",
                "prompt",
                context=limit,
                num_tokens=encoded.full_length,
            )
        if len(encoded.token_ids) > limit:
            raise InvalidRequestError(
                f"the limit, {limit}, is below the {len(encoded.token_ids)} tokens that the model puts around a text",
                "truncate_prompt_tokens",
            )
        if not encoded.token_ids:
            raise InvalidRequestError("the text is empty, and the model adds no token to it", "prompt")

    def _unpadded_length(self, token_ids: list[int]) -> int:
        length = len(token_ids)
        while length > 1 and token_ids[length - 1] == self._padding_id:
            length -= 1
        return length

    def _pooled_positions(self, num_unpooled: int, length: int) -> range:
        first = min(num_unpooled, length - 1)
        if self._modes == ("first",):
            return range(first, first + 1)
        return range(length - 1 if self._modes == ("last",) else first, length)

    def _activation(self, use_activation: bool | None) -> FinalActivation:
        if use_activation and self.task == "embed":
            return "normalise"
        return "none" if use_activation is False else self.recipe.activation

    def _answer_id(self, token: int | str) -> int:
        token_id = token if isinstance(token, int) else self._model.tokenizer.codec.token_to_id(token)
        if token_id is None or not 0 <= token_id < self._model.vocab_size:
            raise CheckpointError(f"the model is to score by the token {token!r:.99}, which its vocabulary lacks")
        return token_id
