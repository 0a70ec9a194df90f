"""Reads what `--lora-modules` is given, in all of vLLM's spellings."""

import json
import os
from dataclasses import dataclass
from typing import Any

from treadle.config import EngineArgs
from treadle.errors import ConfigError

MAX_ADAPTERS = 4096
_MAX_NAME_LENGTH = 256
_RUNTIME_UPDATING_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


@dataclass(frozen=True)
class LoraModule:
    """An adapter, and what clients call it."""

    name: str
    path: str
    # Which of the base's names `/v1/models` gives as its parent.
    base_model_name: str | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise ConfigError(f"an adapter's name must have 1 to {_MAX_NAME_LENGTH} printable characters: {name!r:.99}")
        if not isinstance(self.path, str) or not self.path:
            raise ConfigError(f"the adapter {name!r} has no path")


def parse_lora_modules(given: Any) -> list[LoraModule]:
    """Takes NAME=PATH, an object with `name` and `path`, or a list of those. The last two may be written as JSON."""
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"--lora-modules {given:.99} is not valid JSON: {error}") from None
    match given:
        # A script's empty variable gives an empty word, which vLLM passes over.
        case None | "":
            return []
        case [*entries]:
            return [module for entry in entries for module in parse_lora_modules(entry)]
        case str() if "=" in given:
            return [LoraModule(*given.split("=", 1))]
        case {"name": name, "path": path, **others} if others.keys() <= {"base_model_name", "is_3d_lora_weight"}:
            parent = others.get("base_model_name")
            return [LoraModule(name, path, parent if isinstance(parent, str) else None)]
    raise ConfigError(
        f"--lora-modules takes NAME=PATH, or JSON with name, path and perhaps base_model_name, not {given!r:.200}"
    )


def environment_allows_updating(args: EngineArgs, modules: list[LoraModule]) -> bool:
    """vLLM has this variable in place of a flag. As there, it does nothing for a server without LoRA."""
    is_set = os.environ.get(_RUNTIME_UPDATING_VARIABLE, "").strip().lower() in ("1", "true")
    return is_set and (args.enable_lora or bool(modules))
