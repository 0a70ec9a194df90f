"""Reads tekken.json, in which Mistral's models have their vocabulary."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from treadle.checkpoint.files import read_json
from treadle.checkpoint.gguf.strings import Strings
from treadle.errors import CheckpointError
from treadle.text.bpe import BpeCodec, BpeTables
from treadle.text.codec import Codec
from treadle.text.pipelines import CHARACTER_OF_BYTE, PRE_TOKENIZERS, byte_level_pipeline, splitting_by
from treadle.text.tekken_template import tekken_template

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
# Files up to version 7 may leave their special tokens out.
_OLD_VERSIONS = ("v3", "v7")
_OLD_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
# Real files have 1,000.
_MAX_SPECIAL_TOKENS = 1 << 16


def _special_tokens(content: dict[str, Any]) -> list[str]:
    """They have the first ids."""
    config, listed = content["config"], content.get("special_tokens")
    if listed is None and config["version"] not in _OLD_VERSIONS:
        raise ValueError("it lists no special tokens")
    named = dict(enumerate(_OLD_SPECIAL_TOKENS)) if listed is None else {t["rank"]: t["token_str"] for t in listed}
    count = config["default_num_special_tokens"]
    if not max(named) < count <= _MAX_SPECIAL_TOKENS:
        raise ValueError(f"its special tokens do not fit its default_num_special_tokens of {count}")
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]


def _tables(content: dict[str, Any], special: list[str]) -> BpeTables:
    config = content["config"]
    # A file has more tokens than its model uses.
    count = config["default_vocab_size"] - len(special)
    entries = content["vocab"][:count]
    if len(entries) != count or any(entry["rank"] != rank for rank, entry in enumerate(entries)):
        raise ValueError(f"it does not have the ranks up to {count} in order")
    spelt = [base64.b64decode(each["token_bytes"]).decode("latin-1").translate(CHARACTER_OF_BYTE) for each in entries]
    return BpeTables(
        tokens=Strings.of(special + spelt),
        # As in tiktoken, the neighbours that spell the token of the lowest rank merge.
        scores=np.concatenate([np.full(len(special), np.nan), -np.arange(count)], dtype=np.float32),
        takes_whole_words=True,
        pipeline=byte_level_pipeline(splitting_by(config["pattern"])),
        added_tokens=[tokenizers.AddedToken(token, normalized=False, special=True) for token in special],
        ids_before=(special.index(ROLES["bos_token"]),),
    )


def read_tekken(path: Path) -> tuple[Codec, dict[str, str]]:
    """The codec, and the chat templates by name: one, or none for a version that is too new."""
    content = read_json(path)
    try:
        special = _special_tokens(content)
        effort = (content.get("model_settings_builder") or {}).get("reasoning_effort")
        template = tekken_template(content["config"]["version"], "[THINK]" in special, effort)
        return BpeCodec(_tables(content, special)), {"default": template} if template else {}
    except KeyError as error:
        raise CheckpointError(f"{path} is not a valid tokenizer: it lacks {error}") from None
    # For a bad pattern, the library raises a plain exception.
    except Exception as error:
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from None


def mend_converted_tekken(backend: tokenizers.Tokenizer) -> None:
    """Some of Mistral's tokenizer.json files split words by another model's pattern. This gives them their own."""
    if (backend.token_to_id("[INST]"), backend.token_to_id(CHARACTER_OF_BYTE[0])) == (3, 1000):
        source = json.dumps(byte_level_pipeline(PRE_TOKENIZERS["tekken"]) | {"model": {"vocab": {}, "merges": []}})
        backend.pre_tokenizer = tokenizers.Tokenizer.from_str(source).pre_tokenizer
