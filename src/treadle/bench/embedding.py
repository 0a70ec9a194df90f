"""The workload by which a pooling model is measured: paragraphs of mixed lengths, all given at once."""

import random

from treadle.errors import ConfigError
from treadle.inputs import PromptType

EMBED = "embed"
NUM_TEXTS = 256
# Longer texts are cut to this, or to the model's own length if that is less.
MAX_TOKENS = 256
# Shorter lines are mostly headings.
_MIN_CHARACTERS = 41
# Random lengths from this on have the mean of WikiText's paragraphs, which is 150 tokens.
_MIN_RANDOM_TOKENS = 44


def embed_texts(corpus: str) -> list[str]:
    """The workload's texts. Tokenising them is part of it."""
    texts = [line for line in corpus.splitlines() if len(line) >= _MIN_CHARACTERS][:NUM_TEXTS]
    if not texts:
        raise ConfigError(f"the workload {EMBED} needs lines of at least {_MIN_CHARACTERS} characters in --text")
    return texts


def random_prompts(vocab_size: int) -> list[PromptType]:
    """They stand in for texts, and are the same in every run."""
    generator = random.Random(0)
    lengths = [generator.randint(_MIN_RANDOM_TOKENS, MAX_TOKENS) for _ in range(NUM_TEXTS)]
    return [{"prompt_token_ids": generator.choices(range(vocab_size), k=length)} for length in lengths]
