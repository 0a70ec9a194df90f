"""Reads a model's small files, with errors that name them, and says where Treadle keeps its own."""

import json
import os
from pathlib import Path
from typing import Any

from treadle.errors import CheckpointError


def cache_folder() -> Path:
    """It need not exist, and whatever is in it may be deleted at any time."""
    if chosen := os.environ.get("TREADLE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def parse_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """An object. An absent file reads as empty."""
    if not path.exists():
        return {}
    content = parse_json(path)
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content
