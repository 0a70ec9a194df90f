"""What a GGUF header says of generating: the tokens that end an answer, and the sampling defaults."""

from collections.abc import Mapping
from typing import Any

from treadle.checkpoint.gguf.strings import Strings

_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "bos_token_id": "tokenizer.ggml.bos_token_id",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
# A file has room for few end-of-text ids, so the tokens that end a turn are known by name.
_ENDS_OF_TURNS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
}


def eos_ids(metadata: Mapping[str, Any]) -> list[Any]:
    declared = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    # Ollama's converter copies the list in generation_config.json.
    if isinstance(listed := metadata.get("tokenizer.ggml.eos_token_ids"), list):
        declared += listed
    tokens = metadata.get("tokenizer.ggml.tokens")
    ids = tokens.markup if isinstance(tokens, Strings) else {}
    # In gpt-oss's format, which has <|return|>, <|end|> closes only one message of a turn.
    names = _ENDS_OF_TURNS | ({"<|return|>", "<|call|>"} if "<|return|>" in ids else {"<|end|>"})
    return [index for index in declared if index is not None] + sorted(ids[name] for name in names & ids.keys())


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: metadata[key] for name, key in _KEYS.items() if key in metadata}
