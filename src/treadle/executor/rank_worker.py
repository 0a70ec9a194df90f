"""One rank: its share of the weights and of the KV cache, on one back end."""

import hashlib
import socket
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from treadle.backends import Backend
from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import CpuBackend
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.safetensors import StoredTensor, index_tensors
from treadle.config import CacheConfig, DistConfig, WeightFormat
from treadle.executor import machine
from treadle.executor.memory import Resources
from treadle.executor.parameters import Parameter, match_tensors, parameters_by_name
from treadle.models.model import Stage
from treadle.ops import Floats, ModelInputs, SampledTokens

if TYPE_CHECKING:
    from treadle.backends.peers import Peers

# torch's libraries, and the temporaries of sampling on tensors.
_TORCH_BYTES = 1 << 30


class RankWorker:
    """Its methods are called in the order in which they stand, on whichever thread, process or host it lives."""

    backend: Backend

    def __init__(
        self, stage: Stage, index: int, config: DistConfig, device: str, team: _native.Team | None = None
    ) -> None:
        self._stage, self._index, self._config, self._device, self._team = stage, index, config, device, team
        self._parameters = parameters_by_name(stage)
        self._unread: dict[Parameter, StoredTensor] = {}
        self._digest = hashlib.sha256()
        self._peers: Peers | None = None
        # Where other ranks reach this one.
        self.address = "127.0.0.1"
        # Counted now, before the rank's thread is pinned to some of them.
        self._host_cores = machine.usable_cores()

    def survey(self) -> Resources:
        host, cores = socket.gethostname(), self._host_cores
        if self._config.backend == "native":
            return Resources(host, cores, "cpu", machine.usable_memory())
        from treadle.backends.torch.devices import claim_device

        identity, memory = claim_device(self._device) or ("cpu", machine.usable_memory())
        return Resources(host, cores, identity, memory, _TORCH_BYTES)

    def open_rendezvous(self) -> tuple[str, int]:
        from treadle.backends.peers import open_rendezvous

        self._rendezvous = open_rendezvous(self.address)
        return self.address, self._rendezvous.port

    def join(self, rendezvous: tuple[str, int]) -> None:
        from treadle.backends.peers import Peers

        self._peers = Peers(rendezvous, self.address, self._index, self._config, self._device)

    def open_checkpoint(self, repository: Repository) -> set[str]:
        """Fetches the files that hold this rank's tensors. Returns the types of its matrices."""
        self._unread = match_tensors(self._parameters, index_tensors(repository.weight_files(self._parameters)))
        return {tensor.dtype for parameter, tensor in self._unread.items() if parameter.weight.inputs}

    def load(self, weight_format: WeightFormat, threads_by_rank: list[int]) -> tuple[str, int]:
        """Makes the back end, with the checkpoint's weights if one is open. Returns its name and their size."""
        num_threads = threads_by_rank[self._index]
        if self._config.backend == "native":
            membership = (self._team, self._index) if self._team else None
            self.backend = CpuBackend(self._stage, weight_format, num_threads, membership, self._peers)
        else:
            from treadle.backends.torch.backend import TorchBackend

            self.backend = TorchBackend(self._stage, weight_format, num_threads, self._device, self._peers)
        for parameter, tensor in self._unread.items():
            self._write(parameter, tensor.map)
        self._unread = {}
        return self.backend.name, self.backend.weights.num_bytes

    def allocate_cache(self, config: CacheConfig) -> None:
        self.backend.allocate_cache(config.kv_format or "f16", config.num_blocks or 0, config.block_size)

    def load_param(self, name: str, tensor: NDArray[Any]) -> None:
        self._write(self._parameters[name], lambda: tensor)

    def read_param(self, name: str) -> Floats:
        parameter = self._parameters[name]
        values = self.backend.weights.read(parameter.weight)
        return parameter.as_rows(values[parameter.first_row : parameter.first_row + parameter.source.rows])

    def weights_digest(self) -> bytes:
        return self._digest.digest()

    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        self.backend.copy_blocks(copies)

    def forward(self, inputs: ModelInputs) -> SampledTokens | Floats | None:
        return self.backend.forward(inputs)

    def profile(self) -> dict[str, float]:
        return self.backend.profile()

    def _write(self, parameter: Parameter, whole: Callable[[], NDArray[Any]]) -> None:
        for first_row, rows in parameter.pieces(whole):
            # Two rows of every piece tell checkpoints apart, and cost nothing beside the packing.
            self._digest.update(rows[:1].tobytes() + rows[-1:].tobytes())
            self.backend.weights.write(parameter.weight, first_row, rows)
