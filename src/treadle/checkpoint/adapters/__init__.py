"""Finds and reads the files of LoRA adapters."""

from pathlib import Path

from treadle.checkpoint.adapters.finding import adapter_files
from treadle.checkpoint.adapters.stored import StoredAdapter

__all__ = ["adapter_files", "read_adapter"]


def read_adapter(files: list[Path]) -> StoredAdapter:
    """`files` are those that `adapter_files` gave."""
    from treadle.checkpoint.adapters import llama_cpp, peft

    return llama_cpp.read_gguf(*files) if len(files) == 1 else peft.read_peft(*files)
