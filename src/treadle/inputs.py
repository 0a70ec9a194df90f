"""The forms that a prompt takes."""

from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """A prompt that is yet to be tokenised. `multi_modal_data` has an "image" for each of its placeholders."""

    prompt: str
    # Requests share cached blocks only if their salts are equal.
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    """A prompt as ids. Its text, if given, is only passed on to the output."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


PromptType = str | TextPrompt | TokensPrompt
