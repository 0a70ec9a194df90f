"""Reads the forms that a prompt can take, and tokenises it."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from treadle.errors import ContextOverflowError, InvalidRequestError
from treadle.frontend.images import ImageFrontEnd
from treadle.images.spans import PromptImages
from treadle.text.answers.turn import Turn
from treadle.text.control_tokens import MARK
from treadle.text.processor import Processor

# The tokenizer takes up to 500 bytes for each character, so a longer text is first measured in pieces of this length.
_PIECE_CHARACTERS = 1 << 16
_IMAGE_FIELDS = ("multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids")
_NOT_A_PROMPT = "a prompt is a string, a TextPrompt or a TokensPrompt"


class ChatPrompt(dict[str, Any]):
    """The `TokensPrompt` of a chat. It goes wherever a prompt does, and also knows the shape of its answer."""

    def __init__(self, text: str, token_ids: list[int], turn: Turn, images: PromptImages | None = None) -> None:
        super().__init__(prompt=text, prompt_token_ids=token_ids)
        self.turn = turn
        self.images = images


class TokenisedPrompt(NamedTuple):
    """A prompt of any form, once it has been read."""

    # None if only ids were given.
    text: str | None
    token_ids: list[int]
    cache_salt: str | None
    # The shape of the answer, if the prompt is a chat.
    turn: Turn | None
    images: PromptImages | None = None


def is_token_list(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], int)


class PromptReader:
    """Of a text that is far too long for the context, it tokenises only enough to know that."""

    def __init__(self, processor: Processor, images: ImageFrontEnd) -> None:
        self._processor = processor
        self._images = images

    def read(self, prompt: Any, context: int, will_truncate: bool) -> TokenisedPrompt:
        text, token_ids, cache_salt = read_fields(prompt, _IMAGE_FIELDS)
        if isinstance(prompt, ChatPrompt):
            return TokenisedPrompt(text, token_ids or [], cache_salt, prompt.turn, prompt.images)
        encode = partial(self.encode, context=context, will_truncate=will_truncate)
        fields = prompt if isinstance(prompt, Mapping) else {}
        images = None
        if pictures := self._images.read_data(fields.get("multi_modal_data") or {}):
            overrides = fields.get("mm_processor_kwargs")
            if token_ids is None:
                later, first = (partial(encode, add_special_tokens=is_first) for is_first in (False, True))
                token_ids, images = self._images.tokenise(text or "", pictures, overrides, later, first)
            else:
                token_ids, images = self._images.place_among(token_ids, pictures, overrides)
        elif token_ids is None:
            # An empty text stays empty, even if the tokenizer would add BOS, so that it is refused as such.
            token_ids = encode(text, True) if text else []
        return TokenisedPrompt(text, token_ids, cache_salt, None, images)

    def encode(self, text: str, add_special_tokens: bool, context: int, will_truncate: bool) -> list[int]:
        needed = self.needed_part(text, context, will_truncate)
        return list(self._processor(needed, add_special_tokens=add_special_tokens)["input_ids"])

    def needed_part(self, text: str, context: int, will_truncate: bool) -> str:
        """The whole text, unless it is far too long. Then it is refused or, if it will be truncated, cut to its end."""
        num_tokens = 0
        for start in range(len(text) - _PIECE_CHARACTERS, 0, -_PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS].replace(MARK, "")
            num_tokens += len(self._processor(piece, add_special_tokens=False)["input_ids"])
            # A cut changes the tokens beside it. Twice the context leaves no doubt, and is far from any that are kept.
            if num_tokens <= 2 * context:
                continue
            if will_truncate:
                return text[start:]
            estimate = num_tokens * len(text) // (len(text) - start)
            raise ContextOverflowError(
                f"the prompt has {len(text)} characters, about {estimate} tokens, but the context holds {context}",
                "prompt",
                context=context,
                num_tokens=estimate,
            )
        return text


def read_fields(prompt: Any, other_fields: Sequence[str] = ()) -> tuple[str | None, list[int] | None, str | None]:
    """Returns its text, its ids and its cache salt. It has one of the first two, and may have `other_fields`."""
    fields = _as_fields(prompt, other_fields)
    text = _optional_string(fields, "prompt")
    cache_salt = _optional_string(fields, "cache_salt")
    if fields.get("prompt_token_ids") is not None:
        return text, _as_integers(fields["prompt_token_ids"]), cache_salt
    if text is None:
        raise InvalidRequestError(_NOT_A_PROMPT, "prompt")
    return text, None, cache_salt


def _as_fields(prompt: Any, other_fields: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if is_token_list(prompt):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise InvalidRequestError(_NOT_A_PROMPT, "prompt")
    for name, value in prompt.items():
        if name not in ("prompt", "prompt_token_ids", "cache_salt", *other_fields) and value:
            raise InvalidRequestError(f"the prompt field {name!r} is not supported", "prompt")
    return prompt


def _optional_string(fields: Mapping[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if not isinstance(value, str | None):
        raise InvalidRequestError(f"{name} must be a string", name)
    return value


def _as_integers(token_ids: Any) -> list[int]:
    try:
        return list(map(operator.index, token_ids))
    except TypeError:
        raise InvalidRequestError("prompt_token_ids must be a list of integers", "prompt") from None
