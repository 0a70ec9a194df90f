"""Refuses a tensor that belongs to a part of the model, and that nothing would read."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.safetensors import StoredTensor, names_answered_by, tensors_in
from treadle.checkpoint.versions import FileVersion
from treadle.errors import CheckpointError
from treadle.values import DTYPES, to_floats

# Under this key a configuration lists those of its fields that are keys of a GGUF file, and that nothing read.
UNREAD_KEY = "unread_gguf_keys"

_LAYER = re.compile(r".*?\.\d+(?=\.)")
# In a GGUF file, the layers that follow the pooling are one part.
_AFTER_POOLING = re.compile(r"cls(?=\.)|dense(?=[._]\d)")
_HARMLESS = re.compile(
    # What follows from the configuration: rope's tables, GPT-2's masks, and the shapes of packed matrices.
    r"\.rotary_emb\.|\.rope_f|\.attn\.(masked_)?bias$|\.weight_shape$"
    # For an encoder's output, of which there is none.
    r"|\.crossattention\.|\.ln_cross_attn\."
    # How another engine would round activations and its cache, which approximates what we compute.
    r"|(\.|_proj_)(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)$|\._extra_state$"
    # These only make drafts.
    r"|(^|\.)(mtp|nextn)\."
)
# Gemma 4's layers that read another's cache may still have these.
_KEYS_AND_VALUES = re.compile(r"(?P<start>.*\.self_attn\.)[kv]_(proj|norm)\.|(?P<gguf_start>.*\.attn_)[kv](_norm)?\.")
_SCALE = re.compile(r"_scale(_inv)?$")
_HEAD = "lm_head.weight"
_NUM_COMPARED_ROWS = 64


@dataclass(frozen=True)
class Inventory:
    """The tensors of a checkpoint's files, under the names that they have there."""

    names: Iterable[str]
    is_read: Callable[[str], bool]
    is_zero: Callable[[str], bool]
    # None of them belongs to a part that may go unloaded.
    is_all_needed: bool = False


@runtime_checkable
class _RenamingCheckpoint(Protocol):
    """One whose files do not name tensors as safetensors files do."""

    def inventory(self, wanted: Collection[str]) -> Inventory: ...


def refuse_unread_tensors(checkpoint: object, files: list[FileVersion], wanted: Mapping[str, object]) -> None:
    """`wanted` has every name that will be looked for. Names of one tensor have the same value there."""
    if isinstance(checkpoint, _RenamingCheckpoint):
        _check(checkpoint.inventory(wanted))
        return
    stored = tensors_in(files)

    def is_read(name: str) -> bool:
        if name in wanted:
            return True
        # A scale counts beside codes, but not beside floats.
        scaled = stored.get(_SCALE.sub("", name)) if _SCALE.search(name) else None
        return not (scaled and scaled.dtype in DTYPES) and any(each in wanted for each in names_answered_by(name))

    _check(Inventory(stored, is_read, is_zero=lambda name: not stored[name].map().view(np.uint8).any()))
    _check_tied_head(stored, wanted)


def _check(inventory: Inventory) -> None:
    """A part is a layer, or else a module such as the head. Parts that are not loaded, such as sight, are let be."""
    is_read = inventory.is_read
    unread = []
    loaded_parts = set()
    for name in inventory.names:
        if is_read(name):
            loaded_parts.add(_part_of(name))
        else:
            unread.append(name)
    for name in unread:
        part = _part_of(name)
        is_loaded = part in loaded_parts or is_read(f"{part}.weight")
        if not inventory.is_all_needed and (not is_loaded or needs_no_reading(name, is_read)):
            continue
        # Some quantisers give every projection a bias of zeros.
        if not (name.endswith(".bias") and inventory.is_zero(name)):
            raise CheckpointError(
                f"the checkpoint has the tensor {name!r:.99}, which can change the arithmetic, but for which the"
                " model's configuration has no place"
            )


def needs_no_reading(name: str, is_read: Callable[[str], bool]) -> bool:
    """Whether a tensor that nothing reads is known to leave the answers as they are."""
    return bool(_HARMLESS.search(name)) or is_for_a_shared_cache(name, is_read)


def are_copies(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Judged by some of the rows of two tensors of one shape, which may have been rounded to different types."""
    rows = np.linspace(0, len(first) - 1, _NUM_COMPARED_ROWS).astype(int)
    return np.allclose(to_floats(first[rows]), to_floats(second[rows]), rtol=2**-7, atol=1e-6, equal_nan=True)


def _part_of(name: str) -> str:
    part = _AFTER_POOLING.match(name) or _LAYER.match(name)
    return part[0] if part else name.rpartition(".")[0]


def is_for_a_shared_cache(name: str, is_read: Callable[[str], bool]) -> bool:
    found = _KEYS_AND_VALUES.match(name)
    if not found:
        return False
    start, end = (found["start"], "_proj.weight") if found["start"] else (found["gguf_start"], ".weight")
    return is_read(f"{start}q{end}") and not is_read(f"{start}k{end}")


def _check_tied_head(stored: Mapping[str, StoredTensor], wanted: Mapping[str, object]) -> None:
    """A tied head may be stored as a copy of the embedding. If it is no copy, transformers does not tie the two."""
    is_tied = any(each is wanted.get(_HEAD) and not name.endswith(_HEAD) for name, each in wanted.items())
    if not is_tied:
        return
    alike = [
        tensor
        for name, tensor in stored.items()
        if (name.endswith(_HEAD) or wanted.get(name) is wanted[_HEAD]) and tensor.dtype in DTYPES
    ]
    if len(alike) != 2 or alike[0].shape != alike[1].shape or len(alike[0].shape) != 2:
        return
    if not are_copies(alike[0].map(), alike[1].map()):
        raise CheckpointError(
            f"the model's configuration has tie_word_embeddings, but {alike[0].name} differs from {alike[1].name};"
            " to use both, set tie_word_embeddings to false in hf_overrides"
        )
