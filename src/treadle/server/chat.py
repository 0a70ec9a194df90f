"""/v1/chat/completions"""

from collections import Counter

from treadle.errors import InvalidRequestError
from treadle.outputs import CompletionOutput, Logprob, PositionLogprobs
from treadle.request import Request
from treadle.server.answer import Answer, Change, Item
from treadle.server.conversation import ChatInput, carries_images
from treadle.server.fields import Json
from treadle.server.protocol import ChatRequest
from treadle.server.reply import Reply, finite
from treadle.server.report import Report
from treadle.server.service import Service
from treadle.text.answers.turn import Turn

# The `stop_reason` of an answer that the model ended with a call that cannot be read.
BROKEN_CALL = "broken_tool_call"


def _text_of(changes: list[Change], kind: str) -> str:
    return "".join(change.text for change in changes if change.item.kind == kind)


class ChatReply(Reply[ChatRequest]):
    """The answer to a chat, with its reasoning and its tool calls set apart from its content."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest, report: Report, may_be_cut: bool = False) -> None:
        """`may_be_cut` lets `max_tokens` reach past the context."""
        super().__init__(service, request, report)
        self._may_be_cut = may_be_cut
        self.input = ChatInput(service, request, report)
        self.has_images = carries_images(request.messages)
        self._turn = Turn()
        self._answers: dict[int, Answer] = {}
        self._num_calls: Counter[int] = Counter()

    @property
    def num_prompts(self) -> int:
        return 1

    def make_engine_requests(self) -> list[Request]:
        request = self.request
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        defaults = {"max_tokens": None, "thinking_token_budget": 0 if request.reasoning_effort == "none" else None}
        params = self.service.sampling_params(request, {**defaults, **request.sampling_fields(), "logprobs": logprobs})
        chat = self.input.render(request.messages)
        prompt = self.service.engine.front_end.tokenise_chat(chat, will_truncate=bool(params.truncate_prompt_tokens))
        if request.cache_salt is not None:
            prompt["cache_salt"] = request.cache_salt
        # An echoed prompt has markers of its own, so such an answer is passed on as plain text.
        self._turn = Turn() if params.echo else chat.turn
        return self.service.make_requests(self.id, request, [prompt], params, self.report, self._may_be_cut)

    def answer_of(self, index: int) -> Answer:
        if index not in self._answers:
            self._answers[index] = Answer(self._turn, self.input.tools)
        return self._answers[index]

    def opening_choices(self, count: int) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} for index in range(count)]

    def content(self, index: int, completion: CompletionOutput) -> Json:
        logprobs = None
        if completion.logprobs is not None:
            positions = zip(completion.token_ids, completion.logprobs, strict=True)
            logprobs = {"content": [self._position(token_id, position) for token_id, position in positions if position]}
        answer = self.answer_of(index)
        message = self._message(index, list(answer.read(completion)))
        # Programs that were written for vLLM read `reasoning` without asking whether it is there.
        whole = {"role": "assistant", "reasoning": None, **message}
        choice: Json = {"delta": message} if self.is_streamed else {"message": whole}
        if completion.finish_reason == "stop" and answer.has_broken_call:
            # The protocol has no other way to say that a call is incomplete.
            choice |= {"finish_reason": "length", "stop_reason": BROKEN_CALL}
        elif completion.finish_reason == "stop" and answer.num_calls:
            choice["finish_reason"] = "function_call" if self.request.uses_functions else "tool_calls"
        return choice | {"logprobs": logprobs}

    def _message(self, index: int, changes: list[Change]) -> Json:
        message: Json = {"content": _text_of(changes, "content")}
        if reasoning := _text_of(changes, "reasoning"):
            message["reasoning"] = reasoning
        changes_by_call: dict[int, list[Change]] = {}
        for change in changes:
            if change.item.kind == "call" and change.kind != "ended":
                changes_by_call.setdefault(change.item.index, []).append(change)
        calls = [self._call(index, each) for each in changes_by_call.values()]
        if calls and self.request.uses_functions:
            message["function_call"] = calls[0].get("function")
        elif calls:
            message["tool_calls"] = calls
        if calls or reasoning:
            message["content"] = message["content"] or None
        return message

    def _call(self, index: int, changes: list[Change]) -> Json:
        """What is new of one call. A stream has its id and its name only at its beginning."""
        item: Item = changes[0].item
        kind, field = ("custom", "input") if item.tool.is_custom else ("function", "arguments")
        call: Json = {kind: {field: _text_of(changes, "call")}}
        if changes[0].kind == "begun":
            self._num_calls[index] += 1
            call = {"id": item.call_id, "type": kind, kind: {"name": item.tool.name, **call[kind]}}
        return {"index": self._num_calls[index] - 1, **call} if self.is_streamed else call

    def _position(self, token_id: int, position: PositionLogprobs) -> Json:
        count = self.request.top_logprobs or 0
        best = sorted(position.items(), key=lambda item: -item[1].logprob)
        # -1 asks for the whole vocabulary.
        if count >= 0:
            best = best[:count]
        return self._token(token_id, position[token_id]) | {"top_logprobs": [self._token(*each) for each in best]}

    def _token(self, token_id: int, logprob: Logprob) -> Json:
        return {
            "token": self.vocabulary.text_of(token_id),
            "logprob": finite(logprob),
            "bytes": list(self.vocabulary.bytes_of(token_id)),
        }
