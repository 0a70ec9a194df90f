"""Says which of a repository's safetensors files hold the model."""

import re
from collections.abc import Collection, Container
from pathlib import Path

from treadle.checkpoint.files import read_json
from treadle.checkpoint.hub.gguf_names import gguf_hint
from treadle.checkpoint.safetensors import names_answered_by
from treadle.errors import CheckpointError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# The same weights under Mistral's own names, a LoRA adapter, a shard, and whatever is in a subfolder.
_NOT_THE_MODEL = re.compile(r"^consolidated|^adapter|-\d+-of-\d+\.|/")


def weight_names(model: str, folder: Path, names: Collection[str], wanted: Container[str]) -> list[str]:
    """The files that hold these tensors. `folder` has the small files, and `names` are all that can be had."""
    shards = read_json(folder / INDEX).get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise CheckpointError(f"{folder / INDEX} has no usable weight_map")
    sharded = set(shards.values())
    # Quantisers often copy the index of a model that they have saved in one file.
    if SINGLE_FILE in names and SINGLE_FILE not in sharded and not (sharded and sharded.issubset(names)):
        return [SINGLE_FILE]
    if shards:
        needed = [tensor for tensor in shards if any(each in wanted for each in names_answered_by(tensor))]
        return sorted({shards[tensor] for tensor in needed})
    if quantised := _quantised_file(folder, names):
        return [quantised]
    others = ", ".join(sorted(name for name in names if name.endswith(".safetensors")))
    hint = f" and no {INDEX}, but only {others}" if others else "; only safetensors weights are read, never pickles"
    raise CheckpointError(f"{model} has no {SINGLE_FILE}{gguf_hint(names) or hint}")


def module_weight_name(model: str, module: str, names: Collection[str]) -> str:
    """The file of the module of sentence-transformers' that has this folder."""
    name = f"{module}/{SINGLE_FILE}"
    if name not in names:
        advice = "; only safetensors weights are read, never pickles, so save the model again with the library"
        raise CheckpointError(f"{model} has no {name}{advice if f'{module}/pytorch_model.bin' in names else ''}")
    return name


def _quantised_file(folder: Path, names: Collection[str]) -> str | None:
    """AutoGPTQ calls its file gptq_model-4bit-128g.safetensors or whatever its user chose, and may note that name."""
    settings = read_json(folder / "quantize_config.json")
    if (noted := f"{settings.get('model_file_base_name')}.safetensors") in names:
        return noted
    others = [name for name in names if name.endswith(".safetensors") and not _NOT_THE_MODEL.search(name)]
    is_quantised = settings or (folder / "quant_config.json").is_file()
    is_quantised = is_quantised or "quantization_config" in read_json(folder / "config.json")
    return others[0] if is_quantised and len(others) == 1 else None
