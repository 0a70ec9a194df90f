"""What the two OpenAI generation routes have in common: the envelope, the usage, and choices by index."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, Generic, TypeVar

from pydantic_core import to_json

from treadle.decoding.masks import GRAMMAR_TOO_COMPLEX, NO_TOKEN_ALLOWED
from treadle.outputs import CompletionOutput, Logprob, PositionLogprobs, RequestOutput
from treadle.request import Request
from treadle.server.errors import ApiError, under_names
from treadle.server.fields import Json
from treadle.server.protocol import GenerationRequest, StreamOptions
from treadle.server.report import Report
from treadle.server.served_models import find_model
from treadle.server.service import Service

RequestBody = TypeVar("RequestBody", bound=GenerationRequest)

# JSON has no infinity. This is what OpenAI sends for an impossible token.
_LEAST_LOGPROB = -9999.0


def finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)


def _position_as_json(position: PositionLogprobs | None) -> dict[int, Json] | None:
    if position is None:
        return None
    return {
        token_id: {"logprob": finite(each), "rank": each.rank, "decoded_token": each.decoded_token}
        for token_id, each in position.items()
    }


def raise_if_aborted(completion: CompletionOutput) -> None:
    if completion.stop_reason == NO_TOKEN_ALLOWED and completion.finish_reason == "abort":
        raise ApiError(
            400, "allowed_token_ids, bad_words, min_tokens, no_repeat_ngram_size or the grammar leave no token"
        )
    if completion.finish_reason == "abort" and str(completion.stop_reason).startswith(GRAMMAR_TOO_COMPLEX):
        raise ApiError(400, str(completion.stop_reason))
    if completion.finish_reason == "abort":
        raise ApiError(500, f"the request was aborted: {completion.stop_reason or 'the engine stopped'}")


class Reply(ABC, Generic[RequestBody]):
    """Turns one request's outputs into a whole body, or into the chunks of a stream."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # The last bytes of a stream.
    end_of_stream = b"data: [DONE]\n\n"
    has_images = False

    def __init__(self, service: Service, request: RequestBody, report: Report) -> None:
        self.model = find_model(service, request.model)
        self.service = service
        self.request = request
        self.report = report
        self.choices_per_prompt = request.n or 1
        self.is_streamed = bool(request.stream)
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.vocabulary = service.engine.front_end.vocabulary
        self._envelope: Json = {
            "id": self.id,
            "created": int(time.time()),
            "model": self.model.name,
        }
        self._options = request.stream_options or StreamOptions()
        self.engine_requests: list[Request] = []
        self._tokens_sent: Counter[int] = Counter()
        self._cached_by_prompt: dict[str, int] = {}
        self._prompt_tokens = self._generated_tokens = self._cached_tokens = 0

    @property
    @abstractmethod
    def num_prompts(self) -> int: ...

    @abstractmethod
    def make_engine_requests(self) -> list[Request]: ...

    @abstractmethod
    def content(self, index: int, completion: CompletionOutput) -> Json:
        """The fields of a choice that are this route's own, or that it has another value for."""

    @abstractmethod
    def opening_choices(self, count: int) -> list[Json]:
        """Clients need a stream's choices to appear first in the order of their indices."""

    def prepare(self) -> list[Request]:
        """Renders and tokenises, so it runs off the event loop."""
        with under_names(self.request.own_names()):
            self.engine_requests = list(map(self.model.adapted, self.make_engine_requests()))
        self._envelope["system_fingerprint"] = self.model.fingerprint()
        self._prompt_tokens = sum(len(each.prompt_token_ids) for each in self.engine_requests)
        self.report.num_prompt_tokens = self._prompt_tokens
        return self.engine_requests

    def whole(self, outputs: list[RequestOutput]) -> list[bytes]:
        """The body, in parts. Each choice is written as soon as it is made, since it is far smaller as bytes."""
        choices = {each["index"]: to_json(each) for output in outputs for each in self._choices(output)}
        envelope = {**self._envelope, "object": self.whole_object, "usage": self._usage()}
        parts = [to_json(envelope).removesuffix(b"}") + b',"choices":[']
        for index in sorted(choices):
            parts += [choices[index], b","]
        # In place of the last comma.
        parts[-1] = b"]}"
        return parts

    def opening_chunks(self) -> list[Json]:
        choices = self.opening_choices(self.num_prompts * self.choices_per_prompt)
        return [self._chunk([choice]) for choice in choices]

    def chunks(self, output: RequestOutput) -> Iterator[Json]:
        return (self._chunk([choice]) for choice in self._choices(output))

    def closing_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._options.include_usage else []

    def failure_chunk(self, error: ApiError) -> Json:
        return error.body()

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._envelope, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": self._usage()} if self._options.continuous_usage_stats else chunk

    def _choices(self, output: RequestOutput) -> Iterator[Json]:
        # `Service.make_requests` ends each id with the number of its prompt.
        first_index = int(output.request_id.rpartition("-")[2]) * self.choices_per_prompt
        for completion in output.outputs:
            raise_if_aborted(completion)
            index = first_index + completion.index
            choice = {"index": index, "finish_reason": completion.finish_reason, **self.content(index, completion)}
            if completion.finish_reason:
                choice.setdefault("stop_reason", completion.stop_reason)
            if self.request.return_token_ids:
                choice["token_ids"] = completion.token_ids
                if index not in self._tokens_sent:
                    choice["prompt_token_ids"] = output.prompt_token_ids
            # An echo has the prompt's log-probabilities among its own, so they come apart only if they were asked for.
            if output.prompt_logprobs and (self.request.prompt_logprobs is not None or not self.request.echo):
                choice["prompt_logprobs"] = list(map(_position_as_json, output.prompt_logprobs))
            self._count(index, output, len(completion.token_ids))
            yield choice

    def _count(self, index: int, output: RequestOutput, num_tokens: int) -> None:
        """Adds to the usage. The tokens of an echoed prompt are sent first, and do not count as generated."""
        self._tokens_sent[index] += num_tokens
        echoed = len(output.prompt_token_ids) if self.request.echo else 0
        self._generated_tokens += max(0, min(num_tokens, self._tokens_sent[index] - echoed))
        self._cached_tokens += output.num_cached_tokens - self._cached_by_prompt.get(output.request_id, 0)
        self._cached_by_prompt[output.request_id] = output.num_cached_tokens

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._prompt_tokens + self._generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
