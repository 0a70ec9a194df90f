"""What a request's `model` stands for: a service, and perhaps one of its adapters."""

from dataclasses import dataclass

from treadle.executor.adapters import Adapter
from treadle.request import Request
from treadle.server.errors import ApiError
from treadle.server.lora.served import ServedAdapter
from treadle.server.service import Service

_MOST_NAMES_IN_ERROR = 20


@dataclass
class ServedModel:
    """The choice of one call. It holds on to the adapter, whatever becomes of the name."""

    service: Service
    # What the reply calls it.
    name: str
    adapter: ServedAdapter | None = None
    # None until an adapter that has left memory is read again.
    _weights: Adapter | None = None

    @property
    def is_in_memory(self) -> bool:
        return self.adapter is None or self._weights is not None

    def adapted(self, request: Request) -> Request:
        """Unless `is_in_memory`, it reads files, and is not for the event loop."""
        if self.adapter is None:
            return request
        self._weights = self._weights or self.service.adapters.recall(self.adapter)
        return request.with_adapter(self._weights, self.adapter.lora_request)

    def fingerprint(self) -> str | None:
        return self.service.fingerprint.get(self.adapter.digest if self.adapter else None)


def find_model(service: Service, name: str | None) -> ServedModel:
    """A request that names none gets the base."""
    settings = service.settings
    name = name or settings.model_names[0]
    adapter, weights = service.adapters.find(name)
    if adapter or name in settings.model_names or settings.allow_any_model_name:
        return ServedModel(service, name, adapter, weights)
    raise unknown_model(name, [*settings.model_names, *service.adapters.all()], settings.has_adapters)


def unknown_model(name: str, names: list[str], has_adapters: bool) -> ApiError:
    served = ", ".join(names[:_MOST_NAMES_IN_ERROR]) + (" and more" if len(names) > _MOST_NAMES_IN_ERROR else "")
    advice = "" if has_adapters else ". With --allow-any-model-name it answers to any name"
    return ApiError(404, f"the model {name[:200]!r} is not served here; this server has {served}{advice}", "model")
