"""Matches a checkpoint's tensors with the weights that a model declares."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.tensors import Tensor, TensorFinder
from treadle.errors import CheckpointError
from treadle.models.model import Stage
from treadle.ops import Floats
from treadle.values import BFLOAT16, Values
from treadle.weights import Source, Weight

if TYPE_CHECKING:
    from treadle.models.vision.tower import Tower

_TIED_HEAD = "lm_head.weight"
_WITHOUT_PREDICTOR = (
    "; speculative_config's method 'mtp' needs the layer for multi-token prediction, which fine-tuned copies often lack"
)
# A tensor is packed in pieces of this size, so that a large one is never resident whole.
_PIECE_VALUES = 1 << 23
# Parts of tensors' names: the usual one, and one that some checkpoints have in its place.
_Replacements = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Parameter:
    """Where one checkpoint tensor goes."""

    weight: Weight
    source: Source
    # The weight's row at which the tensor starts. In a stack of experts, it counts from its expert's first row.
    first_row: int
    # What a user should know if the checkpoint lacks the tensor.
    advice: str = ""

    @property
    def _experts(self) -> range:
        """Those that the tensor has rows for. A weight without experts counts as expert 0."""
        if self.weight.is_stacked_in(self.source):
            return range(self.weight.num_experts)
        expert = self.source.expert or 0
        return range(expert, expert + 1)

    def pieces(self, tensor: Tensor) -> Iterator[tuple[int, Values]]:
        """What this rank keeps of a tensor, as runs of rows. Each comes with the weight's row at which it starts."""
        weight = self.weight
        first_column, _ = weight.skipped_inputs
        columns = slice(first_column, first_column + (weight.inputs or 0))
        rows_per_piece = max(1, _PIECE_VALUES // (weight.inputs or 1))
        for expert in self._experts:
            target_row = expert * weight.rows + self.first_row
            for kept in self.source.kept:
                for start in range(0, len(kept), rows_per_piece):
                    rows = tensor.read(expert, kept[start : start + rows_per_piece])
                    if weight.inputs:
                        rows = rows[:, columns] if isinstance(rows, np.ndarray) else rows.cut(columns)
                    yield target_row, rows
                    target_row += len(rows)

    def gather(self, read: Callable[[Weight, int, int], Floats]) -> Floats:
        """Reads this rank's slice of the tensor back from its weight, laid out as in the checkpoint."""
        weight = self.weight
        source = self.source
        stack = np.stack([read(weight, expert * weight.rows + self.first_row, source.rows) for expert in self._experts])
        if source.interleaved:
            sections = np.split(stack, 2, axis=1)
            stack = np.stack(sections, axis=2).reshape(stack.shape)
        if source.transposed:
            stack = stack.swapaxes(1, 2)
        elif weight.role == "taps":
            # A checkpoint has them as [channel, 1, tap].
            stack = stack[:, :, None]
        return stack if weight.is_stacked_in(source) else stack[0]


def parameters_by_name(stage: Stage) -> dict[str, Parameter]:
    """The stage's parameters under every name that their tensors may have. Each one's usual name comes first."""
    model = stage.model
    own_weights = set(stage.without_predictor.weights)
    advice = {weight: _WITHOUT_PREDICTOR for weight in stage.weights if weight not in own_weights}
    named = _named_parameters(stage.weights, model.other_prefixes, model.other_suffixes, advice)
    if model.head is model.embedding and not model.pooler and (tied := named.get(model.head.sources[0].name)):
        named.setdefault(_TIED_HEAD, tied)
    return named


def tower_parameters(tower: "Tower") -> dict[str, Parameter]:
    """As `parameters_by_name`, for a vision tower."""
    return _named_parameters(tower.weights, tower.other_prefixes)


def _named_parameters(
    weights: Iterable[Weight],
    other_prefixes: _Replacements,
    other_suffixes: _Replacements = (),
    advice: Mapping[Weight, str] | None = None,
) -> dict[str, Parameter]:
    named: dict[str, Parameter] = {}
    for weight in weights:
        # By expert, the rows that earlier sources fill.
        filled: Counter[int | None] = Counter()
        for source in weight.sources:
            parameter = Parameter(weight, source, filled[source.expert], (advice or {}).get(weight, ""))
            named |= dict.fromkeys(_names_of(source.name, other_prefixes, other_suffixes), parameter)
            filled[source.expert] += source.rows
    return named


def _names_of(name: str, other_prefixes: _Replacements, other_suffixes: _Replacements) -> list[str]:
    names = [name, *(name.removesuffix(usual) + other for usual, other in other_suffixes if name.endswith(usual))]
    prefixes = [(usual, other) for usual, other in other_prefixes if name.startswith(usual)]
    return names + [other + each.removeprefix(usual) for usual, other in prefixes for each in names]


def match_tensors(named: Mapping[str, Parameter], find: TensorFinder) -> dict[Parameter, Tensor]:
    """Checks that the checkpoint has all that the model needs. What else it has is left unread."""
    names = defaultdict(list)
    for name, parameter in named.items():
        names[parameter].append(name)
    tensors = {}
    for parameter, own_names in names.items():
        try:
            tensors[parameter] = find(parameter.weight, parameter.source, own_names)
        except CheckpointError as error:
            raise CheckpointError(f"{error}{parameter.advice}") from None
    return tensors


def to_numpy(name: str, tensor: Any) -> NDArray[Any]:
    """Takes a NumPy array or a torch tensor, without importing torch. It shares their memory where it can."""
    try:
        array = _from_torch(tensor) if hasattr(tensor, "detach") else np.asarray(tensor)
    # Such as for a tensor on the meta device, or one that is sharded.
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"the values of {name} cannot be read: {str(error).splitlines()[0]}") from None
    if array.dtype.name == "bfloat16":
        array = array.view(BFLOAT16)
    if array.dtype.kind != "f" and array.dtype != BFLOAT16:
        raise CheckpointError(f"{name} must hold floating-point numbers, not {array.dtype}")
    return array if array.flags.aligned else array.copy()


def _from_torch(tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(BFLOAT16)
    return np.asarray((tensor if tensor.dtype in (torch.float16, torch.float64) else tensor.float()).numpy())
