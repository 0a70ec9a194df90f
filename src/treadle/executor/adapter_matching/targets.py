"""Finds the tensor of the model that an update is for, and checks that it fits."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from treadle.checkpoint.adapters.stored import StoredUpdate
from treadle.checkpoint.unread import is_for_a_shared_cache
from treadle.errors import CheckpointError
from treadle.executor.adapters import TensorUpdate
from treadle.executor.parameters import Parameter
from treadle.models.model import Model
from treadle.weights import Source, Weight

_HEAD = "lm_head.weight"
_VISION = re.compile(
    r"(?:^|\.)(?:connector|embed_vision|multi_modal_projector|vision_(?:embedder|model|tower)|visual)\."
)
# No request has audio, and a layer for multi-token prediction only makes drafts.
_NEVER_USED = re.compile(r"(?:^|\.)(?:audio_tower|embed_audio|mtp|nextn)\.")
# The heads that a checkpoint may have been trained with, and that a model which pools may not load.
_OTHER_HEADS = re.compile(
    r"(?:^|\.)(?:lm_head|pooler)\.|^(?:cls|decoder|head|vocab_projector|vocab_transform)\.|^output\.weight$"
)
# The first module of a SentenceTransformer holds the model.
_SENTENCE_TRANSFORMER = re.compile(r"^0\.(?:auto_)?model\.")
_EXPERTS = re.compile(
    r"(?P<module>.+\.experts)\.(?:(?P<expert>\d{1,9})\.)?(?P<part>gate|up|down|gate_up)_proj(\.weight)?"
)
_MULTIPLIED_ROLES = ("layer", "router", "pooler")
_LOOKED_UP_ROLES = ("positions", "token_types")


class OtherBaseError(CheckpointError):
    """The adapter may be intact, but it was not made for this model."""


def is_for_vision(name: str) -> bool:
    return bool(_VISION.search(name))


@dataclass(frozen=True)
class Targets:
    """The tensors of one model that an adapter may update."""

    model: Model
    # Those of the whole model, under all their names.
    parameters: Mapping[str, Parameter]

    def find(self, name: str) -> Parameter | None:
        name = _HEAD if name.endswith(f".{_HEAD}") else _SENTENCE_TRANSFORMER.sub("", name)
        # A multimodal model without its head has no "model." before its language model.
        return self.parameters.get(name) or self.parameters.get(f"model.{name}")

    def is_passed_over(self, name: str) -> bool:
        """Whether the tensor has no part in the answer to a text."""
        if is_for_vision(name) or _NEVER_USED.search(name):
            return True
        if self.find(name):
            return False
        if self.model.pooler and _OTHER_HEADS.search(name):
            return True
        return is_for_a_shared_cache(name, lambda each: self.find(each) is not None)

    def fit(self, stored: StoredUpdate) -> Iterator[TensorUpdate]:
        name = stored.tensor_name
        if (found := _EXPERTS.fullmatch(name)) and stored.use == "product":
            expert = int(found["expert"]) if found["expert"] else None
            yield from self._fit_experts(stored, found["module"], expert, found["part"])
            return
        parameter = self._require(name, name)
        if not self._takes(stored, parameter.weight):
            raise CheckpointError(f"it updates {name}, to which no adapter can be applied")
        yield fit_to_matrix(stored, parameter)

    def _require(self, name: str, stored_name: str) -> Parameter:
        if parameter := self.find(name):
            return parameter
        raise OtherBaseError(f"it updates {stored_name}, which this model does not have")

    def _takes(self, stored: StoredUpdate, weight: Weight) -> bool:
        if weight.is_vocabulary:
            # A tied matrix is the head under one name, and the embedding under the others.
            return (stored.use == "product") == stored.tensor_name.endswith(_HEAD)
        roles = _LOOKED_UP_ROLES if stored.use == "lookup" else _MULTIPLIED_ROLES
        return bool(weight.inputs) and weight.role in roles

    def _fit_experts(self, stored: StoredUpdate, module: str, expert: int | None, part: str) -> Iterator[TensorUpdate]:
        """The adapter and the model may each have experts one by one or stacked, and gate and up apart or joined."""
        parts = part.split("_")
        stack = self.find(f"{module}.{'down' if part == 'down' else 'gate_up'}_proj")
        first = stack or self._require(f"{module}.0.{parts[0]}_proj.weight", stored.tensor_name)
        weight, source = first.weight, first.source
        size = source.sections[0]
        if expert is not None and expert >= weight.num_experts:
            raise OtherBaseError(f"it updates {stored.tensor_name}, and this model has {weight.num_experts} experts")
        experts = (weight.num_experts,) if expert is None else ()
        stored = _with_shape(stored, source, (*experts, len(parts) * size, weight.inputs or 0))
        pair = (stored.reducing, stored.expanding)
        halves = zip(*pair, strict=True) if experts else [pair]
        for index, (reducing, expanding) in enumerate(halves, expert or 0):
            if source.interleaved and len(parts) == 2:
                expanding = np.concatenate([expanding[::2], expanding[1::2]])
            if stack:
                first_row = size if part == "up" else 0
                yield TensorUpdate(source.name, "product", index, first_row, reducing, expanding, stored.scale)
                continue
            for each, rows in zip(parts, np.split(expanding, len(parts)), strict=True):
                own = self._require(f"{module}.{index}.{each}_proj.weight", stored.tensor_name)
                yield TensorUpdate(own.source.name, "product", index, 0, reducing, rows, stored.scale)


def fit_to_matrix(stored: StoredUpdate, parameter: Parameter) -> TensorUpdate:
    """Fits an update to a tensor that has no experts."""
    source = parameter.source
    num_rows, num_columns = sum(source.sections), parameter.weight.inputs or 0
    stored = _with_shape(stored, source, (num_columns, num_rows) if stored.use == "lookup" else (num_rows, num_columns))
    return TensorUpdate(source.name, stored.use, 0, 0, stored.reducing, stored.expanding, stored.scale)


def _with_shape(stored: StoredUpdate, source: Source, shape: tuple[int, ...]) -> StoredUpdate:
    """`shape` is that of the whole product: any experts, the outputs and the inputs."""
    *experts, num_outputs, num_inputs = shape

    def fits(update: StoredUpdate) -> bool:
        rank = update.expanding.shape[-1]
        shapes = (update.reducing.shape, update.expanding.shape)
        return shapes == ((*experts, rank, num_inputs), (*experts, num_outputs, rank))

    is_swapped = stored.swapping.if_transposed if source.transposed else stored.swapping.if_plain
    if experts and num_inputs != num_outputs:
        # The shapes are surer than the version, since other tools write adapters too.
        is_swapped = fits(stored.swapped())
    chosen = stored.swapped() if is_swapped else stored
    if not fits(chosen):
        raise OtherBaseError(
            f"its halves for {stored.tensor_name} have the shapes {stored.reducing.shape} and {stored.expanding.shape},"
            f" but this model has {f'{experts[0]} experts with ' if experts else ''}{num_inputs} inputs and"
            f" {num_outputs} outputs there"
        )
    if is_swapped is None:
        raise CheckpointError(
            f"it has no peft_version, which would say which axis of the square matrices in {stored.tensor_name} is"
            " their inputs; PEFT changed that in 0.19.1"
        )
    return chosen
