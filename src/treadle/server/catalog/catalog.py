"""All the models of a server, and which of them a request is for."""

from typing import Any, Self

from treadle.executor.cores import Cores
from treadle.server.catalog.abilities import Ability, abilities_of, is_made_for, routes_for
from treadle.server.catalog.adapter_room import AdapterRoom
from treadle.server.catalog.listed import ListedModel
from treadle.server.catalog.residency import Residency
from treadle.server.errors import ApiError
from treadle.server.served_models import unknown_model
from treadle.server.service import Service
from treadle.server.state import ServerState
from treadle.text.image_parts import has_image

NO_DOWNLOADS = "the server downloads only when it starts"


class Catalog:
    def __init__(
        self,
        models: list[ListedModel],
        room_bytes: int,
        state: ServerState,
        cores: Cores,
        adapter_room: AdapterRoom | None = None,
    ) -> None:
        """A server without a budget of memory has no `adapter_room`."""
        self.adapter_room = adapter_room
        self._cores = cores
        self.models = models
        self.state = state
        # The settings of the whole server, such as its key, are the same in all models.
        self.settings = models[0].settings
        self.residency = Residency(models, room_bytes)

    @classmethod
    def of(cls, service: Service) -> Self:
        """For one model, which is loaded already and stays so."""
        engine = service.engine
        recipe = engine.front_end.pooling.recipe if engine.front_end.pools else None
        model = ListedModel(engine.args, service.settings, abilities_of(recipe), takes_images=None, is_pinned=True)
        model.arrive(service)
        return cls([model], 0, service.state, engine.infer_engine.cores)

    @property
    def sole_service(self) -> Service | None:
        """The service of a server that has one model and no budget. If its engine fails, the server stops."""
        first = self.models[0]
        return first.service if not self._cores.is_shared else None

    def names(self) -> list[str]:
        return [name for model in self.models for name in model.names()]

    def describe(self) -> list[str]:
        usable = (model for model in self.models if not model.fault)
        return [f"{model.name} answers on {', '.join(routes_for(model.abilities))}" for model in usable]

    def named(self, name: str) -> ListedModel | None:
        """The model of this name, or the base of the adapter."""
        return next((model for model in self.models if name in model.names()), None)

    def choose(self, name: str | None, ability: Ability | None, history: list[Any] | None = None) -> ListedModel:
        """A request that names none goes to the first model that can serve it. Those made for the task are preferred.

        `history` is a chat's, as it was sent, and is None for other requests.
        """
        model = self.named(name) if name else None
        if name and model is None and not self.settings.allow_any_model_name:
            raise unknown_model(name, self.names(), any(each.settings.has_adapters for each in self.models))
        # Clients such as lm-eval name no model when they tokenise, and then send the ids to one that generates.
        model = model or self._first_for(ability or "generate", history)
        if model.fault:
            raise model.unavailable(model.fault)
        # A sole model says for itself what it cannot do, and what would help.
        if ability and ability not in model.abilities and not self.sole_service:
            able = [each.name for each in self.models if ability in each.abilities]
            failed = [each.name for each in self.models if each.fault]
            none_can = f"{', '.join(failed)} could not be loaded" if failed else "nor can any other here"
            advice = f"{', '.join(able)} can" if able else none_can
            raise ApiError(400, f"the model {model.name!r} cannot {ability}; {advice}", "model")
        return model

    def _first_for(self, ability: Ability, history: list[Any] | None) -> ListedModel:
        usable = [model for model in self.models if not model.fault]
        able = [model for model in usable if ability in model.abilities]
        able = [model for model in able if is_made_for(ability, model.abilities)] or able
        if history is not None:
            able = [model for model in able if model.has_chat_template] or able
            seeing = [model for model in able if model.takes_images]
            if seeing and seeing[0] is not able[0] and has_image(history):
                able = seeing
        return (able or usable)[0]

    def begin_shutdown(self) -> None:
        """Answers in progress go on, but nobody waits for a model any longer."""
        self.state.is_draining = self._cores.refuses_loads = True
        self.residency.refuse_waiters()

    def close(self) -> None:
        for model in self.models:
            if model.service:
                model.depart().close()
