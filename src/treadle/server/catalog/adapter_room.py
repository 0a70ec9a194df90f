"""The part of a memory budget that is set aside for the adapters that clients load while the server runs."""

from pathlib import Path

from treadle.api.survey import memory_of_adapters
from treadle.executor.memory import format_size
from treadle.server.catalog.listed import ListedModel
from treadle.server.errors import ApiError

_DEFAULT_SHARE = 0.1


def bytes_to_set_aside(models: list[ListedModel], room_bytes: int, asked_bytes: int | None) -> int:
    """`asked_bytes` is the value of --runtime-lora-memory."""
    if not any(model.settings.allow_runtime_lora_updating for model in models):
        return 0
    return int(_DEFAULT_SHARE * room_bytes) if asked_bytes is None else asked_bytes


class AdapterRoom:
    """All models share it. A model's adapters count even while it is out of memory, so that it can always return."""

    def __init__(self, models: list[ListedModel], num_bytes: int) -> None:
        self._models = models
        self._num_bytes = num_bytes

    def require(self, base: ListedModel, name: str, paths: list[Path]) -> None:
        """Refuses an adapter with these files if it does not fit. It replaces any other of this name."""
        sizes = {model: _stored_sizes(model) for model in self._models}
        sizes[base][name] = sum(path.stat().st_size for path in paths)
        needed = sum(
            max(0, memory_of_adapters(model.args, own.values()) - model.listed_adapter_bytes)
            for model, own in sizes.items()
        )
        if needed > self._num_bytes:
            raise ApiError(
                400,
                f"with {name!r}, the adapters that clients have loaded could take {format_size(needed)} of memory, and"
                f" {format_size(self._num_bytes)} is set aside for them; unload one, or start the server with a larger"
                " --runtime-lora-memory",
                "lora_path",
            )


def _stored_sizes(model: ListedModel) -> dict[str, int]:
    """By name. It is empty for a model that has never been loaded, whose adapters are all in its own share."""
    return {name: adapter.stored_bytes for name, adapter in (model.served_adapters() or {}).items()}
