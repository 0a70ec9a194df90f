"""One rank: its share of the weights and of the KV cache, on one back end."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from treadle.backends.cpu.backend import CpuBackend
from treadle.config import WeightFormat
from treadle.executor.parameters import Parameter, parameters_by_name
from treadle.models.model import Model
from treadle.ops import Floats


class RankWorker(Mapping[str, Floats]):
    """As a mapping it is the rank's state: checkpoint names to values, unpacked to float32 on access."""

    def __init__(self, model: Model, weight_format: WeightFormat, num_threads: int) -> None:
        self.backend = CpuBackend(model.forward, model.weights, model.attention_specs, weight_format, num_threads)
        self._parameters = {each.source.name: each for each in parameters_by_name(model).values()}

    def load_rows(self, parameter: Parameter, first_row: int, rows: NDArray[Any]) -> None:
        self.backend.weights.write(parameter.weight, parameter.first_row + first_row, rows)

    def __getitem__(self, name: str) -> Floats:
        parameter = self._parameters[name]
        values = self.backend.weights.read(parameter.weight)
        return parameter.as_rows(values[parameter.first_row : parameter.first_row + parameter.source.rows])

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)
