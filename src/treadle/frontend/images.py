"""Puts a prompt's images among its tokens."""

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING, Any, cast

from treadle.cache_layout import CacheLayout
from treadle.config import EngineArgs
from treadle.decoding.rules import ModelTraits
from treadle.errors import InvalidRequestError
from treadle.executor.sight import Sight
from treadle.images.picture import Picture, UnreadableImageError
from treadle.images.spans import ImageSpan, PromptImages, Tile, tiles_of
from treadle.models.model import Stage

if TYPE_CHECKING:
    from treadle.images.processor import ImageProcessor
    from treadle.images.reader import ImageReader

_PARAMETER = "multi_modal_data"


class ImageFrontEnd:
    def __init__(self, args: EngineArgs, sight: Sight, model: ModelTraits, text_model: Stage) -> None:
        self.sight = sight
        self.max_images = args.max_images
        self._args = args
        self._model = model
        self._text_model = text_model
        self._config = args.image_config()
        self._reader: ImageReader | None = None
        self._making_reader = threading.Lock()

    def read_data(self, multi_modal_data: Any) -> list[Picture]:
        """vLLM's form: under "image", one image or a list of them."""
        if not isinstance(multi_modal_data, Mapping):
            raise InvalidRequestError('multi_modal_data must be a dictionary such as {"image": image}', _PARAMETER)
        for kind, given in multi_modal_data.items():
            if kind != "image" and not (given is None or (isinstance(given, list) and not given)):
                raise InvalidRequestError(f"multi_modal_data may have only images, and has {kind!r:.40}", _PARAMETER)
        given = multi_modal_data.get("image")
        if given is None:
            return []
        # An array of four dimensions is a batch.
        return self.read(list(given) if isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4 else [given])

    def read(self, images: Sequence[Any], parameter: str = _PARAMETER) -> list[Picture]:
        """All the images of one prompt. It may fetch and decode, so it is not for an event loop's thread.

        Each is a Pillow image, an array, a file's bytes, a `Path`, a `Picture`, or a URL, which is not trusted.
        """
        return cast(list[Picture], self.read_leniently(images, (), parameter))

    def read_leniently(
        self, images: Sequence[Any], may_fail: Container[int], parameter: str = _PARAMETER
    ) -> list[Picture | UnreadableImageError]:
        """As `read`, but an unreadable image whose index is in `may_fail` is replaced by its error."""
        if not images:
            return []
        if reason := self.sight.why_blind():
            raise InvalidRequestError(f"the prompt has an image, but {reason}", parameter)
        if len(images) > self._args.max_images:
            raise InvalidRequestError(
                f"the prompt has {len(images)} images, and limit_mm_per_prompt allows {self._args.max_images}",
                parameter,
            )
        from treadle.images.reader import ImageReader

        with self._making_reader:
            self._reader = self._reader or ImageReader(self._config)
        return self._reader.read(images, parameter, may_fail)

    def read_typed(self, address: str, parameter: str = "--image") -> Picture:
        """A path or a URL that the user typed, and which may therefore lead anywhere."""
        from treadle.images.sources import Sources

        try:
            data = Sources(self._config, is_trusted=True).bytes_of(address)
            (result,) = self.read_leniently([data], {0}, parameter)
        except UnreadableImageError as error:
            result = error
        if isinstance(result, UnreadableImageError):
            raise InvalidRequestError(f"the image {address!r:.200} cannot be read: {result}", parameter)
        return result

    def tokenise(
        self,
        text: str,
        pictures: Sequence[Picture],
        overrides: Mapping[str, Any] | None,
        encode: Callable[[str], list[int]],
        encode_first: Callable[[str], list[int]],
    ) -> tuple[list[int], PromptImages]:
        """The text has a placeholder for each image. `encode_first` is for its start, which may need BOS."""
        processor = self.sight.processor(overrides)
        first_text, *later_texts = text.split(processor.placeholder)
        _check_count(len(later_texts), len(pictures), processor)
        # What surrounds an image is tokenised along with the text beside it, as the two may share a token.
        texts = [first_text]
        tiles: list[Tile] = []
        for picture, text_after in zip(pictures, later_texts, strict=True):
            tiles += tiles_of(picture, processor)
            opening, *others = tiles[-1].layout.texts
            texts[-1] += opening
            texts += others
            texts[-1] += text_after
        return self._joined([encode_first(texts[0]), *map(encode, texts[1:])], tiles, processor)

    def place_among(
        self, token_ids: list[int], pictures: Sequence[Picture], overrides: Mapping[str, Any] | None
    ) -> tuple[list[int], PromptImages]:
        """The ids have a placeholder for each image, or else all the images' tokens, as an output's prompt has."""
        processor = self.sight.processor(overrides)
        tiles_by_picture = [tiles_of(picture, processor) for picture in pictures]
        tiles = [tile for own in tiles_by_picture for tile in own]
        image_id = self._image_id(processor)
        if token_ids.count(image_id) == sum(tile.num_tokens for tile in tiles) > len(pictures):
            runs = _between(token_ids, [[image_id] * tile.num_tokens for tile in tiles])
            if len(runs) == len(tiles) + 1:
                return self._joined(runs, tiles, processor)

        placeholder = self._ids_of(processor.placeholder)
        first_run, *later_runs = _between(token_ids, [placeholder] * len(token_ids))
        _check_count(len(later_runs), len(pictures), processor)
        runs = [first_run]
        for own, run_after in zip(tiles_by_picture, later_runs, strict=True):
            opening, *others = map(self._ids_of, own[0].layout.texts)
            runs[-1] += opening
            runs += others
            runs[-1] += run_after
        return self._joined(runs, tiles, processor)

    def _joined(
        self, runs: list[list[int]], tiles: list[Tile], processor: "ImageProcessor"
    ) -> tuple[list[int], PromptImages]:
        """The runs of text, with a tile between each two."""
        if not runs[-1]:
            raise InvalidRequestError("the prompt may not end with one of an image's own tokens", "prompt")
        image_id = self._image_id(processor)
        token_ids = list(runs[0])
        spans = []
        for tile, run in zip(tiles, runs[1:], strict=True):
            spans.append(ImageSpan(len(token_ids), tile))
            token_ids += [image_id] * tile.num_tokens + run
        model = self._text_model
        return token_ids, PromptImages(tuple(spans), model.sees_whole_images, model.has_rope_axes)

    def _ids_of(self, text: str) -> list[int]:
        return list(self._model.tokenizer.encode(text, add_special_tokens=False))

    def _image_id(self, processor: "ImageProcessor") -> int:
        """A GGUF file's vocabulary may lack the token, which the model never reads."""
        token_ids = self._ids_of(processor.image_token)
        return token_ids[0] if len(token_ids) == 1 and token_ids[0] < self._model.vocab_size else processor.filler_id


def cut_at(images: PromptImages, position: int) -> tuple[int, PromptImages | None]:
    """For a prompt that loses its start. Returns how many tokens go, which includes all of an image that is cut."""
    for cut_span in images.overlapping(position, position + 1):
        if cut_span.start < position:
            position = cut_span.end
    kept = tuple(replace(span, start=span.start - position) for span in images.spans if span.start >= position)
    return position, replace(images, spans=kept) if kept else None


def check_room(images: PromptImages, cache: CacheLayout) -> None:
    """An image whose tokens all see each other takes one step, so it has to fit the cache beside its window."""
    if images.are_seen_whole and cache.eviction:
        raise InvalidRequestError("cache_eviction cannot go with images whose tokens all see each other", _PARAMETER)
    for span in images.spans if images.are_seen_whole and cache.window else ():
        num_blocks = ceil(span.end / cache.block_size) - max(0, span.start + 1 - cache.window) // cache.block_size
        if num_blocks > cache.num_window_blocks:
            raise InvalidRequestError(
                f"an image of {span.tile.num_tokens} tokens needs {num_blocks} blocks for its sliding windows,"
                f" and the cache has {cache.num_window_blocks}; raise max_num_batched_tokens to the image's tokens",
                _PARAMETER,
            )


def _check_count(num_placeholders: int, num_images: int, processor: "ImageProcessor") -> None:
    if num_placeholders != num_images:
        raise InvalidRequestError(
            f"the prompt needs {processor.placeholder} once for each of its {num_images} images,"
            f" and has it {num_placeholders} times",
            "prompt",
        )


def _between(token_ids: list[int], separators: list[list[int]]) -> list[list[int]]:
    """Splits the ids at the first separator, what follows that at the second, and so on while they are found."""
    runs = []
    start = position = 0
    for separator in separators:
        try:
            position = token_ids.index(separator[0], position)
            while token_ids[position : position + len(separator)] != separator:
                position = token_ids.index(separator[0], position + 1)
        except ValueError:
            break
        runs.append(token_ids[start:position])
        start = position = position + len(separator)
    return [*runs, token_ids[start:]]
