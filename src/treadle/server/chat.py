"""/v1/chat/completions"""

from treadle.errors import InvalidRequestError
from treadle.outputs import CompletionOutput, Logprob, PositionLogprobs
from treadle.sequence import SequenceGroup
from treadle.server.protocol import ChatRequest
from treadle.server.reply import Json, Reply, finite


class ChatReply(Reply[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    @property
    def num_prompts(self) -> int:
        return 1

    def make_groups(self) -> list[SequenceGroup]:
        request = self.request
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        params = self.service.sampling_params(
            request, {"max_tokens": None, **request.sampling_fields(), "logprobs": logprobs}
        )
        return self.service.make_groups(self.id, request, [self.service.chat_prompt(request.messages, request)], params)

    def opening_choices(self, count: int) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} for index in range(count)]

    def content(self, index: int, completion: CompletionOutput) -> Json:
        logprobs = None
        if completion.logprobs is not None:
            positions = zip(completion.token_ids, completion.logprobs, strict=True)
            logprobs = {"content": [self._position(token_id, position) for token_id, position in positions if position]}
        if self.request.stream:
            return {"delta": {"content": completion.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": completion.text}, "logprobs": logprobs}

    def _position(self, token_id: int, position: PositionLogprobs) -> Json:
        count = self.request.top_logprobs or 0
        best = sorted(position.items(), key=lambda item: -item[1].logprob)[: None if count < 0 else count]
        return self._token(token_id, position[token_id]) | {"top_logprobs": [self._token(*each) for each in best]}

    def _token(self, token_id: int, logprob: Logprob) -> Json:
        text, raw = self.vocabulary.text_of(token_id), self.vocabulary.bytes_of(token_id)
        return {"token": text, "logprob": finite(logprob), "bytes": list(raw)}
