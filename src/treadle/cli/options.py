"""Turns the fields of EngineArgs and SamplingParams into flags, so that the two cannot drift apart."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from treadle.config import VLLM_ARGS, EngineArgs
from treadle.sampling_params import SamplingParams

Command = Callable[..., None]

_SHORT_FLAGS = {"quantization": ["-q"], "tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "n": ["-n"]}
_NOT_FLAGS = {"model", "output_kind", "detokenize"}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise typer.BadParameter(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise typer.BadParameter("it must be a JSON object")
    return value


def _flag(name: str, kind: Any, **options: Any) -> inspect.Parameter:
    """Every flag defaults to None, which leaves the default to the dataclass or to the model."""
    dashed = name.replace("_", "-")
    spelling = f"--{dashed}/--no-{dashed}" if kind is bool else f"--{dashed}"
    annotation = Annotated[kind | None, typer.Option(spelling, *_SHORT_FLAGS.get(name, []), **options)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag_for(field: Field[Any], panel: str) -> inspect.Parameter:
    kinds = [kind for kind in get_args(field.type) if kind is not type(None)]
    kind: Any = kinds[-1] if kinds else field.type
    extras: dict[str, Any] = {}
    if get_origin(field.type) is Literal:
        kind, extras = str, {"metavar": "|".join(filter(None, kinds))}
    elif get_origin(kind) is dict:
        kind, extras = dict, {"parser": json_object, "metavar": "JSON"}
    default = str(field.default) if panel == "Engine" and field.default is not None else False
    return _flag(
        field.name, kind, help=field.metadata.get("help"), rich_help_panel=panel, show_default=default, **extras
    )


def with_flags(command: Command) -> Command:
    """Fills the command's `args` with EngineArgs and its `sampling`, if it has one, with the sampling flags given."""
    own = inspect.signature(command).parameters
    engine = [_flag_for(field, "Engine") for field in fields(EngineArgs) if field.name not in _NOT_FLAGS]
    engine += [_flag(name, kind, hidden=True) for name, kind in VLLM_ARGS.items()]
    # --seed belongs to the engine.
    sampled = [
        field for field in fields(SamplingParams) if field.name not in {*_NOT_FLAGS, "seed"} and "sampling" in own
    ]
    sampling = [_flag_for(field, "Sampling") for field in sampled]

    @functools.wraps(command)
    def run(model: str, **values: Any) -> None:
        def given(flags: list[inspect.Parameter]) -> dict[str, Any]:
            return {flag.name: value for flag in flags if (value := values.pop(flag.name)) not in (None, [])}

        grouped = {"args": EngineArgs(model, **given(engine))} | ({"sampling": given(sampling)} if sampling else {})
        command(**grouped, **values)

    argument = typer.Argument(help="A Hugging Face name, a folder, a GGUF file, or NAME:Q4_K_M.")
    model = inspect.Parameter("model", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Annotated[str, argument])
    parameters = [model, *(each for name, each in own.items() if name not in ("args", "sampling")), *sampling, *engine]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
