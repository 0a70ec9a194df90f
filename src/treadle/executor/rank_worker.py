"""One rank: its share of the weights and of the KV cache, on one back end."""

import os
import socket
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from numpy.typing import NDArray

from treadle.backends import Backend
from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.weights import PackedWeights
from treadle.cache_layout import CacheKind
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.tensors import Tensor, array_tensor
from treadle.checkpoint.unread import refuse_unread_tensors
from treadle.checkpoint.versions import FileVersion, confirm_version, content_hash
from treadle.config import CacheConfig, DistConfig
from treadle.errors import EngineStateError
from treadle.executor import machine, weight_cache
from treadle.executor.adapters import Adapter, updates_for_rank
from treadle.executor.budget import AddressSpace, Resources
from treadle.executor.cores import Cores
from treadle.executor.parameters import Parameter, match_tensors, parameters_by_name
from treadle.models.model import Stage
from treadle.ops import AttentionScores, Bytes, Floats, ModelInputs, SampledTokens
from treadle.quant.choice import Formats
from treadle.weights import Weight

if TYPE_CHECKING:
    from treadle.backends.peers import Peers
    from treadle.backends.torch.backend import TorchBackend

# Which of a checkpoint's tensors to read.
Selection = Literal["all", "all but matrices", "calibrated"]


class LoadReport(NamedTuple):
    """What a rank says of its back end once it is made."""

    backend_name: str
    weight_bytes: int


class RankWorker:
    """One rank. `Ranks` calls its methods, on whichever thread, process or host it lives.

    They come in this order: `survey`, `open_checkpoint` if there is one, `load`, those with which packing.py fills the
    weights, `allocate_cache`, and then steps.
    """

    backend: Backend

    def __init__(
        self,
        stage: Stage,
        index: int,
        config: DistConfig,
        device: str,
        team: _native.Team | None = None,
        cores: Cores | None = None,
    ) -> None:
        """Without `cores` it has threads of its own, as one of several ranks must."""
        self._cores = cores or Cores()
        self._stage = stage
        self._index = index
        self._config = config
        self._device = device
        self._team = team
        self._parameters = parameters_by_name(stage)
        self._tensors: dict[Parameter, Tensor] = {}
        self._files: list[FileVersion] = []
        self._cache_config: CacheConfig | None = None
        self._peers: Peers | None = None
        self._saving: threading.Thread | None = None
        # Where other ranks reach this one.
        self.address = "127.0.0.1"
        # Another thread sets this to cut a load short.
        self.is_abandoned = False
        # Counted now, before the rank's thread is pinned to some of them.
        self._host_cores = machine.usable_cores()

    def survey(self) -> Resources:
        if machine.address_space():
            machine.stop_new_malloc_arenas()
        gpu = None
        if self._config.backend == "torch":
            from treadle.backends.torch.devices import claim_device

            gpu = claim_device(self._device)
        device, memory_bytes = gpu or ("cpu", machine.usable_memory())
        return Resources(
            host=socket.gethostname(),
            process_id=os.getpid(),
            cores=self._host_cores,
            device=device,
            memory_bytes=memory_bytes,
            address_space=self.address_space(),
        )

    def address_space(self) -> AddressSpace | None:
        return machine.address_space()

    def open_rendezvous(self) -> tuple[str, int]:
        from treadle.backends.peers import open_rendezvous

        self._rendezvous = open_rendezvous(self.address)
        return self.address, self._rendezvous.port

    def join(self, rendezvous: tuple[str, int]) -> None:
        from treadle.backends.peers import Peers

        self._peers = Peers(rendezvous, self.address, self._index, self._config, self._device)

    def open_checkpoint(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Fetches the files that hold this rank's tensors. Returns the types of its large matrices, by name."""
        find, self._files = checkpoint.open_tensors(self._parameters)
        self._tensors = match_tensors(self._parameters, find)
        # Only the first rank of a stage has every bias.
        if self._index % self._config.tensor_parallel_size == 0:
            # An encoder's stage leaves the last norm of its last layer to the next.
            model = self._stage.model
            whole = Stage(model, range(len(model.layers)))
            is_whole = self._stage.indices == whole.indices
            refuse_unread_tensors(checkpoint, self._files, self._parameters if is_whole else parameters_by_name(whole))
        for parameter, tensor in self._tensors.items():
            if parameter.weight.is_mapped:
                self._tensors[parameter] = _mapped_now(tensor, parameter.weight.rows)
        return {
            parameter.source.name: tensor.type_name
            for parameter, tensor in self._tensors.items()
            if parameter.weight.is_quantisable
        }

    def load(self, formats: Formats, threads_by_rank: list[int]) -> LoadReport:
        """Makes the back end, whose weights are zeros."""
        num_threads = threads_by_rank[self._index]
        if self._config.backend == "native":
            membership = (self._team, self._index) if self._team else None
            self.backend = CpuBackend(self._stage, formats, self._cores.device(num_threads), membership, self._peers)
        else:
            from treadle.backends.torch.backend import TorchBackend

            self.backend = TorchBackend(self._stage, formats.default, num_threads, self._device, self._peers)
        return LoadReport(self.backend.name, self.backend.weights.num_bytes)

    def read_tensors(self, selection: Selection, share: slice = slice(None)) -> None:
        """Writes some of the checkpoint's tensors to their weights."""
        for parameter, tensor in list(self._tensors.items())[share]:
            if self._is_selected(parameter.weight, selection):
                self._write(parameter, tensor)

    def close_checkpoint(self) -> bool:
        """Returns whether its files are as they were when it was opened."""
        self._tensors = {}
        self._files = [confirm_version(file) for file in self._files]
        return all(file.stamp for file in self._files)

    def start_observing(self) -> None:
        self._packed.start_observing()

    def scale_inputs(self) -> None:
        self._packed.scale_inputs()

    def has_weight_cache(self) -> bool:
        return weight_cache.is_usable()

    def restore_weights(self, key: str) -> bool:
        return weight_cache.restore(self._packed, f"{key}-{self._index}")

    def save_weights(self, key: str, max_bytes: int) -> None:
        weight_cache.save(self._packed, f"{key}-{self._index}", max_bytes)

    def start_saving_weights(self, key: str, max_bytes: int) -> None:
        self._saving = weight_cache.save_in_background(self._packed, f"{key}-{self._index}", max_bytes)

    def clear_weights(self) -> None:
        self._packed.arena.clear()

    def allocate_cache(self, config: CacheConfig) -> None:
        previous = self._cache_config
        if previous and machine.address_space():
            # The plan gave the old cache's address space to the new one, so the old one has to go first.
            self.backend.allocate_cache(_least(previous))
        try:
            self.backend.allocate_cache(config)
        except MemoryError:
            if previous:
                self.backend.allocate_cache(previous)
            raise
        self._cache_config = config

    def release_cache(self) -> None:
        """Until `allocate_cache`."""
        if self._cache_config:
            self.backend.allocate_cache(_least(self._cache_config))
            self._cache_config = None
        machine.release_free_memory()

    def offload_weights(self, is_offloaded: bool) -> None:
        """Moves them from a GPU to the RAM, or back."""
        if not isinstance(self.backend, CpuBackend):
            cast("TorchBackend", self.backend).offload_weights(is_offloaded)

    def discard_backend(self) -> None:
        """Until `load`. The cache and the adapters go with the weights."""
        self.close()
        self._cache_config = None
        self._tensors = {}
        machine.release_free_memory()

    def has_its_files(self) -> bool:
        """Whether they are still as they were when they were opened."""
        return all(confirm_version(file).stamp for file in self._files)

    def load_param(self, name: str, values: NDArray[Any]) -> None:
        self._finish_saving()
        parameter = self._parameters[name]
        if isinstance(self.backend, CpuBackend):
            self.backend.weights.admit_floats(parameter.weight)
        # A mapped table keeps what it is given.
        values = values.copy() if parameter.weight.is_mapped else values
        self._write(parameter, array_tensor(parameter.weight, parameter.source, "", lambda: values))

    def read_param(self, name: str) -> Floats:
        parameter = self._parameters[name]
        if parameter.weight.is_mapped and self.backend.mapped:
            return self.backend.mapped.rows(range(parameter.weight.rows))
        return parameter.gather(self.backend.weights.read)

    def set_adapter(self, slot: int, adapter: Adapter | None) -> str | None:
        """Returns why it failed, if it did. An exception would end all ranks that are in other processes."""
        # What was there goes first, so that the two are never in memory together.
        self.backend.set_adapter(slot, None)
        try:
            if adapter:
                self.backend.set_adapter(slot, updates_for_rank(adapter, self._parameters))
        except MemoryError:
            return "it does not fit in memory"
        # For torch, a lack of memory is a RuntimeError.
        except (ValueError, RuntimeError) as error:
            return str(error).partition("\n")[0]
        return None

    def loaded_files(self) -> list[FileVersion]:
        return self._files

    def hash_loaded_files(self) -> list[str]:
        return [content_hash(file) for file in self._files]

    def copy_blocks(self, copies: Sequence[tuple[int, int]], windowed: bool) -> None:
        self.backend.copy_blocks(copies, windowed)

    def entry_bytes(self, kind: CacheKind) -> int:
        return self.backend.entry_bytes(kind)

    def read_entries(self, kind: CacheKind, entries: Sequence[int]) -> Bytes:
        return self.backend.read_entries(kind, entries)

    def write_entries(self, kind: CacheKind, entries: Sequence[int], rows: Bytes) -> None:
        self.backend.write_entries(kind, entries, rows)

    def forward(self, inputs: ModelInputs) -> SampledTokens | Floats | None:
        with self._cores.turn() as pause:
            return self.backend.forward(inputs, pause)

    def attention_received(self) -> AttentionScores:
        if not isinstance(self.backend, CpuBackend):
            raise ValueError("only the native back end counts the attention that tokens receive")
        return self.backend.attention_received()

    def profile(self) -> dict[str, float]:
        return self.backend.profile()

    def multiply_adds(self) -> dict[str, int]:
        return self.backend.multiply_adds()

    def close(self) -> None:
        self._finish_saving()
        if backend := vars(self).pop("backend", None):
            backend.close()
        self._cores.release()

    @property
    def _packed(self) -> PackedWeights:
        """Only quantised weights are calibrated or saved, and only the native back end has those."""
        return cast(CpuBackend, self.backend).weights

    def _finish_saving(self) -> None:
        # The garbage collector may close an engine on any thread.
        if self._saving and self._saving is not threading.current_thread():
            self._saving.join()

    def _is_selected(self, weight: Weight, selection: Selection) -> bool:
        if selection == "all but matrices":
            return weight not in self._packed.matrices
        return selection == "all" or self._packed.is_calibrated(weight)

    def _write(self, parameter: Parameter, tensor: Tensor) -> None:
        if parameter.weight.is_mapped and self.backend.mapped:
            self.backend.mapped.values = tensor.read(0, range(parameter.weight.rows))
            return
        for first_row, rows in parameter.pieces(tensor):
            if self.is_abandoned:
                raise EngineStateError("the engine is closed")
            with self._cores.turn():
                self.backend.weights.write(parameter.weight, first_row, rows)


def _least(config: CacheConfig) -> CacheConfig:
    return replace(config, num_blocks=1, num_window_blocks=1, num_state_slots=2)


def _mapped_now(table: Tensor, num_rows: int) -> Tensor:
    """A table that stays in its file is mapped before the plan is made, so that its address space is counted."""
    values = table.read(0, range(num_rows))
    return replace(table, read=lambda expert, rows: values)
