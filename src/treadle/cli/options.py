"""Turns the fields of EngineArgs and SamplingParams into flags, so that the two cannot drift apart."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields
from inspect import Parameter
from typing import Annotated, Any

import typer

from treadle.cli.json_flag import json_object
from treadle.cli.server_flags import server_settings
from treadle.cli.sigterm import exit_on_sigterm
from treadle.config import EngineArgs
from treadle.config.flags import Flag, engine_flags, flag_for
from treadle.errors import ConfigError
from treadle.sampling_params import SamplingParams

Command = Callable[..., None]

# --seed belongs to the engine.
_NOT_SAMPLING_FLAGS = {"output_kind", "detokenize", "seed"}
_MODEL_ARGUMENT = Parameter(
    "model",
    Parameter.POSITIONAL_OR_KEYWORD,
    default=None,
    annotation=Annotated[
        str | None, typer.Argument(help="A Hugging Face name, a folder, a GGUF file, or NAME:Q4_K_M.")
    ],
)
_MODEL_FLAG = Parameter(
    "model_flag",
    Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[str | None, typer.Option("--model", help="MODEL, as a flag.", rich_help_panel="Engine")],
)


def _parameter_for(flag: Flag, panel: str) -> Parameter:
    """Every flag defaults to None, which leaves the default to the dataclass or to the model."""
    spelling, *short_spellings = flag.spellings
    if flag.kind is bool:
        spelling += f"/--no-{spelling.removeprefix('--')}"
    # The defaults of sampling are the model's own, so they cannot be shown.
    shows_default = panel == "Engine" and flag.default is not None
    option = typer.Option(
        spelling,
        *short_spellings,
        help=flag.help,
        metavar=flag.metavar,
        parser=json_object if flag.kind is dict else None,
        hidden=flag.is_hidden,
        show_default=str(flag.default) if shows_default else False,
        rich_help_panel=panel,
    )
    return Parameter(flag.name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[flag.kind | None, option])


def _take_given(values: dict[str, Any], flags: list[Parameter]) -> dict[str, Any]:
    """Removes these flags from `values`, and returns those that the user gave."""
    taken = {flag.name: values.pop(flag.name) for flag in flags}
    return {name: value for name, value in taken.items() if value not in (None, [])}


def _take_model(values: dict[str, Any]) -> str:
    """Removes the model from `values`, whichever way it was given."""
    argument, flag = values.pop(_MODEL_ARGUMENT.name), values.pop(_MODEL_FLAG.name)
    if argument is None and flag is None:
        raise ConfigError("the model is missing; give it as the first argument, or with --model")
    if argument is not None and flag is not None:
        if "texts" in values:
            values["texts"] = [argument, *(values["texts"] or [])]
        elif "prompt" in values and values["prompt"] is None:
            values["prompt"] = argument
        else:
            raise ConfigError(f"the model is given twice: as {argument!r}, and with --model")
    return str(argument if flag is None else flag)


def with_flags(command: Command) -> Command:
    """Gives a command flags for those of these parameters that it has.

    `args` becomes EngineArgs, `sampling` the sampling flags that were given, and `settings` ServerSettings. A command
    with `**flags` gets the model and the flags of the engine and the server there, just as they were parsed.
    """
    own = inspect.signature(command).parameters
    engine = [_parameter_for(flag, "Engine") for flag in engine_flags(EngineArgs)]
    sampling, server = [], []
    if "sampling" in own:
        offered = [field for field in fields(SamplingParams) if field.name not in _NOT_SAMPLING_FLAGS]
        sampling = [_parameter_for(flag_for(field), "Sampling") for field in offered]
    if "settings" in own or "flags" in own:
        server = [each for name, each in inspect.signature(server_settings).parameters.items() if name != "args"]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        if "flags" in own:
            command(**values)
            return
        values["args"] = EngineArgs(_take_model(values), **_take_given(values, engine))
        if sampling:
            values["sampling"] = _take_given(values, sampling)
        if server:
            values["settings"] = server_settings(values["args"], **_take_given(values, server))
        with exit_on_sigterm() if values["args"].disk_cache_config() else nullcontext():
            command(**values)

    # As keywords, required flags may follow the model, which is optional.
    others = [
        each.replace(kind=Parameter.KEYWORD_ONLY)
        for name, each in own.items()
        if name not in ("args", "sampling", "settings", "flags")
    ]
    parameters = [_MODEL_ARGUMENT, *others, *server, *sampling, _MODEL_FLAG, *engine]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
