"""A model that the server offers, whether or not it is in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field

from treadle.config import EngineArgs
from treadle.server.catalog.abilities import Ability
from treadle.server.errors import ApiError
from treadle.server.lora.modules import LoraModule
from treadle.server.lora.served import ServedAdapter
from treadle.server.metrics import Metrics
from treadle.server.service import Service
from treadle.server.settings import ServerSettings


@dataclass(eq=False)
class ListedModel:
    args: EngineArgs
    settings: ServerSettings
    abilities: list[Ability] = field(default_factory=list)
    max_model_len: int | None = None
    has_chat_template: bool = False
    # None for a model that came loaded, until someone asks.
    takes_images: bool | None = False
    # The names of the arguments and flags that it has only because all models do.
    common_args: frozenset[str] = frozenset()
    # The most memory that it takes once it is loaded.
    num_bytes: int = 0
    # The part of that which is for the adapters that were listed at the start.
    listed_adapter_bytes: int = 0
    # A pinned model is loaded at the start, and never leaves.
    is_pinned: bool = False
    # Why it cannot be served at all, if that was found at the start.
    fault: str | None = None
    # Loads it. It is None for a model that came loaded, or has a fault.
    load: Callable[["ListedModel"], Service] | None = None

    service: Service | None = None
    # The adapters that it had when it last left memory.
    kept_adapters: dict[str, ServedAdapter] | None = None

    def __post_init__(self) -> None:
        self.metrics = Metrics(self.name, self.settings.has_adapters, lambda: self.is_loaded)

    @property
    def name(self) -> str:
        return self.settings.model_names[0]

    @property
    def shows_paths(self) -> bool:
        """A server that renames a model does not tell clients where its files are."""
        return self.args.model in self.settings.model_names

    @property
    def is_loaded(self) -> bool:
        return self.service is not None and not self.service.llm.errored

    def unavailable(self, cause: str) -> ApiError:
        cause = cause if self.shows_paths else "the server's log has the cause"
        return ApiError(503, f"the model {self.name!r} could not be loaded: {cause}", "model")

    def served_adapters(self) -> dict[str, ServedAdapter] | None:
        """None until the model has been loaded once."""
        return self.service.adapters.all() if self.service else self.kept_adapters

    def adapters(self) -> dict[str, LoraModule]:
        served = self.served_adapters()
        if served is None:
            return {module.name: module for module in self.settings.lora_modules}
        return {name: adapter.module for name, adapter in served.items()}

    def names(self) -> list[str]:
        return [*self.settings.model_names, *self.adapters()]

    def arrive(self, service: Service) -> None:
        self.service = service
        self.max_model_len = service.engine.max_model_len
        self.has_chat_template = bool(self.settings.chat_template or service.engine.get_tokenizer().chat_template)
        self.metrics.attach(service.engine)

    def depart(self) -> Service:
        """Returns its service, which the caller has to close."""
        service, self.service = self.service, None
        assert service
        self.kept_adapters = service.adapters.all()
        self.metrics.detach()
        return service
