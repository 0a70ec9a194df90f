"""Reads a tokenizer from a model's folder: its vocabulary, its special tokens and its chat templates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from treadle.checkpoint.files import read_json, read_text
from treadle.errors import CheckpointError
from treadle.text import encoder_tokenizers, tekken
from treadle.text.added_tokens import ROLES, add_declared_tokens
from treadle.text.codec import Codec

_MAX_TOKEN_ID = 2**31 - 1


def _read_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates by name. Files of their own win over those in a JSON file."""
    stored = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template") or []
    if isinstance(stored, str):
        stored = [{"name": "default", "template": stored}]
    templates = {each.get("name", ""): each.get("template", "") for each in stored if isinstance(each, dict)}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_text(folder / "chat_template.jinja")
    return templates | {path.stem: read_text(path) for path in folder.glob("additional_chat_templates/*.jinja")}


def _read_special_tokens(folder: Path, config: Mapping[str, Any], backend: tokenizers.Tokenizer) -> dict[str, str]:
    model_config = read_json(folder / "config.json")
    special_tokens = {}
    for role in ROLES:
        token = config.get(role)
        # Old checkpoints leave their special tokens to transformers' classes, and have only the ids.
        token_id = model_config.get(f"{role}_id")
        if role not in config and isinstance(token_id, int) and 0 <= token_id <= _MAX_TOKEN_ID:
            token = backend.id_to_token(token_id)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            special_tokens[role] = token
    return special_tokens


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(source)
    # The library raises plain exceptions.
    except Exception as error:
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from None


def read_folder(folder: Path) -> tuple[tokenizers.Tokenizer | Codec, dict[str, str], dict[str, str]]:
    """The arguments of a `Tokenizer`.

    tokenizer.json wins over tekken.json, since a fine-tune adds its tokens to the first and only copies the second.
    """
    own_config = read_json(folder / "tokenizer_config.json")
    config = read_json(folder / "special_tokens_map.json") | own_config
    templates = _read_templates(folder, config)
    has_tekken = (folder / "tekken.json").exists()
    if has_tekken and not (folder / "tokenizer.json").exists():
        codec, tekkens_templates = tekken.read_tekken(folder / "tekken.json")
        return codec, tekken.ROLES, templates or tekkens_templates
    encoder_class = encoder_tokenizers.encoder_class(folder, own_config)
    if (folder / "vocab.txt").exists() and not (folder / "tokenizer.json").exists():
        backend = encoder_tokenizers.read_word_pieces(folder / "vocab.txt", encoder_class)
    else:
        backend = _read_backend(folder / "tokenizer.json")
    defaults = {
        role: token for role, token in encoder_tokenizers.default_tokens(encoder_class).items() if role not in config
    }
    add_declared_tokens(backend, folder, defaults | own_config)
    tekken.mend_converted_tekken(backend)
    special_tokens = _read_special_tokens(folder, defaults | config, backend)
    if encoder_class:
        encoder_tokenizers.rebuild(backend, encoder_class, own_config, special_tokens)
    if has_tekken and not templates:
        _, templates = tekken.read_tekken(folder / "tekken.json")
    return backend, special_tokens, templates
