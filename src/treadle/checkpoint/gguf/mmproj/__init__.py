"""A GGUF model's vision encoder, which llama.cpp keeps in a second file."""

from treadle.checkpoint.gguf.mmproj.file import Mmproj
from treadle.checkpoint.gguf.mmproj.search import find_mmproj, named_mmproj

__all__ = ["Mmproj", "find_mmproj", "named_mmproj"]
