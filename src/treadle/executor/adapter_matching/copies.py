"""Compares the whole tensors that PEFT saves beside an adapter with those of the base's files."""

from collections.abc import Iterable

import numpy as np

from treadle.checkpoint.adapters.peft import read_values
from treadle.checkpoint.quantised.model import with_quantisation
from treadle.checkpoint.safetensors import StoredTensor
from treadle.checkpoint.tensors import Tensor, TensorFinder
from treadle.errors import CheckpointError
from treadle.executor.adapter_matching.targets import OtherBaseError, Targets, is_for_vision
from treadle.executor.loader import LoadRequest
from treadle.executor.parameters import Parameter
from treadle.values import QuantisedRows, Values, to_floats

_PIECE_VALUES = 1 << 20
# The copy or the base may have been rounded to bfloat16.
_FLOAT_ERROR = 2**-7
# However coarsely the base is quantised, a row that is further from it than this counts as another row.
_GREATEST_ERROR = 0.6


def require_equal_copies(copies: Iterable[StoredTensor], targets: Targets, request: LoadRequest) -> None:
    find = None
    for copy in copies:
        parameter = targets.find(copy.name)
        if parameter is None and targets.is_passed_over(copy.name) and not is_for_vision(copy.name):
            continue
        if parameter is None or parameter.source.transposed or parameter.weight.num_experts or len(copy.shape) > 2:
            raise CheckpointError(f"it has the whole tensor {copy.name}, and only low-rank updates can be applied")
        shape = parameter.weight.shape_of(parameter.source)
        if copy.shape != shape:
            raise OtherBaseError(
                f"it has a whole {copy.name} of the shape {copy.shape}, and this model's is {shape}, as if tokens had"
                " been added"
            )
        try:
            find = find or _open(request, targets)
            names = [name for name, each in targets.parameters.items() if each is parameter]
            tensor = find(parameter.weight, parameter.source, names)
            row = _first_differing_row(copy, tensor, parameter)
        except (CheckpointError, OSError, ValueError) as error:
            raise CheckpointError(
                f"its whole {copy.name} cannot be compared with the base's: {error}; save the adapter with"
                " save_embedding_layers=False"
            ) from None
        if row is not None:
            raise OtherBaseError(
                f"it has a whole {copy.name} whose row {row} differs from this model's, and only low-rank updates can"
                " be applied"
            )


def _open(request: LoadRequest, targets: Targets) -> TensorFinder:
    if request.checkpoint is None:
        raise CheckpointError("the model has no files")
    find, _ = with_quantisation(request.checkpoint, request.hf_config).open_tensors(targets.parameters)
    return find


def _first_differing_row(copy: StoredTensor, tensor: Tensor, parameter: Parameter) -> int | None:
    rows_per_piece = max(1, _PIECE_VALUES // (parameter.weight.inputs or 1))
    for section in parameter.source.kept:
        for start in range(0, len(section), rows_per_piece):
            rows = section[start : start + rows_per_piece]
            stored = tensor.read(0, rows)
            own, base = (to_floats(each).reshape(len(rows), -1) for each in (read_values(copy, rows), stored))
            with np.errstate(all="ignore"):
                # The small term is for values that float16 cannot hold.
                bounds = _relative_error(stored, base.shape[1]) * np.linalg.norm(base, axis=1) + 1e-5
                (differing,) = np.nonzero(~(np.linalg.norm(own - base, axis=1) <= bounds))
            if len(differing):
                return rows[int(differing[0])]
    return None


def _relative_error(stored: Values, num_columns: int) -> float:
    """How far rounding may have moved a row of the base: for codes, some four times the usual distance."""
    if isinstance(stored, np.ndarray):
        return _FLOAT_ERROR
    bits = 8 * stored.data.shape[-1] / num_columns if isinstance(stored, QuantisedRows) else 4.5
    return min(_FLOAT_ERROR + 2 ** (3 - bits), _GREATEST_ERROR)
