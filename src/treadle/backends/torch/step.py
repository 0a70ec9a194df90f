"""One step's inputs on the device. They are prepared with NumPy, and travel in one copy."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.ops import AttentionSpec, Ints, ModelInputs, SamplingInputs

Tensors = dict[str, torch.Tensor]

# A window longer than any context, so that full attention needs no case of its own.
NO_WINDOW = 1 << 30
_FLOAT_FIELDS = (
    "temperature",
    "top_p",
    "min_p",
    "bias_values",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


class Paging(NamedTuple):
    """Where one kind of layer keeps its keys and values."""

    block_tables: torch.Tensor
    # The slot of each new row.
    slot_mapping: torch.Tensor


@dataclass(frozen=True)
class Tiles:
    """A step's tiles of one size, the longest context first. A tile is a run of one sequence's rows."""

    max_rows: int
    # A row for each tile: its sequence, its first row, its number of rows, and the positions before its first row.
    table: torch.Tensor
    # On the host: how many positions each tile's last row sees.
    lengths: Ints


def _tile_table(inputs: ModelInputs, chosen: NDArray[np.bool_], max_rows: int) -> Ints:
    """Cuts the new rows of the chosen sequences into tiles. Returns `Tiles.table`, on the host."""
    counts = np.diff(inputs.input_offsets)
    num_tiles = np.where(chosen, (counts + max_rows - 1) // max_rows, 0)
    first_tiles = np.cumsum(num_tiles) - num_tiles
    # From here on, arrays have an entry for each tile.
    sequences = np.repeat(np.arange(len(counts)), num_tiles)
    rows_before = (np.arange(len(sequences)) - first_tiles[sequences]) * max_rows
    first_rows = inputs.input_offsets[sequences] + rows_before
    num_rows = np.minimum(counts[sequences] - rows_before, max_rows)
    past = inputs.past_kv_lengths[sequences] + rows_before
    table = np.stack([sequences, first_rows, num_rows, past], axis=1)
    return np.asarray(table[np.argsort(-(past + num_rows))], np.int32)


def _window_arrays(inputs: ModelInputs, block_size: int) -> dict[str, Any]:
    """The windowed layers' own tables, if they have any, and the slots that those give to the new rows."""
    tables = inputs.window_block_tables
    if tables is None:
        return {}
    sequences = np.repeat(np.arange(len(tables)), np.diff(inputs.input_offsets))
    positions = np.arange(len(sequences)) + (inputs.past_kv_lengths - inputs.input_offsets[:-1])[sequences]
    slots = tables[sequences, positions // block_size] * block_size + positions % block_size
    return {"window_block_tables": tables, "window_slot_mapping": slots}


def _mixed(keys: NDArray[np.uint64]) -> Ints:
    """MurmurHash3's finaliser, as in the native sampler. Returns the low and the high half of each key."""
    keys = np.asarray(keys, np.uint64)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        keys = (keys ^ keys >> np.uint64(33)) * np.uint64(factor)
    return (keys ^ keys >> np.uint64(33)).view(np.int32).reshape(-1, 2)


def _sampling_arrays(sampling: SamplingInputs) -> dict[str, Any]:
    arrays = {each.name: getattr(sampling, each.name) for each in fields(sampling) if each.type not in (int, bool)}
    for name in _FLOAT_FIELDS:
        arrays[name] = np.asarray(arrays[name], np.float32)
    arrays["noise_keys"] = _mixed(sampling.noise_keys)
    # For each entry of the ragged fields, the logit row that it belongs to.
    rows = np.arange(len(sampling.temperature))
    history_rows = np.repeat(rows, np.diff(sampling.history_offsets))
    arrays["bias_rows"] = np.repeat(rows, np.diff(sampling.bias_offsets))
    arrays["history_rows"] = history_rows
    first_generated = (sampling.history_offsets[:-1] + sampling.prompt_lengths)[history_rows]
    arrays["is_generated"] = (np.arange(len(history_rows)) >= first_generated).astype(np.float32)
    return arrays


def upload(arrays: dict[str, Any], device: torch.device) -> Tensors:
    """Copies arrays to the device in one transfer. Those of float32 stay so, and all others become int32."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    words = [array.view(np.int32) if array.dtype == np.float32 else array.astype(np.int32) for array in arrays.values()]
    packed = torch.from_numpy(np.concatenate(words, axis=None)).to(device)
    tensors = {}
    start = 0
    for name, array in arrays.items():
        dtype = torch.float32 if array.dtype == np.float32 else torch.int32
        tensors[name] = packed[start : start + array.size].view(dtype).view(array.shape)
        start += array.size
    return tensors


class Step:
    """One step's inputs on the host, their copies on the device by name, and the tiles that attention works in."""

    def __init__(self, inputs: ModelInputs, block_size: int, tile_rows: int, device: torch.device) -> None:
        self.inputs = inputs
        self.sampling = inputs.sampling
        self.block_size = block_size
        # Decoding rows get tiles of one row, or most of a tile would be padding.
        is_decoding = np.diff(inputs.input_offsets) == 1
        tables = {1: _tile_table(inputs, is_decoding, 1), tile_rows: _tile_table(inputs, ~is_decoding, tile_rows)}

        names = ("input_ids", "position_ids", "slot_mapping", "block_tables", "logit_rows", "token_type_ids")
        arrays = {name: array for name in names if (array := getattr(inputs, name)) is not None}
        arrays |= {f"tiles {size}": table for size, table in tables.items()}
        arrays |= _window_arrays(inputs, block_size)
        if inputs.images:
            given = {each.name: getattr(inputs.images, each.name) for each in fields(inputs.images)}
            arrays |= {name: array for name, array in given.items() if array is not None}
        if inputs.sampling:
            arrays |= _sampling_arrays(inputs.sampling)
        self.tensors = upload(arrays, device)

        self.tiles: list[Tiles] = []
        for size, table in tables.items():
            if len(table):
                _, _, num_rows, past = table.T
                self.tiles.append(Tiles(max_rows=size, table=self.tensors[f"tiles {size}"], lengths=past + num_rows))

    def paging(self, spec: AttentionSpec) -> Paging:
        if spec.window and "window_block_tables" in self.tensors:
            return Paging(self.tensors["window_block_tables"], self.tensors["window_slot_mapping"])
        return Paging(self.tensors["block_tables"], self.tensors["slot_mapping"])
