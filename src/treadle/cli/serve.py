"""`treadle serve`"""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.lora_flag import require_adapter_files
from treadle.cli.serve_config import read_config
from treadle.cli.sigterm import exit_on_sigterm
from treadle.config.checks import parse_count
from treadle.errors import ConfigError
from treadle.executor.machine import stop_new_malloc_arenas, usable_memory
from treadle.executor.memory import PROCESS_BYTES, format_size
from treadle.server.settings import ServerSettings

if TYPE_CHECKING:
    from socket import socket

    from treadle.server.catalog.listed import ListedModel

_CONFIG = "treadle.config"


def _take_defaults(context: typer.Context, path: str | None) -> str | None:
    """It runs before the other flags are read, so that those on the command line win over the file's."""
    if path is not None:
        config = context.meta[_CONFIG] = read_config(Path(path), context)
        context.default_map = config.defaults
    return path


def serve(
    context: typer.Context,
    more_models: Annotated[list[str] | None, typer.Argument(help="Further models; flags apply to them all.")] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", is_eager=True, callback=_take_defaults, help="YAML with flags and models."),
    ] = None,
    memory_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory for all models together, such as 12G.")
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Load this model at the start, and keep it; repeatable.")
    ] = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens the server to the network.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="TREADLE_API_KEY", help="Require this bearer token.")] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Let pages of this origin call; repeatable.")
    ] = None,
    max_pending_requests: Annotated[
        int, typer.Option(min=1, help="Prompts running or waiting; more get a 429.")
    ] = ServerSettings.max_pending_requests,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, max=86400, help="Seconds that answers in progress get after SIGTERM.")
    ] = ServerSettings.shutdown_timeout,
    allow_any_model_name: Annotated[
        bool, typer.Option("--allow-any-model-name", help="Answer whatever model a request names.")
    ] = False,
    allow_runtime_lora_updating: Annotated[
        bool, typer.Option("--allow-runtime-lora-updating", help="Let clients load and unload adapters.")
    ] = False,
    runtime_lora_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The part of the memory budget for those adapters. By default a tenth."),
    ] = None,
    response_store_bytes: Annotated[
        int, typer.Option(min=0, help="Memory for the responses that requests can refer to; 0 keeps none.")
    ] = ServerSettings.response_store_bytes,
    connection_timeout: Annotated[
        float, typer.Option(min=1, max=86400, help="Seconds that a client may take to send or to read anything more.")
    ] = ServerSettings.connection_timeout,
    **flags: Any,
) -> None:
    """Serve one model or several: OpenAI's and Anthropic's APIs, reranking, and a chat page."""
    from treadle.cli.serve_models import choose_entries, list_models
    from treadle.server.catalog.opening import open_catalog
    from treadle.server.process import Server, bind

    # glibc gives threads heaps of their own, and each keeps freed memory. Over hours that adds up like a leak.
    stop_new_malloc_arenas()
    settings = {
        "api_key": api_key,
        "allowed_origins": [origin for given in allowed_origins or () for origin in _origins(given)],
        "max_pending_requests": max_pending_requests,
        "shutdown_timeout": shutdown_timeout,
        "allow_any_model_name": allow_any_model_name,
        "allow_runtime_lora_updating": allow_runtime_lora_updating,
        "response_store_bytes": response_store_bytes,
        "connection_timeout": connection_timeout,
    }
    first, as_flag = flags.pop("model"), flags.pop("model_flag")
    if first is not None and as_flag is not None:
        raise ConfigError(f"the model is given twice: as {first!r}, and with --model")
    names = [name for name in (first, as_flag, *(more_models or ())) if name is not None]
    models = list_models(choose_entries(names, context.meta.get(_CONFIG)), flags, pin or [], settings)
    budget_bytes = _budget_bytes(memory_budget, flags["gpu_memory_utilization"])
    runtime_lora_bytes = None if runtime_lora_memory is None else _size("--runtime-lora-memory", runtime_lora_memory)
    has_disk_cache = any(model.args.disk_cache_config() for model in models)
    with exit_on_sigterm() if has_disk_cache else nullcontext(), bind(host, port) as listener:
        if len(models) == 1 and memory_budget is None and runtime_lora_memory is None:
            _serve_alone(models[0], listener)
        else:
            with open_catalog(models, budget_bytes, runtime_lora_bytes) as catalog:
                Server(catalog).run([listener])


def _serve_alone(model: "ListedModel", listener: "socket") -> None:
    from treadle.server.catalog.sole import open_sole_model
    from treadle.server.process import Server

    require_adapter_files(model.args, model.settings.lora_modules)
    with open_sole_model(model.args, model.settings) as catalog:
        Server(catalog).run([listener])


def _budget_bytes(size: str | None, share_of_ram: float | None) -> int | None:
    if size is None:
        return int(share_of_ram * usable_memory()) if share_of_ram else None
    num_bytes = _size("--memory-budget", size)
    if num_bytes <= PROCESS_BYTES:
        raise ConfigError(
            f"--memory-budget {size} leaves nothing beside the server's own {format_size(PROCESS_BYTES)};"
            " give a size such as 12G"
        )
    return num_bytes


def _size(flag: str, size: str) -> int:
    # People write 12GB and 12GiB too.
    if match := re.fullmatch(r"([\d.]+) ?([KMG])(i?)B", size.strip()):
        number, unit, is_binary = match.groups()
        size = number + (unit if is_binary else unit.lower())
    return parse_count(flag, size) or 0


def _origins(given: str) -> list[str]:
    """vLLM takes a JSON list here."""
    try:
        return list(map(str, json.loads(given))) if given.startswith("[") else [given]
    except ValueError as error:
        raise ConfigError(f"--allowed-origins is not valid JSON: {error}") from None
