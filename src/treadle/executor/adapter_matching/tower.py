"""Fits an adapter's updates of the vision encoder."""

from treadle.errors import CheckpointError, InvalidRequestError
from treadle.executor.adapter_matching.targets import fit_to_matrix
from treadle.executor.adapters import Adapter, TensorUpdate
from treadle.executor.parameters import tower_parameters
from treadle.models.vision.tower import Tower


def fit_to_tower(adapter: Adapter, tower: Tower) -> Adapter:
    """Returns an adapter of the tower alone. It looks only at names and shapes, so it is quick."""
    parameters = tower_parameters(tower)
    updates: dict[str, TensorUpdate] = {}
    for stored in adapter.vision_updates:
        name = stored.tensor_name
        parameter = parameters.get(name) or parameters.get(f"model.{name}")
        if parameter is None:
            raise CheckpointError(f"it updates {name}, which this model's vision encoder does not have")
        if stored.use != "product" or parameter.weight.role not in ("layer", "patches") or not parameter.weight.inputs:
            raise CheckpointError(f"it updates {name}, to which no adapter can be applied")
        if parameter.source.name in updates:
            raise CheckpointError(f"it updates {name} twice, under two names")
        updates[parameter.source.name] = fit_to_matrix(stored, parameter)
    return Adapter(tuple(updates.values()), adapter.digest)


def require_fit_to_tower(adapter: Adapter, tower: Tower) -> None:
    """Refuses a request that has images, if its adapter could not be applied to their encoder."""
    if not adapter.vision_updates:
        return
    try:
        fit_to_tower(adapter, tower)
    except CheckpointError as error:
        raise InvalidRequestError(f"the adapter cannot be used with an image: {error}", "lora_request") from None
