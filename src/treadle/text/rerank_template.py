"""Rewrites a GGUF file's template for a pair, which is plain text with two places, as a chat template."""

import json
import re

# The template's name.
RERANK = "rerank"
_PLACE = re.compile(r"\{(query|document)\}")
# Qwen3-Reranker's has its default instruction written in.
_INSTRUCTION = re.compile(r"(?<=<Instruct>: )([^\n]+)(?=\n)")


def as_chat_template(plain: str) -> str:
    """It writes the messages whose roles are "query" and "document", and takes the variable `instruction`."""
    if not _PLACE.search(plain):
        return plain
    expressions = []
    for index, part in enumerate(_PLACE.split(plain)):
        if index % 2:
            expressions.append(f"(messages | selectattr('role', 'eq', '{part}') | first).content")
            continue
        for position, text in enumerate(_INSTRUCTION.split(part)):
            literal = json.dumps(text, ensure_ascii=False)
            expressions.append(f"instruction | default({literal}, true)" if position % 2 else literal)
    return "".join(f"{{{{ {each} }}}}" for each in expressions)
