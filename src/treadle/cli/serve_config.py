"""Reads the file of `treadle serve --config`. Its keys are the command's flags, and are checked as those are."""

import difflib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer

from treadle.checkpoint.files import read_text
from treadle.errors import ConfigError
from treadle.server.lora.modules import parse_lora_modules

# All other flags can be given for each model.
SERVER_WIDE = frozenset(
    {
        *("allow_any_model_name", "allowed_origins", "api_key", "connection_timeout", "host", "max_body_values"),
        *("memory_budget", "pin", "port", "response_store_bytes", "runtime_lora_memory", "shutdown_timeout"),
        "strict_requests",
    }
)
_FOLDERS = ("allowed_local_media_path", "download_dir", "prefix_cache_dir")
# These may be something other than a path: a name on the Hub, a template, or a word such as "self".
_PERHAPS_PATHS = ("calibration", "chat_template", "mmproj", "tokenizer")


@dataclass(frozen=True)
class ModelEntry:
    """One model, with the flags that are for it alone."""

    # As the user wrote it, and where it is.
    name: str
    model: str
    # By the names of the command's parameters. None takes back a flag that was given for all models.
    flags: dict[str, Any] = field(default_factory=dict)
    is_pinned: bool = False
    # What errors call it.
    place: str | None = None


@dataclass(frozen=True)
class ServeConfig:
    path: Path
    # The flags outside `models`, as a command line would give them.
    defaults: dict[str, Any]
    models: list[ModelEntry]
    # As in vLLM, it has one `model`, which gives way to one on the command line.
    is_flat: bool


def read_config(path: Path, context: typer.Context) -> ServeConfig:
    from treadle.cli.yaml_file import parse_yaml

    keys = _with_underscores(parse_yaml(read_text(path), str(path)) or {}, str(path))
    reader = _Reader(path, context)
    model, listed = keys.pop("model", None), keys.pop("models", None)
    if model is not None and listed is not None:
        raise ConfigError(f"{path} has both model and models")
    if not isinstance(listed, list | None):
        raise ConfigError(f"in {path}, models must be a list, with a dash before each model")
    defaults = reader.texts(keys, str(path), ["model", "models"])
    reader.parsed(defaults, str(path))
    entries = [model] if model is not None else listed or []
    return ServeConfig(path, defaults, [reader.entry(each) for each in entries], is_flat=listed is None)


def _with_underscores(section: Any, place: str) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise ConfigError(f"{place} must have lines of the form `key: value`")
    keys: dict[str, Any] = {}
    for key, value in section.items():
        if (name := str(key).strip("-").replace("-", "_")) in keys:
            raise ConfigError(f"{place} has {name} twice")
        keys[name] = value
    return keys


class _Reader:
    def __init__(self, path: Path, context: typer.Context) -> None:
        self._path = path
        self._context = context
        options = [each for each in context.command.params if each.param_type_name == "option"]
        self._options: dict[str, Any] = {
            str(each.name): each for each in options if each.name not in ("config", "model_flag")
        }

    def entry(self, given: Any) -> ModelEntry:
        keys = _with_underscores(given, str(self._path)) if isinstance(given, dict) else {"model": given}
        name = keys.pop("model", None)
        if not (name and isinstance(name, str)):
            raise ConfigError(f"in {self._path}, each model needs a name or a path as `model`: {given!r:.200}")
        place = f"{self._path}, for the model {name}"
        is_pinned = keys.pop("pinned", None) or False
        if not isinstance(is_pinned, bool):
            raise ConfigError(f"in {place}: pinned must be true or false")
        if misplaced := sorted(SERVER_WIDE.intersection(keys)):
            advice = "write `pinned: true`" if misplaced[0] == "pin" else "put it outside `models`"
            raise ConfigError(f"in {place}: {misplaced[0]} is for the whole server; {advice}")
        flags = self.parsed(self.texts(keys, place, ["pinned"]), place)
        return ModelEntry(name, self._located(name), flags, is_pinned, place)

    def texts(self, keys: dict[str, Any], place: str, other_keys: list[str]) -> dict[str, Any]:
        """Each value becomes what a command line would give: a text, a list of texts, or a switch."""
        texts: dict[str, Any] = {}
        for key, value in keys.items():
            name = key if key in self._options else key.removeprefix("no_")
            option = self._options.get(name)
            if option is None or (name != key and not option.secondary_opts):
                close = difflib.get_close_matches(key, [*self._options, *other_keys], 1)
                advice = f"; did you mean {close[0]}?" if close else "; the keys are the flags of `treadle serve`"
                raise ConfigError(f"in {place}: {key!r:.99} is not known here{advice}")
            try:
                texts[name] = None if value is None else self._text(option, value, is_negated=name != key)
            except ConfigError as error:
                raise ConfigError(f"in {place}: {error}") from None
        return texts

    def parsed(self, texts: dict[str, Any], place: str) -> dict[str, Any]:
        words = []
        for name, text in texts.items():
            if not isinstance(text, bool | None):
                words += [f"{self._options[name].opts[0]}={each}" for each in (text if type(text) is list else [text])]
        try:
            values = self._context.command.make_context("serve", words, self._context.parent).params
        except typer.TyperException as error:
            raise ConfigError(f"in {place}: {getattr(error, 'format_message', error.__str__)()}") from None
        parsed = {name: text if isinstance(text, bool | None) else values[name] for name, text in texts.items()}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in parsed.items()}

    def _text(self, option: Any, value: Any, is_negated: bool) -> bool | str | list[str]:
        name = option.name
        if option.is_flag:
            if not isinstance(value, bool):
                raise ConfigError(f"{name} must be true or false, not {value!r:.99}")
            return value != is_negated
        if name == "lora_modules":
            modules = [vars(each) | {"path": self._located(each.path)} for each in parse_lora_modules(value)]
            return list(map(json.dumps, modules))
        if option.multiple:
            return [_as_text(name, each) for each in (value if isinstance(value, list) else [value])]
        if name == "speculative_config" and isinstance(value, dict) and isinstance(value.get("model"), str):
            value = value | {"model": self._located(value["model"])}
        text = _as_text(name, value)
        if name in _FOLDERS:
            return self._beside_file(text)
        is_word = name == "calibration" and text in ("self", "none")
        return self._located(text) if name in _PERHAPS_PATHS and not is_word else text

    def _beside_file(self, text: str) -> str:
        return text if not text or text.startswith("~") else str(self._path.absolute().parent / text)

    def _located(self, text: str) -> str:
        """What is not beside the file may be something else, but it must not be taken from the working folder."""
        beside = self._beside_file(text)
        return beside if text.startswith(("./", "../")) or _exists(beside) or _exists(text) else text


def _exists(path: str) -> bool:
    try:
        return Path(path).exists()
    # A template is too long for a name.
    except OSError:
        return False


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, bool | list):
        raise ConfigError(f"{name} cannot be {value!r:.99}; it takes one value, which may need quotes")
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
