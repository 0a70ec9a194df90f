"""Turns what `treadle serve` was given into its models, each with its own arguments and settings."""

import inspect
from dataclasses import replace
from typing import Any

from treadle.cli.default_speculation import with_default_speculation
from treadle.cli.serve_config import ModelEntry, ServeConfig
from treadle.cli.server_flags import server_settings
from treadle.config import EngineArgs
from treadle.errors import ConfigError, TreadleError
from treadle.server.catalog.listed import ListedModel
from treadle.server.lora.modules import LoraModule, environment_allows_updating, parse_lora_modules

_SETTINGS_FLAGS = inspect.signature(server_settings).parameters.keys() - {"args"}


def choose_entries(names: list[str], config: ServeConfig | None) -> list[ModelEntry]:
    if names and config and not config.is_flat:
        raise ConfigError(f"the models are given twice: as {names[0]!r}, and in {config.path}")
    entries = [ModelEntry(name, name) for name in names] or (config.models if config else [])
    if not entries:
        where = f"or in {config.path} as `model` or `models`" if config else "or with --model"
        raise ConfigError(f"the model is missing; give it as the first argument, {where}")
    return entries


def list_models(
    entries: list[ModelEntry], flags: dict[str, Any], pins: list[str], settings: dict[str, Any]
) -> list[ListedModel]:
    """`flags` are those of the engine and of `server_settings`, and `settings` are further fields of its result."""
    common = {name: value for name, value in flags.items() if value not in (None, [])}
    if len(entries) > 1 and "served_model_name" in common:
        raise ConfigError(
            f"--served-model-name names one model, and there are {len(entries)}:"
            f" {', '.join(each.name for each in entries)}. In a --config file, give each its own served_model_name;"
            " for several names of one model, repeat the flag"
        )
    adapters = parse_lora_modules(common.pop("lora_modules", None))
    bases = [_base_of(adapter, entries) for adapter in adapters]
    if strays := [pin for pin in pins if not any(pin in _names_of(entry, common) for entry in entries)]:
        raise ConfigError(f"--pin {strays[0]} is not among the models: {', '.join(each.name for each in entries)}")
    models = []
    for entry in entries:
        own_adapters = [adapter for adapter, base in zip(adapters, bases, strict=True) if base is entry]
        try:
            model = _listed(entry, common, own_adapters, settings)
        except TreadleError as error:
            raise ConfigError(f"in {entry.place}: {error}") if entry.place else error from None
        model.is_pinned = len(entries) == 1 or entry.is_pinned or not set(pins).isdisjoint(_names_of(entry, common))
        if len(entries) > 1:
            model.common_args = frozenset(common.keys() - entry.flags.keys())
        models.append(model)
    return models


def _names_of(entry: ModelEntry, common: dict[str, Any]) -> list[str]:
    return [entry.name, *((common | entry.flags).get("served_model_name") or ())]


def _base_of(adapter: LoraModule, entries: list[ModelEntry]) -> ModelEntry:
    """With one model any parent is taken, as in vLLM. With several, a guess could give another model's answers."""
    if adapter.base_model_name is None or len(entries) == 1:
        return entries[0]
    for entry in entries:
        if adapter.base_model_name in _names_of(entry, {}):
            return entry
    raise ConfigError(
        f"the adapter {adapter.name!r} has the base_model_name {adapter.base_model_name!r}, which is not among the"
        f" models: {', '.join(each.name for each in entries)}"
    )


def _listed(
    entry: ModelEntry, common: dict[str, Any], adapters: list[LoraModule], other_settings: dict[str, Any]
) -> ListedModel:
    flags = {name: value for name, value in (common | entry.flags).items() if value not in (None, [])}
    flags.setdefault("served_model_name", [entry.name])
    fields = other_settings | {name: flags.pop(name) for name in other_settings.keys() & flags.keys()}
    for_settings = {name: flags.pop(name) for name in _SETTINGS_FLAGS & flags.keys()}
    args = EngineArgs(entry.model, **flags)
    settings = server_settings(args, **for_settings)
    fields["lora_modules"] = adapters = [*settings.lora_modules, *adapters]
    fields["allow_runtime_lora_updating"] |= environment_allows_updating(args, adapters)
    settings = replace(settings, **fields)
    return ListedModel(settings.engine_args(with_default_speculation(args)), settings)
