"""`treadle serve`"""

import json
from dataclasses import replace
from typing import Annotated

import typer

from treadle.api.async_llm import AsyncLLM
from treadle.cli.default_speculation import with_default_speculation
from treadle.cli.lora_flag import require_adapter_files
from treadle.config import EngineArgs
from treadle.errors import ConfigError, EngineStateError
from treadle.server.lora.modules import environment_allows_updating
from treadle.server.settings import ServerSettings


def serve(
    args: EngineArgs,
    settings: ServerSettings,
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
    response_store_bytes: Annotated[
        int, typer.Option(min=0, help="Memory for the responses that requests can refer to; 0 keeps none.")
    ] = ServerSettings.response_store_bytes,
    connection_timeout: Annotated[
        float, typer.Option(min=1, max=86400, help="Seconds that a client may take to send or to read anything more.")
    ] = ServerSettings.connection_timeout,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, reranking, and a chat page."""
    from treadle.server.catalog.catalog import Catalog
    from treadle.server.process import Server, bind
    from treadle.server.service import Service

    settings = replace(
        settings,
        api_key=api_key,
        allowed_origins=[origin for given in allowed_origins or () for origin in _origins(given)],
        max_pending_requests=max_pending_requests,
        shutdown_timeout=shutdown_timeout,
        allow_any_model_name=allow_any_model_name,
        allow_runtime_lora_updating=allow_runtime_lora_updating
        or environment_allows_updating(args, settings.lora_modules),
        response_store_bytes=response_store_bytes,
        connection_timeout=connection_timeout,
    )
    with bind(host, port) as listener:
        require_adapter_files(args, settings.lora_modules)
        llm = AsyncLLM(settings.engine_args(with_default_speculation(args)))
        Server(Catalog.of(Service(llm, settings))).run([listener])
    llm.shutdown()
    if llm.errored:
        raise EngineStateError("the engine failed, so the server has stopped")


def _origins(given: str) -> list[str]:
    """vLLM takes a JSON list here."""
    try:
        return list(map(str, json.loads(given))) if given.startswith("[") else [given]
    except ValueError as error:
        raise ConfigError(f"--allowed-origins is not valid JSON: {error}") from None
