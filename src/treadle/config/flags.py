"""The fields of a configuration as flags: for Treadle's own commands, and for the argparse parsers of programs."""

import json
from dataclasses import Field, dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from treadle.config.vllm_args import VLLM_ARGS

if TYPE_CHECKING:
    from argparse import ArgumentParser

_SHORT_FLAGS = {"quantization": ["-q"], "tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "n": ["-n"]}


@dataclass(frozen=True)
class Flag:
    """One field as a command line gives it. A `kind` of `dict` stands for a JSON object."""

    name: str
    kind: Any
    default: Any = None
    help: str | None = None
    metavar: str | None = None
    is_hidden: bool = False

    @property
    def spellings(self) -> list[str]:
        return [f"--{self.name.replace('_', '-')}", *_SHORT_FLAGS.get(self.name, [])]


def flag_for(field: Field[Any]) -> Flag:
    alternatives = [each for each in get_args(field.type) if each not in (None, type(None))]
    # Of a union, the last type is the one that a command line can give.
    kind: Any = alternatives[-1] if alternatives else field.type
    metavar = None
    if get_origin(field.type) is Literal:
        kind, metavar = str, "|".join(alternatives)
    elif get_origin(kind) is dict:
        kind, metavar = dict, "JSON"
    return Flag(field.name, kind, field.default, field.metadata.get("help"), metavar)


def engine_flags(engine_args: type) -> list[Flag]:
    """All that the class of engine arguments takes, but the model."""
    own = [flag_for(field) for field in fields(engine_args) if field.name != "model"]
    return own + [Flag(name, kind, is_hidden=True) for name, kind in VLLM_ARGS.items()]


def add_to_parser(parser: "ArgumentParser", flags: list[Flag]) -> None:
    import argparse

    group = parser.add_argument_group("Engine")
    for flag in flags:
        options: dict[str, Any] = {"default": flag.default, "help": argparse.SUPPRESS if flag.is_hidden else flag.help}
        if flag.kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif get_origin(flag.kind) is list:
            options |= {"action": "extend", "nargs": "+"}
        else:
            options |= {"type": json.loads if flag.kind is dict else flag.kind, "metavar": flag.metavar}
        group.add_argument(*flag.spellings, **options)
