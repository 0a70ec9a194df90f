"""Makes LoRA adapters for tests: quickly with NumPy, or with PEFT itself."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load, save_file

from treadle.lora.request import LoRARequest

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LAYERS = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
EVERYTHING = (*LAYERS, "embed_tokens", "lm_head")
_TABLES = ("embed_tokens", "wte", "wpe", "word_embeddings", "position_embeddings")
# GPT-2 stores these as [input, output].
_TRANSPOSED = ("c_attn", "c_proj", "c_fc")


def write_adapter(folder, base, targets=LAYERS, *, rank=4, seed=0, spread=0.1, dtype=np.float32, **config):
    """Writes a random adapter in PEFT's layout for the checkpoint in the folder `base`, and returns its folder.

    `targets` are the ends of modules' names, so "up_proj" also covers experts that are saved one by one.
    """
    rng, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in _matrix_shapes(Path(base)).items():
        if not any(f".{module}".endswith(f".{target}") for target in targets):
            continue
        if module.endswith(_TABLES + _TRANSPOSED):
            outputs, inputs = inputs, outputs
        half = "lora_embedding_{}" if module.endswith(_TABLES) else "lora_{}.weight"
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensors[f"{PREFIX}{module}.{half.format(letter)}"] = rng.normal(0, spread, shape).astype(dtype)
    assert tensors, f"{base} has none of {targets}"
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    usual = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(targets)}
    (folder / CONFIG).write_text(json.dumps(usual | {"base_model_name_or_path": str(base)} | config))
    return folder


def _matrix_shapes(base):
    shapes = {}
    for path in sorted(base.glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in sorted(file.keys())}
    if "model.embed_tokens.weight" in shapes:
        shapes.setdefault("lm_head.weight", shapes["model.embed_tokens.weight"])
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2 and name.endswith(".weight")}
    return {name.removesuffix(".weight"): shape for name, shape in matrices.items()}


def edit_adapter(folder, change):
    """`change` takes the tensors by name, as NumPy arrays, and returns those to save."""
    path = Path(folder) / WEIGHTS
    save_file(change(load(path.read_bytes())), path)


def save_peft_adapter(folder, model, *, seed=0, spread=0.1, dtype=None, saving=None, **config):
    """Has PEFT add a random adapter to a transformers model, and save it. `config` is that of `peft.LoraConfig`.

    Returns PEFT's model. It has changed `model`, and its `unload()` undoes that.
    """
    import peft
    import torch

    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | config)).eval()
    generator = torch.Generator().manual_seed(seed)
    halves = [each for name, each in adapted.named_parameters() if "lora_" in name]
    for half in halves:
        half.data = (torch.randn(half.shape, generator=generator) * spread).to(dtype or half.dtype)
    adapted.save_pretrained(folder, **saving or {})
    for half in halves:
        half.data = half.data.float()
    return adapted


def lora_request(path, lora_id=1):
    return LoRARequest(Path(path).name, lora_id, str(path))
