"""Adds the tokens that a model's other files declare and its tokenizer.json lacks, as transformers does."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from treadle.checkpoint.files import read_json
from treadle.errors import CheckpointError

logger = logging.getLogger(__name__)

# In the order in which transformers gives ids to those that are new.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _token_of(stored: Any, **flags: bool) -> tokenizers.AddedToken:
    """From a text, or from an object with a content and flags."""
    if isinstance(stored, str):
        return tokenizers.AddedToken(stored, **flags)
    return tokenizers.AddedToken(stored["content"], **{name: stored[name] for name in _FLAGS if name in stored} | flags)


def _is_token(stored: Any) -> bool:
    return isinstance(stored, str) or (isinstance(stored, dict) and "content" in stored)


def _with_roles(config: Mapping[str, Any]) -> Iterator[Any]:
    """A model may have roles of its own, such as `image_token`."""
    stored = {name: config.get(name) for name in ROLES}
    stored |= {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        stored |= extra
    return filter(_is_token, stored.values())


def _without_roles(config: Mapping[str, Any]) -> Iterator[Any]:
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    return filter(_is_token, listed if isinstance(listed, list) else [])


def _add(backend: tokenizers.Tokenizer, folder: Path, config: Mapping[str, Any]) -> dict[int, tokenizers.AddedToken]:
    """Returns the tokens that were declared with ids, and were not there already."""
    present = backend.get_added_tokens_decoder()
    is_old = "added_tokens_decoder" not in config
    if is_old:
        config = {**config, **read_json(folder / "special_tokens_map.json")}
    with_roles = [_token_of(each, special=True) for each in _with_roles(config)]
    special = with_roles + [_token_of(each, special=True) for each in _without_roles(config)]
    if is_old:
        contents = {token.content for token in special}
        declared = {
            int(index): _token_of(content, special=content in contents)
            for content, index in read_json(folder / "added_tokens.json").items()
        } | present
    else:
        declared = {int(index): _token_of(each) for index, each in config["added_tokens_decoder"].items()}

    # Only the repr of a token has all its flags.
    unchanged = set(map(repr, present.values()))
    new = {index: token for index, token in sorted(declared.items()) if repr(token) not in unchanged}
    has_role = {token.content for token in with_roles}
    for token in new.values():
        if token.content in has_role:
            token.special = True
    known = {token.content for token in (*present.values(), *new.values())}
    if tokens := [*new.values(), *(token for token in special if token.content not in known)]:
        backend.add_tokens(tokens)
    return new


def add_declared_tokens(backend: tokenizers.Tokenizer, folder: Path, config: Mapping[str, Any]) -> None:
    """`config` is tokenizer_config.json. A token that is there already takes the declared flags."""
    try:
        new = _add(backend, folder, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"the added tokens in {folder}'s tokenizer_config.json, special_tokens_map.json or added_tokens.json"
            f" cannot be read: {error!r}"
        ) from None
    for index, token in new.items():
        if (given := backend.token_to_id(token.content)) != index:
            message = "the added token %r is declared with the id %d, but gets %s, as it does in transformers"
            logger.warning(message, token.content, index, given)
            return
