"""The server's flags that bear on its answers. A command gets them by having a parameter named `settings`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.checkpoint.files import read_text
from treadle.cli.json_flag import json_object
from treadle.config import EngineArgs
from treadle.server.lora.modules import parse_lora_modules
from treadle.server.settings import ServerSettings


def server_settings(
    args: EngineArgs,
    *,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What clients call the model; repeatable.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH...", help="LoRA adapters, each served as a model.")
    ] = None,
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file, or the template itself.")] = None,
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, typer.Option(parser=json_object, metavar="JSON", help="Variables for the template.")
    ] = None,
    tool_call_parser: Annotated[
        str | None, typer.Option(help="The format of calls, if the template does not show it.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="As in vLLM; here it is always on.")
    ] = False,
    ignore_unsupported_tools: Annotated[
        bool, typer.Option("--ignore-unsupported-tools", help="Answer without the tools if the model cannot use them.")
    ] = False,
    strict_requests: Annotated[
        bool, typer.Option("--strict-requests", help="Refuse what would otherwise be ignored or relaxed.")
    ] = False,
    cap_max_tokens: Annotated[
        bool, typer.Option("--cap-max-tokens", help="Lower a max_tokens that reaches past the context.")
    ] = False,
    max_reply_bytes: Annotated[
        int, typer.Option(min=1, help="The most that one reply may hold, by an estimate.")
    ] = ServerSettings.max_reply_bytes,
    max_body_values: Annotated[
        int, typer.Option(min=1, help="The most strings, arrays and objects in one request.")
    ] = ServerSettings.max_body_values,
) -> ServerSettings:
    """Each keyword is a flag."""
    return ServerSettings(
        model_names=served_model_name or [args.model],
        lora_modules=parse_lora_modules(lora_modules),
        chat_template=chat_template and _read_template(chat_template),
        chat_template_kwargs=default_chat_template_kwargs or {},
        tool_call_parser=tool_call_parser,
        ignore_unsupported_tools=ignore_unsupported_tools,
        strict_requests=strict_requests,
        cap_max_tokens=cap_max_tokens,
        max_reply_bytes=max_reply_bytes,
        max_body_values=max_body_values,
    )


def _read_template(given: str) -> str:
    return given if "{{" in given or "{%" in given else read_text(Path(given))
