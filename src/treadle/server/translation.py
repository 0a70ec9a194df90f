"""What Responses and Messages have in common: a chat request, whose answer is told as a list of items."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from pydantic_core import to_json

from treadle.outputs import CompletionOutput, RequestOutput
from treadle.request import Request
from treadle.server.answer import Item
from treadle.server.chat import ChatReply
from treadle.server.errors import ApiError, under_names
from treadle.server.fields import Json
from treadle.server.protocol import ChatRequest, SamplingRequest
from treadle.server.reply import raise_if_aborted


class TranslatedRequest(SamplingRequest):
    """The fields that mean the same as in a chat request."""

    chat_template_kwargs: Json | None = None
    """These variables are given to the chat template, such as `enable_thinking`."""
    mm_processor_kwargs: Json | None = None
    """For images, these values replace those of the model's `preprocessor_config.json`."""
    reasoning_effort: str | None = None
    """This is the effort of reasoning as a chat request gives it. The protocol's own field wins over it."""

    def as_chat(self, messages: list[Json], **fields: Any) -> ChatRequest:
        """`fields` come from the protocol's own, and win over a chat's names for them."""
        shared = {name: value for name, value in self.given().items() if name in TranslatedRequest.model_fields}
        given = {name: value for name, value in fields.items() if value is not None}
        return ChatRequest.model_validate({**shared, **given, "messages": messages})


class Translation(ABC):
    """Tells a chat's answer in another protocol. `Exchange` uses it as it uses a `Reply`."""

    num_prompts = 1
    end_of_stream = b""
    # The protocol's names for fields of a chat request.
    own_names: ClassVar[dict[str, str]]

    def __init__(self, chat: ChatReply) -> None:
        self.chat = chat
        self.service = chat.service
        self.report = chat.report
        self.is_streamed = chat.is_streamed
        self.has_images = chat.has_images
        self.model = chat.model.name
        self.num_generated = 0
        # These two are known once the answer has ended.
        self.ending: CompletionOutput | None = None
        self.num_cached_tokens = 0

    @abstractmethod
    def body(self) -> Json:
        """The answer as it stands."""

    @abstractmethod
    def opening_chunks(self) -> list[Json]: ...

    @abstractmethod
    def item_begun(self, item: Item) -> list[Json]: ...

    @abstractmethod
    def item_grown(self, item: Item, text: str) -> list[Json]: ...

    @abstractmethod
    def item_ended(self, item: Item) -> list[Json]: ...

    @abstractmethod
    def closing_chunks(self) -> list[Json]: ...

    @abstractmethod
    def failure_chunk(self, error: ApiError) -> Json: ...

    def prepare(self) -> list[Request]:
        with under_names(self.own_names):
            (self.engine_request,) = self.chat.prepare()
        self.answer = self.chat.answer_of(0)
        return [self.engine_request]

    def whole(self, outputs: list[RequestOutput]) -> list[bytes]:
        for output in outputs:
            self.chunks(output)
        return [to_json(self.final_body())]

    def final_body(self) -> Json:
        return self.body()

    def chunks(self, output: RequestOutput) -> list[Json]:
        (completion,) = output.outputs
        raise_if_aborted(completion)
        self.num_generated += len(completion.token_ids)
        events: list[Json] = []
        for change in self.answer.read(completion):
            if change.kind == "begun":
                events += self.item_begun(change.item)
            elif change.kind == "grown":
                events += self.item_grown(change.item, change.text)
            else:
                events += self.item_ended(change.item)
        if completion.finished():
            self.ending = completion
            self.num_cached_tokens = output.num_cached_tokens
        return events
