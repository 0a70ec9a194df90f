"""Finds what a checkpoint says about its quantisation, and reads that with errors that name the setting."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from treadle.checkpoint.files import read_json
from treadle.errors import CheckpointError

Value = TypeVar("Value")

# compressed-tensors had the second key at first.
_KEYS = ("quantization_config", "compression_config")
# Before config.json had a place for the settings, each method kept them in a file of its own.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclass(frozen=True)
class Settings:
    """A `quantization_config`, or an object within one. A null counts as a missing setting."""

    values: Mapping[str, Any]

    @property
    def method(self) -> str:
        # The first checkpoints of bitsandbytes name no method.
        unnamed = "bitsandbytes" if self.values.get("load_in_4bit") or self.values.get("load_in_8bit") else ""
        return self.get("quant_method", unnamed).lower()

    def get(self, name: str, default: Value) -> Value:
        """The value must be of the default's type."""
        value = self.values.get(name)
        if value is None:
            return default
        if not isinstance(value, type(default)):
            raise _unusable(name, value)
        return value

    def choice(self, name: str, default: Value, allowed: Collection[Value]) -> Value:
        value: Any = self.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.refusal(name, value, allowed)
        return value  # type: ignore[no-any-return]

    def section(self, name: str) -> "Settings":
        return Settings(self.get(name, {}))

    def names(self, name: str) -> list[str]:
        names: list[str] = self.get(name, [])
        if not all(isinstance(each, str) for each in names):
            raise _unusable(name, names)
        return names

    def group_size(self, name: str, default: int | None) -> int | None:
        """None stands for a whole row, which files write as -1."""
        size = self.get(name, default or -1)
        if size < 1 and size != -1:
            raise _unusable(name, size)
        return None if size == -1 else size

    def block_shape(self, name: str) -> tuple[int, int] | None:
        """Rows and inputs."""
        value = self.values.get(name)
        match [int(each) for each in re.findall(r"\d+", value)] if isinstance(value, str) else value:
            case None:
                return None
            case [int(rows), int(inputs)] if min(rows, inputs) > 0:
                return rows, inputs
        raise _unusable(name, value)

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise CheckpointError(f"the checkpoint is quantised with {name}, which cannot be read")

    def refusal(self, name: str, value: object, allowed: Collection[object]) -> CheckpointError:
        return CheckpointError(
            f"the checkpoint is quantised with the {name} {reprlib.repr(value)}, which cannot be read;"
            f" these can: {', '.join(map(str, allowed))}"
        )


def declared_settings(hf_config: Mapping[str, Any]) -> Settings | None:
    """A multimodal checkpoint may have them in the configuration of its text model."""
    for config in (hf_config, hf_config.get("text_config")):
        for key in _KEYS:
            if isinstance(config, Mapping) and (values := config.get(key)):
                if not isinstance(values, Mapping):
                    raise CheckpointError(f"the model's configuration has an unusable {key}: {reprlib.repr(values)}")
                return Settings(values)
    return None


def with_settings_file(hf_config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """If config.json says nothing of quantisation, a file beside it may."""
    if declared_settings(hf_config) is None:
        for name, method in _SETTINGS_FILES.items():
            if values := read_json(folder / name):
                return {**hf_config, "quantization_config": {"quant_method": method, **values}}
    return hf_config


def is_listed(module: str, listed: Collection[str]) -> bool:
    """Whether a list names the module, or one that it lies in. An entry may leave out the start of a name."""
    return any(f".{each.strip('.')}." in f".{module}." for each in listed)


def compile_pattern(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error:
        raise _unusable(name, pattern) from None


def _unusable(name: str, value: object) -> CheckpointError:
    return CheckpointError(f"the model's quantization_config has an unusable {name}: {reprlib.repr(value)}")
