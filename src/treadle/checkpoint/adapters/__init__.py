"""Finds and reads the files of LoRA adapters."""

from pathlib import Path

from treadle.checkpoint.adapters import peft
from treadle.checkpoint.adapters.stored import StoredAdapter
from treadle.config import EngineArgs
from treadle.errors import CheckpointError


def adapter_files(name: str, args: EngineArgs) -> list[Path]:
    folder = Path(name).expanduser()
    files = [folder / peft.CONFIG, folder / peft.WEIGHTS]
    for path in files:
        if not path.is_file():
            raise CheckpointError(f"{folder} has no {path.name}")
    return files


def read_adapter(files: list[Path]) -> StoredAdapter:
    return peft.read_peft(*files)
