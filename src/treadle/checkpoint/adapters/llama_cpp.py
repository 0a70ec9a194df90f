"""Reads a LoRA adapter as llama.cpp's convert_lora_to_gguf.py writes it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoint.adapters.stored import Origin, StoredAdapter, StoredUpdate, paired
from treadle.checkpoint.gguf.finder import floats_of
from treadle.checkpoint.gguf.header import MAX_QUOTED, read_header
from treadle.errors import CheckpointError

_HALF = re.compile(r"(?P<matrix>[\w.]{1,99})\.lora_(?P<letter>[ab])")
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "position_embd.weight", "token_types.weight")
_KNOWN_KEYS = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name", "adapter.lora.prompt_prefix")


def read_gguf(path: Path) -> StoredAdapter:
    header = read_header(path)
    metadata = header.metadata
    _require_plain_lora(metadata)
    alpha = metadata.get("adapter.lora.alpha", 0)
    if type(alpha) not in (int, float) or not math.isfinite(alpha):
        raise CheckpointError(f"its adapter.lora.alpha must be a number, not {alpha!r:.99}")
    halves = []
    for name, tensor in header.tensors.items():
        found = _HALF.fullmatch(name)
        if not found:
            raise CheckpointError(f"it has the whole tensor {name!r:.99}, and only low-rank updates can be applied")
        # A copy, since the file may be written again. A matrix of one row may have lost that axis.
        halves.append((found["matrix"], found["letter"].upper(), np.array(floats_of(tensor), ndmin=2)))
    updates = []
    for name, (reducing, expanding) in paired(halves).items():
        if name.endswith("token_embd.weight"):
            reducing = reducing.T
        # As in llama.cpp, an alpha of zero means none.
        scale = alpha / expanding.shape[-1] if alpha else 1.0
        updates.append(StoredUpdate(name, "lookup" if name in _TABLES else "product", reducing, expanding, scale))
    base = metadata.get("general.base_model.0.repo_url") or metadata.get("general.base_model.0.name")
    origin = Origin(name=str(base).removeprefix("https://huggingface.co/")[:300] if base else None)
    return StoredAdapter(updates, origin, architecture=str(metadata.get("general.architecture"))[:MAX_QUOTED])


def _require_plain_lora(metadata: Mapping[str, Any]) -> None:
    if metadata.get("general.type") != "adapter":
        raise CheckpointError(f"its general.type is {metadata.get('general.type', 'model')!r:.99}, and not 'adapter'")
    if metadata.get("adapter.type") != "lora":
        raise CheckpointError(
            f"its adapter.type is {metadata.get('adapter.type')!r:.99}, and only 'lora' can be applied"
        )
    for key, value in metadata.items():
        if key.startswith("adapter.") and key not in _KNOWN_KEYS and value:
            what = "is an activated LoRA (aLoRA)" if ".alora." in key else "may be more than plain LoRA"
            raise CheckpointError(f"it has the key {key!r:.99}, so it {what}, and cannot be applied")
