"""What images add to the arrays of one step."""

import numpy as np

from treadle.images.spans import EncodedImages, PromptImages
from treadle.ops import NUM_TEXT_AXES, Floats, ImageInputs, Ints, ModelInputs


class ImageRows:
    """The chunks of a step whose sequences have images."""

    def __init__(self) -> None:
        self._chunks: list[tuple[EncodedImages, range, int]] = []

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, images: EncodedImages, positions: range, first_row: int) -> None:
        if positions.start < images.prompt.end or images.prompt.have_axes:
            self._chunks.append((images, positions, first_row))

    def complete(self, inputs: ModelInputs) -> None:
        """Sets `inputs.images`, and gives the rows of image tokens the id that the model expects there."""
        first_images, _, _ = self._chunks[0]
        kind = first_images.prompt
        lookaheads = np.zeros_like(inputs.position_ids) if kind.are_seen_whole else None
        axis_positions = inputs.position_ids[:, None].repeat(NUM_TEXT_AXES, axis=1) if kind.have_axes else None
        rows: list[int] = []
        vectors: list[Floats] = []
        for images, positions, first_row in self._chunks:
            row_offset = first_row - positions.start
            for span in images.prompt.overlapping(positions.start, positions.stop):
                start = max(span.start, positions.start)
                end = min(span.end, positions.stop)
                own_rows = slice(start + row_offset, end + row_offset)
                rows += range(own_rows.start, own_rows.stop)
                vectors.append(images.vectors[span][start - span.start : end - span.start])
                inputs.input_ids[own_rows] = span.tile.processor.filler_id
                if lookaheads is not None:
                    lookaheads[own_rows] = span.end - 1 - np.arange(start, end)
            if axis_positions is not None:
                axis_positions[first_row : first_row + len(positions)] = _axis_positions(images.prompt, positions)
        inputs.images = ImageInputs(axis_positions=axis_positions, lookaheads=lookaheads)
        if rows:
            inputs.images.rows = np.array(rows, np.int32)
            inputs.images.vectors = np.concatenate(vectors)


def _axis_positions(images: PromptImages, positions: range) -> Ints:
    places = np.arange(positions.start, positions.stop, dtype=np.int32)
    result = (places - images.positions_saved(positions.start))[:, None].repeat(NUM_TEXT_AXES, axis=1)
    for span in images.overlapping(positions.start, positions.stop):
        is_inside = (places >= span.start) & (places < span.end)
        rows, columns = np.divmod(places[is_inside] - span.start, span.tile.grid.width)
        origin = span.start - images.positions_saved(span.start)
        result[is_inside] = origin + np.stack([np.zeros_like(rows), rows, columns], axis=1)
        is_after = places >= span.end
        result[is_after] = (places[is_after] - images.positions_saved(span.end))[:, None]
    return result
