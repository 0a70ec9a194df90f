"""Reads a LoRA adapter as PEFT saves it: adapter_config.json beside adapter_model.safetensors."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.adapters.patterns import values_by_module
from treadle.checkpoint.adapters.peft_config import PeftConfig, read_config
from treadle.checkpoint.adapters.stored import StoredAdapter, StoredUpdate, Swapping, paired
from treadle.checkpoint.safetensors import StoredTensor, read_header
from treadle.errors import CheckpointError
from treadle.values import DTYPES

_PREFIX = re.compile(r"(?:_orig_mod\.|base_model\.model\.)*")
# A state dictionary that was saved by hand still has the adapter's name, such as "default", after the letter.
_HALF = re.compile(r"(?P<matrix>.+\.lora_(?:embedding_)?)(?P<letter>[AB])(?:\.(?!bias$)[\w-]+)?(?:\.weight)?")
_FOR_TRAINING = re.compile(r"\.lora_(?:velora_embed|monteclora_sampler)\b")
_WRAPPED = ".base_layer"
# The parameters of a module of experts, in transformers' order.
_STACKS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
_MAX_NAME_LENGTH = 500


def read_peft(config_path: Path, weights_path: Path) -> StoredAdapter:
    config = read_config(config_path)
    halves, copies = [], []
    for tensor in read_header(weights_path):
        if len(tensor.name) > _MAX_NAME_LENGTH or not tensor.name.isprintable():
            raise CheckpointError(f"it has a tensor with the unusable name {tensor.name!r:.99}")
        name = _PREFIX.sub("", tensor.name, count=1)
        if found := _HALF.fullmatch(name):
            halves.append((found["matrix"], found["letter"], read_values(tensor)))
        elif not _FOR_TRAINING.search(name):
            _require_copy(name, config)
            copies.append(replace(tensor, name=name.replace(_WRAPPED, "")))
    return StoredAdapter(_updates(paired(halves), config), config.origin, copies)


def read_values(tensor: StoredTensor, rows: range | None = None) -> NDArray[Any]:
    """It is not mapped: a trainer may write over the file, and a mapping of a file that shrinks ends the process."""
    tensor.require(tensor.shape, DTYPES)
    dtype = np.dtype(DTYPES[tensor.dtype])
    shape = tensor.shape if rows is None else (len(rows), *tensor.shape[1:])
    skipped_bytes = (rows.start if rows else 0) * math.prod(shape[1:]) * dtype.itemsize
    try:
        return np.fromfile(tensor.path, dtype, math.prod(shape), offset=tensor.offset + skipped_bytes).reshape(shape)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{tensor.path} is truncated or damaged: {error}") from None


def _require_copy(name: str, config: PeftConfig) -> None:
    """Refuses a whole tensor unless PEFT may have saved it just as the base has it."""
    if ".lora_" in name or ".trainable_tokens" in name:
        raise CheckpointError(f"it has the tensor {name}, which is no part of a plain LoRA adapter")
    if ".modules_to_save." in name or any(f"{module}." in name for module in config.modules_to_save):
        raise CheckpointError(
            f"it replaces all of {name} (modules_to_save), and only low-rank updates can be applied; merge it into the"
            " base with PEFT's merge_and_unload"
        )
    if config.has_trained_biases and name.endswith("bias"):
        raise CheckpointError(f"it has trained biases (bias), such as {name}, and only low-rank updates can be applied")


def _updates(pairs: dict[str, tuple[NDArray[Any], NDArray[Any]]], config: PeftConfig) -> list[StoredUpdate]:
    modules = {matrix: matrix.rpartition(".")[0] for matrix in pairs}
    wrappers = set(modules.values())
    # PEFT matches its patterns with the name of a module or, if a parameter was the target, with that one's.
    parameters = {matrix: _targeted_parameter(module, wrappers, config) for matrix, module in modules.items()}
    keys = {matrix: parameters[matrix] or module for matrix, module in modules.items()}
    ranks = values_by_module("rank_pattern", config.rank_pattern, keys.values())
    alphas = values_by_module("alpha_pattern", config.alpha_pattern, keys.values())

    updates = []
    for matrix, (reducing, expanding) in pairs.items():
        key, parameter = keys[matrix], parameters[matrix]
        if min(reducing.ndim, expanding.ndim) < 2 or not len(reducing) or len(reducing) != expanding.shape[1]:
            raise CheckpointError(f"its halves for {key} have the shapes {reducing.shape} and {expanding.shape}")
        rank = ranks.get(key, config.rank)
        swapping = Swapping()
        if key.endswith(_STACKS) and parameter:
            reducing, expanding = _by_expert(key, reducing, expanding, rank)
            swapping = config.stack_swapping
        elif rank not in (None, len(reducing)):
            raise CheckpointError(f"its configuration has the rank {rank:g} for {key}, but its tensors {len(reducing)}")
        elif parameter:
            swapping = Swapping(if_transposed=True)
        rank = rank or len(reducing)
        scale = alphas.get(key, config.alpha) / (math.sqrt(rank) if config.is_rank_stabilised else rank)
        is_lookup = matrix.endswith(".lora_embedding_")
        name = parameter or f"{key}.weight"
        updates.append(StoredUpdate(name, "lookup" if is_lookup else "product", reducing, expanding, scale, swapping))
    return updates


def _targeted_parameter(module: str, wrappers: set[str], config: PeftConfig) -> str | None:
    """A tensor does not name its parameter. PEFT wraps a module once for each, the first parameter innermost."""

    def is_targeted(name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in config.target_parameters)

    bare = module.replace(_WRAPPED, "")
    if not bare.endswith(".experts"):
        return f"{module}.weight" if is_targeted(f"{module}.weight") else None
    num_wrappers = sum(bare + _WRAPPED * depth in wrappers for depth in range(len(_STACKS)))
    targeted = [name for name in _STACKS if is_targeted(f"{bare}.{name}")] or ["gate_up_proj", "down_proj"]
    depth = module.count(_WRAPPED)
    if num_wrappers != len(targeted) or depth >= len(targeted):
        raise CheckpointError(f"its target_parameters do not say which parameter its tensors for {module} update")
    return f"{bare}.{targeted[-1 - depth]}"


def _by_expert(
    name: str, reducing: NDArray[Any], expanding: NDArray[Any], rank: float | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A has the ranks of one expert together, and B the experts of one rank."""
    if reducing.ndim != 2 or expanding.ndim != 2 or not rank or rank < 1 or rank % 1 or len(reducing) % rank:
        raise CheckpointError(f"its halves for {name} do not hold the rank of its configuration for each expert")
    num_experts = len(reducing) // int(rank)
    return (
        reducing.reshape(num_experts, int(rank), reducing.shape[1]),
        expanding.reshape(len(expanding), int(rank), num_experts).transpose(2, 0, 1),
    )
