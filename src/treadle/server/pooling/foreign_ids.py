"""Refuses token ids that plainly come from another tokenizer. Their vector would look right, and mean nothing."""

from treadle.errors import InvalidRequestError
from treadle.server.service import Service

_ADVICE = (
    "so they seem to be another tokenizer's. Send text: LangChain's OpenAIEmbeddings sends tiktoken's ids unless it has"
    " check_embedding_ctx_length=False"
)


def refuse_foreign_ids(service: Service, all_ids: list[list[int]], is_bare: bool) -> None:
    """With `is_bare`, the client has said that it means to leave out the special tokens."""
    vocab_size = service.engine.front_end.model.vocab_size
    opening, closing = list(service.text_frame.opening), list(service.text_frame.closing)
    for index, token_ids in enumerate(all_ids):
        if not token_ids:
            raise InvalidRequestError(f"input.{index} has no ids", "input")
        if min(token_ids) < 0 or max(token_ids) >= vocab_size:
            raise InvalidRequestError(
                f"input.{index} has ids outside this model's vocabulary of {vocab_size}, {_ADVICE}", "input"
            )
        is_framed = token_ids[: len(opening)] == opening and token_ids[len(token_ids) - len(closing) :] == closing
        if not (is_framed or is_bare):
            frame = ", ".join(map(str, (*opening, "...", *closing)))
            raise InvalidRequestError(
                f"the ids of input.{index} lack the special tokens that this model has around every text, [{frame}],"
                f" {_ADVICE}. If they are meant as they are, set add_special_tokens=false",
                "input",
            )
