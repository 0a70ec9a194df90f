"""The forms that a prompt takes."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    # Requests share cached blocks only if their salts are equal.
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


PromptType = str | TextPrompt | TokensPrompt
