"""Finds the tokenizer that an engine's arguments name."""

from treadle.checkpoint import tokenizer_repository_of
from treadle.config import EngineArgs
from treadle.text.tokenizer import Tokenizer


def load_tokenizer(args: EngineArgs) -> Tokenizer:
    repository = tokenizer_repository_of(args)
    if repository.is_gguf:
        from treadle.checkpoint.gguf.model import GgufModel
        from treadle.text.gguf_tokenizer import tokenizer_from_gguf

        return tokenizer_from_gguf(GgufModel(repository).metadata)
    return Tokenizer.from_folder(repository.tokenizer_folder())
