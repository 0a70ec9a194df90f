"""`--lora`: one adapter for all that a command does."""

from collections.abc import Iterable
from typing import Annotated

import typer

from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.frontend.adapters import find_adapter_files
from treadle.lora.request import LoRARequest
from treadle.server.lora.modules import LoraModule

# A list, since llama.cpp adds up several, and typer would silently take the last.
LoraFlag = Annotated[
    list[str] | None,
    typer.Option("--lora", metavar="PATH", help="A LoRA adapter: a folder, a GGUF file or a Hub name."),
]


def with_lora(args: EngineArgs, paths: list[str] | None) -> tuple[EngineArgs, LoRARequest | None]:
    if not paths:
        return args, None
    if len(paths) > 1:
        raise ConfigError("--lora is given more than once, and only one adapter can be applied at a time")
    if not paths[0]:
        raise ConfigError("--lora is empty")
    return args.replace(enable_lora=True), LoRARequest(paths[0], 1, paths[0])


def require_adapter_files(args: EngineArgs, adapters: Iterable[LoRARequest | LoraModule | None]) -> None:
    """A wrong path should show before the model is loaded."""
    for each in filter(None, adapters):
        find_adapter_files(LoRARequest(each.name, 1, each.path), args)
