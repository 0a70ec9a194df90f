"""`truncation: "auto"`, which drops a conversation's oldest turns until it fits."""

from bisect import bisect_left

from treadle.errors import ContextOverflowError, TooManyImagesError
from treadle.server.conversation import ChatInput
from treadle.server.protocol import ChatRequest, Message
from treadle.server.service import Service


def truncated(service: Service, request: ChatRequest, chat_input: ChatInput) -> ChatRequest:
    """System messages stay, and so does all from the user's last message on, even if that is still too long."""
    messages = request.messages
    # Under `cap_max_tokens` the answer gives way before the history does.
    least_answer = 1 if service.settings.cap_max_tokens else max(1, request.max_tokens or 0)
    room = service.engine.max_model_len - least_answer

    def kept_from(start: int) -> list[Message]:
        return [each for each in messages[:start] if each.role in ("system", "developer")] + messages[start:]

    def fits(start: int) -> bool:
        try:
            prompt = service.engine.front_end.tokenise_chat(chat_input.render(kept_from(start)))
        except (ContextOverflowError, TooManyImagesError):
            return False
        return len(prompt["prompt_token_ids"]) <= room

    if fits(0):
        return request
    starts = [0, *(index for index, message in enumerate(messages) if message.role == "user")]
    first_that_fits = bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return request.model_copy(update={"messages": kept_from(starts[first_that_fits])})
