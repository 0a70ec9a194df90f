"""Reads a LoRA adapter as PEFT saves it: adapter_config.json beside adapter_model.safetensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoint.adapters.stored import StoredAdapter, StoredUpdate
from treadle.checkpoint.files import read_json
from treadle.checkpoint.safetensors import read_header
from treadle.errors import CheckpointError
from treadle.values import DTYPES
from treadle.weights import MatrixUse

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_HALF = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<lookup>embedding_)?(?P<half>[AB])(?:\.weight)?")


@dataclass(frozen=True)
class _Scaling:
    alpha: float
    alpha_pattern: Mapping[str, float]
    is_rank_stabilised: bool

    def of(self, module: str, rank: int) -> float:
        matching = (alpha for key, alpha in self.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def read_peft(config_path: Path, weights_path: Path) -> StoredAdapter:
    config = read_json(config_path)
    if config.get("use_dora"):
        raise CheckpointError("it is a DoRA adapter (use_dora), and only plain LoRA can be applied")
    scaling = _Scaling(config.get("lora_alpha", 8), config.get("alpha_pattern") or {}, bool(config.get("use_rslora")))
    halves: dict[tuple[str, MatrixUse], dict[str, Any]] = {}
    for tensor in read_header(weights_path):
        found = _HALF.fullmatch(tensor.name)
        if not found:
            raise CheckpointError(f"it has the tensor {tensor.name!r:.99}, which is no part of a plain LoRA adapter")
        tensor.require(tensor.shape, DTYPES)
        # A copy, since a training loop will write over the file.
        own = halves.setdefault((found["module"], "lookup" if found["lookup"] else "product"), {})
        own[found["half"]] = np.array(tensor.map())
    updates = []
    for (module, use), own in halves.items():
        if len(own) < 2:
            raise CheckpointError(f"it has only one of lora_A and lora_B for {module}")
        updates.append(StoredUpdate(f"{module}.weight", use, own["A"], own["B"], scaling.of(module, len(own["A"]))))
    return StoredAdapter(updates, config.get("base_model_name_or_path"))
