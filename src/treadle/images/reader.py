"""Makes pictures of what a caller gave. All of a prompt's images are measured before any of them is decoded."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from treadle.config.images import ImageConfig
from treadle.errors import InvalidRequestError
from treadle.forks import hold_across_forks
from treadle.images.appearance import as_seen, in_rgb, size_as_seen
from treadle.images.arrays import array_image, array_size
from treadle.images.formats import open_file, refusing_damage, stored_size
from treadle.images.picture import Picture, Size, UnreadableImageError
from treadle.images.sources import Sources

# Resizing takes memory for each row and column, however few pixels they have.
_MAX_SIDE = 1 << 17
_MAX_DECODES = 2
_NUM_CHECKED_FILES = 4096


class _Measured(NamedTuple):
    """An image whose size is known. `finish` decodes it, once the whole prompt has passed the limits."""

    size: Size
    num_bytes: int
    finish: Callable[[], Picture]


class ImageReader:
    """Reads the images of one engine, within its limits. Any thread may call it."""

    def __init__(self, config: ImageConfig) -> None:
        self._config = config
        # The sizes of files that decoded without error, by digest. An agent sends all its screenshots on every turn.
        self._checked_files: OrderedDict[bytes, Size] = OrderedDict()
        self._checked_files_lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._decodes = threading.Semaphore(_MAX_DECODES)
        # Two requests may have the same Pillow image, and loading it moves through its file.
        self._loading = threading.Lock()
        hold_across_forks(self, self._next_in_line, self._decodes, self._loading, self._checked_files_lock)

    def read(
        self, images: Sequence[Any], parameter: str, may_fail: Container[int] = ()
    ) -> list[Picture | UnreadableImageError]:
        """An image whose index is in `may_fail` is replaced by its error. Any other refuses the prompt."""
        results: dict[int, Picture | UnreadableImageError] = {}

        @contextmanager
        def blaming(index: int) -> Iterator[None]:
            try:
                yield
            except UnreadableImageError as error:
                if index not in may_fail:
                    raise InvalidRequestError(f"image {index + 1} cannot be read: {error}", parameter) from None
                # Its traceback would keep the file, and any pixels.
                results[index] = UnreadableImageError(str(error))

        sources = Sources(self._config)
        measured: dict[int, _Measured] = {}
        totals = {"bytes": 0, "pixels": 0}
        for index, given in enumerate(images):
            with blaming(index):
                each = self._measure(given, sources)
                self._check_size(each.size)
                measured[index] = each
                totals["bytes"] += each.num_bytes
                totals["pixels"] += each.size.width * each.size.height
            self._check_totals(totals, index + 1, parameter)
        for index, each in measured.items():
            with blaming(index), refusing_damage():
                results[index] = each.finish()
        return [results[index] for index in range(len(images))]

    def _measure(self, given: Any, sources: Sources) -> _Measured:
        if isinstance(given, Picture):
            return _Measured(given.size, 0, lambda: given)
        if isinstance(given, str | os.PathLike | bytes | bytearray | memoryview):
            return self._measure_file(sources.bytes_of(given))
        if isinstance(given, Image.Image):
            if given.format == "EPS" and getattr(given, "tile", None):
                raise UnreadableImageError("it is PostScript, which is not supported")
            return _Measured(Size(*given.size), 0, partial(self._copied_picture, partial(self._loaded, given)))
        if hasattr(given, "__array__") and hasattr(given, "shape"):
            return _Measured(array_size(given), 0, partial(self._copied_picture, partial(array_image, given)))
        raise UnreadableImageError(
            f"it is of type {type(given).__name__}, and not a Pillow image, an array, bytes, a path or a URL"
        )

    def _measure_file(self, data: bytes) -> _Measured:
        digest = hashlib.sha256(data).digest()
        with self._checked_files_lock:
            if size := self._checked_files.get(digest):
                self._checked_files.move_to_end(digest)
                return _Measured(size, len(data), partial(Picture, digest, size, partial(_decode, data)))
        return _Measured(stored_size(open_file(data)), len(data), partial(self._checked_picture, data, digest))

    def _check_size(self, size: Size) -> None:
        start = f"it has {size.width} by {size.height} pixels"
        if min(size) < 1 or max(size) > _MAX_SIDE:
            raise UnreadableImageError(f"{start}, and a side may have from 1 to {_MAX_SIDE}")
        if size.width * size.height > self._config.max_image_pixels:
            raise UnreadableImageError(f"{start}, and max_image_pixels allows {self._config.max_image_pixels}")

    def _check_totals(self, totals: dict[str, int], num_images: int, parameter: str) -> None:
        limits = {"bytes": self._config.max_total_image_bytes, "pixels": self._config.max_total_image_pixels}
        for unit, total in totals.items():
            if total > limits[unit]:
                raise InvalidRequestError(
                    f"up to image {num_images}, the prompt's images have {total} {unit},"
                    f" and max_total_image_{unit} allows {limits[unit]}",
                    parameter,
                )

    def _checked_picture(self, data: bytes, digest: bytes) -> Picture:
        """A damaged file is refused now, and not once its request is running. The pixels are not kept."""
        with self._turn_to_decode(), open_file(data) as image:
            image.load()
            # One pixel shows whether its colours can be converted.
            in_rgb(image.crop((0, 0, 1, 1)))
            size = size_as_seen(image)
        with self._checked_files_lock:
            self._checked_files[digest] = size
            if len(self._checked_files) > _NUM_CHECKED_FILES:
                self._checked_files.popitem(last=False)
        return Picture(digest, size, partial(_decode, data))

    def _copied_picture(self, load: Callable[[], Image.Image]) -> Picture:
        """The pixels are copied, since the caller may go on to change what it gave."""
        with self._turn_to_decode():
            original = load()
            seen = as_seen(original)
            pixels = seen.copy() if seen is original else seen
            digest = hashlib.sha256(repr(pixels.size).encode())
            digest.update(pixels.tobytes())
        return Picture(digest.digest(), Size(*pixels.size), lambda: pixels)

    def _loaded(self, image: Image.Image) -> Image.Image:
        with self._loading:
            if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
                raise UnreadableImageError("its file was closed before it was loaded")
            image.load()
            # Pillow parses EXIF data when it is first asked for, and a second thread would meanwhile find none.
            size_as_seen(image)
        return image

    @contextmanager
    def _turn_to_decode(self) -> Iterator[None]:
        # Without the lock, a thread with many images would take back its place before a waiting one woke.
        with self._next_in_line:
            self._decodes.acquire()
        try:
            yield
        finally:
            self._decodes.release()


def _decode(data: bytes) -> Image.Image:
    image = open_file(data)
    image.load()
    return as_seen(image)
