"""The engine's one way to its vision encoder. Nothing is looked for or loaded until the first image."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treadle.checkpoint.versions import content_hash, is_rewritten
from treadle.config import EngineArgs
from treadle.config.images import TEXT_ONLY
from treadle.errors import CheckpointError, ConfigError, EngineStateError, InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.executor.infer_engine import InferEngine
from treadle.executor.loader import LoadRequest
from treadle.executor.parameters import Parameter, to_numpy, tower_parameters
from treadle.forks import hold_across_forks
from treadle.images.spans import PromptImages, Tile
from treadle.ops import Floats
from treadle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

    from treadle.checkpoint.vision import VisionFiles
    from treadle.executor.image_encoder import ImageEncoder
    from treadle.images.families import Vision
    from treadle.images.processor import ImageProcessor

# This many images stay cut into tiles while they are being encoded. Beyond that, an image is decoded again.
_NUM_CUT_IMAGES = 4


class Sight:
    """Finds, loads and runs one model's vision encoder.

    Any thread may call it, but only one thread at a time may call `pixels_of` and `encode`.
    """

    def __init__(
        self,
        args: EngineArgs,
        request: LoadRequest,
        executor: InferEngine,
        tokenizer: Tokenizer,
        named_files: "VisionFiles | None" = None,
    ) -> None:
        """`named_files` are those of the engine argument `mmproj`."""
        # The most memory for the vectors of tiles that have been encoded.
        self.cache_bytes = args.image_cache_limit
        self._named_files = named_files
        self._args = args
        self._request = request
        self._executor = executor
        self._tokenizer = tokenizer
        # What the checkpoint has, or why the model cannot see. None until that has been looked into.
        self._found: Vision | str | None = None
        self._encoder: ImageEncoder | None = None
        self._encoder_identity = ""
        self._is_discarded = False
        # Each file as it was when the text model or the encoder first read it.
        self._first_versions = {file.path: file for file in executor.local_weight_files()}
        self._cut_images: OrderedDict[object, list[Image]] = OrderedDict()
        self._is_closed = False
        self._loading = threading.RLock()
        self._encoding = threading.RLock()
        hold_across_forks(self, self._loading, self._encoding)
        # The interpreter must not exit while a thread is running the encoder.
        weakref.finalize(self, _close_if_alive, weakref.ref(self))

    @property
    def replacements(self) -> str:
        """A hash of the tensors that `load_param` has written, or "" if there are none."""
        encoder = self._encoder
        return encoder.replacements if encoder else ""

    def why_blind(self) -> str | None:
        """Why the model takes no images, or None if it does take them."""
        found = self._find_once()
        return found if isinstance(found, str) else None

    def named_mmproj_hash(self) -> str | None:
        """The SHA-256 of the file that the engine argument `mmproj` named. It may read the file whole."""
        version = self._named_files and self._named_files.mmproj
        return content_hash(version) if version else None

    def processor(self, overrides: Mapping[str, Any] | None = None) -> "ImageProcessor":
        """`overrides` are a request's `mm_processor_kwargs`."""
        vision = self._require()
        if not isinstance(overrides, Mapping | None):
            raise InvalidRequestError("mm_processor_kwargs must be a dictionary", "mm_processor_kwargs")
        settings = (self._args.mm_processor_kwargs or {}, overrides or {})
        try:
            return vision.processor(self._tokenizer, *settings)
        except (CheckpointError, ConfigError) as error:
            if not any(settings):
                raise InvalidRequestError(f"this model cannot take images: {error}") from None
            raise InvalidRequestError(f"with these mm_processor_kwargs, {error}", "mm_processor_kwargs") from None

    def admit(self, images: PromptImages) -> PromptImages:
        """The first call loads the encoder, so that a fault of the checkpoint refuses a request before it is served."""
        encoder = self._load()
        encoder.require_current()
        for size in {span.tile.size for span in images.spans}:
            encoder.check_size(size)
        identity = self._encoder_identity
        spans = (replace(span, tile=replace(span.tile, encoder_identity=identity)) for span in images.spans)
        return replace(images, spans=tuple(spans), tower=self._require().tower)

    def pixels_of(self, tile: Tile) -> Floats:
        self._require_open()
        image_key = (tile.picture.digest, tile.processor.identity, tile.layout)
        tiles = self._cut_images.pop(image_key, None) or tile.processor.cut(tile.picture.decode(), tile.layout)
        if tile.index < len(tiles) - 1:
            self._cut_images[image_key] = tiles
        if len(self._cut_images) > _NUM_CUT_IMAGES:
            self._cut_images.popitem(last=False)
        return tile.processor.normalised(tiles[tile.index])

    def encode(self, pixels: Floats, pause: Callable[[], None], adapter: Adapter | None = None) -> Floats:
        """Returns the vectors of a tile whose request has passed `admit`."""

        def pause_unless_closed() -> None:
            self._require_open()
            pause()

        with self._encoding:
            self._require_open()
            if self._encoder is None:
                raise EngineStateError("the vision encoder is not in memory")
            self._encoder.require_current()
            self._encoder.use_adapter(adapter)
            return self._encoder.encode(pixels, pause_unless_closed)

    def find_param(self, name: str) -> Parameter | None:
        """Finds a tensor of an encoder that is in the model's own checkpoint, and loads the encoder to take it."""
        if not self._request.hf_config.get("vision_config") or self.why_blind():
            return None
        tower = self._require().tower
        parameter = tower_parameters(tower).get(name)
        if parameter:
            self._load()
        return parameter

    def load_param(self, name: str, tensor: Any) -> None:
        """As `InferEngine.load_param`. It loads the encoder if need be, since that has to keep the values."""
        values = to_numpy(name, tensor)
        encoder = self._load()
        with self._encoding:
            encoder.load_param(name, values)

    def discard(self) -> None:
        """Frees the encoder. It first waits for the tile in progress, which the caller should have given up."""
        with self._loading, self._encoding:
            if self._encoder:
                self._is_discarded = True
                self._executor.residence.note_discarded(self._encoder.replaced_names)
            self._free()

    def wake_up(self) -> None:
        """Loads an encoder that was discarded. If that fails, text is still served, and the next image is told why."""
        if self._is_discarded:
            with suppress(InvalidRequestError):
                self._load()
            self._is_discarded = False

    def close(self) -> None:
        self._is_closed = True
        self._free()
        self._request.cores.release()

    def _free(self) -> None:
        with self._loading, self._encoding:
            encoder, self._encoder = self._encoder, None
            if encoder:
                encoder.close()
            self._cut_images.clear()

    def _find_once(self) -> "Vision | str":
        with self._loading:
            if self._found is None:
                self._found = self._find()
            return self._found

    def _find(self) -> "Vision | str":
        from treadle.checkpoint.vision import open_vision
        from treadle.images.families import build_vision

        if self._args.max_images == 0:
            argument = "language_model_only" if self._args.language_model_only else "limit_mm_per_prompt"
            return f"{argument} allows no images"
        request = self._request
        if request.checkpoint is None:
            return TEXT_ONLY
        try:
            files = self._named_files or open_vision(request.checkpoint, request.hf_config)
            return files if isinstance(files, str) else build_vision(files, self._executor.plan.whole.model.width)
        except CheckpointError as error:
            # The failure is not remembered, since the network may be its cause.
            raise InvalidRequestError(f"the model's vision encoder cannot be read: {error}") from None

    def _require(self) -> "Vision":
        found = self._find_once()
        if isinstance(found, str):
            raise InvalidRequestError(f"the prompt has an image, but {found}", "multi_modal_data")
        return found

    def _require_open(self) -> None:
        if self._is_closed:
            raise EngineStateError("the engine is closed")

    def _load(self) -> "ImageEncoder":
        from treadle.executor.image_encoder import ImageEncoder

        files, tower, _ = self._require()
        with self._loading:
            self._require_open()
            if self._encoder is None:
                try:
                    encoder = ImageEncoder(tower, files, self._request, self._executor.plan)
                except (CheckpointError, ConfigError) as error:
                    raise InvalidRequestError(f"the model's vision encoder cannot be loaded: {error}") from None
                if any(is_rewritten(self._first_versions.setdefault(file.path, file), file) for file in encoder.files):
                    encoder.mark_stale()
                # Hashing the files is slow, and only a cache on disk could hold another encoder's values.
                self._encoder_identity = encoder.identity() if self._args.disk_cache_config() else ""
                self._encoder = encoder
            return self._encoder


def _close_if_alive(reference: "weakref.ref[Sight]") -> None:
    if sight := reference():
        sight.close()
