"""A vision tower in memory. It runs whole in the engine's own process, whatever ranks the text model has."""

import hashlib
import logging
import socket
import weakref
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, cast

import numpy as np
import PIL
from numpy.typing import NDArray

from treadle.backends import Backend
from treadle.backends.cpu.backend import CpuBackend
from treadle.checkpoint.tensors import Tensor, array_tensor, check_shape
from treadle.checkpoint.unread import refuse_unread_tensors
from treadle.checkpoint.versions import confirm_version, content_hash
from treadle.checkpoint.vision import VisionFiles
from treadle.config import CacheConfig, WeightFormat
from treadle.errors import CheckpointError, ConfigError, InvalidRequestError
from treadle.executor import ledger, machine
from treadle.executor.adapter_matching.tower import fit_to_tower
from treadle.executor.adapters import Adapter, updates_for_rank
from treadle.executor.capabilities import capabilities_of
from treadle.executor.cores import Cores
from treadle.executor.loader import LoadRequest
from treadle.executor.memory import format_size
from treadle.executor.parameters import Parameter, match_tensors, tower_parameters
from treadle.executor.plan import LoadPlan
from treadle.executor.tile_inputs import tile_inputs
from treadle.images.picture import Size
from treadle.models.model import find_all
from treadle.models.vision.tower import Tower
from treadle.ops import Floats
from treadle.quant.choice import Formats, choose_cache_format, choose_formats, has_quantised_matrices, name_formats
from treadle.weights import Weight

logger = logging.getLogger("treadle")

# A tile's activations, as bytes for each patch and each value of the widest row: about four buffers of float32.
_ACTIVATION_BYTES = 16


class ImageEncoder:
    """A tower with its weights, on a back end of its own. It encodes one tile at a time."""

    def __init__(self, tower: Tower, files: VisionFiles, request: LoadRequest, text_plan: LoadPlan) -> None:
        self._tower = tower
        self.replacements = ""
        self.replaced_names: list[str] = []
        self._stale_names: set[str] = set()
        self._adapter_digest: bytes | None = None
        self._parameters = parameters = tower_parameters(tower)
        find, self.files = files.tensors.open_tensors(parameters)
        tensors = match_tensors(parameters, find)
        refuse_unread_tensors(files.tensors, self.files, parameters)

        dist = text_plan.dist_config
        is_native = _is_native(text_plan)
        formats = encoder_formats(tower, tensors, request, text_plan)
        attention_format = choose_cache_format(tower.weights, formats, is_kept=False)
        self._arithmetic = (is_native, name_formats(tower.weights, formats), attention_format)

        self._claim = ledger.Claim(request.engine)
        weakref.finalize(self, self._claim.release)
        weight_bytes = capabilities_of(dist).weight_bytes(tower.weights, formats)
        # The RAM that is left for a tile. On a GPU, too little memory is an error that can be survived.
        self._spare_bytes: float = inf
        if is_native or request.device == "cpu":
            self._claim_memory(weight_bytes, text_plan)
        try:
            num_threads = dist.num_threads or machine.usable_cores()
            self._backend = _new_backend(
                tower, formats, num_threads, request.cores, None if is_native else request.device
            )
            for parameter, tensor in tensors.items():
                self._write(parameter, tensor)
            self._backend.allocate_cache(CacheConfig(kv_format=attention_format))
            if not all(confirm_version(file).stamp for file in self.files):
                raise CheckpointError("the files of the vision encoder changed while it was being loaded")
        except BaseException:
            self._claim.release()
            raise
        logger.info("vision encoder: %s weights (%s)", self._arithmetic[1], format_size(weight_bytes))

    def identity(self) -> str:
        """A hash of all that decides its vectors, but for a tile and `replacements`. It may read the files whole."""
        hashes = [content_hash(file) for file in self.files]
        # Another release of Pillow might decode or resize otherwise.
        parts = (hashes, self._tower, self._arithmetic, PIL.__version__)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def mark_stale(self) -> None:
        """Notes that its files have changed since the text model was read. Only `load_param` makes it usable again."""
        self._stale_names = {parameter.source.name for parameter in self._parameters.values()}

    def require_current(self) -> None:
        if names := self._stale_names.copy():
            raise InvalidRequestError(
                "the vision encoder's files have changed since the model was loaded; load the model again, or give"
                f" load_weights {len(names)} more tensors, such as {min(names)}",
                "multi_modal_data",
            )

    def check_size(self, tile_size: Size) -> None:
        """Refuses a tile that would not fit, since the system would kill the process rather than fail an allocation."""
        num_bytes = tile_bytes(self._tower, tile_size)
        if num_bytes > self._spare_bytes:
            raise InvalidRequestError(
                f"encoding {tile_size.width} by {tile_size.height} pixels at once takes about {format_size(num_bytes)},"
                f" and the model and its cache leave {format_size(int(self._spare_bytes))};"
                " send a smaller image, or bound its size with mm_processor_kwargs",
                "multi_modal_data",
            )

    def load_param(self, name: str, values: NDArray[Any]) -> None:
        parameter = self._parameters[name]
        check_shape(name, values.shape, parameter.weight.shape_of(parameter.source))
        history = repr((self.replacements, name, values.dtype)).encode()
        self.replacements = hashlib.sha256(history + values.tobytes()).hexdigest()
        if parameter.source.name not in self.replaced_names:
            self.replaced_names.append(parameter.source.name)
        if isinstance(self._backend, CpuBackend):
            self._backend.weights.admit_floats(parameter.weight)
        self._write(parameter, array_tensor(parameter.weight, parameter.source, "", lambda: values))
        self._stale_names.discard(parameter.source.name)

    def use_adapter(self, adapter: Adapter | None) -> None:
        """Applies it to the tiles that follow. One slot will do, since filling it is far quicker than a tile."""
        digest = adapter.vision_digest if adapter else None
        if digest == self._adapter_digest:
            return
        self._adapter_digest = None
        self._backend.set_adapter(0, None)
        if adapter and digest:
            self._backend.set_adapter(0, updates_for_rank(fit_to_tower(adapter, self._tower), self._parameters))
            self._adapter_digest = digest

    def encode(self, pixels: Floats, pause: Callable[[], None]) -> Floats:
        """Returns a vector for each of a tile's tokens. `pause` is called often, while the cores are idle."""
        inputs = tile_inputs(self._tower, pixels)
        if self._adapter_digest:
            inputs.adapter_slots = np.zeros_like(inputs.input_ids)
        return cast(Floats, self._backend.forward(inputs, pause))

    def close(self) -> None:
        self._claim.release()
        self._backend.close()

    def _write(self, parameter: Parameter, tensor: Tensor) -> None:
        for first_row, rows in parameter.pieces(tensor):
            self._backend.weights.write(parameter.weight, first_row, rows)

    def _claim_memory(self, weight_bytes: int, text_plan: LoadPlan) -> None:
        """A default cache leaves half of the spare RAM, and the encoder comes out of that."""
        host = socket.gethostname()
        spare_bytes = machine.usable_memory() - text_plan.ram_by_host().get(host, 0)
        if weight_bytes > spare_bytes:
            raise ConfigError(
                f"the vision encoder needs {format_size(weight_bytes)}, and the model and its cache leave"
                f" {format_size(max(0, spare_bytes))}; lower kv_cache_memory_bytes or max_model_len"
            )
        self._claim.hold({host: weight_bytes})
        self._spare_bytes = spare_bytes - weight_bytes


def encoder_formats(
    tower: Tower, tensors: Mapping[Parameter, Tensor], request: LoadRequest, text_plan: LoadPlan
) -> Formats:
    types = {each.source.name: tensor.type_name for each, tensor in tensors.items() if each.weight.is_quantisable}
    return choose_formats(tower.weights, types, _format_beside(text_plan, request), _is_native(text_plan))


def tile_bytes(tower: Tower, tile_size: Size) -> int:
    """An estimate of a tile's activations."""
    patching = tower.patching
    num_patches = tile_size.width * tile_size.height // patching.patch_side**2
    widths = [weight.outputs for weight in find_all(Weight, tower.layers)]
    return num_patches * max([patching.values_per_patch, *widths]) * _ACTIVATION_BYTES


def _is_native(text_plan: LoadPlan) -> bool:
    """Whether the encoder runs on the native back end. With Ray it must, since the GPUs belong to the ranks."""
    dist = text_plan.dist_config
    return dist.backend == "native" or dist.distributed_executor_backend == "ray"


def _format_beside(text_plan: LoadPlan, request: LoadRequest) -> WeightFormat | None:
    """A tile has so many rows that fewer than eight bits would gain it no speed, and they would need calibrating."""
    if has_quantised_matrices(text_plan.whole.without_predictor.weights, text_plan.formats):
        return "q8"
    return request.options.weight_format


def _new_backend(tower: Tower, formats: Formats, num_threads: int, cores: Cores, torch_device: str | None) -> Backend:
    if torch_device is None:
        return CpuBackend(tower, formats, cores.device(num_threads))
    from treadle.backends.torch.backend import TorchBackend

    return TorchBackend(tower, formats.default, num_threads, torch_device)
