"""One step's inputs on the device. They are prepared with NumPy, and travel in one copy."""

from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.ops import AttentionSpec, Ints, ModelInputs, SamplingInputs

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Tiles:
    """Runs of one sequence's rows that attend together, the longest context first."""

    max_rows: int
    # [tile] of (sequence, first row, number of rows, positions before the first row)
    table: torch.Tensor
    # On the host: how many positions each tile's last row sees.
    lengths: Ints


def _tile_table(inputs: ModelInputs, chosen: NDArray[np.bool_], max_rows: int) -> Ints:
    starts, counts = inputs.input_offsets[:-1], np.diff(inputs.input_offsets)
    num_tiles = np.where(chosen, -(-counts // max_rows), 0)
    sequences = np.repeat(np.arange(len(counts)), num_tiles)
    skipped = (np.arange(len(sequences)) - (np.cumsum(num_tiles) - num_tiles)[sequences]) * max_rows
    sizes, past = np.minimum(counts[sequences] - skipped, max_rows), inputs.past_kv_lengths[sequences] + skipped
    table = np.stack([sequences, starts[sequences] + skipped, sizes, past], axis=1)
    return np.asarray(table[np.argsort(-(past + sizes))], np.int32)


def _window_arrays(inputs: ModelInputs, block_size: int) -> dict[str, Any]:
    if (tables := inputs.window_block_tables) is None:
        return {}
    sequences = np.repeat(np.arange(len(tables)), np.diff(inputs.input_offsets))
    places = np.arange(len(sequences)) + (inputs.past_kv_lengths - inputs.input_offsets[:-1])[sequences]
    slots = tables[sequences, places // block_size] * block_size + places % block_size
    return {"window_block_tables": tables, "window_slot_mapping": slots}


def _mixed(keys: NDArray[np.uint64]) -> Ints:
    """MurmurHash3's finaliser, as in the native sampler. Returns the low and the high half of each key."""
    keys = np.asarray(keys, np.uint64)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        keys = (keys ^ keys >> np.uint64(33)) * np.uint64(factor)
    return (keys ^ keys >> np.uint64(33)).view(np.int32).reshape(-1, 2)


def _sampling_arrays(sampling: SamplingInputs) -> dict[str, Any]:
    arrays = {each.name: getattr(sampling, each.name) for each in fields(sampling) if each.name != "vocab_size"}
    rows = np.arange(len(sampling.temperature))
    history_rows = np.repeat(rows, np.diff(sampling.history_offsets))
    first_generated = (sampling.history_offsets[:-1] + sampling.prompt_lengths)[history_rows]
    floats = (
        "temperature",
        "top_p",
        "min_p",
        "bias_values",
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
    )
    return (
        arrays
        | {name: np.asarray(arrays[name], np.float32) for name in floats}
        | {
            "noise_keys": _mixed(sampling.noise_keys),
            "bias_rows": np.repeat(rows, np.diff(sampling.bias_offsets)),
            "history_rows": history_rows,
            "is_generated": (np.arange(len(history_rows)) >= first_generated).astype(np.float32),
        }
    )


def upload(arrays: dict[str, Any], device: torch.device) -> Tensors:
    """Floats arrive as float32, and all else as int32."""
    arrays = {name: np.asarray(each) for name, each in arrays.items()}
    words = [(each if each.dtype == np.float32 else each.astype(np.int32)).view(np.int32) for each in arrays.values()]
    packed = torch.from_numpy(np.concatenate(words, axis=None)).to(device)
    starts = accumulate((each.size for each in words), initial=0)
    return {
        name: packed[start : start + each.size]
        .view(torch.float32 if each.dtype == np.float32 else torch.int32)
        .view(each.shape)
        for (name, each), start in zip(arrays.items(), starts, strict=False)
    }


class Step:
    def __init__(self, inputs: ModelInputs, block_size: int, tile_rows: int, device: torch.device) -> None:
        # Decoding rows get tiles of their own size, or most of a tile would be padding.
        is_decoding = np.diff(inputs.input_offsets) == 1
        tables = {1: _tile_table(inputs, is_decoding, 1), tile_rows: _tile_table(inputs, ~is_decoding, tile_rows)}
        names = "input_ids", "position_ids", "slot_mapping", "block_tables", "logit_rows"
        arrays = {name: getattr(inputs, name) for name in names} | {f"tiles {size}": tables[size] for size in tables}
        arrays |= _window_arrays(inputs, block_size)
        self.tensors = upload(arrays | (_sampling_arrays(inputs.sampling) if inputs.sampling else {}), device)
        self.tiles = [
            Tiles(size, self.tensors[f"tiles {size}"], table[:, 2] + table[:, 3])
            for size, table in tables.items()
            if len(table)
        ]
        self.inputs, self.sampling, self.block_size = inputs, inputs.sampling, block_size

    def paging(self, spec: AttentionSpec) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's block tables, and the slots of the new rows."""
        prefix = "window_" if spec.window and "window_block_tables" in self.tensors else ""
        return self.tensors[f"{prefix}block_tables"], self.tensors[f"{prefix}slot_mapping"]
